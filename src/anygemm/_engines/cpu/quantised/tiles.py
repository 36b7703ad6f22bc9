"""The integer kernel's tiles. Each adds the product of one record of each of its rows to their sums.

A lane of a vector is a column, and a word of `a` is broadcast. Every tile sums a chunk exactly, and scales it
by the same operations in the same order. So a row's bits do not depend on which tile it meets.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...._runtime.ir import F32, I8, I16, I32, I64, POINTER, U32, Function, Module, Value, Variable
from ..codegen import instructions
from ..codegen.codes import Columns
from .columns import SUMS_STRIDE, Walk
from .next_strip import NextStrip
from .records import Records

FOLDED_BLOCKS = 32  # in the ring of scales: a record's, and those that were folded with them
UNROLLED_TERMS = 32


class Arguments(NamedTuple):
    a: Value  # the first row's record
    codes: Value  # unpacked, or the table of columns
    folded: Value
    sums: Value
    cursor: Value
    a_stride: Value
    rows: Value
    first_byte: Value  # of the record's codes, in a column
    code_bytes: Value
    size: Value  # of a block


class TileSpec(NamedTuple):
    walk: Walk
    records: Records
    is_chunk_a_block: bool

    @property
    def lanes(self) -> int:
        return self.walk.isa.vector_bytes // 4

    @property
    def folded_bytes(self) -> int:
        """Of one block in the ring."""
        return 4 * self.walk.columns * (1 + (self.records.zero is None))

    def block_at(self, byte: Value, size: Value) -> Value:
        """The first of the blocks that share this byte of a column."""
        return byte // (self.records.chunk if self.is_chunk_a_block else size) * self.records.halves

    def levels(self, word: Value, half: int) -> Value:
        """The bytes that are multiplied, for one half of each byte of codes."""
        records = self.records
        if records.halves == 1:
            return (word ^ 0x80808080 if records.levels.bias else word).view(I8)
        codes = (word >> 4 * half & 0x0F0F0F0F).view(I8)
        return instructions.look_up_bytes(records.table, codes) if records.table else codes


class TileWriter:
    """What all tiles share. Rows past the end repeat the last, and their sums are never read."""

    def __init__(self, module: Module, spec: TileSpec, height: int) -> None:
        self.f = f = module.function(f"tile_{height}", *[POINTER] * 5, *[I64] * 5)
        self.spec, self.records, self.lanes, self.given = (
            spec,
            spec.records,
            spec.lanes,
            Arguments(*f.arguments),
        )
        self.next_strip = NextStrip(self.given.cursor, spec.walk.columns)
        self.vectors = spec.walk.columns // self.lanes
        self.rows = [
            self.given.a + (self.given.rows - 1).at_most(i) * self.given.a_stride for i in range(height)
        ]

    def block_of(self, chunk: Value) -> Value:
        """In the column, for a chunk of the record."""
        given, halves = self.given, self.records.halves
        byte = given.first_byte + chunk // halves * self.records.chunk
        return self.spec.block_at(byte, given.size) + chunk % halves

    def scaling(self, chunk: Value) -> list[list[Value]]:
        """For each vector of columns: the scales of a chunk of the record, and any offsets."""
        spec = self.spec
        folded = self.given.folded + self.block_of(chunk) % FOLDED_BLOCKS * spec.folded_bytes
        lines = range(0, spec.folded_bytes, 4 * spec.walk.columns)
        return [
            [(folded + (line + 4 * self.lanes * j)).load(F32[self.lanes]) for line in lines]
            for j in range(self.vectors)
        ]

    def scaled(self, sums: Value, whole: Value, row: Value, chunk: Value, scaling: Sequence[Value]) -> Value:
        """`sums` and a chunk's share. A fixed zero has been taken from `whole` already."""
        scale, *offsets = scaling
        for offset in offsets:
            sums = offset.times_plus(self.records.correction(row, chunk), sums)
        return (whole.to(F32) * self.records.step(row, chunk)).times_plus(scale, sums)

    def corrected(self, whole: Value, row: Value, chunk: Value) -> Value:
        return whole if self.records.zero is None else whole + self.records.correction(row, chunk)


