"""Reads any framework's arrays into NumPy, and remembers where they were."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._arrays import Adapter, to_array
from .._core.problem import CPU, Device


class Place(NamedTuple):
    device: Device = CPU
    lender: Adapter | None = None  # of memory on a GPU; with None it comes from the driver


def on_host(operand: Any, name: str) -> tuple[NDArray[Any], Place]:
    """The array may be the caller's own, so it must not be written to or kept."""
    array, adapter = to_array(operand, name)
    array = adapter.detached(array) if hasattr(adapter, "detached") else array
    dtype, shape, _, _, device = adapter.layout(array, name)
    if type(array) is not np.ndarray:
        array = np.frombuffer(adapter.to_bytes(array), dtype.numpy).reshape(shape)
    return array, Place(device, adapter)
