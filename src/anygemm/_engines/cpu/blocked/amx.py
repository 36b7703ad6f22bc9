"""The micro-kernel for AMX: up to two by two tiles of sums, from two tiles of each operand."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

from ...._runtime.ir import Function, Module, Value
from ..codegen import instructions
from ..codegen.units import AMX_WORDS
from ..kernel import LINE
from .microkernel import StripVariant, StripWriter
from .spec import Design

_FIRST_A, _FIRST_B = 4, 6  # the tile registers after the sums'
_ROW_BYTES = 64
_TILE_BYTES = AMX_WORDS * _ROW_BYTES


def write(module: Module, design: Design, variant: StripVariant) -> Function:
    """Like `microkernel.write`, but it reads and writes whole tiles: `a` and the sums are in workspace."""
    return _TileStrip(module, design, variant).f


class _TileStrip(StripWriter):
    def __init__(self, module: Module, design: Design, variant: StripVariant) -> None:
        super().__init__(module, design, variant)
        f, given, unit = self.f, self.given, design.unit
        self.cells = list(product(range(self.tile.rows // AMX_WORDS), range(self.tile.vectors)))
        for column, b in self.tiles():
            earlier, target = (
                sums + column * unit.accumulator.size for sums in (given.earlier, given.target)
            )
            if unit.arrangements > 1 and unit.accumulator.kind == "int":
                self.multiply_by_bytes(b, earlier, target)
                continue
            for continues in f.either(given.earlier.differs(0)):
                for tile, corner in self.corners(earlier, given.earlier_stride):
                    if continues:
                        instructions.load_tile(f, tile, corner, given.earlier_stride)
                    else:
                        instructions.zero_tile(f, tile)
            self.multiply(b, [given.a + index * _ROW_BYTES for index in range(unit.arrangements)])
            for tile, corner in self.corners(target, given.target_stride):
                instructions.store_tile(f, tile, corner, given.target_stride)

    def corners(self, first: Value, stride: Value | int) -> Iterator[tuple[int, Value]]:
        """Yields each tile register of sums with its address in memory."""
        for down, across in self.cells:
            yield 2 * down + across, first + stride * (down * AMX_WORDS) + across * _ROW_BYTES

    def multiply(self, b: Value, arrangements: Sequence[Value]) -> None:
        """Add the products of b and each of these arrangements of `a` to the registers."""
        f, given, design, unit = self.f, self.given, self.design, self.design.unit
        is_packed = design.feed == "packed"
        b_k_stride = (design.nr if is_packed else unit.width) * unit.b.size
        b_vector_stride = f.index(_ROW_BYTES) if is_packed else given.b_column_stride * unit.width
        for k in f.range(0, given.ks, unit.k_multiple):
            for a, (down, across) in product(arrangements, self.cells):
                a_tile, b_tile = _FIRST_A + down, _FIRST_B + across
                if down == 0 and a is arrangements[0]:
                    # b passes through once for each strip, and should not push `a` out of the L1 cache.
                    words = b + k * b_k_stride + b_vector_stride * across
                    instructions.load_tile(f, b_tile, words, b_k_stride * unit.depth, streaming=True)
                    if design.prefetches_along:
                        for line in range(0, _TILE_BYTES, LINE):
                            (words + 2 * _TILE_BYTES + line).prefetch(2)
                if across == 0:
                    rows = a + given.a_stride * (down * AMX_WORDS) + k * unit.packed_a_size
                    instructions.load_tile(f, a_tile, rows, given.a_stride)
                instructions.multiply_tiles(f, unit.amx_instruction, 2 * down + across, a_tile, b_tile)
            self.prefetch(k)

    def multiply_by_bytes(self, b: Value, earlier: Value, target: Value) -> None:
        """Each arrangement's sums count 256 times more than the last's, and only vectors can shift them."""
        f, given, unit = self.f, self.given, self.design.unit
        stride = self.tile.vectors * _ROW_BYTES
        size = self.tile.rows * stride
        partials = f.stack(unit.arrangements * size)
        for index in f.range(unit.arrangements):
            for tile, _ in self.corners(partials, stride):
                instructions.zero_tile(f, tile)
            self.multiply(b, [given.a + index * _ROW_BYTES])
            for tile, corner in self.corners(partials + index * size, stride):
                instructions.store_tile(f, tile, corner, stride)
        sums = unit.sums_type[self.tile.vectors * unit.width]
        for continues in f.either(given.earlier.differs(0)):
            for row in f.range(self.tile.rows):
                total = (
                    (earlier + row * given.earlier_stride).load(sums) if continues else f.constant(sums, 0)
                )
                for byte in range(unit.arrangements):
                    total += (partials + byte * size + row * stride).load(sums) << 8 * byte
                (target + row * given.target_stride).store(total)
