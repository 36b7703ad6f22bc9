"""The host's side of groups.cuh."""

from __future__ import annotations

from ..._core.problem import Groups
from .fields import Constant, Field, Pointer


def grouping(groups: Groups | None) -> int:
    """The value of `enum Grouping`."""
    return 0 if groups is None else 1 if groups.axis == "rows" else 2


def fields(groups: Groups | None) -> list[Field]:
    """The members of `GroupEnds`."""
    if groups is None:
        return [Constant("q", (0, 0, 0))]
    ends = groups.ends
    return [Pointer(ends), Constant("q", (ends.strides[0], ends.dtype.size == 8))]
