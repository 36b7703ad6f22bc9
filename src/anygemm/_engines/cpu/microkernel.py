"""The innermost loop: one tile of sums, in vector registers, over one block of K."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..._runtime.ir import I64, POINTER, Function, Module, Value, Variable
from .blocked_spec import Layout, Tile
from .convert import restore
from .packing import read_panel
from .runs import Access
from .shuffles import interleave

_LINE = 64


class Arguments(NamedTuple):
    """`target = a @ b + earlier - corrections`. Strides count bytes; along b, bytes for each element."""

    a: Value
    b: Value
    target: Value
    earlier: Value  # the sums of the blocks of K before this one, or null
    corrections: Value  # for a unit that flips `a`: the product of b and a row of the flipped bit; or null
    ahead: Value  # some rows of a's next strip, to prefetch
    ahead_stride: Value
    a_stride: Value
    b_k_stride: Value
    b_column_stride: Value
    target_stride: Value
    earlier_stride: Value
    ks: Value
    rows: Value  # the real ones; the tile's others repeat the last
    columns: Value


def rows_ahead(layout: Layout) -> int:
    """How many rows of a's next strip one call prefetches."""
    return 4 if layout.unit.name == "amx" else 1


def begin(module: Module, tile: Tile, at_edge: bool) -> tuple[Function, Arguments]:
    f = module.function(f"{'edge' if at_edge else 'tile'}_{tile}", *[POINTER] * 6, *[I64] * 9)
    return f, Arguments(*f.arguments)


def write(module: Module, layout: Layout, tile: Tile, at_edge: bool) -> Function:
    f, given = begin(module, tile, at_edge)
    unit, k_step = layout.unit, layout.k_step
    certain = max((height for height in layout.heights if height < tile.rows), default=0) + 1
    offsets = [f.index(row) if row < certain else (given.rows - 1).at_most(row) for row in range(tile.rows)]
    a_rows = [given.a + offset * given.a_stride for offset in offsets]
    sums = [[[Variable(zero) for zero in unit.zero(f)] for _ in range(tile.vectors)] for _ in a_rows]

    def multiply(k: Value) -> None:
        b = _read_b(layout, given, tile.vectors, k, at_edge)
        for word in range(k_step // unit.depth):
            cells = [(row, state) for row in range(tile.rows) for state in range(unit.states)]
            for row, state in cells:
                a = unit.broadcast(a_rows[row] + k * unit.a.size + word * unit.word_bytes, state)
                for vector in range(tile.vectors):
                    cell = sums[row][vector][state]
                    cell.value = unit.step(cell.value, a, b[vector][word], state)

    if layout.feed == "packed":
        for offset in offsets:
            for start in range(0, tile.vectors * unit.vector_bytes, _LINE):
                (given.target + offset * given.target_stride + start).prefetch()

    # Only the tile that does most of the work is worth the time that compiling it unrolled takes.
    is_main = tile == layout.tile and not at_edge
    unrolled = max(k_step, unit.depth * (4 if is_main else 1))
    whole = given.ks - given.ks % unrolled
    for k in f.range(0, whole, unrolled):
        for row in range(rows_ahead(layout)):
            (given.ahead + given.ahead_stride * row + k * layout.a.dtype.size).prefetch(2)
        for step in range(0, unrolled, k_step):
            multiply(k + step)
    if unrolled > k_step:
        for k in f.range(whole, given.ks, k_step):
            multiply(k)

    totals = [[Variable(unit.total([cell.value for cell in states])) for states in row] for row in sums]

    def vectors_at(address: Value) -> list[Value]:
        return [address + vector * unit.vector_bytes for vector in range(tile.vectors)]

    with f.when(given.earlier.differs(0)):
        for offset, row_totals in zip(offsets, totals, strict=True):
            addresses = vectors_at(given.earlier + offset * given.earlier_stride)
            for total, address in zip(row_totals, addresses, strict=True):
                total.value = unit.combine(total.value, address.load(unit.sums_type))
    if unit.flips:
        with f.when(given.corrections.differs(0)):
            for row_totals in totals:
                for total, address in zip(row_totals, vectors_at(given.corrections), strict=True):
                    total.value -= address.load(unit.sums_type)
    # A row that repeats another stores the same values to the same place.
    for offset, row_totals in zip(offsets, totals, strict=True):
        for total, address in zip(
            row_totals, vectors_at(given.target + offset * given.target_stride), strict=True
        ):
            address.store(total.value)
    return f


def _read_b(
    layout: Layout, given: Arguments, vectors: int, k: Value, at_edge: bool
) -> Sequence[Sequence[Value]]:
    """For each vector of columns, its words in one step of K."""
    unit, source = layout.unit, layout.b
    if layout.feed == "packed":
        first, vector_type = given.b + k * (layout.nr * unit.b.size), unit.b_type
        words = range(0, layout.k_step * layout.nr * unit.b.size, layout.nr * unit.word_bytes)
        return [
            [(first + word + vector * unit.vector_bytes).load(vector_type) for word in words]
            for vector in range(vectors)
        ]
    if layout.feed == "panels":
        first = given.b + k * (unit.width * source.dtype.size)
        return [
            read_panel(layout, first + given.b_column_stride * (vector * unit.width))
            for vector in range(vectors)
        ]

    access = Access(source.dtype, "contiguous")
    rows = [given.b + (k + depth) * given.b_k_stride for depth in range(unit.depth)]
    result = []
    for column in range(0, vectors * unit.width, unit.width):
        is_ragged = at_edge and access.is_maskable(layout.isa)
        count = given.columns - column if is_ragged and column + unit.width == vectors * unit.width else None
        runs = [
            access.load(layout.isa, row + column * source.dtype.size, 0, unit.width, count) for row in rows
        ]
        result.append([interleave([restore(run, source.dtype, unit.b, layout.isa) for run in runs])])
    return result
