"""Shares seeds among worker processes, and outlives their crashes and hangs."""

import multiprocessing
import signal
import time
from multiprocessing.connection import wait
from typing import NamedTuple


class Outcome(NamedTuple):
    seed: int
    counts: dict
    faults: list  # of (the problem's index, a message)


def _serve(*arguments):
    from .worker import serve  # only workers load NumPy and the library

    serve(*arguments)


class _Process:
    def __init__(self, options):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.progress = context.RawArray("q", 2)
        self.process = context.Process(target=_serve, args=(options, theirs, self.progress), daemon=True)
        self.process.start()
        theirs.close()

    def give(self, seed):
        self.seed, self.pulse, self.pulse_time = seed, self.progress[1], time.monotonic()
        self.connection.send(seed)

    def outcome(self, patience):
        """None while it is at work; otherwise the outcome, and whether the process can take more."""
        if self.connection.poll():
            try:
                counts, faults, is_sound = self.connection.recv()
            except (EOFError, ConnectionError):
                self.process.join()
                code = self.process.exitcode
                return self._lost(
                    f"the process died of {signal.Signals(-code).name if code < 0 else 'an error'}"
                )
            return Outcome(self.seed, counts, faults), is_sound
        if self.progress[1] != self.pulse:
            self.pulse, self.pulse_time = self.progress[1], time.monotonic()
        is_hung = time.monotonic() - self.pulse_time > patience
        return self._lost(f"the process hung for {patience:g} s") if is_hung else None

    def _lost(self, message):
        return Outcome(self.seed, {}, [(self.progress[0], message)]), False

    def stop(self):
        self.process.kill()
        self.process.join()


def outcomes(options, seeds):
    """Yields each seed's outcome as it arrives."""
    seeds, working = iter(seeds), []

    def employ(process=None):
        if time.time() < options.deadline and (seed := next(seeds, None)) is not None:
            working.append(process or _Process(options))
            working[-1].give(seed)
        elif process:
            process.stop()

    try:
        for _ in range(options.processes):
            employ()
        while working:
            wait([process.connection for process in working], timeout=0.25)
            for process in list(working):
                if finished := process.outcome(options.patience):
                    outcome, is_sound = finished
                    working.remove(process)
                    if not is_sound:
                        process.stop()
                    employ(process if is_sound else None)
                    yield outcome
    finally:
        for process in working:
            process.stop()
