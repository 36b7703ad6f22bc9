"""What NVIDIA's and AMD's drivers both offer, for the code that serves either."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from ctypes import byref, c_size_t, c_void_p
from typing import NamedTuple

from .._core.problem import Device
from .._core.protocols import Launch
from .cuda.fields import Field

_NOT_READY, _UNTIMED = 600, 2  # a status and an event's flag, which both drivers number alike
_INFER_DIRECTION = 4  # hipMemcpyDefault


class LaunchGeometry(NamedTuple):
    grid: int | tuple[int, ...]
    block: int | tuple[int, ...]
    shared_bytes: int  # dynamic
    is_dependent: bool  # whether the kernel may start before the previous one ends
    cluster: int = 1  # blocks along x

    @property
    def sizes(self) -> tuple[int, ...]:
        """The grid's three dimensions, and then a block's."""
        given = [(sizes,) if isinstance(sizes, int) else sizes for sizes in (self.grid, self.block)]
        return tuple(size for sizes in given for size in (*sizes, 1, 1)[:3])


class Runtime(NamedTuple):
    """One maker's driver. Its calls on memory and events differ only in name. Stream 0 is the default."""

    kind: str
    call: Callable[..., int]  # (name, *arguments, allowed=0) raises for any other failure than `allowed`
    context: Callable[[int], AbstractContextManager[None]]  # makes a device current
    loading: Callable[[int], AbstractContextManager[None]]  # the same, and permitted during a graph capture
    device_count: Callable[[], int]
    device: Callable[[int], Device]
    load_function: Callable[[int, bytes, str], int]  # (ordinal, image, entry)
    prepare_launch: Callable[[int, int, LaunchGeometry, Sequence[Field]], Launch]  # a parameter a field

    def allocate(self, ordinal: int, size: int, in_order: bool) -> int:
        """Memory taken `in_order` is for the default stream alone, and the host never waits for it."""
        address = c_void_p()
        with self.loading(ordinal):
            if in_order:
                self._call("cuMemAllocAsync", "hipMallocAsync", byref(address), c_size_t(size), None)
            else:
                self._call("cuMemAlloc_v2", "hipMalloc", byref(address), c_size_t(size))
        return address.value or 0

    def free(self, ordinal: int, address: int, in_order: bool) -> None:
        with self.loading(ordinal):
            if in_order:
                self._call("cuMemFreeAsync", "hipFreeAsync", c_void_p(address), None)
            else:
                self._call("cuMemFree_v2", "hipFree", c_void_p(address))

    def copy(self, ordinal: int, target: int, source: int, size: int) -> None:
        """Copies to or from the host, after the default stream's work, and waits for the copy."""
        direction = [_INFER_DIRECTION] * (self.kind == "hip")
        with self.context(ordinal):
            self._call(
                "cuMemcpy", "hipMemcpy", c_void_p(target), c_void_p(source), c_size_t(size), *direction
            )
            self._call("cuStreamSynchronize", "hipStreamSynchronize", None)

    def record(self, ordinal: int, stream: int) -> int:
        """Returns an event that passes when the stream has done all that it holds now."""
        event = c_void_p()
        with self.context(ordinal):
            self._call("cuEventCreate", "hipEventCreateWithFlags", byref(event), _UNTIMED)
            self._call("cuEventRecord", "hipEventRecord", event, c_void_p(stream))
        return event.value or 0

    def make_wait(self, ordinal: int, stream: int, event: int) -> None:
        """Makes the stream wait for the event, and destroys the event. The host does not wait."""
        with self.context(ordinal):
            self._call("cuStreamWaitEvent", "hipStreamWaitEvent", c_void_p(stream), c_void_p(event), 0)
            self._call("cuEventDestroy_v2", "hipEventDestroy", c_void_p(event))

    def has_passed(self, ordinal: int, event: int) -> bool:
        """Whether the event has passed. If it has, it is destroyed."""
        with self.loading(ordinal):
            if self._call("cuEventQuery", "hipEventQuery", c_void_p(event), allowed=_NOT_READY):
                return False
            self._call("cuEventDestroy_v2", "hipEventDestroy", c_void_p(event))
        return True

    def _call(self, cuda_name: str, hip_name: str, *arguments: object, allowed: int = 0) -> int:
        return self.call(hip_name if self.kind == "hip" else cuda_name, *arguments, allowed=allowed)
