"""Code that fetches an operand's next block from memory while the micro-kernel works on this one.

A burst of prefetches would stall like the loads that it replaces, so a cursor walks over the block a few
bytes at each turn of the innermost loop. It lives in memory between calls of the micro-kernel.
"""

from __future__ import annotations

from ...._runtime.ir import I64, POINTER, Value, Variable
from ..codegen.terms import Terms
from ..grid import Block
from ..kernel import LINE
from .spec import Design

_RUN, _OFFSET, _RUN_BYTES, _RUN_STRIDE, _PACE, _SIZE = range(0, 48, 8)
_SLACK = LINE // 2  # a run may start anywhere in a line
_STRIPS = 16  # the next block of b is fetched during the last so many strips


class Lookahead:
    """Writes the loop nest's part of prefetching: it aims a cursor at the next block and sets its pace."""

    def __init__(self, design: Design, terms: Terms) -> None:
        self.design, self.terms, self.cursor = design, terms, terms.f.stack(_SIZE)
        self._pace = terms.f.index(0)
        self._aim(terms.a.first, self._pace, self._pace)

    def begin_pass(self, block: Block, ks: Value, next_b: Value, has_next: Value) -> None:
        """`next_b` is the corner of a block of b like this one."""
        design, terms, mr = self.design, self.terms, self.design.tile.rows
        if not design.walk_prefetches:
            return
        prefetches = (block.columns // design.nr).at_least(1) * (ks // design.k_turn) * design.walk_prefetches
        if design.walk == "a":
            self._pace = _pace(terms.f.index(mr), ks * design.a.dtype.size, prefetches)
            return
        size = design.b.dtype.size
        if design.b.order in ("k", "panels"):
            lines = design.unit.width if design.b.order == "panels" else 1
            runs, run_bytes = block.columns // lines, ks * (lines * design.b.bits) // 8
            stride = terms.b_column_stride * lines
        else:
            runs, run_bytes, stride = ks, block.columns * size, terms.b_k_stride
        is_dense = stride.equals(run_bytes)  # then as one run, since the cursor starts only one run a turn
        runs, run_bytes = is_dense.where(1, runs), is_dense.where(runs * run_bytes, run_bytes)
        self._aim(next_b, run_bytes, is_dense.where(run_bytes, stride))
        strips = ((block.rows + (mr - 1)) // mr).at_most(_STRIPS)
        self._pace = has_next.where(_pace(runs, run_bytes, strips * prefetches), 0)

    def begin_strip(self, ks: Value, next_a: Value, rows_left: Value) -> None:
        design = self.design
        if design.walk == "a":
            self._aim(next_a, ks * design.a.dtype.size, self.terms.a_row_stride)
            (self.cursor + _PACE).store(self._pace)
        elif design.walk_prefetches:
            (self.cursor + _PACE).store((rows_left <= _STRIPS * design.tile.rows).where(self._pace, 0))

    def _aim(self, first: Value, run_bytes: Value, run_stride: Value) -> None:
        """Points the cursor at a block. It does not move until a strip begins."""
        zero = first.function.index(0)
        fields = first, zero, run_bytes + _SLACK, run_stride, zero
        for field, value in zip((_RUN, _OFFSET, _RUN_BYTES, _RUN_STRIDE, _PACE), fields, strict=True):
            (self.cursor + field).store(value)


def _pace(runs: Value, run_bytes: Value, prefetches: Value) -> Value:
    """The bytes from one prefetch to the next, if so many are to cover a block."""
    return ((runs * (run_bytes + _SLACK) + prefetches) // (prefetches + 1)).at_most(LINE)


class Walk:
    """Writes the micro-kernel's part of prefetching: it keeps the cursor in registers and advances it."""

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
