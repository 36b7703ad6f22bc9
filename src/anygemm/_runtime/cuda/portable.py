"""`gpus.Runtime` for NVIDIA."""

from __future__ import annotations

from ctypes import byref, c_size_t, c_void_p

from . import driver, launcher

device, device_count, load_function = driver.device, driver.device_count, driver.load_function
prepare_launch = launcher.prepare

_NOT_READY = 600  # CUresult
_UNTIMED = 2  # CUevent_flags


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
