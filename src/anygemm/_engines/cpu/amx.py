"""The micro-kernel for AMX: up to two by two tiles of sums, from two tiles of each operand."""

from __future__ import annotations

from itertools import product

from ..._runtime.ir import Function, Module
from . import instructions, microkernel
from .blocked_spec import Layout, Tile
from .units import AMX_WORDS

_FIRST_A, _FIRST_B = 4, 6  # the tile registers after the sums'
_ROW_BYTES = 64


def write(module: Module, layout: Layout, tile: Tile, at_edge: bool) -> Function:
    """Like `microkernel.write`, but it reads and writes whole tiles: `a` and the sums are in workspace."""
    f, given = microkernel.begin(module, tile, at_edge)
    unit = layout.unit
    cells = list(product(range(tile.rows // AMX_WORDS), range(tile.vectors)))

    for continues in f.either(given.earlier.differs(0)):
        for down, across in cells:
            if continues:
                corner = given.earlier + given.earlier_stride * (down * AMX_WORDS) + across * _ROW_BYTES
                instructions.load_tile(f, 2 * down + across, corner, given.earlier_stride)
            else:
                instructions.zero_tile(f, 2 * down + across)

    is_packed = layout.feed == "packed"
    b_k_stride = (layout.nr if is_packed else unit.width) * unit.b.size
    b_vector_stride = f.index(_ROW_BYTES) if is_packed else given.b_column_stride * unit.width
    for k in f.range(0, given.ks, unit.k_multiple):
        for down, across in cells:
            if down == 0:  # b passes through once for each strip, and should not push `a` out of the L1 cache
                b = given.b + k * b_k_stride + b_vector_stride * across
                instructions.load_tile(f, _FIRST_B + across, b, b_k_stride * unit.depth, streaming=True)
            if across == 0:
                a = given.a + given.a_stride * (down * AMX_WORDS) + k * unit.a.size
                instructions.load_tile(f, _FIRST_A + down, a, given.a_stride)
            instructions.multiply_tiles(
                f, unit.amx_instruction, 2 * down + across, _FIRST_A + down, _FIRST_B + across
            )
        for row in range(microkernel.rows_ahead(layout)):
            (given.ahead + given.ahead_stride * row + k * layout.a.dtype.size).prefetch(2)

    for down, across in cells:
        corner = given.target + given.target_stride * (down * AMX_WORDS) + across * _ROW_BYTES
        instructions.store_tile(f, 2 * down + across, corner, given.target_stride)
    return f
