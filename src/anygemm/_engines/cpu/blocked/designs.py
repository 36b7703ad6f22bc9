"""Chooses what the blocked kernel is compiled for: how it reads b, its tile, and what it prefetches.

Problems here are in the orientation that the kernel runs in. In a transposed one the columns are the
caller's M, so nothing may depend on their exact number: a new M must not compile.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...._core.blocks import Blocks
from ...._core.problem import Problem, Product, product_of
from ...._core.sizes import ceil_div, round_up
from ..codegen import codes
from ..codegen.runs import Access
from ..codegen.units import Unit
from ..isa import Isa
from ..kernel import L1_BYTES, LINE
from .cost import step_cycles
from .spec import FEW, Design, Feed, RegisterTile, StoredFactor

# By the number of vector registers, best first. The last suit outputs with few columns.
_TILES = {
    32: (RegisterTile(8, 3), RegisterTile(6, 4), RegisterTile(8, 2), RegisterTile(8, 1)),
    16: (RegisterTile(6, 2), RegisterTile(4, 3), RegisterTile(8, 1)),
}
_ROWS_IN_PLACE = {32: 32, 16: 12}  # more would come back to a large b so often that packing it is faster
_SHORT_K = 256  # up to here the L1 cache may hold a strip of a column-major `a`


def candidates(isa: Isa, unit: Unit, problem: Problem, transposed: bool) -> Iterator[Design]:
    product = product_of(problem)
    a, b = StoredFactor.of(product.a, -1), StoredFactor.of(product.b[0], -2)
    if problem.panels:
        b = StoredFactor(b.dtype, "panels", problem.panels.depth)
    elif isinstance(problem.encoding, Blocks):
        b = StoredFactor(product.factors[1].dtype, "k", blocks=codes.without_size(problem.encoding))
    streaming_rows = FEW if unit.name == "amx" else 4 * FEW
    for feed in _feeds(isa, unit, problem, b):
        tile = _tile(isa, unit, feed, problem, transposed)
        skips_upper = feed == "packed" and problem.may_skip_upper
        fits_edge = tile.rows > 2 and not (transposed or skips_upper)
        edge_vectors = max(1, ceil_div(problem.n % (tile.vectors * unit.width), unit.width) * fits_edge)
        design = Design(isa, unit, a, b, feed, tile, edge_vectors, skips_upper=skips_upper)
        if feed == "rows" and (problem.n % unit.width or Access(b.dtype, "contiguous").is_maskable(isa)):
            design = design._replace(masks_edge=True)
        if problem.m <= tile.rows and feed != "packed":
            # One strip reads b as it arrives, and leaves no time to fetch the next block in.
            if reads_many_rows(design, product):
                design = design._replace(a=StoredFactor(a.dtype, "strided"), prefetches_along=True)
            elif feed == "panels" and not _is_small(product):
                design = design._replace(prefetches_along=True)
        elif problem.m <= streaming_rows and problem.n > FEW and not _is_small(product):
            design = design._replace(streams=True)
        is_seldom_reread = problem.n <= (FEW if product.k <= _SHORT_K else 2 * design.nr)
        if is_seldom_reread and not transposed and _can_broadcast_from_columns(design):
            design = design._replace(takes_a_by_columns=True)
        yield _with_prefetches(design, problem, transposed)


def reads_many_rows(design: Design, product: Product) -> bool:
    """Whether each row of b in a block of K is a stream of its own from memory."""
    n = product.b[0].shape[-1]
    is_wide = n > design.nr or n * design.b.dtype.size >= 4 * LINE
    return design.feed == "rows" and is_wide and not _is_small(product)


def _can_broadcast_from_columns(design: Design) -> bool:
    """Whether `a` is column-major, and each of its elements is a whole word as it is stored."""
    a, unit = design.a, design.unit
    is_word = a.dtype is unit.a and a.dtype.kind != "bool" and unit.depth == 1 and unit.name != "amx"
    return a.order == "lines" and is_word


def _is_small(product: Product) -> bool:
    b = product.b[0]
    return product.k * b.shape[-1] * b.dtype.size <= L1_BYTES


def _feeds(isa: Isa, unit: Unit, problem: Problem, b: StoredFactor) -> list[Feed]:
    product = product_of(problem)
    if panels := problem.panels:
        if panels.width != unit.width or panels.depth % unit.depth or panels.k_multiple % unit.k_multiple:
            return []
        must_convert = unit.name == "amx" and (b.dtype is not unit.b or unit.arrangements > 1)
        return ["packed"] if must_convert else ["packed", "panels"]
    if b.order != "lines" or unit.name == "amx" or product.k % unit.depth:
        return ["packed"]
    # Without a mask, a partial vector is read in pieces, which only long rows repay.
    is_maskable = Access(b.dtype, "contiguous").is_maskable(isa)
    is_readable = problem.n % unit.width == 0 or is_maskable or problem.n > 2 * FEW
    most_rows = FEW
    if not _is_small(product):
        most_rows = (
            0 if problem.invariant else _ROWS_IN_PLACE[isa.registers] // (2 if problem.n <= FEW else 1)
        )
    return ["packed", "rows"] if is_readable and problem.m <= most_rows else ["packed"]


def _tile(isa: Isa, unit: Unit, feed: Feed, problem: Problem, transposed: bool) -> RegisterTile:
    if unit.name == "amx":
        return RegisterTile(32, 2)
    vectors = ceil_div(problem.n, unit.width)
    if feed != "packed" and problem.m <= 2 and vectors >= 8:
        return RegisterTile(2 // unit.states, 4 if feed == "rows" else isa.registers // 4)
    converts = feed == "panels" and product_of(problem).b[0].dtype is not unit.b
    if converts and problem.m <= 8 and isa.registers <= 16:  # one strip, so that b is converted once
        return RegisterTile(8 // unit.states, 1) if problem.m > 4 else RegisterTile(4 // unit.states, 2)
    tiles = [RegisterTile(tile.rows // unit.states, tile.vectors) for tile in _TILES[isa.registers]]
    spare = isa.registers - 1 - unit.temporaries  # one holds a word of `a`
    tiles = [tile for tile in tiles if tile.vectors <= min(vectors, spare // (tile.rows * unit.states + 1))]
    if transposed:  # each is one more kernel for some M to compile
        widest = 2 if problem.n <= FEW else _TILES[isa.registers][0].vectors
        tiles = [tile for tile in tiles if tile.vectors <= widest]

    def row_cycles(tile: RegisterTile) -> float:
        whole, rest = divmod(vectors, tile.vectors)
        edges, edge_vectors = (rest, 1) if transposed else (rest > 0, rest)
        strip = whole * step_cycles(unit, tile) + edges * step_cycles(
            unit, RegisterTile(tile.rows, edge_vectors)
        )
        return strip / tile.rows * (1 + 0.02 * tiles.index(tile))

    return min(tiles, key=row_cycles)


def _with_prefetches(design: Design, problem: Problem, transposed: bool) -> Design:
    """Adds only the prefetches that pay for the issue slots that they take in the innermost loop."""
    mr, is_amx, is_small = design.tile.rows, design.unit.name == "amx", _is_small(product_of(problem))
    if (problem.batch or problem.m <= FEW) and is_small and not (transposed or is_amx):
        # A strip has only a few tiles in which to fetch the next one, and the next matrix.
        rows = min(design.isa.registers // 4, ceil_div(mr, ceil_div(problem.n, design.nr)))
        lines = design.isa.vector_bytes // 32
        if problem.batch and problem.m <= mr:  # one strip must fetch as much of b as it reads
            columns = min(design.nr, round_up(problem.n, design.unit.width))
            lines = ceil_div(design.k_turn * columns * design.b.bits // 8, LINE)
        return design._replace(walk_prefetches=lines, a_prefetches=rows)
    if problem.n <= FEW < problem.m and design.a.order == "k":
        turn_bytes = mr * design.k_turn * design.a.dtype.size
        tiles = 1 if transposed else max(1, problem.n // design.nr)
        return design._replace(walk="a", walk_prefetches=ceil_div(turn_bytes, tiles * LINE))
    if design.streams:
        lines_read = design.k_turn * design.nr * design.b.bits // (8 * LINE)
        design = design._replace(walk_prefetches=max(1, lines_read // 2))
    elif design.feed == "panels" and problem.m > FEW and not is_amx:
        design = design._replace(walk_prefetches=1)  # or the first strip of each block would wait for memory
    elif design.feed == "packed" and design.unit.name == "plain" and not is_small:
        design = design._replace(prefetches_packed=design.unit.accumulator.kind == "float")
    is_brief = design.feed == "rows" or (design.feed == "panels" and design.streams)
    return design._replace(a_prefetches=4 if is_amx else 0 if is_brief else 1)
