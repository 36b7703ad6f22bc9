"""Code that reads quantised weights: their codes, and each block's planes folded into a scale and an offset.

So `level * scale + offset` is a weight, in any format. Most kernels give each lane of a vector a column, so
that a block's scales are a vector too. They transpose the codes while those are still narrow.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...._core.blocks import PANEL, PLANES, SUPER_BLOCK, Blocks, panel_word
from ...._core.dtypes import UINT8
from ...._runtime.ir import F32, I32, I64, POINTER, U8, U32, Function, Module, Value
from ..isa import Isa
from . import instructions
from .convert import E4M3_SHORTFALL, decode, decode_small_e4m3, storage
from .shuffles import transpose

BLOCK_PLANES = PLANES[:3]  # those with a number for each block, which come first


class Levels(NamedTuple):
    """How a kernel holds the number that a code stands for: as `number * factor + bias`."""

    factor: float = 1.0
    bias: int = 0


class Columns(NamedTuple):
    """A table in memory, which has for each column of a strip where it starts in each section.

    In panels, only the first column of each vector has an entry.
    """

    table: Value
    encoding: Blocks

    @staticmethod
    def room(f: Function, encoding: Blocks, count: int) -> Columns:
        return Columns(f.stack(8 * count * len(encoding.names)), encoding)

    def fill(
        self,
        isa: Isa,
        count: int,
        starts: Sequence[Value],
        strides: Sequence[Value],
        first: Value,
        last: Value,
    ) -> None:
        """With `count` columns of a matrix, from `first`. Those past `last` repeat it, or its vector."""
        encoding, step = self.encoding, isa.vector_bytes // 4 if self.encoding.is_in_panels else 1
        types = [("codes", encoding.code_type), *encoding.planes]
        for index in self.table.function.range(0, count, step):
            column = (first + index).at_most(last) & -step
            within = column % (PANEL if encoding.is_in_panels else 1)
            for section, (start, stride, named) in enumerate(zip(starts, strides, types, strict=True)):
                address = start + (column - within) * stride + within * panel_word(*named).size
                (self.after(index).table + 8 * section).store(address)

    def after(self, count: Value | int) -> Columns:
        return self._replace(table=self.table + count * (8 * len(self.encoding.names)))

    def start(self, section: int = 0) -> Value:
        """Where the first column starts in a section. Section 0 is the codes."""
        return (self.table + 8 * section).load(POINTER)

    def planes(self) -> list[Value]:
        return [self.start(section) for section in range(1, len(self.encoding.names))]

    def words(self, lanes: int, byte: Value) -> list[Value]:
        """Reads a vector of codes of each of `lanes` columns. Result i has word i of every column."""
        vectors = [self.source(byte, index).load(U32[lanes]) for index in range(lanes)]
        return vectors if self.encoding.is_in_panels else transpose(vectors)

    def source(self, byte: Value, index: int) -> Value:
        """The address of one of the vectors that `words` reads."""
        if self.encoding.is_in_panels:
            return self.start() + (byte + 4 * index) * PANEL
        return self.after(index).start() + byte


def has_offsets(encoding: Blocks) -> bool:
    """Whether a block's offset is anything but a fixed, small multiple of its scale."""
    is_whole = encoding.zero % 1 == 0 and abs(encoding.zero) < 256
    return not is_whole or bool({"zeros", "minimums"} & set(encoding.names))


def without_size(encoding: Blocks) -> Blocks:
    """The encoding without its block size, so that kernels for all sizes share their code."""
    return encoding if encoding.has_super_blocks else encoding._replace(size=0)


def folded(
    isa: Isa, encoding: Blocks, planes: Sequence[Value], block: Value, levels: Levels
) -> tuple[Value, Value]:
    """The scales and offsets of a vector of one column's blocks. `block` is a multiple of its lanes.

    In panels, they are those of one block of a vector of columns.
    """
    f, lanes = block.function, isa.vector_bytes // 4
    one, nothing = (f.constant(F32[lanes], x) for x in (1, 0))
    numbers = {"zeros": one * encoding.zero}
    for (name, dtype), start in zip(encoding.planes, planes, strict=True):
        first, order = start + block * dtype.size, list(range(lanes))
        if encoding.is_in_panels:
            sharing = SUPER_BLOCK // encoding.size if "super" in name else 1
            first = start + block // sharing * (PANEL * dtype.size * (name != "row_scales"))
        elif name == "row_scales":
            first, order = start, [0] * lanes
        elif "super" in name:
            sharing = SUPER_BLOCK // encoding.size
            first, order = start + block // sharing * dtype.size, [lane // sharing for lane in order]
        numbers[name] = decode(first.load(storage(dtype, lanes)), dtype, isa).to(F32).shuffle(order)
    scale = numbers["scales"] * numbers.get("super_scales", one)
    zero = numbers["zeros"] + levels.bias / levels.factor if levels.bias else numbers["zeros"]
    offset = numbers.get("minimums", nothing) * numbers.get("super_minimums", one)
    if "zeros" in encoding.names or encoding.zero or levels.bias:
        offset -= scale * zero
    of_row = numbers.get("row_scales", one)
    return scale * of_row * (1 / levels.factor), offset * of_row


