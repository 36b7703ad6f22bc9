"""Lists the ways to run the blocked kernel: each unit, orientation and feed, with its tile and KC."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..._core.problem import Problem, Product
from ..._core.sizes import ceil_div, round_up
from ..._runtime.pool import Work
from . import epilogue, grid, kernel, terms, units
from .blocked import BlockedSpec
from .blocked_spec import Feed, Layout, Source, Tile
from .blocking import FEW, Blocking, step_cycles
from .isa import Isa, l2_bytes
from .kernel import L1_BYTES, Frame, KernelStep
from .lookahead import LINE
from .runs import Access
from .terms import TermsSpec
from .units import Unit

_MAX_KC = 8192
# Pieces make four times the terms. AMX adds them in runs of 16, so from here a sum rounds fewer than K times.
_MIN_K_IN_PIECES = 64
# By the number of vector registers, best first. The last suit outputs with few columns.
_TILES = {32: (Tile(8, 3), Tile(6, 4), Tile(8, 2), Tile(8, 1)), 16: (Tile(6, 2), Tile(4, 3), Tile(8, 1))}


class Blocked(NamedTuple):
    layout: Layout
    transposed: bool
    kc: int  # at most
    cycles: float

    @property
    def name(self) -> str:
        layout = self.layout
        return (
            f"blocked,unit={layout.unit.name},b={layout.feed},kc={self.kc}{',transposed' * self.transposed}"
        )

    def step(self, problem: Problem) -> KernelStep:
        problem = kernel.batched(problem.transposed() if self.transposed else problem)
        layout, frame = self.layout, Frame(problem)

        def divide(threads: int) -> Work:
            blocking, multiples = Blocking(problem, layout, self.kc), (layout.tile.rows, layout.nr)
            cut = grid.divide(problem.shape, threads, blocking.limits, multiples, blocking.costs)
            sizes, workspace_bytes = blocking.sizes(cut, threads)
            words = [
                *cut.words,
                *sizes,
                *terms.words(problem, frame),
                *frame.words([problem.outputs[0].view]),
            ]
            return Work(cut.tasks, words + epilogue.call_words(layout.isa, problem, frame), workspace_bytes)

        description = f"cpu: blocked kernel ({layout.isa.name}), {layout.tile.rows} x {layout.nr} tiles"
        return KernelStep(description, BlockedSpec(layout, TermsSpec.of(problem)), frame, divide, self.cycles)


def candidates(isa: Isa, problem: Problem) -> Iterator[Blocked]:
    for transposed in (False, True) if _may_gain_by_transposing(problem) else (False,):
        oriented = problem.transposed() if transposed else problem
        for unit in _units(isa, oriented):
            for layout in _layouts(isa, unit, oriented, transposed):
                kc, *others = _k_blocks(layout, oriented)
                cycles = Blocking(oriented, layout, kc).cycles
                yield Blocked(layout, transposed, kc, cycles)
                # The model cannot tell these apart, but tuning can.
                yield from (Blocked(layout, transposed, other, 1.1 * cycles) for other in others)


def _units(isa: Isa, problem: Problem) -> tuple[Unit, ...]:
    product = problem.product
    assert product
    types = product.a.dtype, product.b[0].dtype, product.accumulator
    available = units.available(isa, *types)
    if problem.invariant:  # a row's bits depend on the unit and on the blocks of K, and on nothing else
        return available[:1]
    return available + units.in_pieces(isa, *types) * (product.k >= _MIN_K_IN_PIECES)


def _may_gain_by_transposing(problem: Problem) -> bool:
    """The kernel streams `a` without packing it, and is vectorised along the output's columns."""
    assert problem.product
    if len(problem.product.b) > 1 or problem.product.panels:
        return False
    if not problem.outputs[0].view.is_contiguous_along(-1):
        return True
    if problem.n <= FEW:
        return problem.product.a.is_contiguous_along(-2) and problem.m > 1
    return problem.m <= FEW


def _layouts(isa: Isa, unit: Unit, problem: Problem, transposed: bool) -> Iterator[Layout]:
    product = problem.product
    assert product
    a, b = Source.of(product.a, -1), Source.of(product.b[0], -2)
    feeds: list[Feed] = ["packed"]
    if panels := product.panels:
        b = Source(b.dtype, "panels", panels.depth)
        if panels.width != unit.width or panels.depth % unit.depth or panels.k_multiple % unit.k_multiple:
            return
        if unit.name != "amx" or (b.dtype is unit.b and unit.arrangements == 1):
            feeds.append("panels")
    elif b.order == "lines" and unit.name != "amx" and product.k % unit.depth == 0:
        is_readable = problem.n % unit.width == 0 or Access(b.dtype, "contiguous").is_maskable(isa)
        # More than two strips would come back to a large b so often that packing it is faster.
        is_brief = problem.m <= 2 * _TILES[isa.registers][0].rows and not problem.invariant
        if is_readable and (is_brief or (_is_small(product) and problem.m <= FEW)):
            feeds.append("rows")
    for feed in feeds:
        tile = _tile(isa, unit, feed, problem, transposed)
        # In a transposed product the columns are the caller's M, whose every value must not compile.
        fits_edge = tile.rows > 2 and not transposed
        edge_vectors = max(1, ceil_div(problem.n % (tile.vectors * unit.width), unit.width) * fits_edge)
        # One strip reads b as it arrives, and leaves no time to fetch the next block in.
        streams = (
            problem.m <= FEW < problem.n
            and not _is_small(product)
            and (problem.m > tile.rows or feed == "packed")
        )
        layout = Layout(isa, unit, a, b, feed, tile, edge_vectors, streams)
        if feed == "rows" and problem.m <= tile.rows and _streams_along_rows(layout, product):
            layout = layout._replace(a=Source(a.dtype, "strided"), spreads=True)
        yield _with_prefetches(layout, problem, transposed)


