"""Code that converts blocks of the operands and lays them out for the micro-kernel.

Packed a is rows of words. Packed b is, for each NR columns, one word of each column after another.
Both are padded with zeros along K to the micro-kernel's step.
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence

from ...._core.dtypes import FLOAT32
from ...._runtime.ir import F32, I32, I64, POINTER, Function, Module, Type, Value
from ..codegen import pieces
from ..codegen.convert import restore, storage
from ..codegen.runs import Access, gather
from ..codegen.shuffles import interleave, transpose
from ..codegen.units import AMX_WORDS
from .spec import Design, StoredFactor

# Row-major operands are read from several rows in turn, which keeps more cache misses in flight.
_ROWS_AT_ONCE = 4  # of b
_BYTES_AT_ONCE = 256  # of each row of a
_FEW_LINES = 2  # of a column-major `a`, which are gathered faster than a square is transposed


def read_panel(design: Design, address: Value) -> list[Value]:
    """The unit's vectors of b in one word of a panel, whose depth is a multiple of the unit's."""
    unit, source = design.unit, design.b
    stored = address.load(storage(source.dtype, unit.width * source.depth))
    if source.depth > 1 and source.dtype.kind == "int" and unit.b is FLOAT32:
        # Two shifts of a widened word are far cheaper than parting its bytes first.
        signed = stored.type.kind
        widened = stored.view(Type(signed, 8 * source.depth)).to(Type(signed, 32))
        widened = widened.function.pin([widened], design.isa.register_class)[0]  # or LLVM narrows the shifts
        *low, top = range(0, 8 * source.depth, 8)
        return [
            part.view(I32).to(F32) for part in (*(widened << 24 - bit >> 24 for bit in low), widened >> top)
        ]
    parts = [stored]
    if source.depth > unit.depth:
        bits = 8 * source.dtype.size * unit.depth
        words = stored.view(Type("uint", 8 * source.dtype.size * source.depth))
        shifted = [words >> bits * part for part in range(source.depth // unit.depth)]
        parts = [part.to(Type("uint", bits)).view(stored.type.scalar) for part in shifted]
    return [restore(part, source.dtype, unit.b, design.isa) for part in parts]


class _Packer(ABC):
    """Writes `pack(source, line_stride, k_stride, lines, ks, target, target_stride)`."""

    source: StoredFactor

    def __init__(self, module: Module, design: Design, name: str) -> None:
        self.design, self.unit, self.isa = design, design.unit, design.isa
        self.f = module.function(name, POINTER, I64, I64, I64, I64, POINTER, I64)
        self.first, self.line_stride, self.k_stride, self.lines, self.ks, *_ = self.f.arguments
        self.target, self.target_stride = self.f.arguments[5:]
        self.square = self.unit.width * self.unit.depth  # the elements along K of a square of words

    @property
    def padded_ks(self) -> Value:
        return self.ks.rounded_up(self.design.k_step)

    @property
    def has_masks(self) -> bool:
        return Access(self.source.dtype, "contiguous").is_maskable(self.isa)

    def at(self, line: Value, k: Value) -> Value:
        size, order = self.source.dtype.size, self.source.order
        return (
            self.first
            + line * (size if order == "lines" else self.line_stride)
            + k * (size if order == "k" else self.k_stride)
        )

    @abstractmethod
    def convert(self, stored: Value) -> Value: ...

    def along_k(self, line: Value, k: Value, count: Value | None = None) -> Value:
        """Reads `width` neighbouring words of one line."""
        access = Access(self.source.dtype, "contiguous" if self.source.order == "k" else "strided")
        return self.convert(
            access.load(self.isa, self.at(line, k), access.step(self.k_stride), self.square, count)
        )

    def across_lines(self, line: Value, k: Value, at_edge: bool = False) -> Value:
        """Reads the same word of `width` neighbouring lines."""
        access = Access(self.source.dtype, "contiguous" if self.source.order == "lines" else "strided")
        runs = []
        for depth in range(self.unit.depth):
            count = (k + depth < self.ks).where(self.lines - line, 0) if at_edge else None
            address, step = self.at(line, k + depth), access.step(self.line_stride)
            runs.append(self.convert(access.load(self.isa, address, step, self.unit.width, count)))
        return interleave(runs)


class _PackA(_Packer):
    def __init__(self, module: Module, design: Design) -> None:
        super().__init__(module, design, "pack_a")
        f, unit, self.source = self.f, self.unit, design.a
        whole_ks, done_lines = self.ks - self.ks % self.square, f.index(0)
        first_unfinished_line = f.index(0)
        if self.source.order == "lines":
            done_lines = self.lines - self.lines % unit.width
            for k in f.range(0, whole_ks, self.square):
                for line in f.range(0, done_lines, unit.width):
                    words = [self.across_lines(line, k + word * unit.depth) for word in range(unit.width)]
                    for ahead in range(self.square, 2 * self.square):
                        self.at(line, k + ahead).prefetch()
                    self.put(line, k, transpose(words))
            if self.has_masks:
                first_unfinished_line = self.finish_squares(done_lines, whole_ks)
            elif design.k_step == 1:  # nothing reads past K, so a last square may repeat its last word
                ks = [(self.ks - 1).at_most(whole_ks + word) for word in range(unit.width)]
                for line in f.range(0, (whole_ks < self.ks).where(done_lines, 0), unit.width):
                    self.put(line, whole_ks, transpose([self.across_lines(line, k) for k in ks]))
                first_unfinished_line = done_lines
        done_ks = f.index(0)
        if self.source.order == "k":
            run = max(self.square, _BYTES_AT_ONCE // max(self.source.dtype.size, unit.a.size))
            done_ks = self.ks - self.ks % run
            for k in f.range(0, done_ks, run):
                for line in f.range(self.lines):
                    for start in range(0, run, self.square):
                        self.put(line, k + start, [self.along_k(line, k + start)])
        for line in f.range(first_unfinished_line, self.lines):
            for k in f.range((line < done_lines).where(whole_ks, done_ks), whole_ks, self.square):
                self.put(line, k, [self.along_k(line, k)])
            for k in f.range(whole_ks, self.padded_ks, self.square):
                self.put(line, k, [self.along_k(line, k, self.ks - k)])

    def finish_squares(self, done_lines: Value, done_ks: Value) -> Value:
        """Transposes the partial squares of a column-major `a`. Returns how many lines are then done."""
        f, unit = self.f, self.unit
        lines = (self.lines - done_lines > _FEW_LINES).where(self.lines, done_lines)
        for line in f.range(0, lines, unit.width):
            for k in f.range((line < done_lines).where(done_ks, 0), self.padded_ks, self.square):
                starts = (k + word * unit.depth for word in range(unit.width))
                self.put(line, k, transpose([self.across_lines(line, at, at_edge=True) for at in starts]))
        return lines

    def convert(self, stored: Value) -> Value:
        converted = restore(stored, self.source.dtype, self.unit.a, self.isa)
        return converted ^ 0x80 if self.unit.flips else converted

    def put(self, line: Value, k: Value, rows: Sequence[Value]) -> None:
        unit, start = self.unit, self.target + line * self.target_stride
        for row in rows:
            if unit.arrangements == 1:
                (start + k * unit.a.size).store(row)
            else:  # a row of an AMX tile for each arrangement
                first = start + (k - k % AMX_WORDS) * unit.packed_a_size + k % AMX_WORDS * 4
                for index, words in enumerate(pieces.arrangements_of_a(row)):
                    (first + index * 4 * AMX_WORDS).store(words)
            start += self.target_stride


class _PackB(_Packer):
    def __init__(self, module: Module, design: Design) -> None:
        super().__init__(module, design, "pack_b")
        self.source = design.b
        if self.source.order == "panels":
            self.from_panels()
        elif self.source.order == "k":
            self.from_columns()
        else:
            self.from_rows()

    def from_columns(self) -> None:
        """Transposes squares of words. Columns past the last repeat it, and nothing stores their sums."""
        f, unit = self.f, self.unit
        whole_words = self.ks - self.ks % unit.depth
        in_squares = (whole_words < self.square).where(0, whole_words)
        for line in f.range(0, self.lines, unit.width):
            lines = [(self.lines - 1).at_most(line + index) for index in range(unit.width)]
            for start in f.range(0, in_squares, self.square):
                k = start.at_most(in_squares - self.square)  # the last square may overlap the one before
                self.prefetch(self.at(line + unit.width, k), self.line_stride, unit.width)
                self.put(line, k, transpose([self.along_k(each, k) for each in lines]))
            if self.has_masks:
                for k in f.range(in_squares, self.padded_ks, self.square):
                    words = transpose([self.along_k(each, k, self.ks - k) for each in lines])
                    self.put(line, k, words, self.padded_ks)
                continue
            for k in f.range(in_squares, self.ks, unit.depth):
                self.put(line, k, [self.gathered_word(lines, k)])
            if self.design.k_step > unit.depth:
                for k in f.range(self.ks.rounded_up(unit.depth), self.padded_ks, unit.depth):
                    self.put(line, k, [f.constant(unit.b_type, 0)])

    def gathered_word(self, lines: Sequence[Value], k: Value) -> Value:
        """One word of each line. Its first element exists, and those past K are 0."""
        runs = []
        for depth in range(self.unit.depth):
            position = (self.ks - 1).at_most(k + depth) if depth else k
            run = self.convert(gather(self.source.dtype, [self.at(line, position) for line in lines]))
            runs.append((k + depth < self.ks).where(run, 0) if depth else run)
        return interleave(runs)

    def from_rows(self) -> None:
        f, unit = self.f, self.unit
        ks_at_once = max(unit.depth, _ROWS_AT_ONCE)
        whole_ks, whole_lines = self.ks - self.ks % ks_at_once, self.lines - self.lines % unit.width
        for k in f.range(0, whole_ks, ks_at_once):
            for line in f.range(0, whole_lines, unit.width):
                self.prefetch(self.at(line, k + 2 * ks_at_once), self.k_stride, ks_at_once)
                words = [self.across_lines(line, k + step) for step in range(0, ks_at_once, unit.depth)]
                self.put(line, k, words)
        for line in f.range(0, self.lines, unit.width):
            for k in f.range((line < whole_lines).where(whole_ks, 0), self.padded_ks, unit.depth):
                self.put(line, k, [self.across_lines(line, k, at_edge=True)])

    def prefetch(self, first: Value, stride: Value, count: int) -> None:
        if not self.design.streams:  # then the micro-kernel has fetched the block already
            for index in range(count):
                (first + stride * index).prefetch(2)

    def from_panels(self) -> None:
        for line in self.f.range(0, self.lines, self.unit.width):
            for k in self.f.range(0, self.padded_ks, self.source.depth):
                self.put(line, k, read_panel(self.design, self.at(line, k)))

    def convert(self, stored: Value) -> Value:
        return restore(stored, self.source.dtype, self.unit.b, self.isa)

    def put(self, line: Value, k: Value, words: Sequence[Value], end: Value | None = None) -> None:
        """Words from `end` on, along K, are left out."""
        nr, unit = self.design.nr, self.unit
        tile = self.target + line // nr * self.target_stride + line % nr * unit.word_bytes
        for index, word in enumerate(words):
            address = tile + k * (nr * unit.b.size) + index * nr * unit.word_bytes
            with contextlib.nullcontext() if end is None else self.f.when(k + index * unit.depth < end):
                address.store(pieces.of_b(word) if unit.arrangements > 1 else word)


def packer_of_a(module: Module, design: Design) -> Function:
    return _PackA(module, design).f


def packer_of_b(module: Module, design: Design) -> Function:
    return _PackB(module, design).f
