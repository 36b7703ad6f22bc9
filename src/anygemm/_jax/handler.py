"""The function that XLA calls to run a kernel: a handler of its foreign function interface, in ctypes."""

from __future__ import annotations

import ctypes
import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int64
from functools import cache
from typing import Any

import jax

from .._core.problem import Problem
from .._core.protocols import OWN_THREADS, Launch
from .._core.view import WORKSPACE_ALIGNMENT
from .._planner.schedule import loaded_schedule
from .._planner.select import Choice
from .._runtime import gpus
from . import c_api

TARGET = "anygemm_product"
_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA", "hip": "ROCM"}
_METADATA, _INTERNAL_ERROR = 1, 13


class ForeignCall:
    """A problem's schedule, on each device that XLA runs it on. Its workspace is the call's last result."""

    def __init__(self, problem: Problem, choice: Choice) -> None:
        schedule, launches, _ = loaded_schedule(problem, choice)
        self.problem, self.choice = problem, choice
        self.workspace_bytes = schedule.workspace_bytes and schedule.workspace_bytes + WORKSPACE_ALIGNMENT
        self._launches = {problem.device.ordinal: launches}
        # The same in every process, so that XLA's own disk cache still finds the program that calls it.
        identity = repr(
            (problem, self.workspace_bytes, [step.description for step in schedule.steps], choice)
        )
        self.key = int.from_bytes(hashlib.sha256(identity.encode()).digest()[:7])
        _register(problem.device.kind)
        _programs[self.key] = self

    def launches(self, ordinal: int) -> tuple[Launch, ...]:
        if ordinal not in self._launches:
            device = gpus.runtime(self.problem.device.kind).device(ordinal)
            schedule, launches, _ = loaded_schedule(self.problem._replace(device=device), self.choice)
            if schedule.workspace_bytes > max(self.workspace_bytes - WORKSPACE_ALIGNMENT, 0):
                raise RuntimeError(
                    f"{device} needs more workspace than {self.problem.device}, which it was planned for"
                )
            self._launches[ordinal] = launches
        return self._launches[ordinal]


_programs: dict[int, ForeignCall] = {}

_libm = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
_Environment = c_int64 * 8  # room for any platform's fenv_t
_libm.fegetenv(_usual_environment := _Environment())


@contextmanager
def _keeping_subnormals() -> Iterator[None]:
    """Stops XLA's thread from flushing subnormals, so that it gives the same bits as our threads."""
    _libm.fegetenv(theirs := _Environment())
    _libm.fesetenv(_usual_environment)
    try:
        yield
    finally:
        _libm.fesetenv(theirs)


def _ask(function: Any, context: int) -> int:
    query = c_api.Query(ctypes.sizeof(c_api.Query), None, context)
    if function(byref(query)):
        raise RuntimeError("XLA gave no stream or no device for a GPU call")
    return int(query.answer)


def _execute(frame: Any) -> None:
    program = _programs.get(frame.attributes.values[0][0].value[0])
    if program is None:
        raise RuntimeError("this computation was lowered in another process; trace it again in this one")
    pointers = [side.buffers[i][0].data for side in (frame.inputs, frame.results) for i in range(side.count)]
    if program.workspace_bytes:
        pointers[-1] += -pointers[-1] % WORKSPACE_ALIGNMENT
    if program.problem.device.kind == "cpu":
        with _keeping_subnormals():
            for launch in program.launches(0):
                launch(pointers, (), OWN_THREADS)
        return
    api = frame.api[0]
    stream = _ask(api.get_stream, frame.context)
    for launch in program.launches(_ask(api.get_ordinal, frame.context)):
        launch(pointers, (), stream)


def _handle(address: int) -> int | None:
    frame = c_api.Frame.from_address(address)
    if frame.extension and (extension := c_api.Extension.from_address(frame.extension)).type == _METADATA:
        metadata = extension.metadata[0]
        metadata.version, metadata.traits = c_api.Version(ctypes.sizeof(c_api.Version), None, 0, 3), 0
        return None
    try:
        _execute(frame)
    except BaseException as error:  # ctypes would print it, and XLA would carry on with unwritten results
        message = f"anygemm: {type(error).__name__}: {error}".encode()
        described = c_api.NewError(ctypes.sizeof(c_api.NewError), None, message, _INTERNAL_ERROR)
        return int(frame.api[0].create_error(byref(described)))
    return None


_handler = c_api.Function(_handle)


@cache
def _register(kind: str) -> None:
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(_handler), platform=_PLATFORMS[kind])
