"""The integer kernel's tile for AMX: up to two by two tiles of integer sums, for one chunk at a time.

Only vectors can scale those sums, so they go through memory. That overlaps with the next chunk's product.
"""

from __future__ import annotations

from itertools import product

from ...._runtime.ir import F32, I32, Function, Module, Value
from ..codegen import instructions
from ..codegen.units import AMX_WORDS
from .columns import SUMS_STRIDE
from .tiles import TileSpec, TileWriter

HEIGHTS = 2 * AMX_WORDS, AMX_WORDS
_FIRST_A, _FIRST_B = 4, 6  # the tile registers after the sums'
_ROW_BYTES = 64


def configure(f: Function, spec: TileSpec) -> None:
    depth = min(spec.records.chunk, _ROW_BYTES)
    of_sums, of_a, of_b = (AMX_WORDS, _ROW_BYTES), (AMX_WORDS, depth), (depth // 4, _ROW_BYTES)
    instructions.configure_tiles(f, [*[of_sums] * 4, of_a, of_a, of_b, of_b])


def write(module: Module, spec: TileSpec, height: int) -> Function:
    """It reads whole tiles of `a`, whose rows must therefore be padded."""
    return _Tile(module, spec, height).f


class _Tile(TileWriter):
    def __init__(self, module: Module, spec: TileSpec, height: int) -> None:
        super().__init__(module, spec, height)
        f, self.downs, self.stride = self.f, range(height // AMX_WORDS), self.vectors * _ROW_BYTES
        self.dots = f.stack(height * self.stride)
        count = self.given.code_bytes // self.records.chunk * self.records.halves
        for chunk in f.range(count + 1):
            with f.when(chunk < count):
                self.multiply(chunk)
            for down in self.downs:
                with f.when(chunk > 0):
                    self.scale(chunk - 1, down)
                with f.when(chunk < count):
                    for across in range(self.vectors):
                        corner = self.dots + (down * AMX_WORDS * self.stride + across * _ROW_BYTES)
                        instructions.store_tile(f, 2 * down + across, corner, self.stride)

    def multiply(self, chunk: Value) -> None:
        f, given, size, width = self.f, self.given, self.records.chunk, self.spec.walk.columns
        for term in range(0, size, _ROW_BYTES):
            k = chunk * size + term
            for down, across in product(self.downs, range(self.vectors)):
                if term == 0:
                    instructions.zero_tile(f, 2 * down + across)
                if down == 0:
                    levels = given.codes + k * width + across * _ROW_BYTES
                    instructions.load_tile(f, _FIRST_B + across, levels, 4 * width)
                if across == 0:  # `a` passes through, and should not push the codes out of the L1 cache
                    rows = given.a + given.a_stride * (down * AMX_WORDS) + k
                    instructions.load_tile(f, _FIRST_A + down, rows, given.a_stride, streaming=True)
                instructions.multiply_tiles(
                    f, "tdpbsud", 2 * down + across, _FIRST_A + down, _FIRST_B + across
                )
            self.next_strip.advance(min(size, _ROW_BYTES) // self.records.halves)

    def scale(self, chunk: Value, down: int) -> None:
        given, scaling = self.given, self.scaling(chunk)
        for index in self.f.range(down * AMX_WORDS, given.rows.at_most((down + 1) * AMX_WORDS)):
            row, sums = given.a + index * given.a_stride, given.sums + index * SUMS_STRIDE
            results = []
            for j, numbers in enumerate(scaling):
                dot = (self.dots + index * self.stride + j * _ROW_BYTES).load(I32[self.lanes])
                earlier = (sums + j * _ROW_BYTES).load(F32[self.lanes])
                results.append(self.scaled(earlier, self.corrected(dot, row, chunk), row, chunk, numbers))
            for j, result in enumerate(results):
                (sums + j * _ROW_BYTES).store(result)
