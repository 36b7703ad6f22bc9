"""The CUDA driver, through ctypes. All work happens in each device's primary context, as frameworks' does."""

from __future__ import annotations

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache
from typing import Any

from ..._core.errors import CompileError, UnsupportedError
from ..._core.problem import Device

OLDEST_TOOLKIT = 12
_OUT_OF_MEMORY = 2
_UNUSABLE_IMAGE = (200, 209, 218, 222)  # invalid; for another GPU; invalid PTX; PTX newer than the driver
_RELAXED_CAPTURE = 2
_STATIC_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES = 1, 8  # CUfunction_attribute
# CUdevice_attribute
_MULTIPROCESSORS, _MEMORY_KILOHERTZ, _BUS_BITS, _MAJOR, _MINOR, _OPT_IN_SHARED_BYTES = 16, 36, 37, 75, 76, 97


class VersionError(UnsupportedError):
    """The driver and NVIDIA's libraries are there, in versions that cannot work."""


@cache
def library() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise UnsupportedError(f"the NVIDIA driver could not be loaded: {error}") from None
    if status := driver.cuInit(0):
        raise UnsupportedError(f"the NVIDIA driver did not start: {_describe(driver, status)}")
    return driver


def check(status: int, what: str) -> None:
    if status:
        kinds = {_OUT_OF_MEMORY: MemoryError, **dict.fromkeys(_UNUSABLE_IMAGE, CompileError)}
        raise kinds.get(status, RuntimeError)(f"{what} failed: {_describe(library(), status)}")


def call(name: str, *arguments: Any, allowed: int = 0) -> int:
    """Raises on failure, but for the `allowed` status. Arguments wider than int must be ctypes objects."""
    status: int = getattr(library(), name)(*arguments)
    check(0 if status == allowed else status, name)
    return status


def device_count() -> int:
    try:
        return _integer("cuDeviceGetCount")
    except UnsupportedError:
        return 0


def version() -> tuple[int, int]:
    """The version of CUDA that the driver came with."""
    number = _integer("cuDriverGetVersion")
    return number // 1000, number % 1000 // 10


def newest_toolkit() -> int:
    """The major version of the newest libraries that the driver runs. Their minor version is free."""
    major, minor = version()
    if major < OLDEST_TOOLKIT:
        raise VersionError(
            f"the NVIDIA driver runs only CUDA {major}.{minor}, and anygemm needs CUDA {OLDEST_TOOLKIT}: "
            "update the driver to release 525 or later"
        )
    return major


@cache
def device(ordinal: int) -> Device:
    handle = _integer("cuDeviceGet", ordinal)

    def attribute(which: int) -> int:
        return _integer("cuDeviceGetAttribute", which, handle)

    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), handle)
    return Device(
        "cuda",
        ordinal,
        name.value.decode(),
        capability=(attribute(_MAJOR), attribute(_MINOR)),
        multiprocessors=attribute(_MULTIPROCESSORS),
        shared_bytes=attribute(_OPT_IN_SHARED_BYTES),
        # Two transfers a clock. Integrated GPUs may report nothing, and estimates divide by this.
        bandwidth=2e3 * attribute(_MEMORY_KILOHERTZ) * attribute(_BUS_BITS) / 8 or 100e9,
    )


def load_function(ordinal: int, image: bytes, entry: str) -> int:
    """Loads a kernel for good, and lets it use all the shared memory that a block can have."""
    newest_toolkit()  # refuses a driver that is too old
    module, function = c_void_p(), c_void_p()
    with loading(ordinal):
        call("cuModuleLoadData", byref(module), image)
        call("cuModuleGetFunction", byref(function), module, entry.encode())
        room = device(ordinal).shared_bytes - _integer("cuFuncGetAttribute", _STATIC_SHARED_BYTES, function)
        call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, room)
    return function.value or 0


class context:  # a generator would take as long as what a new M does inside it
    """Makes the device's primary context current, whichever was, if any."""

    def __init__(self, ordinal: int) -> None:
        self._handle = primary_context(ordinal)

    def __enter__(self) -> None:
        call("cuCtxPushCurrent_v2", self._handle)

    def __exit__(self, *exception: object) -> None:
        call("cuCtxPopCurrent_v2", byref(c_void_p()))


class loading(context):
    """`context`, for set-up that may allocate, which a graph capture would otherwise take for an error."""

    def __enter__(self) -> None:
        super().__enter__()
        self._mode = byref(c_int(_RELAXED_CAPTURE))
        call("cuThreadExchangeStreamCaptureMode", self._mode)

    def __exit__(self, *exception: object) -> None:
        try:
            call("cuThreadExchangeStreamCaptureMode", self._mode)
        finally:
            super().__exit__()


@cache
def primary_context(ordinal: int) -> c_void_p:
    handle = c_void_p()
    call("cuDevicePrimaryCtxRetain", byref(handle), _integer("cuDeviceGet", ordinal))
    return handle


def _integer(name: str, *arguments: Any) -> int:
    result = c_int()
    call(name, byref(result), *arguments)
    return result.value


def _describe(driver: ctypes.CDLL, status: int) -> str:
    text = c_char_p()
    driver.cuGetErrorString(status, byref(text))
    return f"{(text.value or b'unknown error').decode()} (CUDA status {status})"
