"""The running state of argmax, argmin and topk, and the step that merges candidates into it.

Candidates have one total order, so it cannot matter in which order they are merged: NaN comes first, then
the better value, and then the lower index.
"""

from __future__ import annotations

from typing import NamedTuple

from .dtypes import INT64, DType
from .problem import Device
from .reducers import Reducer
from .view import View

NO_INDEX = 2**63 - 1  # with the worst value, it marks an empty place, which any candidate beats


class State(NamedTuple):
    """A record for each result, of the k best candidates so far, with the best first."""

    values: View  # (*results, k)
    indices: View  # (*results, k), int64
    seen: View  # (*results, 1), int64: how many positions the earlier bands held

    @staticmethod
    def words(dtype: DType, k: int) -> int:
        """The size of a record, in int64s."""
        return -(-k * dtype.size // 8) + k + 1

    @staticmethod
    def at(first: View, k: int) -> State:
        """`first` has the first value of each record, and stride 0 along the reduced axis."""
        results = [(size if stride else 1, stride) for size, stride in first.axes]
        last_word = first.offset + 8 * (State.words(first.dtype, k) - 1)
        return State(
            first.with_axes([*results, (k, first.dtype.size)]),
            first._replace(dtype=INT64, offset=last_word - 8 * k).with_axes([*results, (k, 8)]),
            first._replace(dtype=INT64, offset=last_word).with_axes([*results, (1, 0)]),
        )


class Merge(NamedTuple):
    """Each record takes in its candidates, whose indices are `seen` plus their positions."""

    device: Device
    reducer: Reducer
    state: State
    values: View  # (*results, candidates), and contiguous along the last axis, as `positions` is
    positions: View | None  # integers, negative for an empty place; None counts from 0
    length: int  # which is then added to `seen`

    @property
    def views(self) -> tuple[View, ...]:
        """Where there are no positions the values stand in for them, unread."""
        return self.values, self.positions or self.values, *self.state