def write_folding(module: Module, isa: Isa, encoding: Blocks, levels: Levels, width: int) -> Function:
    """Writes `fold(columns, block, count, target)`, for a vector of blocks of each of `width` columns.

    For each block, `target` gets `width` scales, and then as many offsets if the format has any. Blocks from
    `count` on are not the column's own, and get zeros.
    """
    f, lanes = module.function("fold", POINTER, I64, I64, POINTER), isa.vector_bytes // 4
    table, block, count, target = f.arguments
    columns, kinds, size = Columns(table, encoding), 1 + has_offsets(encoding), isa.vector_bytes
    if encoding.is_in_panels:
        _fold_panels(f, isa, encoding, levels, width)
        return f
    lines = f.stack(kinds * lanes * size)
    exists = f.vector(I32, range(lanes)) < (count - block).at_most(lanes).to(I32)
    # The same blocks of the next strip are fetched meanwhile.
    ahead = [
        (second.view(I64) - first.view(I64)) * width + block * dtype.size
        for (name, dtype), first, second in zip(
            encoding.planes, columns.planes(), columns.after(1).planes(), strict=True
        )
        if name in BLOCK_PLANES
    ]
    for first in f.range(0, width, lanes):
        for j in f.range(lanes):
            planes = columns.after(first + j).planes()
            for start, distance in zip(planes, ahead, strict=False):
                (start + distance).prefetch(2)
            for kind, numbers in enumerate(folded(isa, encoding, planes, block, levels)[:kinds]):
                (lines + (j + kind * lanes) * size).store(exists.where(numbers, 0))
        for kind in range(kinds):
            square = [(lines + (j + kind * lanes) * size).load(F32[lanes]) for j in range(lanes)]
            for index, numbers in enumerate(transpose(square)):
                (target + (first + (index * kinds + kind) * width) * 4).store(numbers)
    return f


def _fold_panels(f: Function, isa: Isa, encoding: Blocks, levels: Levels, width: int) -> None:
    """The body of `fold`, where a block's numbers are a vector already."""
    table, block, count, target = f.arguments
    kinds, lanes = 1 + has_offsets(encoding), isa.vector_bytes // 4
    for first in f.range(0, width, lanes):
        planes = Columns(table, encoding).after(first).planes()
        for index in f.range(lanes):
            for start, (name, dtype) in zip(planes, encoding.planes, strict=True):
                if name in BLOCK_PLANES:  # the same block of the next strip
                    (start + ((block + index) * PANEL + count * max(width, PANEL)) * dtype.size).prefetch(2)
            for kind, numbers in enumerate(folded(isa, encoding, planes, block + index, levels)[:kinds]):
                place = target + (first + (index * kinds + kind) * width) * 4
                place.store((block + index < count).where(numbers, 0))


def can_decode(isa: Isa, encoding: Blocks) -> bool:
    """Whether `numbers_of` works on this processor."""
    return not encoding.table or isa.vector_bytes > 16 or isa.architecture == "aarch64"


def float_levels(encoding: Blocks) -> Levels:
    """The levels in which `numbers_of` gives codes."""
    return Levels() if encoding.code_type is UINT8 else Levels(1 / E4M3_SHORTFALL)


def numbers_of(isa: Isa, encoding: Blocks, words: Value) -> Value:
    """The level of the code in the lowest bits of each 32-bit lane, in float32."""
    if encoding.code_type is not UINT8:
        return decode_small_e4m3(words.to(U8), isa)
    if encoding.table or (encoding.bits == 4 and words.lanes == 16):
        return instructions.look_up(words.function.vector(F32, encoding.table or range(16)), words)
    return (words & (1 << encoding.bits) - 1).view(I32).to(F32)
