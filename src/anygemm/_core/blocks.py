"""The layout of a quantised matrix."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from .dtypes import INT32, DType
from .sizes import round_up
from .view import View

# A weight is row_scales * (super_scales * scales * (table[code] - zeros) + super_minimums * minimums).
PLANES = ("scales", "zeros", "minimums", "super_scales", "super_minimums", "row_scales")
SUPER_BLOCK = 256  # weights that share a number of the two `super` planes
# For each place in a row, its index along K; and for each index along K, its place.
ORDERS = ("indices", "places")
SECTION_PADDING = 512  # bytes that a kernel may read past the end of a section
_ALIGNMENT = 128


class Section(NamedTuple):
    """A dense array within the matrix's memory."""

    name: str
    dtype: DType
    shape: tuple[int, ...]  # (..., N, numbers in a row), with 1 for N in an order
    offset: int

    @property
    def end(self) -> int:
        return self.offset + prod(self.shape) * self.dtype.size


class Blocks(NamedTuple):
    """A (..., K, N) matrix as N rows of codes, and planes of the numbers that the codes of a block share.

    Codes of 4 bits go in pairs of blocks: the first block is in the low halves of the bytes, and the second
    in the high halves. Rows are padded to a multiple of `period`, with copies of their last scale.

    A factor has a view of each section, in order. They point at the starts of rows, with no stride along K.
    """

    code_type: DType
    bits: int
    size: int  # of a block
    planes: tuple[tuple[str, DType], ...]
    zero: float  # where there is no plane of zeros
    table: tuple[float, ...] | None
    is_permuted: bool
    is_transposed: bool = False  # the factor is (..., N, K), as it is in a gradient

    @property
    def names(self) -> list[str]:
        """Of the sections."""
        return ["codes", *(name for name, _ in self.planes), *ORDERS * self.is_permuted]

    @property
    def codes_in_a_byte(self) -> int:
        return 8 // self.bits

    @property
    def has_loose_columns(self) -> bool:
        """Whether a slice of the views is a slice of the matrix's columns."""
        return not self.is_transposed

    @property
    def has_super_blocks(self) -> bool:
        return any("super" in name for name, _ in self.planes)

    @property
    def period(self) -> int:
        return SUPER_BLOCK if self.has_super_blocks else self.size * self.codes_in_a_byte

    def padded_k(self, k: int) -> int:
        return round_up(k, self.period)

    def sections(self, shape: Sequence[int]) -> list[Section]:
        """Of a matrix of this shape, before any transposition."""
        *batch, k, n = shape
        padded = self.padded_k(k)
        arrays = [("codes", self.code_type, (n, padded // self.codes_in_a_byte))]
        for name, dtype in self.planes:
            count = 1 if name == "row_scales" else padded // (SUPER_BLOCK if "super" in name else self.size)
            arrays.append((name, dtype, (n, count)))
        arrays += [(name, INT32, (1, k)) for name in ORDERS * self.is_permuted]
        sections, offset = [], 0
        for name, dtype, matrix in arrays:
            sections.append(Section(name, dtype, (*batch, *matrix), offset))
            offset = round_up(sections[-1].end, _ALIGNMENT)
        return sections

    def views(self, memory: View) -> list[View]:
        """Of the sections, from a view that has the factor's shape and starts where the memory does."""
        if self.is_transposed:
            return [view.transposed() for view in self.transposed().views(memory.transposed())]
        *batch, k, n = memory.shape
        views = []
        for _, dtype, (*_, rows, count), offset in self.sections(memory.shape):
            pitch = count * dtype.size
            axes = [*((size, rows * pitch) for size in batch), (k, 0), (n, pitch * (rows > 1))]
            views.append(memory._replace(dtype=dtype, offset=offset).with_axes(axes))
        return views

    def transposed(self) -> Blocks:
        return self._replace(is_transposed=not self.is_transposed)
