"""The micro-kernel for AMX: up to two by two tiles of sums, from two tiles of each operand."""

from __future__ import annotations

from itertools import product

from ..._runtime.ir import Function, Module, Value
from . import instructions
from .blocked_spec import Layout
from .microkernel import Strip, Variant
from .units import AMX_WORDS

_FIRST_A, _FIRST_B = 4, 6  # the tile registers after the sums'
_ROW_BYTES = 64


def write(module: Module, layout: Layout, variant: Variant) -> Function:
    """Like `microkernel.write`, but it reads and writes whole tiles: `a` and the sums are in workspace."""
    strip, unit = Strip(module, layout, variant), layout.unit
    f, given = strip.f, strip.given
    cells = list(product(range(variant.tile.rows // AMX_WORDS), range(variant.tile.vectors)))
    is_packed = layout.feed == "packed"
    b_k_stride = (layout.nr if is_packed else unit.width) * unit.b.size
    b_vector_stride = f.index(_ROW_BYTES) if is_packed else given.b_column_stride * unit.width

    def corner(first: Value, stride: Value, column: Value, down: int, across: int) -> Value:
        return first + stride * (down * AMX_WORDS) + column * unit.accumulator.size + across * _ROW_BYTES

    for column, b in strip.tiles():
        for continues in f.either(given.earlier.differs(0)):
            for down, across in cells:
                if continues:
                    earlier = corner(given.earlier, given.earlier_stride, column, down, across)
                    instructions.load_tile(f, 2 * down + across, earlier, given.earlier_stride)
                else:
                    instructions.zero_tile(f, 2 * down + across)
        for k in f.range(0, given.ks, unit.k_multiple):
            for down, across in cells:
                if down == 0:  # b passes through once for each strip, and should not push `a` out of L1
                    words = b + k * b_k_stride + b_vector_stride * across
                    instructions.load_tile(
                        f, _FIRST_B + across, words, b_k_stride * unit.depth, streaming=True
                    )
                if across == 0:
                    rows = given.a + given.a_stride * (down * AMX_WORDS) + k * unit.a.size
                    instructions.load_tile(f, _FIRST_A + down, rows, given.a_stride)
                tiles = 2 * down + across, _FIRST_A + down, _FIRST_B + across
                instructions.multiply_tiles(f, unit.amx_instruction, *tiles)
            strip.prefetch(k)
        for down, across in cells:
            target = corner(given.target, given.target_stride, column, down, across)
            instructions.store_tile(f, 2 * down + across, target, given.target_stride)
    return f
