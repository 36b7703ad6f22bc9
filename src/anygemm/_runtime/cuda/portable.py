"""`gpus.Runtime` for NVIDIA."""

from __future__ import annotations

import struct
from collections.abc import Callable
from ctypes import addressof, byref, c_size_t, c_void_p, create_string_buffer
from typing import Any

from . import driver

device, device_count = driver.device, driver.device_count

_NOT_READY = 600  # CUresult
_MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
_UNTIMED = 2  # CUevent_flags
_CONFIG = struct.Struct("=3I3II4xQQI4x")  # CUlaunchConfig: grid, block, shared, stream, attributes, count
_DEPENDENT_LAUNCH = create_string_buffer(struct.pack("=I4xI60x", 6, 1))  # CUlaunchAttribute


def load_function(ordinal: int, image: bytes, entry: str) -> int:
    module, function = c_void_p(), c_void_p()
    with driver.loading(ordinal):
        driver.call("cuModuleLoadData", byref(module), image)
        driver.call("cuModuleGetFunction", byref(function), module, entry.encode())
        driver.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, device(ordinal).shared_bytes)
    return function.value or 0


def launcher(
    ordinal: int, function: int, blocks: int, threads: int, shared_bytes: int, is_dependent: bool
) -> Callable[[Any, int], None]:
    launch_kernel, handle = driver.library().cuLaunchKernelEx, c_void_p(function)
    attributes = addressof(_DEPENDENT_LAUNCH)

    def launch(arguments: Any, stream: int) -> None:
        config = _CONFIG.pack(blocks, 1, 1, threads, 1, 1, shared_bytes, stream, attributes, is_dependent)
        if launch_kernel(config, handle, arguments, None):  # another context may be current, or none
            with driver.context(ordinal):
                driver.call("cuLaunchKernelEx", config, handle, arguments, None)

    return launch


def allocate(ordinal: int, size: int, in_order: bool) -> int:
    address = c_void_p()
    with driver.loading(ordinal):
        name, stream = ("cuMemAllocAsync", [None]) if in_order else ("cuMemAlloc_v2", [])
        driver.call(name, byref(address), c_size_t(size), *stream)
    return address.value or 0


def free(ordinal: int, address: int, in_order: bool) -> None:
    with driver.loading(ordinal):
        name, stream = ("cuMemFreeAsync", [None]) if in_order else ("cuMemFree_v2", [])
        driver.call(name, c_void_p(address), *stream)


def copy(ordinal: int, target: int, source: int, size: int) -> None:
    with driver.context(ordinal):
        driver.call("cuMemcpy", c_void_p(target), c_void_p(source), c_size_t(size))
        driver.call("cuStreamSynchronize", None)


def record(ordinal: int, stream: int) -> int:
    event = c_void_p()
    with driver.context(ordinal):
        driver.call("cuEventCreate", byref(event), _UNTIMED)
        driver.call("cuEventRecord", event, c_void_p(stream))
    return event.value or 0


def make_wait(ordinal: int, stream: int, event: int) -> None:
    with driver.context(ordinal):
        driver.call("cuStreamWaitEvent", c_void_p(stream), c_void_p(event), 0)
        driver.call("cuEventDestroy_v2", c_void_p(event))


def has_passed(ordinal: int, event: int) -> bool:
    with driver.loading(ordinal):
        if (status := driver.library().cuEventQuery(c_void_p(event))) == _NOT_READY:
            return False
        driver.check(status, "cuEventQuery")
        driver.call("cuEventDestroy_v2", c_void_p(event))
    return True