class Chunk:
    """The integer sums of one chunk, by row and then by vector. Its levels may be shifted left."""

    def __init__(self, tile: TileWriter, number: Value, shift: int = 0) -> None:
        self.tile, self.number, self.unit, self.shift = tile, number, tile.records.unit, shift
        zero = tile.f.constant(I32[tile.lanes], 0)
        self.dots = [
            [Variable(zero.view(I16) if self.unit == "madd" else tile.corrected(zero, row, number) << shift)
             for _ in range(tile.vectors)]
            for row in tile.rows
        ]  # fmt: skip

    def add(self, term: Value, levels: Sequence[Value]) -> None:
        """Four terms, from this one of the chunk."""
        tile = self.tile
        for row, dots in zip(tile.rows, self.dots, strict=True):
            x = (row + (self.number * tile.records.chunk + term)).load(U32).spread(tile.lanes).view(I8)
            for dot, y in zip(dots, levels, strict=True):
                if self.unit == "madd":
                    dot.value += instructions.multiply_byte_pairs(y, x)
                elif self.unit == "vnni":
                    dot.value = instructions.dot_mixed_bytes(dot.value, y, x)
                else:
                    dot.value = instructions.dot_like_bytes(dot.value, y, x)
        if len(tile.rows) > 1:  # or LLVM reorders the sums, and runs out of registers
            every = [dot for dots in self.dots for dot in dots]
            pinned = tile.f.pin([dot.value for dot in every], tile.spec.walk.isa.register_class)
            for dot, value in zip(every, pinned, strict=True):
                dot.value = value

    def finish(self) -> None:
        tile, scaling = self.tile, self.tile.scaling(self.number)
        for index, (row, dots) in enumerate(zip(tile.rows, self.dots, strict=True)):
            targets = [tile.given.sums + (index * SUMS_STRIDE + 4 * tile.lanes * j) for j in range(len(dots))]
            results = []
            for dot, target, numbers in zip((dot.value for dot in dots), targets, scaling, strict=True):
                if self.unit == "madd":
                    dot = tile.corrected(instructions.multiply_pairs(dot, dot.like(1)), row, self.number)
                earlier = target.load(F32[tile.lanes])
                results.append(tile.scaled(earlier, dot >> self.shift, row, self.number, numbers))
            for target, result in zip(targets, results, strict=True):
                target.store(result)


def write_unpacking(module: Module, spec: TileSpec) -> Function:
    """Writes `unpack(columns, first_byte, code_bytes, target)`, which gives a vector for each word of `a`."""
    f = module.function("unpack", POINTER, I64, I64, POINTER)
    table, first_byte, code_bytes, target = f.arguments
    chunk, halves, width = spec.records.chunk, spec.records.halves, spec.walk.columns
    for column in f.range(0, width, spec.lanes):
        columns = Columns(table, spec.walk.encoding).after(column)
        for start in f.range(0, code_bytes, 4 * spec.lanes):
            first = target + (start // chunk * chunk * halves + start % chunk) * width + column * 4
            for index, word in enumerate(columns.words(spec.lanes, first_byte + start)):
                chunks, byte = divmod(4 * index, chunk)
                for half in range(halves):
                    (first + ((chunks * halves + half) * chunk + byte) * width).store(spec.levels(word, half))
    return f


def write_for_unpacked(module: Module, spec: TileSpec, height: int) -> Function:
    tile, chunk, width = TileWriter(module, spec, height), spec.records.chunk, spec.walk.columns
    f, given, size, unrolled = tile.f, tile.given, 4 * spec.lanes, min(chunk, UNROLLED_TERMS)
    for number in f.range(given.code_bytes // chunk * spec.records.halves):
        sums = Chunk(tile, number)
        for start in turns(f, chunk, unrolled):
            tile.next_strip.advance(unrolled // spec.records.halves)
            first = given.codes + (number * chunk + start) * width
            for term in range(0, unrolled, 4):
                levels = [(first + (term * width + j * size)).load(I8[size]) for j in range(tile.vectors)]
                sums.add(start + term, levels)
        sums.finish()
    return f


def write_for_codes(module: Module, spec: TileSpec, height: int) -> Function:
    """For so few rows that they meet the codes as those are transposed. It is one vector wide."""
    tile, chunk, halves = TileWriter(module, spec, height), spec.records.chunk, spec.records.halves
    f, given, size = tile.f, tile.given, 4 * spec.lanes
    columns = Columns(given.codes, spec.walk.encoding)

    for start in f.range(0, given.code_bytes, max(chunk, size)):
        shared = columns.words(spec.lanes, given.first_byte + start) if chunk <= size else []
        for byte in range(0, size, chunk):
            pair = [Chunk(tile, (start + byte) // chunk * halves + half) for half in range(halves)]
            for term in turns(f, chunk, size):
                words = shared or columns.words(spec.lanes, given.first_byte + start + term)
                for index, word in enumerate(words[byte // 4 : (byte + chunk) // 4]):
                    if index % 4 == 0:  # a burst of prefetches would stall
                        tile.next_strip.advance(16)
                    for half, sums in enumerate(pair):
                        sums.add(term + 4 * index, [spec.levels(word, half)])
            for sums in pair:
                sums.finish()
    return f


def turns(f: Function, count: int, step: int) -> Iterable[Value]:
    """A loop, if there is more than one turn."""
    return f.range(0, count, step) if count > step else [f.index(0)]