def _with_prefetches(layout: Layout, problem: Problem, transposed: bool) -> Layout:
    """Each costs an issue slot in the innermost loop, so there are only as many as pay."""
    assert problem.product
    if layout.unit.name == "amx":
        rows = 4
    elif problem.batch and _is_small(problem.product) and not transposed:
        # The next matrix is fetched during this one's few tiles.
        rows = min(4, ceil_div(layout.tile.rows, ceil_div(problem.n, layout.nr)))
        return layout._replace(walk_prefetches=layout.isa.vector_bytes // 32, a_prefetches=rows)
    elif problem.n <= FEW and layout.a.order == "k" and problem.m > FEW:
        lines = layout.tile.rows * layout.k_turn * layout.a.dtype.size
        return layout._replace(
            walk="a", walk_prefetches=ceil_div(lines, LINE * max(1, problem.n // layout.nr))
        )
    else:
        rows = int(layout.feed != "rows" and not layout.streams)
    lines_read = layout.k_turn * layout.nr * layout.b.dtype.size // LINE
    return layout._replace(walk_prefetches=max(1, lines_read // 2) * layout.streams, a_prefetches=rows)


def _is_small(product: Product) -> bool:
    b = product.b[0]
    return product.k * b.shape[-1] * b.dtype.size <= L1_BYTES


def _streams_along_rows(layout: Layout, product: Product) -> bool:
    """Whether a row-major b streams from memory along its rows, and not just down them."""
    return not _is_small(product) and product.b[0].shape[-1] > layout.nr


def _tile(isa: Isa, unit: Unit, feed: Feed, problem: Problem, transposed: bool) -> Tile:
    if unit.name == "amx":
        return Tile(32, 2)
    vectors = ceil_div(problem.n, unit.width)
    if feed != "packed" and problem.m <= 2 and vectors >= 8:
        return Tile(2 // unit.states, isa.registers // 4)
    assert problem.product
    if (
        feed == "panels"
        and problem.m <= 8
        and problem.product.b[0].dtype is not unit.b
        and isa.registers <= 16
    ):
        return (
            Tile(8 // unit.states, 1) if problem.m > 4 else Tile(4 // unit.states, 2)
        )  # convert b only once
    tiles = [Tile(tile.rows // unit.states, tile.vectors) for tile in _TILES[isa.registers]]
    spare = isa.registers - 1 - unit.temporaries  # one holds a word of `a`
    tiles = [tile for tile in tiles if tile.vectors <= min(vectors, spare // (tile.rows * unit.states + 1))]
    if transposed and vectors > max(tile.vectors for tile in tiles):
        return tiles[0]

    def row_cycles(tile: Tile) -> float:
        whole, rest = divmod(vectors, tile.vectors)
        strip = whole * step_cycles(unit, tile) + (step_cycles(unit, Tile(tile.rows, rest)) if rest else 0)
        return strip / tile.rows * (1 + 0.02 * tiles.index(tile))

    return min(tiles, key=row_cycles)


def _k_blocks(layout: Layout, problem: Problem) -> list[int]:
    """Limits on KC, best first."""
    product, unit = problem.product, layout.unit
    assert product
    row_bytes = 1536 if unit.name == "amx" or l2_bytes() <= 512 << 10 else 3072
    kc = row_bytes // max(unit.word_bytes, 4) * unit.depth
    if problem.invariant:
        return [kc]
    if layout.feed == "rows" and _streams_along_rows(layout, product):
        return [8, 16]  # each row of b is a stream for the hardware to prefetch, and it follows only so many
    if layout.streams and layout.b.order == "lines" and problem.n > FEW and unit.name != "amx":
        return [
            (32 if problem.m <= 16 else 64) * unit.depth,
            kc,
        ]  # a shallow, wide block reads b in long runs
    if problem.n <= FEW or (layout.feed == "panels" and problem.m <= FEW):
        # One operand is small, and the other should stream from memory in long runs.
        lines = round_up(problem.n, unit.width) if problem.n <= FEW else round_up(problem.m, layout.tile.rows)
        budget = l2_bytes() // (4 if max(problem.m, problem.n) <= FEW else 2)
        longest = 1 << (budget // (lines * unit.b.size)).bit_length() - 1
        is_revisited = layout.streams and problem.n > FEW and unit.name != "amx"
        kc = max(kc, min(longest, 1024 * unit.depth if is_revisited else _MAX_KC))
    return [kc, kc // 2] if product.k > kc // 2 else [kc]
