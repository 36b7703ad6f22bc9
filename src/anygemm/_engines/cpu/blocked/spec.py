"""What a blocked kernel is compiled for, and the sizes that it is given at run time."""

from __future__ import annotations

from typing import Generic, Literal, NamedTuple, TypeVar

from ...._core.blocks import Blocks
from ...._core.dtypes import DType
from ...._core.view import View
from ..codegen.units import Unit
from ..isa import Isa

T = TypeVar("T")

FEW = 64  # with no more rows or columns than this, reading the other operand takes much of the time

# How the micro-kernel reads b: packed into workspace, where it lies in rows, or in the panels of `pack(b)`.
Feed = Literal["packed", "rows", "panels"]


class StoredFactor(NamedTuple):
    """An operand as it lies in memory. Its lines are the rows of `a`, or the columns of `b`."""

    dtype: DType
    order: Literal["k", "lines", "strided", "panels"]  # which way is contiguous
    depth: int = 1  # of panels
    blocks: Blocks | None = None  # if it is quantised; `dtype` is then what its weights may be rounded to

    @staticmethod
    def of(view: View, k_axis: int) -> StoredFactor:
        orders: list[tuple[Literal["k", "lines"], int]] = [("k", k_axis), ("lines", -3 - k_axis)]
        # Where both are, the last axis wins: packing then transposes nothing.
        for order, axis in sorted(orders, key=lambda entry: -entry[1]):
            if view.is_contiguous_along(axis):
                return StoredFactor(view.dtype, order)
        return StoredFactor(view.dtype, "strided")

    @property
    def bits(self) -> int:
        """Of an element."""
        return self.blocks.bits if self.blocks else 8 * self.dtype.size


class RegisterTile(NamedTuple):
    """The sums that stay in registers: MR rows of NR / width vectors."""

    rows: int
    vectors: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.vectors}"


class Design(NamedTuple):
    isa: Isa
    unit: Unit
    a: StoredFactor
    b: StoredFactor
    feed: Feed
    tile: RegisterTile
    edge_vectors: int = 1  # the width of the tiles that cover the last columns
    takes_a_by_columns: bool = False  # whether the micro-kernel can read a column-major `a` where it lies
    streams: bool = False  # whether there are so few rows that fetching b takes much of the time
    prefetches_along: bool = False  # whether b is read once, where it lies, in long streams
    prefetches_packed: bool = False  # whether packed b is prefetched from the L2 cache
    walk: Literal["a", "b"] = "b"  # what the cursor fetches: a's next strip, or b's next block
    walk_prefetches: int = 0  # the cursor's, in each turn of the innermost loop
    a_prefetches: int = (
        0  # rows of a's next strip for each tile, where there are tiles enough to do without it
    )
    skips_upper: bool = False  # whether it leaves out the vectors of sums that lie above the diagonal
    masks_edge: bool = False  # the last vector of a row of b may be partial

    @property
    def nr(self) -> int:
        return self.tile.vectors * self.unit.width

    @property
    def spreads(self) -> bool:
        """Whether each block of K takes rows of b that lie far apart: see `Sizes.k_spacing`."""
        return self.prefetches_along and self.feed == "rows"

    @property
    def heights(self) -> tuple[int, ...]:
        """The numbers of rows that have a micro-kernel, from MR down."""
        mr = self.tile.rows
        if self.unit.name == "amx":
            return mr, mr // 2
        return {8: (8, 4, 2), 6: (6, 4, 2), 4: (4, 2, 1), 3: (3, 2, 1), 2: (2, 1)}.get(mr, (mr,))

    @property
    def lent_rows(self) -> int:
        """A last strip with at most this many rows is slow, so it borrows this many from the one before."""
        return 2 if self.tile.rows == 6 else 0

    @property
    def k_step(self) -> int:
        """The micro-kernel takes K in multiples of this."""
        return max(self.unit.k_multiple, self.b.depth)

    @property
    def k_turn(self) -> int:
        """How much of K one turn of the unrolled innermost loop takes."""
        return max(self.k_step, 4 * self.unit.depth)


class Sizes(NamedTuple, Generic[T]):
    """Offsets and strides count bytes. Offsets are into the workspace, which starts with packed b."""

    k: T
    kc: T
    # Block i < k_spacing of K takes elements i, i + k_spacing, and so on. Each of its rows of b is then
    # followed by the next block's, and memory is read in KC long streams, which the hardware prefetches best.
    k_spacing: T
    rows_ahead: T  # from a row of b to the one that is prefetched as it ends
    b_tile_stride: T  # from one NR columns of packed b to the next
    next_b: T  # from a block's corner of b to that of the block that its thread takes next; 0 if unknown
    packs_a: T
    a_misalignment: T  # a strip whose address has any of these bits is packed in any case
    a_rows: T  # how many rows of a are packed at a time
    a_offset: T
    a_stride: T
    sums_offset: T
    sums_stride: T
    sums_part_stride: T
    keeps_sums: T  # 1 if every row of the block has its own sums; 0 if each strip reuses the same
    corrections_offset: T
    stores_directly: T  # whether whole tiles go from the registers to the output, with no epilogue
