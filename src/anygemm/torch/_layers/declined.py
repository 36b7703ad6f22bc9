"""Remembers the sizes that the rule gave to PyTorch, so that such a call costs almost nothing.

A layer's Python runs with cold caches, where reading one of PyTorch's flags takes up to a microsecond.
So the rule depends on nothing but what `covers` reads, and declines one unbroken range of sizes.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

from torch import Tensor, get_num_threads, is_grad_enabled

from ..._core.eviction import make_room
from .._flags import is_training

_MAX_RANGES = 1024

_in_use: weakref.WeakSet[DeclinedSizes] = weakref.WeakSet()


class DeclinedSizes:
    """The input sizes that one layer or block leaves to PyTorch. `mode` is whatever else decides that."""

    __slots__ = ("__weakref__", "ranges")

    def __init__(self) -> None:
        self.ranges: dict[Hashable, tuple[int, int]] = {}  # the least and the most elements of an input

    def covers(self, x: Any, mode: Hashable) -> bool:
        if type(x) is not Tensor:
            return False
        size, gpu = x.numel(), x.get_device()
        known = self.ranges.get((mode, is_grad_enabled(), gpu if gpu >= 0 else (x.dtype, get_num_threads())))
        return known is not None and type(size) is int and known[0] <= size <= known[1]  # no int in jit.trace

    def add(self, x: Tensor, mode: Hashable) -> None:
        if is_training() != is_grad_enabled():  # a reentrant checkpoint, which would pass for inference
            return
        size, gpu = x.numel(), x.get_device()
        key = mode, is_grad_enabled(), gpu if gpu >= 0 else (x.dtype, get_num_threads())
        least, most = self.ranges.get(key, (size, size))
        _in_use.add(self)
        make_room(self.ranges, _MAX_RANGES)
        self.ranges[key] = min(least, size), max(most, size)


def forget_declined_sizes() -> None:
    """Clears the sizes of every model, since a layer's options also affect blocks outside it."""
    for sizes in list(_in_use):
        sizes.ranges.clear()
