"""The layout of a quantised matrix."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from .dtypes import INT32, UINT32, DType
from .sizes import ceil_div, round_up
from .view import View

# A weight is row_scales * (super_scales * scales * (table[code] - zeros) + super_minimums * minimums).
PLANES = ("scales", "zeros", "minimums", "super_scales", "super_minimums", "row_scales")
SUPER_BLOCK = 256  # weights that share a number of the two `super` planes
# For each place in a row, its index along K; and for each index along K, its place.
ORDERS = ("indices", "places")
PANEL = 16  # columns that may be interleaved for a CPU
SLICE = 16  # terms that a tensor core takes at once
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)  # a table
SECTION_PADDING = 512  # bytes that a kernel may read past the end of a section
_ALIGNMENT = 128


def panel_word(section: str, dtype: DType) -> DType:
    """What a column of a panel holds of this section, before the next column has its turn."""
    return UINT32 if section == "codes" else dtype


class Section(NamedTuple):
    """A dense array within the matrix's memory."""

    name: str
    dtype: DType
    shape: tuple[int, ...]  # (..., N, numbers in a row), with 1 for N in an order; but see Blocks
    offset: int

    @property
    def end(self) -> int:
        return self.offset + prod(self.shape) * self.dtype.size


class Blocks(NamedTuple):
    """A (..., K, N) matrix as N rows of codes, and planes of the numbers that the codes of a block share.

    Rows are padded to a multiple of `period`, with copies of their last scale. There are three arrangements.

    In the plain one, codes of 4 bits go in pairs of blocks: the first block is in the low halves of the
    bytes, and the second in the high halves. A plane is (N, blocks).

    In panels, each `PANEL` rows of the plain one are interleaved, a `panel_word` at a time. So a CPU loads
    vectors with a column in each lane, from one long stream. Its views are the plain one's, and only hold
    at the start of a panel.

    For NVIDIA's tensor cores, each 4 bytes are what one thread of a quad multiplies. In each `SLICE` of a
    row, code 8h + 2q + j lies in byte 4q + 2j + h. Codes of 4 bits go in pairs of slices, as blocks do
    above. A plane is (blocks, `plane_width`), so that neighbouring columns' numbers load together.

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
    plane_width: int = 0  # N and its padding, if it is arranged for tensor cores
    is_in_panels: bool = False

    @property
    def is_for_tensor_cores(self) -> bool:
        return self.plane_width > 0

    @property
    def names(self) -> list[str]:
        """The names of the sections, in order."""
        return ["codes", *(name for name, _ in self.planes), *ORDERS * self.is_permuted]

    @property
    def codes_in_a_byte(self) -> int:
        return 8 // self.bits

    @property
    def has_loose_columns(self) -> bool:
        """Whether a slice of the views is a slice of the matrix's columns."""
        return not (self.is_transposed or self.is_in_panels)

    @property
    def has_super_blocks(self) -> bool:
        return any("super" in name for name, _ in self.planes)

    @property
    def period(self) -> int:
        return SUPER_BLOCK if self.has_super_blocks else self.paired_run * self.codes_in_a_byte

    @property
    def paired_run(self) -> int:
        """How many codes of 4 bits lie in the low halves of bytes, before as many in their high halves."""
        return SLICE if self.is_for_tensor_cores else self.size

    def span(self, plane: str, k: int) -> int:
        """How many weights of a row share a number of this plane."""
        if plane == "row_scales":
            return max(self.padded_k(k), 1)
        return SUPER_BLOCK if "super" in plane else self.size

    def numbers_in_a_row(self, plane: str, k: int) -> int:
        return 1 if plane == "row_scales" else ceil_div(self.padded_k(k), self.span(plane, k))

    def padded_k(self, k: int) -> int:
        return round_up(k, self.period)

    def sections(self, shape: Sequence[int]) -> list[Section]:
        """The sections of a matrix of this shape, before any transposition."""
        *batch, k, n = shape
        padded = self.padded_k(k)
        arrays = [("codes", self.code_type, (n, padded // self.codes_in_a_byte))]
        for name, dtype in self.planes:
            count = self.numbers_in_a_row(name, k)
            arrays.append(
                (name, dtype, (count, self.plane_width) if self.is_for_tensor_cores else (n, count))
            )
        arrays += [(name, INT32, (1, k)) for name in ORDERS * self.is_permuted]
        sections, offset = [], 0
        for name, dtype, matrix in arrays:
            sections.append(Section(name, dtype, (*batch, *matrix), offset))
            offset = round_up(sections[-1].end, _ALIGNMENT)
        return sections

    def views(self, memory: View) -> list[View]:
        """A view of each section, given one that has the factor's shape and starts where the memory does."""
        if self.is_transposed:
            return [view.transposed() for view in self.transposed().views(memory.transposed())]
        *batch, k, n = memory.shape
        views = []
        for name, dtype, (*_, rows, count), offset in self.sections(memory.shape):
            pitch = count * dtype.size
            across = dtype.size if self.is_for_tensor_cores and name in PLANES else pitch * (rows > 1)
            axes = [*((size, rows * pitch) for size in batch), (k, 0), (n, across)]
            views.append(memory._replace(dtype=dtype, offset=offset).with_axes(axes))
        return views

    def transposed(self) -> Blocks:
        return self._replace(is_transposed=not self.is_transposed)
