"""Whether two views, or two elements of one, share memory."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.view import View

_MAX_WORK = 10_000  # the exact test is exponential at worst
_MAX_LISTED = 1 << 22


def shares_memory(first: View, first_address: int, second: View, second_address: int) -> bool:
    """Exact, except that it says yes when the answer is too hard to find."""
    if 0 in first.shape or 0 in second.shape:
        return False
    try:
        arrays = _phantom(first, first_address), _phantom(second, second_address)
        return np.shares_memory(*arrays, _MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _phantom(view: View, address: int) -> NDArray[Any]:
    """An array that is never read, so its address may be a GPU's."""
    interface = {
        "version": 3,
        "shape": view.shape,
        "strides": view.strides,
        "typestr": f"|V{view.dtype.size}",
        "data": (address + view.offset, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlaps_itself(view: View) -> bool:
    if 0 in view.shape:
        return False
    axes = sorted((abs(stride), size) for size, stride in view.axes if size > 1)
    reach = view.dtype.size
    for stride, size in axes:
        if stride < reach:
            return _lists_an_address_twice(axes, view.dtype.size)
        reach += stride * (size - 1)
    return False


def _lists_an_address_twice(axes: list[tuple[int, int]], element_size: int) -> bool:
    """For axes that interleave, which only hand-made strides do."""
    offsets = np.zeros(1, np.int64)
    for stride, size in axes:
        if stride < element_size or offsets.size * size > _MAX_LISTED:
            return True
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return bool((np.diff(np.sort(offsets)) < element_size).any())
