"""Fills the kernel cache from several processes before a GPU is timed, as NVRTC is slow."""

from __future__ import annotations

import contextlib
import os
import queue
from concurrent.futures import ThreadPoolExecutor

from rich.progress import Progress

from ..case import Case
from . import measure
from .outcome import Settings
from .worker import Worker, WorkerError


def compile_in_parallel(cases: list[Case], settings: Settings, first: Worker, progress: Progress) -> None:
    """Compiles the cases' kernels in several workers. `first` stays open, to time them afterwards."""
    waiting: queue.SimpleQueue[Case] = queue.SimpleQueue()
    for case in cases:
        waiting.put(case)
    task = progress.add_task("compiling", total=len(cases))

    def compile_next(worker: Worker) -> bool:
        case = waiting.get_nowait()
        progress.advance(task)
        try:
            return worker.call(measure.compile_kernels, case, settings, timeout=settings.patience(case))
        except WorkerError:  # it fails again when it is timed, and is reported then
            return True

    def drain(worker: Worker) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                compile_next(worker)
        if worker is not first:
            worker.close()

    # A process takes seconds to start, so there is one alone until a kernel is found missing.
    while not waiting.empty() and not compile_next(first):
        pass
    count = max(1, min(15, (os.cpu_count() or 1) - 1, waiting.qsize() // 4))
    if count > 1:
        progress.console.print(f"Compiling the kernels of {waiting.qsize()} cases in {count} processes.")
    with ThreadPoolExecutor(count) as threads:
        try:
            list(threads.map(drain, [first, *(Worker(1) for _ in range(count - 1))]))
        finally:  # after Ctrl-C, leave the threads nothing to do
            with contextlib.suppress(queue.Empty):
                while True:
                    waiting.get_nowait()
    progress.remove_task(task)
