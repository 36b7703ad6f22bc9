"""The `startup` group: import time, first calls, compiles and workspace, each in a new process."""

from __future__ import annotations

import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ... import get_num_threads, matmul
from ..._runtime import cache
from ..case import DEFAULT_DTYPES, Case
from ..operands import gpu_torch, operand_sets
from .worker import Worker, WorkerError, environment

_IMPORT_PROBE = "import time, numpy; t = time.perf_counter(); import anygemm; print(time.perf_counter() - t)"


class Reading(NamedTuple):
    what: str
    unit: str
    limit: float
    value: float | None
    fault: str | None = None


def readings(device: str, threads: int) -> Iterator[Reading]:
    on_cpu = device == "cpu"
    # As pip does when it installs. A checkout may have no bytecode, and Python's compiler is not on trial.
    compileall.compile_dir(Path(__file__).parents[2], quiet=2)
    yield Reading("import anygemm, beyond NumPy", "ms", 50, 1e3 * _import_seconds(threads))
    with tempfile.TemporaryDirectory() as folder:

        def read(what: str, unit: str, limit: float, probe: Callable[[str], float]) -> Reading:
            try:
                # NVRTC has a cache of its own, which would make an empty one of ours look fast.
                with Worker(threads, {"ANYGEMM_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}) as worker:
                    return Reading(what, unit, limit, worker.call(probe, device, timeout=120))
            except WorkerError as error:
                return Reading(what, unit, limit, None, str(error))

        yield read("first call, empty cache", "s", 0.5 if on_cpu else 3, _first_call_seconds)
        yield read("first call, warm cache", "s", 0.2, _first_call_seconds)
        yield read("kernels compiled over M = 1..4096", "kernels", 12, _kernels_over_m)
        if on_cpu:
            yield read("workspace for each thread", "MiB", 16, _host_workspace_mebibytes)
        else:
            yield read("workspace", "MiB", 64, _gpu_workspace_mebibytes)


def _import_seconds(threads: int) -> float:
    command = [sys.executable, "-c", _IMPORT_PROBE]
    return statistics.median(
        float(subprocess.check_output(command, env=environment(threads))) for _ in range(5)
    )


def _layer(device: str) -> tuple[Any, ...]:
    """Activations and weights. The probes share them, and so the kernels in their cache."""
    width = 768 if device == "cpu" else 4096
    return operand_sets(Case(4096, width, width, DEFAULT_DTYPES[device]), device)[0]


def _wait(device: str) -> None:
    if device != "cpu":
        gpu_torch().cuda.synchronize()


def _first_call_seconds(device: str) -> float:
    a, b = _layer(device)
    _wait(device)
    start = time.perf_counter()
    matmul(a[:512], b)
    _wait(device)
    return time.perf_counter() - start


def _kernels_over_m(device: str) -> float:
    a, b = _layer(device)
    # Every M would take a core a minute; a prime step still meets every remainder of a tile.
    for m in (*range(1, 257), *range(257, 4096, 61 if device == "cpu" else 1), 4096):
        matmul(a[:m], b)
    _wait(device)
    return cache.usage()[0]


def _host_workspace_mebibytes(device: str) -> float:
    """How much a large product raises the peak of resident memory."""
    a, b, out = (np.ones((4096, 4096), np.float32) for _ in range(3))
    matmul(a[:128, :128], b[:128, :128])  # loads the compiler
    import resource  # which Windows lacks

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    matmul(a, b, out=out)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return grown / (1 << (20 if sys.platform == "darwin" else 10)) / get_num_threads()


def _gpu_workspace_mebibytes(device: str) -> float:
    memory, most = gpu_torch().cuda, 0
    for m, n, k in ((8192, 8192, 8192), (1024, 1024, 65536), (64, 4096, 14336)):
        ((a, b),) = operand_sets(Case(m, n, k, "bfloat16"), device)
        out = a.new_empty((m, n))
        memory.reset_peak_memory_stats()
        before = memory.memory_allocated()
        matmul(a, b, out=out)
        most = max(most, memory.max_memory_allocated() - before)
    return most / (1 << 20)
