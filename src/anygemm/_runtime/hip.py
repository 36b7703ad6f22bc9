"""`drivers.Runtime` for AMD: the HIP runtime of ROCm 6 and later, through ctypes."""

from __future__ import annotations

import ctypes
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from .._core.errors import UnsupportedError
from .._core.problem import Device
from .._core.protocols import Launch
from .cuda.fields import Constant, Field, Number, layout
from .drivers import LaunchGeometry, Runtime

_LIBRARY = "libamdhip64.so"
_OUT_OF_MEMORY = 2
_RELAXED_CAPTURE = 2
# hipDeviceProp_t: name, sharedMemPerBlock, multiProcessorCount, memoryClockRate, memoryBusWidth, gcnArchName
_PROPERTIES = struct.Struct("=256s40xQ84xi216xii544x256s56x")


@cache
def library() -> ctypes.CDLL:
    """The copy that the framework has loaded, if any: streams mean nothing to another."""
    mapped: list[str] = []
    with suppress(OSError):
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
        mapped = [line.split(maxsplit=5)[-1] for line in lines if _LIBRARY in line]
    try:
        return ctypes.CDLL(mapped[0] if mapped else _LIBRARY)
    except OSError as error:
        raise UnsupportedError(f"AMD's HIP runtime could not be loaded: {error}") from None


def _call(name: str, *arguments: Any, allowed: int = 0) -> int:
    status: int = getattr(library(), name)(*arguments)
    if status not in (0, allowed):
        library().hipGetLastError()  # or the framework's next check would report it as its own
        describe = library().hipGetErrorString
        describe.restype = c_char_p
        kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"{name} failed: {describe(status).decode()} (HIP status {status})")
    return status


@contextmanager
def _on(ordinal: int) -> Iterator[None]:
    previous = c_int()
    _call("hipGetDevice", byref(previous))
    _call("hipSetDevice", ordinal)
    try:
        yield
    finally:
        _call("hipSetDevice", previous)


@contextmanager
def _loading(ordinal: int) -> Iterator[None]:
    """For set-up that may allocate, which a graph capture would otherwise take for an error."""
    mode = c_int(_RELAXED_CAPTURE)
    with _on(ordinal):
        _call("hipThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            _call("hipThreadExchangeStreamCaptureMode", byref(mode))


def device_count() -> int:
    count = c_int()
    with suppress(UnsupportedError, RuntimeError):
        _call("hipGetDeviceCount", byref(count))
    return count.value


@cache
def device(ordinal: int) -> Device:
    if not hasattr(library(), "hipGetDevicePropertiesR0600"):
        raise UnsupportedError("AMD GPUs need ROCm 6 or later")
    properties = ctypes.create_string_buffer(_PROPERTIES.size)
    _call("hipGetDevicePropertiesR0600", properties, ordinal)
    name, shared_bytes, units, kilohertz, bus_bits, architecture = _PROPERTIES.unpack(properties.raw)
    return Device(
        "hip",
        ordinal,
        name.partition(b"\0")[0].decode(),
        multiprocessors=units,
        shared_bytes=shared_bytes,
        bandwidth=2e3 * kilohertz * bus_bits / 8 or 100e9,
        architecture=architecture.partition(b"\0")[0].decode().partition(":")[0],  # as in "gfx942:xnack-"
    )


def load_function(ordinal: int, image: bytes, entry: str) -> int:
    module, function = c_void_p(), c_void_p()
    with _loading(ordinal):
        _call("hipModuleLoadData", byref(module), image)
        _call("hipModuleGetFunction", byref(function), module, entry.encode())
    return function.value or 0


def prepare_launch(ordinal: int, function: int, geometry: LaunchGeometry, fields: Sequence[Field]) -> Launch:
    fixed = c_void_p(function), *geometry.sizes, geometry.shared_bytes
    offsets, size = layout(fields)
    template, addresses, values = bytearray(size), [], []
    for offset, field in zip(offsets, fields, strict=True):
        if isinstance(field, Constant):
            template[offset : offset + len(field.packed)] = field.packed
        elif isinstance(field, Number):
            values.append(("=" + field.format, offset, field.position))
        else:
            addresses.append((offset, field.view.slot, field.view.offset))
    spare: list[tuple[Any, Any]] = []  # each launch in progress has a buffer of its own

    def launch(pointers: Sequence[int], numbers: Sequence[Any], stream: int) -> None:
        try:
            buffer, arguments = spare.pop()
        except IndexError:
            buffer = (ctypes.c_char * size).from_buffer_copy(template)
            arguments = (c_void_p * len(offsets))(*(ctypes.addressof(buffer) + x for x in offsets))
        for offset, slot, shift in addresses:
            struct.pack_into("=Q", buffer, offset, pointers[slot] + shift)
        for format, offset, position in values:
            struct.pack_into(format, buffer, offset, numbers[position])
        _call("hipModuleLaunchKernel", *fixed, c_void_p(stream), arguments, None)
        spare.append((buffer, arguments))

    def launch_on_its_device(pointers: Sequence[int], numbers: Sequence[Any], stream: int) -> None:
        with _on(ordinal):
            launch(pointers, numbers, stream)

    return launch if device_count() == 1 else launch_on_its_device


RUNTIME = Runtime("hip", _call, _on, _loading, device_count, device, load_function, prepare_launch)


def timer(ordinal: int, work: Callable[[int], None]) -> Callable[[], float]:
    """The function returned runs `work(stream)`, and gives the seconds until the device has finished."""

    def seconds() -> float:
        with _on(ordinal):
            _call("hipDeviceSynchronize")
            start = time.perf_counter()
            work(0)
            _call("hipDeviceSynchronize")
            return time.perf_counter() - start

    return seconds
