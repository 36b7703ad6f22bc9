"""Code that fetches an operand's next block from memory while the micro-kernel works on this one.

A burst of prefetches would stall like the loads that it replaces, so a cursor walks over the block a few
bytes at each turn of the innermost loop. It lives in memory between calls of the micro-kernel.
"""

from __future__ import annotations

from ..._runtime.ir import I64, POINTER, Function, Value, Variable

LINE = 64
_SLACK = LINE // 2  # a run may start anywhere in a line
_RUN, _OFFSET, _RUN_BYTES, _RUN_STRIDE, _PACE, _SIZE = range(0, 48, 8)


def allocate(f: Function) -> Value:
    return f.stack(_SIZE)


def aim(cursor: Value, first: Value, run_bytes: Value, run_stride: Value) -> None:
    """Put the cursor, at rest, on the start of a block that is made of contiguous runs."""
    zero = cursor.function.index(0)
    fields = {
        _RUN: first,
        _OFFSET: zero,
        _RUN_BYTES: run_bytes + _SLACK,
        _RUN_STRIDE: run_stride,
        _PACE: zero,
    }
    for field, value in fields.items():
        (cursor + field).store(value)


def pace(runs: Value, run_bytes: Value, prefetches: Value) -> Value:
    """The bytes from one prefetch to the next, if so many are to cover a block."""
    return (runs * (run_bytes + _SLACK) + prefetches) // (prefetches + 1)


def set_pace(cursor: Value, bytes_per_prefetch: Value) -> None:
    (cursor + _PACE).store(bytes_per_prefetch.at_most(LINE))


class Walk:
    """The cursor, in registers."""

    def __init__(self, cursor: Value) -> None:
        self.cursor = cursor
        self.run, self.offset = (
            Variable((cursor + _RUN).load(POINTER)),
            Variable((cursor + _OFFSET).load(I64)),
        )
        self.run_bytes, self.stride, self.pace = (
            (cursor + field).load(I64) for field in (_RUN_BYTES, _RUN_STRIDE, _PACE)
        )

    def turn(self, prefetches: int) -> None:
        if not prefetches:
            return
        offset = self.offset.value
        for _ in range(prefetches):
            (self.run.value + offset).prefetch(2)
            offset += self.pace
        ends = offset >= self.run_bytes
        self.offset.value = ends.where(0, offset)
        self.run.value += ends.where(self.stride, 0)

    def save(self) -> None:
        (self.cursor + _RUN).store(self.run.value)
        (self.cursor + _OFFSET).store(self.offset.value)
