"""The integer kernel's tile for a few rows by weights in panels, which it reads as they lie."""

from __future__ import annotations

from collections.abc import Sequence

from ...._core.blocks import PANEL
from ...._runtime.ir import F32, I8, U32, Function, Module, Value
from ..codegen import codes
from ..codegen.codes import Columns
from .columns import SUMS_STRIDE
from .tiles import UNROLLED_TERMS, Chunk, TileSpec, TileWriter, turns

_PLANES_AHEAD = 384  # bytes


def write(module: Module, spec: TileSpec, height: int) -> Function:
    """Writes a tile that is one panel wide."""
    return _Tile(module, spec, height).f


class _Tile(TileWriter):
    def __init__(self, module: Module, spec: TileSpec, height: int) -> None:
        super().__init__(module, spec, height)
        f, given, chunk, halves = self.f, self.given, self.records.chunk, self.records.halves
        columns, unrolled = Columns(given.codes, spec.walk.encoding), min(chunk, UNROLLED_TERMS)
        self.planes = [columns.after(j * self.lanes).planes() for j in range(self.vectors)]
        first = columns.start() + given.first_byte * PANEL
        self.given = given._replace(sums=f.stack(height * SUMS_STRIDE))  # LLVM keeps this copy in registers
        _copy_sums(given.sums, self.given.sums, height)
        # vpdpbusd can take the high half of a byte where it lies, which saves a shift for each vector.
        shift = 4 * (self.records.unit == "vnni" and not self.records.table)
        for start in f.range(0, given.code_bytes, chunk):
            pair = [Chunk(self, start // chunk * halves + half, half * shift) for half in range(halves)]
            for turn in turns(f, chunk, unrolled):
                for term in range(0, unrolled, 4):
                    if term % 16 == 0:
                        self.next_strip.advance(16)
                    self.multiply(first + (start + turn + term) * PANEL, turn + term, pair)
            for sums in pair:
                sums.finish()
        _copy_sums(self.given.sums, given.sums, height)

    def multiply(self, line: Value, term: Value, pair: Sequence[Chunk]) -> None:
        words = [(line + 4 * self.lanes * j).load(U32[self.lanes]) for j in range(self.vectors)]
        for half, sums in enumerate(pair):
            levels = [(x & 0xF0F0F0F0).view(I8) if sums.shift else self.spec.levels(x, half) for x in words]
            sums.add(term, levels)

    def scaling(self, chunk: Value) -> list[list[Value]]:
        walk, block, kinds = self.spec.walk, self.block_of(chunk), 1 + (self.records.zero is None)
        for start, (name, dtype) in zip(self.planes[0], walk.encoding.planes, strict=True):
            if name in codes.BLOCK_PLANES:
                (start + block * (PANEL * dtype.size) + _PLANES_AHEAD).prefetch(2)
        return [
            list(codes.folded(walk.isa, walk.encoding, planes, block, self.records.levels)[:kinds])
            for planes in self.planes
        ]


def _copy_sums(source: Value, target: Value, height: int) -> None:
    for start in range(0, height * SUMS_STRIDE, SUMS_STRIDE):
        (target + start).store((source + start).load(F32[PANEL]))
