"""Races the algorithms for a problem on scratch memory, checks each, and stores the winner."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import random
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from .._arrays import Adapter
from .._core.errors import CompileError, UnsupportedError
from .._core.problem import CPU, Problem
from .._core.protocols import Launch
from . import wisdom
from .schedule import Schedule
from .select import Choice
from .trial import Trial

TIMING_SECONDS = 0.5
_SAMPLE_SECONDS = 0.002
_MIN_ROUNDS, _MAX_ROUNDS = 3, 25
_MIN_FINAL_ROUNDS = 6
_SHARE_OF_WINS = 0.75  # of the final's rounds, that the default must lose
_MARGIN = 1.02  # a smaller gain over the cost model's choice is taken for noise
_HOPELESS = 1.3  # an algorithm this many times slower than another is timed no further

Timer = Callable[[], float]
MakeTimer = Callable[[Callable[[int], None]], Timer]


class Race(NamedTuple):
    winner: str
    default: str  # the cost model's choice
    seconds: dict[str, float]  # of each algorithm that gave the right result
    gain: float  # the default's time over the winner's


def tune(
    problem: Problem, adapter: Adapter, engine: str | None, among: Sequence[str], seconds: float, again: bool
) -> Race | None:
    """Spends about `seconds` on the race and up to half as much on its final, besides compiling and checking.

    Returns None where there is nothing to choose, or where a winner is stored already and `again` is off.
    """
    selection = Schedule(problem, Choice(engine, is_tuned=False)).selection
    if selection is None or selection.problem.product is None or problem.invariant:
        return None
    names = [candidate.name for candidate in selection.candidates if candidate.name in among]
    stored = wisdom.lookup(selection.problem, engine)
    if len(names) < 2 or (stored and stored.algorithm in names and not again):
        return None

    schedules = {name: Schedule(problem, Choice(algorithm=name)) for name in names}
    trial = Trial(problem, adapter, max(schedule.workspace_bytes for schedule in schedules.values()))
    sound = _checked(_loaded(schedules, in_parallel=problem.device != CPU), trial)
    with contextlib.ExitStack() as stack:
        if problem.device == CPU:
            make_timer = partial(_host_timer, adapter.stream_getter(CPU)())
        elif problem.device.kind == "hip":
            from .._runtime import hip

            make_timer = partial(hip.timer, problem.device.ordinal)
        else:
            from .._runtime.cuda.stopwatch import Stopwatch

            make_timer = stack.enter_context(Stopwatch(problem.device.ordinal)).timer  # type: ignore[assignment]
        calls = {name: _calls_in_a_sample(make_timer, launches, trial) for name, launches in sound.items()}
        times = _race({name: _timer(make_timer, sound[name], trial, calls[name]) for name in sound}, seconds)
        default = next(iter(times))
        gains = {name: _gain(times[default], samples) for name, samples in times.items()}
        winner, gain = default, 1.0
        medians = {name: statistics.median(samples) for name, samples in times.items()}
        if gains[fastest := max(gains, key=gains.__getitem__)] > _MARGIN:
            # The best of many noisy times is often just the luckiest. Samples of one length are
            # interrupted equally often.
            count = max(calls[default], calls[fastest])
            finalists = [_timer(make_timer, sound[name], trial, count) for name in (default, fastest)]
            theirs, own = _final(finalists[0], finalists[1], seconds / 2)
            medians |= {default: statistics.median(theirs), fastest: statistics.median(own)}
            if _is_clear_win(theirs, own):
                winner, gain = fastest, _gain(theirs, own)

    wisdom.store(selection.problem, engine, wisdom.Winner(winner, selection.problem.shape, medians[winner]))
    return Race(winner, default, medians, gain)


def _gain(theirs: Sequence[float], own: Sequence[float]) -> float:
    """Paired by round, since a power-limited clock drifts."""
    return statistics.median(their / mine for their, mine in zip(theirs, own, strict=False))


def _is_clear_win(theirs: Sequence[float], own: Sequence[float]) -> bool:
    """Other work only ever adds time, so a true winner also has the best sample."""
    wins = sum(mine < their for their, mine in zip(theirs, own, strict=True))
    return _gain(theirs, own) > _MARGIN and wins >= _SHARE_OF_WINS * len(own) and min(own) < min(theirs)


def _loaded(schedules: dict[str, Schedule], in_parallel: bool) -> dict[str, tuple[Launch, ...]]:
    threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 16) if in_parallel else 1)
    try:
        pending = {name: threads.submit(schedule.load) for name, schedule in schedules.items()}
        loaded = {}
        for name, future in pending.items():
            with contextlib.suppress(UnsupportedError, CompileError):  # only loading shows these
                loaded[name] = future.result()
        return loaded
    finally:
        threads.shutdown(cancel_futures=True)


def _checked(loaded: dict[str, tuple[Launch, ...]], trial: Trial) -> dict[str, tuple[Launch, ...]]:
    """Those that agree with the reference engine, or where that is too slow, with the default algorithm."""
    expected, sound = trial.reference_results(), {}
    for name, launches in loaded.items():
        results = trial.results(launches)
        if expected is None:
            expected = results
        if trial.agree(results, expected):
            sound[name] = launches
        else:
            warnings.warn(
                f"anygemm: tuning leaves out {name}, whose result is wrong", RuntimeWarning, stacklevel=2
            )
    if not sound:
        raise UnsupportedError("no algorithm gave the reference engine's result, so none was stored")
    return sound


def _host_timer(stream: int, work: Callable[[int], None]) -> Timer:
    def seconds() -> float:
        start = time.perf_counter()
        work(stream)
        return time.perf_counter() - start

    return seconds


def _calls_in_a_sample(make_timer: MakeTimer, launches: Sequence[Launch], trial: Trial) -> int:
    """Enough for a run that can be measured."""
    return min(math.ceil(_SAMPLE_SECONDS / _timer(make_timer, launches, trial, 1)()), 256)


def _timer(make_timer: MakeTimer, launches: Sequence[Launch], trial: Trial, calls: int) -> Timer:
    """Gives the seconds of one call, from a run of `calls`."""

    def run(stream: int) -> None:
        for pointers in itertools.islice(trial.rotation, calls):
            for launch in launches:
                launch(pointers, trial.numbers, stream)

    timer = make_timer(run)
    return lambda: timer() / calls


def _race(timers: dict[str, Timer], seconds: float) -> dict[str, list[float]]:
    """Each one's time in each round. The first is the default, and stays in to the end."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    racing, end = list(timers), time.monotonic() + seconds
    shuffler = random.Random()  # the shared generator is the caller's
    for finished in range(1, _MAX_ROUNDS + 1):
        for name in shuffler.sample(racing, len(racing)):
            times[name].append(timers[name]())
        if finished >= _MIN_ROUNDS and time.monotonic() > end:
            break
        if finished >= 2:
            best = min(statistics.median(times[name]) for name in racing)
            racing[1:] = [name for name in racing[1:] if min(times[name]) < _HOPELESS * best]
    return times


def _final(default: Timer, rival: Timer, seconds: float) -> tuple[list[float], list[float]]:
    """Fresh times of the two, which take turns to go first."""
    times: dict[Timer, list[float]] = {default: [], rival: []}
    end = time.monotonic() + seconds
    for finished in range(1, _MAX_ROUNDS + 1):
        for timer in (default, rival) if finished % 2 else (rival, default):
            times[timer].append(timer())
        if finished >= _MIN_FINAL_ROUNDS and time.monotonic() > end:
            break
    return times[default], times[rival]
