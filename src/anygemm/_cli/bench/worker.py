"""A process that does the measuring.

BLAS libraries read their thread counts as they load, and a fault on a GPU ruins the process that caused it.
So the command itself only reports, and starts another worker when one dies or hangs.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


class WorkerError(Exception):
    """The function raised, or its process died or hung."""


class Worker:
    def __init__(self, threads: int, variables: Mapping[str, str] | None = None) -> None:
        self._environment = {**environment(threads), **(variables or {})}
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def call(self, function: Callable[..., T], *arguments: Any, timeout: float) -> T:
        if self._process is None:
            command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=self._environment)
            timeout += 60  # importing PyTorch from a cold disk
        process = self._process
        assert process.stdin and process.stdout
        try:
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            if not select.select([process.stdout], [], [], timeout)[0]:
                self.close()
                raise WorkerError(f"no answer in {timeout:.0f} s")
            value: T
            value, error, healthy = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError):
            status = process.wait()
            self.close()
            raise WorkerError(f"the process ended with status {status}") from None
        if not healthy:
            self.close()
        if error:
            raise WorkerError(error)
        return value

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


def environment(threads: int) -> dict[str, str]:
    # These two pin OpenBLAS to kernels and block sizes that may not suit the processor.
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    libraries = ("ANYGEMM", "OMP", "OPENBLAS", "MKL")
    return kept | {f"{library}_NUM_THREADS": str(threads) for library in libraries}


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command ends its workers
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries print
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer: tuple[Any, str | None, bool] = function(*arguments), None, True
        except Exception as error:
            answer = None, f"{type(error).__name__}: {' '.join(str(error).split())[:400]}", _is_healthy(error)
        pickle.dump(answer, answers)
        answers.flush()


def _is_healthy(error: Exception) -> bool:
    """Whether the process can go on. A broken capture leaves PyTorch's allocator in that capture."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return True
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return "captur" not in str(error).lower()
