"""Groups on the CPU, where the ends can be read as the call runs: each group is a product of its own."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ..._core.problem import Axes, Problem
from ..._core.protocols import Launch, Resizer
from ..._core.sizes import bucket, round_up
from ..._core.view import WORKSPACE_ALIGNMENT, View
from . import maps

# Plans and loads a problem: its launches, the bytes of workspace that they need, and any resizer.
Loader = Callable[[Problem], tuple[Sequence[Launch], int, Resizer | None]]

_MAX_SIZES = 2048


def typical_group(problem: Problem) -> Problem:
    assert problem.groups is not None
    return one_group(problem, max(1, _length(problem) // problem.shape[0]))


def one_group(problem: Problem, size: int) -> Problem:
    """The product of a group of `size` rows or terms. Each view gets a slot of its own, in order."""
    slots = itertools.count()

    def of_group(view: View, axes: Axes) -> View:
        axis = _divided_axis(problem, axes)
        view = view if axis is None else view.sliced(axis, 0, size)
        return view.at(0, 0)._replace(slot=next(slots), offset=0)

    return problem.map_views(of_group)._replace(groups=None)


def _length(problem: Problem) -> int:
    assert problem.groups is not None and problem.product is not None
    return problem.m if problem.groups.axis == "rows" else problem.product.k


def _divided_axis(problem: Problem, axes: Axes) -> int | None:
    return axes.m if problem.groups and problem.groups.axis == "rows" else axes.k


class GroupLoop(NamedTuple):
    problem: Problem
    loader: Loader

    @property
    def description(self) -> str:
        return f"one product for each of {self.problem.shape[0]} groups"

    def load(self) -> Launch:
        return self.load_resizer()(_length(self.problem))

    def load_resizer(self) -> Resizer:
        """The launch for any number of rows, larger ones too, since each group is planned when it is met."""
        problem, loader = self
        assert problem.groups is not None
        ends_view, is_over_rows = problem.groups.ends, problem.groups.axis == "rows"
        end_type = ctypes.c_int64 if ends_view.dtype.size == 8 else ctypes.c_int32
        end_offsets = [ends_view.offset + group * ends_view.strides[0] for group in range(problem.shape[0])]
        moves = []

        def note_moves(view: View, axes: Axes) -> View:
            axis = _divided_axis(problem, axes)
            moves.append((view.slot, view.offset, view.strides[0], 0 if axis is None else view.strides[axis]))
            return view

        problem.map_views(note_moves)

        @cache
        def product_of_range(top: int) -> tuple[Sequence[Launch], int, Resizer | None]:
            return loader(one_group(problem, top))

        @lru_cache(maxsize=_MAX_SIZES)
        def product_of_size(size: int) -> tuple[Sequence[Launch], int]:
            _, workspace_bytes, resize = product_of_range(bucket(size)) if is_over_rows else ((), 0, None)
            return ([resize(size)], workspace_bytes) if resize else loader(one_group(problem, size))[:2]

        @lru_cache(maxsize=_MAX_SIZES)
        def fill_of_size(size: int) -> tuple[Sequence[Launch], int]:
            fills = (maps.zero_fill(problem.device, view) for view, _ in one_group(problem, size).outputs)
            return [launch for fill in fills for launch in loader(fill)[0]], 0

        def launch(length: int, pointers: Sequence[int], numbers: Sequence[Any], stream: int) -> None:
            # All is read, compiled and allocated before anything is written.
            runs, begin, ends = [], 0, pointers[ends_view.slot]
            for group, offset in enumerate(end_offsets):
                end = end_type.from_address(ends + offset).value
                end = length if end > length else begin if end < begin else end
                if end > begin or not is_over_rows:
                    runs.append((group, begin, *product_of_size(end - begin)))
                begin = end
            if is_over_rows and begin < length:
                runs.append((0, begin, *fill_of_size(length - begin)))
            scratch = 0
            if workspace_bytes := max([run[3] for run in runs]):
                workspace = np.empty(workspace_bytes + WORKSPACE_ALIGNMENT, np.uint8)
                scratch = round_up(workspace.ctypes.data, WORKSPACE_ALIGNMENT)
            starts = [(pointers[slot] + offset, across, along) for slot, offset, across, along in moves]
            starts.append((scratch, 0, 0))
            for group, begin, launches, _ in runs:
                moved = [start + group * across + begin * along for start, across, along in starts]
                for step in launches:
                    step(moved, numbers, stream)

        product_of_size(max(1, _length(problem) // problem.shape[0]))  # so that planning compiles
        return partial(partial, launch)
