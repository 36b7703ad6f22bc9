"""Chooses the blocked kernel's unit, tile and block sizes, by a model of its cycles."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from ..._core.problem import Problem, Product
from ..._runtime.pool import Work
from . import epilogue, grid, kernel, terms, units
from .blocked import BlockedSpec
from .blocked_spec import Feed, Layout, Sizes, Source, Tile
from .epilogue import EpilogueSpec
from .isa import Isa, l2_bytes
from .kernel import Frame, KernelStep, ceil_div, even_block, round_up
from .runs import Access
from .terms import TermsSpec
from .units import Unit

_LINE = 64
_L1_BYTES = 32 << 10
_SUMS_BYTES = 4 << 20  # the most that a task keeps between blocks of K
_NARROW = 64  # up to this many rows or columns, the transposed product may be the better one
_L2_BYTES_PER_CYCLE = 24.0

TUNE: dict[str, int] = {}


class Blocked(NamedTuple):
    layout: Layout
    transposed: bool
    kc: int  # at most
    cycles: float

    @property
    def name(self) -> str:
        layout = self.layout
        fields = ["blocked", f"unit={layout.unit.name}", f"b={layout.feed}", f"kc={self.kc}"]
        return ",".join([*fields, "transposed"] if self.transposed else fields)

    def step(self, problem: Problem) -> KernelStep:
        problem = kernel.batched(problem.transposed() if self.transposed else problem)
        layout, frame = self.layout, Frame(problem)

        def divide(threads: int) -> Work:
            blocking = _Blocking(problem, layout, self.kc)
            cut = grid.divide(
                problem.shape, threads, blocking.limits, (layout.tile.rows, layout.nr), blocking.costs
            )
            sizes, workspace_bytes = blocking.sizes(cut)
            words = [
                *cut.words,
                *sizes,
                *terms.words(problem, frame),
                *frame.words([problem.outputs[0].view]),
            ]
            return Work(
                cut.tasks, [*words, *epilogue.call_words(layout.isa, problem, frame)], workspace_bytes
            )

        description = f"cpu: blocked kernel ({layout.isa.name}), {layout.tile.rows} x {layout.nr} tiles"
        return KernelStep(description, BlockedSpec(layout, TermsSpec.of(problem)), frame, divide, self.cycles)


def candidates(isa: Isa, problem: Problem) -> Iterator[Blocked]:
    product = problem.product
    assert product
    may_transpose = len(product.b) == 1 and not product.panels
    out = problem.outputs[0].view
    worth_transposing = min(problem.m, problem.n) <= _NARROW or not out.is_contiguous_along(-1)
    for transposed in (False, True) if may_transpose and worth_transposing else (False,):
        oriented = problem.transposed() if transposed else problem
        assert oriented.product
        available = units.available(
            isa, oriented.product.a.dtype, oriented.product.b[0].dtype, product.accumulator
        )
        # A row's bits depend on the unit and on the blocks of K, and on nothing else.
        for unit in available[:1] if problem.invariant else available:
            for layout in _layouts(isa, unit, oriented, transposed):
                for kc in _k_blocks(layout, oriented):
                    yield Blocked(layout, transposed, kc, _Blocking(oriented, layout, kc).cycles)


def _layouts(isa: Isa, unit: Unit, problem: Problem, transposed: bool) -> Iterator[Layout]:
    product = problem.product
    assert product
    a, b = Source.of(product.a, -1), Source.of(product.b[0], -2)
    feeds: list[Feed] = ["packed"]
    if panels := product.panels:
        b = Source(b.dtype, "panels", panels.depth)
        if panels.width != unit.width or panels.depth % unit.depth or panels.k_multiple % unit.k_multiple:
            return
        if unit.name != "amx" or b.dtype is unit.b:
            feeds.append("panels")
    elif b.order == "lines" and unit.name != "amx" and product.k % unit.depth == 0:
        is_whole = problem.n % unit.width == 0 or Access(b.dtype, "contiguous").is_maskable(isa)
        if is_whole and (_fits_l1(product) or (problem.m <= _NARROW and not problem.invariant)):
            feeds.append("rows")
    for feed in feeds:
        tile = _tile(isa, unit, feed, problem)
        # In a transposed product the columns are the caller's M, whose every value must not compile.
        is_exact = tile.vectors <= 4 and not (transposed and problem.n > _NARROW)
        layout = Layout(isa, unit, a, b, feed, tile)
        yield layout._replace(edge_vectors=_edge_vectors(layout, problem.n) if is_exact else 1)


def _fits_l1(product: Product) -> bool:
    b = product.b[0]
    return product.k * b.shape[-1] * b.dtype.size <= _L1_BYTES


def _edge_vectors(layout: Layout, n: int) -> int:
    covered = n if layout.feed == "rows" else round_up(n, layout.unit.width)
    return max(1, ceil_div(covered % layout.nr, layout.unit.width))


def _tile(isa: Isa, unit: Unit, feed: Feed, problem: Problem) -> Tile:
    if unit.name == "amx":
        return Tile(32, 2)
    vectors = ceil_div(problem.n, unit.width)
    if feed != "packed" and problem.m <= 2 and vectors >= 8:
        return Tile(2 // unit.states, 4)
    shapes = [(8, 3), (6, 4), (8, 2), (8, 1)] if isa.registers > 16 else [(6, 2), (4, 3), (8, 1)]
    tiles = [Tile(rows // unit.states, count) for rows, count in shapes if count <= vectors]
    tiles = [
        tile
        for tile in tiles
        if (tile.rows * unit.states + 1) * tile.vectors + 1 + unit.temporaries <= isa.registers
    ]
    if "tile" in TUNE:
        return tiles[TUNE["tile"]]

    def strip_cycles(tile: Tile) -> float:
        whole, rest = divmod(vectors, tile.vectors)
        edge = _step_cycles(unit, Tile(tile.rows, rest)) if rest else 0
        return round(
            (whole * _step_cycles(unit, tile) + edge) / tile.rows * (1 + 0.02 * tiles.index(tile)), 3
        )

    return min(tiles, key=strip_cycles)


def _step_cycles(unit: Unit, tile: Tile, conversions: float = 0.0) -> float:
    """For one word of K: bound by arithmetic, by loads, or by the latency of one sum."""
    arithmetic = (tile.rows * unit.cycles + conversions) * tile.vectors
    if unit.name == "amx":
        return max(arithmetic, tile.vectors * unit.vector_bytes / _L2_BYTES_PER_CYCLE)
    return max(arithmetic, 0.6 * (tile.rows * unit.states + tile.vectors), 4.0)


def _k_blocks(layout: Layout, problem: Problem) -> list[int]:
    product, unit = problem.product, layout.unit
    assert product
    if "kc" in TUNE:
        return [TUNE["kc"]]
    words = (
        256 if unit.name == "amx" else (2048 if l2_bytes() > 512 << 10 else 1536) // max(unit.word_bytes, 4)
    )
    usual = words * unit.depth
    if problem.invariant:
        return [usual]
    if layout.feed == "rows" and not _fits_l1(product):
        return [16]  # each row of b is a stream for the hardware to prefetch, and it follows only so many
    if problem.n <= _NARROW or (layout.feed == "panels" and problem.m <= _NARROW):
        # One operand is small, and the other should stream from memory in long runs.
        lines = round_up(min(problem.m, problem.n), unit.width if problem.n <= _NARROW else layout.tile.rows)
        usual = max(usual, 1 << (l2_bytes() // 2 // (lines * unit.b.size)).bit_length() - 1)
    return [usual, usual // 2] if product.k > usual // 2 else [usual]


class _Blocking:
    """The block sizes and costs of one layout on one problem, in the orientation that it runs in."""

    def __init__(self, problem: Problem, layout: Layout, kc_limit: int) -> None:
        product, unit = problem.product, layout.unit
        assert product
        self.problem, self.product, self.layout, self.unit = problem, product, layout, unit
        self.kc = even_block(product.k, kc_limit, max(layout.k_step, min(kc_limit, 16 * unit.depth)))
        self.passes = ceil_div(product.k, self.kc) * prod(product.summed)
        self.keeps_sums = self.passes > 1 or len(product.b) > 1
        a = layout.a
        is_usable = a.order == "k" and a.dtype is unit.a and a.dtype.kind != "bool" and not unit.flips
        self.packs_a = not is_usable or unit.name == "amx" or product.k % layout.k_step != 0
        self.packs_a |= bool(TUNE.get("packa"))
        sum_bytes = unit.accumulator.size * len(product.b)
        nc = l2_bytes() * TUNE.get("l2", 50) // 100 // (self.kc * unit.b.size)
        if layout.feed == "rows":
            nc = min(nc, l2_bytes() // 4 // (min(problem.m, _NARROW) * sum_bytes))
        elif layout.feed == "panels" and problem.m <= _NARROW and not self.packs_a:
            nc = layout.nr * max(1, nc // layout.nr // 2)
        nc = max(min(nc, 4096), layout.nr)
        mc = (
            _SUMS_BYTES // (round_up(min(nc, problem.n), layout.nr) * sum_bytes + epilogue.SUMS_PADDING)
            if self.keeps_sums
            else problem.m
        )
        self.limits = TUNE.get("mc", mc), nc

    @property
    def stores_directly(self) -> bool:
        problem, accumulator = self.problem, self.unit.accumulator
        views = [output.view for output in problem.outputs]
        if self.unit.name == "amx" or not problem.graph.is_identity or len(self.product.b) > 1:
            return False
        if accumulator.kind == "complex":
            return len(views) == 2 and views[0].dtype is accumulator.real and epilogue.alternate(*views)
        return len(views) == 1 and views[0].dtype is accumulator and views[0].is_contiguous_along(-1)

    @property
    def costs(self) -> grid.Costs:
        problem, product, layout, unit = self.problem, self.product, self.layout, self.unit
        parts, summed = len(product.b), prod(product.summed)
        words = ceil_div(round_up(product.k, layout.k_step), unit.depth) * summed * parts
        conversions = 0.0 if layout.feed == "packed" else 0.4 * (layout.b.dtype is not unit.b)
        conversions += 1.0 * (unit.depth - 1) * (layout.feed == "rows")

        # One strip's cycles for a word of K, by its height; then the same for each element.
        def strip(height: int) -> float:
            whole, rest = divmod(ceil_div(problem.n, unit.width), layout.tile.vectors)
            edges = ceil_div(rest, layout.edge_vectors) * _step_cycles(
                unit, Tile(height, layout.edge_vectors), conversions
            )
            return whole * _step_cycles(unit, Tile(height, layout.tile.vectors), conversions) + edges

        whole, rest = divmod(problem.m, layout.tile.rows)
        last = strip(min(height for height in layout.heights if height >= rest)) if rest else 0.0
        element = words * (whole * strip(layout.tile.rows) + last) / (problem.m * problem.n)
        element += self.passes * parts * (1.5 + 30 / (layout.tile.rows * layout.tile.vectors)) / unit.width
        if not self.stores_directly:
            element += EpilogueSpec.of(layout.isa, problem).cycles

        def reading(source: Source, packs: bool, transposing_order: str, lines: int) -> float:
            """For one line. Packing waits for memory, while a micro-kernel hides about half of that."""
            memory = product.terms * source.dtype.size / kernel.MEMORY_BYTES_PER_CYCLE
            memory *= 0.15 if product.terms * lines * source.dtype.size <= l2_bytes() // 2 else 1.0
            if not packs:
                return parts * memory * 0.5
            ragged = lines % unit.width / lines if source.order == transposing_order else 0.0
            gathered = 1.0 if source.order == "strided" else ragged
            shuffling = (3.0 if source.order == transposing_order else 1.0) * words / unit.width
            return parts * (memory + 2.0 * gathered * product.terms) + shuffling

        row = reading(layout.a, self.packs_a, "lines", problem.m) + 40 * self.passes * self.packs_a / 4
        column = reading(layout.b, layout.feed == "packed", "k", problem.n)
        return grid.Costs(element, row, column + unit.flips * words / unit.width)

    @property
    def cycles(self) -> float:
        problem, costs = self.problem, self.costs
        down, across = (
            ceil_div(size, limit) for size, limit in zip(problem.shape[-2:], self.limits, strict=True)
        )
        matrix = (
            costs.element * problem.m * problem.n
            + costs.row * problem.m * across
            + costs.column * problem.n * down
        )
        return prod(problem.batch) * (matrix + 150 * self.passes)

    def sizes(self, cut: grid.Grid) -> tuple[Sizes[int], int]:
        """The kernel's sizes, and the bytes of workspace that they span."""
        layout, unit, mr = self.layout, self.unit, self.layout.tile.rows
        tiles = ceil_div(min(cut.columns, self.problem.n), layout.nr)
        b_tile_stride = _odd_lines(self.kc * layout.nr * unit.b.size)
        # Column-major a is packed many rows at a time, to use whole cache lines of it.
        a_rows = mr if layout.a.order == "k" else round_up(96, mr)
        a_offset = tiles * b_tile_stride if layout.feed == "packed" else 0
        a_stride = _odd_lines(round_up(self.kc * unit.a.size, unit.vector_bytes))
        corrections_offset = a_offset + a_rows * a_stride * self.packs_a
        sums_stride = _odd_lines(tiles * layout.nr * unit.accumulator.size)
        sums_offset = corrections_offset + sums_stride
        part_stride = (round_up(min(cut.rows, self.problem.m), mr) if self.keeps_sums else mr) * sums_stride
        sizes = Sizes(
            *(self.product.k, self.kc, b_tile_stride, a_rows * self.packs_a, a_offset, a_stride),
            *(sums_offset, sums_stride, part_stride, int(self.keeps_sums), corrections_offset),
            int(self.stores_directly),
        )
        return sizes, sums_offset + len(self.product.b) * part_stride + epilogue.SUMS_PADDING


def _odd_lines(size: int) -> int:
    """A stride of an odd number of cache lines spreads rows over all the cache's sets."""
    return (ceil_div(size, _LINE) | 1) * _LINE
