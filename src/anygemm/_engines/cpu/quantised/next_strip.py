"""Code that fetches the codes of the next strip while this one is multiplied.

A kernel reads many columns side by side, which the hardware prefetches badly. So a cursor goes through the
next strip in the order of its memory, as a few long streams.
"""

from __future__ import annotations

from typing import NamedTuple

from ...._core.sizes import ceil_div
from ...._runtime.ir import I64, POINTER, Value
from ..kernel import LINE
from .columns import Strip

STREAMS = 2
_COLUMN, _OFFSET, _PACE, _COLUMN_BYTES, _STRIDE, CURSOR_BYTES = range(0, 48, 8)


class NextStrip(NamedTuple):
    cursor: Value  # in memory
    width: int  # of a strip, in columns

    def aim(self, strip: Strip, column_bytes: Value, passes: Value) -> None:
        """The cursor is to reach the end in that many passes over this strip."""
        first, zero = strip.columns.start() + strip.codes_stride * self.width, self.cursor.function.index(0)
        pace = (passes + (256 * self.width // STREAMS - 1)) // passes  # for each 256 bytes of a column
        for index, field in enumerate((first, zero, pace, column_bytes, strip.codes_stride)):
            (self.cursor + 8 * index).store(field)

    def advance(self, read_bytes: int) -> None:
        """Goes with reading so many bytes of each of this strip's columns."""
        column = (self.cursor + _COLUMN).load(POINTER)
        offset, pace, column_bytes, stride = (
            (self.cursor + field).load(I64) for field in (_OFFSET, _PACE, _COLUMN_BYTES, _STRIDE)
        )
        share = self.width // STREAMS
        for line in range(ceil_div(share * read_bytes, LINE)):
            for stream in range(STREAMS):
                (column + offset + stride * (stream * share) + line * LINE).prefetch(2)
        offset += pace * read_bytes + 255 >> 8
        ends = offset >= column_bytes
        (self.cursor + _OFFSET).store(ends.where(offset - column_bytes, offset))
        (self.cursor + _COLUMN).store(column + ends.where(stride, 0))
