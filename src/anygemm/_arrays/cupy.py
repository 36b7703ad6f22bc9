"""CuPy arrays, on CuPy's current stream and from its memory pool."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import cupy
from numpy.typing import NDArray

from .._core import dtypes
from .._core.problem import Device
from .._core.view import VECTOR_ALIGNMENT
from .._runtime import gpus
from .layout import Layout, gpu_layout

RESULT_ALIGNMENT = VECTOR_ALIGNMENT

_KIND = "hip" if cupy.cuda.runtime.is_hip else "cuda"
_current_stream = cupy.cuda.get_current_stream


def inspect(array: cupy.ndarray) -> tuple[Hashable, int]:
    memory = array.data
    pointer = memory.ptr
    return (array.shape, array.strides, array.dtype, memory.device_id, pointer % VECTOR_ALIGNMENT), pointer


def address(array: cupy.ndarray) -> int:
    pointer: int = array.data.ptr
    return pointer


def dense_copy(array: cupy.ndarray) -> cupy.ndarray:
    return array.copy(order="C")


def layout(array: cupy.ndarray, name: str) -> Layout:
    if not array.dtype.isnative:
        raise TypeError(f"{name} is byte-swapped, which CuPy does not support")
    device = gpus.runtime(_KIND).device(array.device.id)
    return gpu_layout(
        name, dtypes.parse(array.dtype, name), array.shape, array.strides, address(array), device
    )


def allocator(shape: tuple[int, ...], dtype: dtypes.DType, device: Device) -> Callable[[], cupy.ndarray]:
    if dtype in dtypes.FLOAT8_MAX:
        raise TypeError(f"CuPy has no {dtype} for the result: pass another out_dtype")
    allocate = partial(cupy.ndarray, shape, dtype.numpy)

    def allocate_on_its_device() -> cupy.ndarray:
        with cupy.cuda.Device(device.ordinal):
            return allocate()

    return allocate if cupy.cuda.runtime.getDeviceCount() == 1 else allocate_on_its_device


def stream_getter(device: Device) -> Callable[[], int]:
    ordinal = device.ordinal
    return lambda: _current_stream(ordinal).ptr


def prepare_to_write(array: cupy.ndarray) -> None:
    """CuPy has no read-only arrays."""


def to_bytes(array: cupy.ndarray) -> bytes:
    words = array if array.dtype.itemsize > 8 else array.view(f"u{array.dtype.itemsize}")
    with array.device:
        content: bytes = words.get().tobytes()
    return content


def from_host(array: NDArray[Any], device: Device) -> cupy.ndarray:
    with cupy.cuda.Device(device.ordinal):
        uploaded = cupy.asarray(array)
        _current_stream().synchronize()  # it may be read on any stream
    return uploaded
