"""Lets NumPy read and write the memory of a view."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.view import View


def array_at(view: View, pointers: Sequence[int]) -> NDArray[Any]:
    low, high = view.extent
    memory = (ctypes.c_char * (high - low)).from_address(pointers[view.slot] + low)
    return np.ndarray(view.shape, view.dtype.numpy, memoryview(memory), view.offset - low, view.strides)
