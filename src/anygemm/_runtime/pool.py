"""Turns a compiled kernel into something that Python can call, on one thread or many."""

from __future__ import annotations

import ctypes
import os
import struct
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._core.protocols import OWN_THREADS, Launch
from . import entry_code, forking, llvm, native, openmp, pool_code, threads
from .ir import Module
from .pool_code import Job, Pool

_RELEASE_GIL_SECONDS = 10e-6  # below this, taking the GIL back from another thread would cost far more
_SECONDS_PER_THREAD = 10e-6  # the least work that pays for one more thread
_POLL_SECONDS = 0.05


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
    """A `Launch`. The kernel's frame is the pointers of `slots`, and then the numbers.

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
        self._kernel, self._divide, self._seconds, self._slots = kernel, divide, seconds, tuple(slots)
        self._pack = struct.Struct(f"{len(slots)}Q{number_codes}").pack
        self._pack_with_rows = struct.Struct(f"q{len(slots)}Q{number_codes}").pack
        self._has_numbers, self._rows = bool(number_codes), rows or CallersRows(0, 0)
        self._takes_arrays = not number_codes and self._slots == tuple(range(entry_code.ARRAYS))
        self._useful_threads = max(1, int(seconds / _SECONDS_PER_THREAD))
        self._is_long = seconds > 2 * _POLL_SECONDS
        self._entries: dict[tuple[int, int, bool], _Entries] = {}
        # All is compiled and sized now, so that no step fails after an earlier one has stored results.
        _runtime().reserve(divide(1).workspace_bytes)
        first = self._entries_for(OWN_THREADS)
        self._alone = first if self._useful_threads == 1 else None

    def with_rows(self, m: int) -> Launch:
        """The same work for fewer rows. It needs `rows`."""
        launch: Any = partial(self._launch_rows, m)
        launch.on_arrays = self.on_arrays
        return launch  # type: ignore[no-any-return]

    def _launch_rows(self, m: int, pointers: Sequence[int], numbers: Sequence[Any], stream: int) -> None:
        addresses = [pointers[slot] for slot in self._slots]
        frame = self._pack_with_rows(m, *addresses, *numbers if self._has_numbers else ())
        (self._alone or self._entries_for(stream)).on_rows(frame)

    @property
    def on_arrays(self) -> Callable[..., object] | None:
        """Takes the NumPy arrays a, b and out, and trusts the caller that they are."""
        if not self._takes_arrays:
            return None
        return self._alone.on_arrays if self._alone else self._on_arrays

    def __call__(self, pointers: Sequence[int], numbers: Sequence[Any], stream: int) -> None:
        addresses = [pointers[slot] for slot in self._slots]
        frame = self._pack(*addresses, *numbers) if self._has_numbers else self._pack(*addresses)
        (self._alone or self._entries_for(stream)).on_frame(frame)

    def _on_arrays(self, a: Any, b: Any, out: Any) -> None:
        self._entries_for(OWN_THREADS).on_arrays(a, b, out)

    def _entries_for(self, stream: int) -> _Entries:
        count = min(threads.count_beside(stream), self._useful_threads)
        parallel = openmp.team(count) if stream != OWN_THREADS and count > 1 else 0
        # Only the main thread runs signal handlers.
        polls = self._is_long and threading.current_thread() is threading.main_thread()
        key = count, parallel, polls
        if (entries := self._entries.get(key)) is None:
            entries = self._entries[key] = self._bind(count, parallel, polls)
        return entries

    def _bind(self, count: int, parallel: int, polls: bool) -> _Entries:
        work, runtime = self._divide(count), _runtime()
        runtime.reserve(work.workspace_bytes)
        releases_gil = self._seconds > _RELEASE_GIL_SECONDS
        poll_every = max(1, int(work.tasks * _POLL_SECONDS / self._seconds)) if polls else 0
        words = (  # in the order of Job
            *(self._kernel, work.tasks, min(count, work.tasks), releases_gil),
            *(poll_every, parallel, runtime.pool, *self._rows),
            *(Job.PARAMETERS + 8 * len(work.parameters), *work.parameters),
        )
        job = struct.pack(f"{len(words)}q", *words)
        return _Entries(*(runtime.binders[f"launch_{name}"](job) for name in ("frame", "rows", "arrays")))


class _Entries(NamedTuple):
    on_frame: Callable[[bytes], object]
    on_rows: Callable[[bytes], object]
    on_arrays: Callable[..., object]


class _Runtime(NamedTuple):
    pool: int
    binders: dict[str, native.Binder]

    def reserve(self, workspace_bytes: int) -> None:
        """From its next launch on, every thread has this much workspace."""
        size = ctypes.c_int64.from_address(self.pool + Pool.WORKSPACE_BYTES)
        if workspace_bytes > size.value:
            with forking.postponed:
                size.value = max(size.value, workspace_bytes)


def layouts_key(a: Any, b: Any) -> bytes:
    """Stands for the types, shapes and strides of two NumPy arrays."""
    return bytes(_runtime().binders["layouts"](None)(a, b))


def finder(table: dict[bytes, tuple[Callable[[], Any], Callable[..., object]]]) -> Callable[[Any, Any], Any]:
    """A native function that multiplies two NumPy arrays, or returns None if `table` lacks their key.

    By `layouts_key`, the table holds the allocator of the result and a launch's `on_arrays`.
    """
    return _runtime().binders["find"](table.get)


_libc = ctypes.CDLL(None)


@forking.once
def _runtime() -> _Runtime:
    triple = llvm.host_triple()
    imports = native.addresses(ctypes.pythonapi, *pool_code.PYTHON_IMPORTS, *entry_code.PYTHON_IMPORTS)
    imports |= native.addresses(_libc, *pool_code.C_IMPORTS)

    def write() -> Module:
        module = Module()
        entry_code.write(module, pool_code.write(module, triple, time.CLOCK_MONOTONIC))
        return module

    binders = native.load("pool", write, entry_code.ENTRIES, imports)
    pool = native.permanent(bytes(Pool.SIZE + 64)) + 63 & -64
    if _libc.pthread_key_create(ctypes.c_void_p(pool + Pool.WORKSPACE_KEY), _libc.free):
        raise MemoryError("no thread-local key is left for the workspace")
    _empty(pool)
    os.register_at_fork(after_in_child=lambda: _empty(pool))
    return _Runtime(pool, binders)


def _empty(pool: int) -> None:
    """Make it a pool with no workers, which is what a forked child has."""
    ctypes.memset(pool + Pool.STATE, 0, Pool.SIZE - Pool.STATE)
    _libc.pthread_mutex_init(ctypes.c_void_p(pool + Pool.MUTEX), None)
    _libc.pthread_cond_init(ctypes.c_void_p(pool + Pool.CONDITION), None)
