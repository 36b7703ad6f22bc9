"""Keeps the library usable in the child of a `fork`, which has none of its parent's other threads."""

from __future__ import annotations

import functools
import importlib
import logging  # noqa: F401  (see the hooks below)
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

Loader = TypeVar("Loader", bound=Callable[..., Any])

_FORKED_WITHOUT_EXEC = 0x40  # among Linux's process flags

# Held while importing or compiling: a child forked in the middle would wait for ever for the locks of
# Python's importer or of LLVM. Nothing that waits for a GPU may hold it, as GPUs can wait for one another.
postponed = threading.RLock()


def once(load: Loader) -> Loader:
    """`functools.cache`, for what two threads must not do together, nor a fork interrupt."""
    cached = functools.cache(load)

    def alone(*arguments: Any) -> Any:
        with postponed:
            return cached(*arguments)

    return cast(Loader, functools.update_wrapper(functools.cache(alone), load))


@once
def imported(name: str) -> Any:
    return importlib.import_module(name)


def _was_forked_before_this_import() -> bool:
    try:
        with open("/proc/self/stat", "rb") as status:
            flags = status.read().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


def _start_child() -> None:
    global is_a_child
    is_a_child = True
    postponed.release()


is_a_child = _was_forked_before_this_import()  # if so, other libraries count on threads that are gone
# Later hooks run first. A fork must not hold the lock of `logging` and wait for an import that needs it.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=postponed.acquire, after_in_parent=postponed.release, after_in_child=_start_child
    )
