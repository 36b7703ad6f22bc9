"""Finds the OpenMP team that a framework keeps, so that our work can run on its threads."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache

from . import forking, native


def team(count: int) -> int:
    """The address of GOMP_parallel, if the framework's team is alive and has `count` threads; else 0."""
    if forking.is_a_child or (found := _loaded()) is None:
        return 0
    parallel, team_size = found
    return parallel if team_size() >= count else 0


@cache
def _loaded() -> tuple[int, Callable[[], int]] | None:
    """GOMP_parallel and omp_get_max_threads, from the libgomp that the process already has."""
    if sys.platform != "linux":
        return None
    try:
        with open("/proc/self/maps") as maps:
            paths = {line.split(maxsplit=5)[-1].strip() for line in maps if "/libgomp" in line}
        # Other packages bundle their own copies.
        path = max(sorted(paths), key=lambda path: "/torch" in path)
        library = ctypes.PyDLL(path, mode=os.RTLD_NOLOAD)
        return native.addresses(library, "GOMP_parallel")["GOMP_parallel"], library.omp_get_max_threads
    except (OSError, ValueError, AttributeError):
        return None
