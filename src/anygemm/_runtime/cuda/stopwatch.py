"""Times GPU work as replays of CUDA graphs, which leaves out the host's cost of launching it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from ctypes import byref, c_float, c_ulonglong, c_void_p

from . import driver

_NON_BLOCKING = 1
_THREAD_LOCAL_CAPTURE = 1


class Stopwatch(ExitStack):
    """While it is entered, it owns a stream and the graphs made on it."""

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        self._ordinal = ordinal

    def __enter__(self) -> Stopwatch:
        with ExitStack() as undo:
            undo.push(self)
            self.enter_context(driver.context(self._ordinal))
            # The framework's own streams may still be using memory that it has since handed to us.
            driver.call("cuCtxSynchronize")
            self._stream = self._create("cuStreamCreate", "cuStreamDestroy_v2", _NON_BLOCKING)
            self._start, self._end = (self._create("cuEventCreate", "cuEventDestroy_v2", 0) for _ in range(2))
            self.callback(driver.library().cuStreamSynchronize, self._stream)
            undo.pop_all()
        return self

    def timer(self, work: Callable[[int], None]) -> Callable[[], float]:
        """`work(stream)` is captured once. The function returned gives the seconds of one replay."""
        graph = c_void_p()
        driver.call("cuStreamBeginCapture_v2", self._stream, _THREAD_LOCAL_CAPTURE)
        try:
            work(self._stream.value or 0)
        finally:
            status = driver.library().cuStreamEndCapture(self._stream, byref(graph))
            if graph:
                self.callback(driver.library().cuGraphDestroy, graph)
        driver.check(status, "cuStreamEndCapture")
        runnable = self._create("cuGraphInstantiateWithFlags", "cuGraphExecDestroy", graph, c_ulonglong(0))

        def seconds() -> float:
            # The first replay keeps the GPU busy while the rest is queued.
            driver.call("cuGraphLaunch", runnable, self._stream)
            driver.call("cuEventRecord", self._start, self._stream)
            driver.call("cuGraphLaunch", runnable, self._stream)
            driver.call("cuEventRecord", self._end, self._stream)
            driver.call("cuEventSynchronize", self._end)
            milliseconds = c_float()
            driver.call("cuEventElapsedTime", byref(milliseconds), self._start, self._end)
            return milliseconds.value / 1e3

        return seconds

    def _create(self, create: str, destroy: str, *arguments: object) -> c_void_p:
        handle = c_void_p()
        driver.call(create, byref(handle), *arguments)
        self.callback(getattr(driver.library(), destroy), handle)
        return handle
