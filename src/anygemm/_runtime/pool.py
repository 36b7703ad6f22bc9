"""Turns a compiled kernel into something that Python can call, on one thread or many."""

from __future__ import annotations

import ctypes
import os
import struct
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from .._core.protocols import OWN_THREADS, Launch, Resizer
from . import entry_code, forking, llvm, native, openmp, pool_code, threads
from .ir import Module
from .pool_code import Job, Pool

_RELEASE_GIL_SECONDS = 10e-6  # below this, taking the GIL back from another thread would cost far more
_SECONDS_PER_THREAD = 10e-6  # the least work that pays for one more thread
_POLL_SECONDS = 0.05

_Entry = Callable[[int, Sequence[int], Sequence[Any], int], object]


class Work(NamedTuple):
    """A launch divided into tasks, which may run in any order, on any thread."""

    tasks: int
    parameters: Sequence[int]
    workspace_bytes: int = 0


class CallersRows(NamedTuple):
    """Says that the grid of tasks is all that a kernel knows of the caller's M, so a launch can lower it."""

    axis: int  # 1 for the grid's rows, and 2 for its columns
    multiple: int  # of a block's size along that axis


class NativeLaunch:
    """Makes a kernel's launches. Its frame is the pointers of `slots`, and then the numbers.

    `divide(threads)` gives the work for that many threads, and `seconds` estimates it on one.
    `number_codes` has the `struct` code of each number.
    """

    def __init__(
        self,
        kernel: int,
        divide: Callable[[int], Work],
        seconds: float,
        slots: Sequence[int],
        number_codes: str,
        rows: CallersRows | None = None,
    ) -> None:
        self._kernel, self._divide, self._seconds = kernel, divide, seconds
        self._frame_layout = _frame_layout(slots, number_codes)
        self._rows = rows or CallersRows(0, 0)
        self._useful_threads = max(1, int(seconds / _SECONDS_PER_THREAD))
        self._is_long = seconds > 2 * _POLL_SECONDS
        self._entries: dict[tuple[int, int, bool], _Entry] = {}
        # All is compiled and sized now, so that no step fails after an earlier one has stored results.
        _runtime().reserve(divide(1).workspace_bytes)
        first = self._entry_for(OWN_THREADS)
        # With 0 it gives the launch for all the rows. Fewer need `rows`.
        self.with_rows = cast(Resizer, partial(partial, first if self._useful_threads == 1 else self._launch))

    def _launch(self, m: int, pointers: Sequence[int], numbers: Sequence[Any], stream: int) -> None:
        self._entry_for(stream)(m, pointers, numbers, stream)

    def _entry_for(self, stream: int) -> _Entry:
        count = min(threads.count_beside(stream), self._useful_threads)
        parallel = openmp.team(count) if stream != OWN_THREADS and count > 1 else 0
        # Only the main thread runs signal handlers.
        polls = self._is_long and threading.current_thread() is threading.main_thread()
        key = count, parallel, polls
        if (entry := self._entries.get(key)) is None:
            entry = self._entries[key] = self._bind(count, parallel, polls)
        return entry

    def _bind(self, count: int, parallel: int, polls: bool) -> _Entry:
        work, runtime = self._divide(count), _runtime()
        runtime.reserve(work.workspace_bytes)
        releases_gil = self._seconds > _RELEASE_GIL_SECONDS
        poll_every = max(1, int(work.tasks * _POLL_SECONDS / self._seconds)) if polls else 0
        words = (  # in the order of Job
            *(self._kernel, work.tasks, min(count, work.tasks), releases_gil),
            *(poll_every, parallel, runtime.pool, *self._rows),
            *(Job.PARAMETERS + 8 * len(work.parameters), *work.parameters),
        )
        return runtime.bind(_Bound(struct.pack(f"{len(words)}q", *words), self._frame_layout))


class _Bound(NamedTuple):
    job: bytes
    frame_layout: bytes


class DirectJob(NamedTuple):
    """A launch as native code can make it: `function(job, frame, rows)`."""

    function: int
    job: bytes
    rows: int


def direct_job(launch: Launch, pointers: int) -> DirectJob | None:
    """If it is a CPU launch for one thread, whose frame is that many pointers in their order."""
    bound = getattr(launch.func, "__self__", None) if isinstance(launch, partial) else None
    if not (isinstance(bound, _Bound) and bound.frame_layout == _frame_layout(range(pointers), "")):
        return None
    return DirectJob(_runtime().run_job, bound.job, cast(Any, launch).args[0])


def _frame_layout(slots: Sequence[int], number_codes: str) -> bytes:
    kinds = {"q": entry_code.INTEGER_WORD, "d": entry_code.FLOAT_WORD}
    words = [word for slot in slots for word in (entry_code.POINTER_WORD, slot)]
    words += [word for index, code in enumerate(number_codes) for word in (kinds[code], index)]
    return struct.pack(f"{1 + len(words)}q", len(words) // 2, *words)


class _Runtime(NamedTuple):
    pool: int
    bind: native.Binder
    run_job: int

    def reserve(self, workspace_bytes: int) -> None:
        """From its next launch on, every thread has this much workspace."""
        size = ctypes.c_int64.from_address(self.pool + Pool.WORKSPACE_BYTES)
        if workspace_bytes > size.value:
            with forking.postponed:
                size.value = max(size.value, workspace_bytes)


@forking.once
def _runtime() -> _Runtime:
    triple, libc = llvm.host_triple(), ctypes.CDLL(None)
    imports = native.addresses(ctypes.pythonapi, *pool_code.PYTHON_IMPORTS, *entry_code.PYTHON_IMPORTS)
    imports |= native.addresses(libc, *pool_code.C_IMPORTS)

    def write() -> Module:
        module = Module()
        entry_code.write(module, pool_code.write(module, triple, time.CLOCK_MONOTONIC))
        return module

    binders = native.load("pool", write, [entry_code.ENTRY, entry_code.RUN_JOB], imports)
    pool = native.permanent(bytes(Pool.SIZE + 64)) + 63 & -64
    if libc.pthread_key_create(ctypes.c_void_p(pool + Pool.WORKSPACE_KEY), libc.free):
        raise MemoryError("no thread-local key is left for the workspace")
    _empty(libc, pool)
    os.register_at_fork(after_in_child=lambda: _empty(libc, pool))
    return _Runtime(pool, binders[entry_code.ENTRY], binders[entry_code.RUN_JOB].address)


def _empty(libc: ctypes.CDLL, pool: int) -> None:
    """Make it a pool with no workers, which is what a forked child has."""
    ctypes.memset(pool + Pool.STATE, 0, Pool.SIZE - Pool.STATE)
    libc.pthread_mutex_init(ctypes.c_void_p(pool + Pool.MUTEX), None)
    libc.pthread_cond_init(ctypes.c_void_p(pool + Pool.CONDITION), None)
