"""Any other DLPack producer, and memory of our own where no framework lends any.

GPU work goes on the default stream.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.dtypes import UINT8, DType
from .._core.problem import CPU, Device
from .._core.view import VECTOR_ALIGNMENT, View, dense_strides
from .._runtime import gpus
from .capsule import export
from .layout import Layout

RESULT_ALIGNMENT = 1  # nothing is known of another namespace's allocator

_lent: list[tuple[Device, int, Any]] = []  # exports that a GPU may still be reading, each with its event
_releasing = threading.Lock()


class Opened:
    """An array's memory, which `keeper` keeps."""

    def __init__(self, layout: Layout, address: int, keeper: Any, producer: Any = None) -> None:
        self.layout, self.address, self.keeper, self.producer = layout, address, keeper, producer
        self.shape = layout.shape

    def viewed(self, layout: Layout) -> Opened:
        return Opened(layout, self.address, self, self.producer)

    def transposed(self) -> Opened:
        return self.viewed(self.layout.transposed())


def opened(array: Any, name: str) -> Opened:
    if type(array) is Opened:
        return array
    exported = export(array, name)
    result = Opened(exported.layout, exported.address, exported.capsule, array)
    if exported.layout.device != CPU:
        _release_finished()
        weakref.finalize(result, _lend, exported.layout.device, (exported.capsule, array)).atexit = False
    return result


def _lend(device: Device, keeper: Any) -> None:
    """The producer knows nothing of our stream, and would reuse the memory while a kernel still reads it."""
    _lent.append((device, gpus.runtime(device.kind).record(device.ordinal, 0), keeper))


def _release_finished() -> None:
    with _releasing:
        while _lent and gpus.runtime(_lent[0][0].kind).has_passed(_lent[0][0].ordinal, _lent[0][1]):
            del _lent[0]


def transposed(matrix: Any, name: str) -> Opened:
    return opened(matrix, name).transposed()


def inspect(array: Any) -> tuple[Hashable, int]:
    """An input arrives opened, and an `out` as its producer."""
    memory = opened(array, "out")
    return (memory.layout, origin(memory)), memory.address


def origin(array: Any) -> Hashable:
    producer = array.producer if type(array) is Opened else array
    kind: Any = type(producer)
    return kind, str(getattr(producer, "device", ""))


class _OpenAddress(int):
    """Keeps an output's export open until the call has launched, so that its event follows the kernel."""

    memory: Opened


def address(array: Any) -> int:
    if type(array) is Opened:
        return array.address
    memory = opened(array, "out")
    result = _OpenAddress(memory.address)
    result.memory = memory
    return result


def layout(array: Any, name: str) -> Layout:
    return opened(array, name).layout


def allocator(shape: tuple[int, ...], dtype: DType, device: Device) -> Callable[[], Opened]:
    return partial(_allocate, shape, dtype, device, in_order=True)


def result_allocator(like: Opened, shape: tuple[int, ...], dtype: DType) -> Callable[[], Any]:
    """Results come from the namespace of `a`. A lack of one shows only if there is no `out`."""
    kind, place = type(like.producer).__name__, getattr(like.producer, "device", None)
    namespace = getattr(like.producer, "__array_namespace__", lambda: None)()
    device, strides = like.layout.device, dense_strides(shape, dtype.size)

    def allocate() -> Any:
        if namespace is None:
            raise TypeError(
                f"a is a {kind}, which has no __array_namespace__ to make a result with: pass out"
            )
        if not hasattr(namespace, dtype.name):
            raise TypeError(f"the namespace of a has no {dtype} for the result: pass out or out_dtype")
        result = namespace.empty(shape, dtype=getattr(namespace, dtype.name), device=place)
        found, _, is_writable, _ = export(result, "the result")
        is_dense = all(size == 1 or x == y for size, x, y in zip(shape, found.strides, strides, strict=True))
        if not (is_writable and found.dtype is dtype and found.device == device and (is_dense or 0 in shape)):
            raise TypeError(f"the namespace of a makes no writable, row-major {dtype} array: pass out")
        return result

    return allocate


def _allocate(shape: tuple[int, ...], dtype: DType, device: Device, in_order: bool) -> Opened:
    size = prod(shape) * dtype.size
    layout = Layout(dtype, shape, dense_strides(shape, dtype.size), VECTOR_ALIGNMENT, device)
    if device == CPU:
        memory = np.empty(size, np.uint8)
        return Opened(layout._replace(alignment=1), memory.ctypes.data, memory)
    runtime = gpus.runtime(device.kind)
    block = Opened(layout, runtime.allocate(device.ordinal, max(size, 1), in_order), None)
    weakref.finalize(block, runtime.free, device.ordinal, block.address, in_order).atexit = False
    return block


def stream_getter(device: Device) -> Callable[[], int]:
    return lambda: 0  # the default stream, or on the CPU our own threads


def prepare_to_write(array: Any) -> None:
    if type(array) is not Opened and not export(array, "out").is_writable:  # an Opened is our own temporary
        raise ValueError("out is read-only, or exports a copy of itself")


def to_bytes(array: Opened) -> bytes:
    dtype, shape, strides, _, device = array.layout
    low, high = View(0, dtype, shape, strides).extent
    if low == high:
        return b""
    if not array.address:
        raise TypeError("a traced array has no values to copy yet: call pack outside jax.jit")
    if device == CPU:
        memory = np.ctypeslib.as_array((ctypes.c_uint8 * (high - low)).from_address(array.address + low))
    else:
        memory = np.empty(high - low, np.uint8)
        gpus.runtime(device.kind).copy(device.ordinal, memory.ctypes.data, array.address + low, high - low)
    return np.ndarray(shape, f"V{dtype.size}", memory, -low, strides).tobytes()


def from_host(array: NDArray[np.uint8], device: Device) -> Opened:
    block = _allocate(array.shape, UINT8, device, in_order=False)
    gpus.runtime(device.kind).copy(device.ordinal, block.address, array.ctypes.data, array.size)
    return block
