"""Reads what a DLPack producer exports, in a versioned or a legacy capsule."""

from __future__ import annotations

import ctypes
import struct
from typing import Any, NamedTuple

from .._core import dtypes
from .._core.errors import UnsupportedError
from .._core.problem import CPU, Device
from .._core.view import dense_strides
from .._runtime import gpus
from .layout import Layout, gpu_layout

_TENSOR = struct.Struct("PiiiBBHPPQ")  # data, device, ndim, type (code, bits, lanes), shape, strides, offset
_HEADER = struct.Struct("IIPPQ")  # before a versioned tensor: major, minor, context, deleter, flags
_READ_ONLY, _IS_A_COPY = 1, 2
_NEWEST = (1, 1)

_TYPE_NAMES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_TYPE_NAMES |= {10: "float{}_e4m3fn", 12: "float{}_e5m2"}
_DEVICE_KINDS = {1: "cpu", 2: "cuda", 3: "cpu", 10: "hip", 11: "cpu", 13: "cuda"}  # 3 and 11 are pinned
_OTHER_DEVICES = {4: "OpenCL", 7: "Vulkan", 8: "Metal", 9: "VPI", 14: "oneAPI", 15: "WebGPU", 16: "Hexagon"}
_DEFAULT_STREAMS = {2: 1, 10: 0, 13: 1}  # as the protocol spells them

_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_content = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Export(NamedTuple):
    layout: Layout
    address: int
    is_writable: bool
    # It is never marked as used, so it keeps the memory, and releases it when it is itself released.
    capsule: Any


def export(producer: Any, name: str) -> Export:
    """On a GPU, the producer orders its own work before the default stream's."""
    device_type, ordinal = map(int, producer.__dlpack_device__())
    device = _device(device_type, ordinal, name)
    stream = {"stream": _DEFAULT_STREAMS[device_type]} if device_type in _DEFAULT_STREAMS else {}
    try:
        try:
            capsule = producer.__dlpack__(max_version=_NEWEST, **stream)
        except TypeError:  # it knows only legacy capsules
            capsule = producer.__dlpack__(**stream)
    except BufferError as error:
        raise TypeError(f"{name} cannot be exported with DLPack: {error}") from error

    flags = 0
    if _is_named(capsule, b"dltensor_versioned"):
        start = _content(capsule, b"dltensor_versioned")
        major, minor, _, _, flags = _HEADER.unpack(ctypes.string_at(start, _HEADER.size))
        if major != _NEWEST[0]:
            raise TypeError(f"{name} exports DLPack {major}.{minor}, but anygemm reads version 1")
        start += _HEADER.size
    elif _is_named(capsule, b"dltensor"):
        start = _content(capsule, b"dltensor")
    else:
        raise TypeError(f"the __dlpack__ method of {name} returned {capsule!r}, not an unused DLPack capsule")

    data, _, _, rank, code, bits, lanes, sizes, steps, offset = _TENSOR.unpack(
        ctypes.string_at(start, _TENSOR.size)
    )
    dtype = dtypes.BY_NAME.get(_TYPE_NAMES.get(code, "").format(bits))
    if dtype is None or lanes != 1 or bits != 8 * dtype.size:
        raise TypeError(
            f"{name} has the DLPack type with code {code}, {bits} bits and {lanes} lanes; "
            f"the supported types are {', '.join(dtypes.BY_NAME)}"
        )
    shape = _integers(sizes, rank)
    strides = (
        tuple(step * dtype.size for step in _integers(steps, rank))
        if steps
        else dense_strides(shape, dtype.size)
    )
    if not data and 0 not in shape:
        raise TypeError(f"{name} exports no memory for its shape {shape}")
    address = data + offset
    if device == CPU:
        layout = Layout(dtype, shape, strides, 1, CPU)
    else:
        layout = gpu_layout(name, dtype, shape, strides, address, device)
    return Export(layout, address, not flags & (_READ_ONLY | _IS_A_COPY), capsule)


def _integers(address: int, count: int) -> tuple[int, ...]:
    return tuple((ctypes.c_int64 * count).from_address(address)) if count else ()


def _device(device_type: int, ordinal: int, name: str) -> Device:
    kind = _DEVICE_KINDS.get(device_type)
    if kind is None:
        device = _OTHER_DEVICES.get(device_type, f"of DLPack type {device_type}")
        raise UnsupportedError(
            f"{name} is on the device {device}:{ordinal}; anygemm drives CPUs, and NVIDIA and AMD GPUs"
        )
    return CPU if kind == "cpu" else gpus.runtime(kind).device(ordinal)
