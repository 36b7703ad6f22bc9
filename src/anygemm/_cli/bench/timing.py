"""Races contenders: interleaved, in shuffled order, over operands that rotate through memory."""

from __future__ import annotations

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ..operands import Operands, gpu_torch

_SPIN_SECONDS = 0.15  # long enough for the last contender's idle threads to stop spinning
_FEWEST_ROUNDS = 3
_SHORT_SECONDS = 0.05  # of a call whose start on the host could show in its time
_HOPELESS = 2.5  # a peer this many times slower than another leaves the race


class Pace(NamedTuple):
    """How long a race lasts."""

    rounds: int  # on the host, fewer where they would outlast `host_seconds`
    host_seconds: float
    graph_seconds: float  # of one replay, unless one pass over the operands takes longer
    warm_seconds: float = _SPIN_SECONDS  # for each contender on the host
    sample_seconds: float = 0.004  # of one timing on the host, unless one call takes longer
    most_host_sets: int = 20_000  # of operands
    most_graph_sets: int = 1000

    def with_rounds(self, rounds: int | None) -> Pace:
        return self._replace(rounds=rounds, host_seconds=math.inf) if rounds else self


FULL = Pace(31, 2.0, 0.01)
BRISK = Pace(21, 0.6, 0.0015)  # for hundreds of cases, whose mean needs less of each
SWEEP = Pace(
    11, 0.1, 0.0005, warm_seconds=0.01, sample_seconds=0.001, most_host_sets=2000, most_graph_sets=100
)
HEAT = Pace(3, 0.0, 0.001)  # picks one of many contenders for a proper race


class Entry(NamedTuple):
    function: Callable[..., Any]
    arguments: list[Operands]  # for each set of operands


class Timed(NamedTuple):
    seconds: list[float]  # for one call, in each round
    result: Any  # of a call made as the timed ones were
    peak_bytes: int | None = None


def drain_of(device: str) -> Callable[[], None] | None:
    """What waits for the device's queued work, if it has a queue."""
    return gpu_torch().cuda.synchronize if device == "cuda" else None


def paired_ratio(peer: list[float], ours: list[float]) -> float:
    """The median over rounds, which cancels the drift of a power-limited clock."""
    return statistics.median(theirs / mine for theirs, mine in zip(peer, ours, strict=False))


def race_on_host(
    entries: list[Entry], threads: int, pace: Pace, drain: Callable[[], None] | None = None
) -> list[Timed]:
    """Time calls by the host's clock. Ours is the first entry. `drain` waits for a GPU, untimed."""
    set_count = len(entries[0].arguments)
    # One rotation for all, so that nobody finds operands that the last contender left in the cache.
    rotation = itertools.cycle(range(set_count))

    def sample(entry: Entry, calls: int) -> float:
        function = entry.function
        chosen = [entry.arguments[index] for index in itertools.islice(rotation, calls)]
        start = time.perf_counter()
        for arguments in chosen:
            function(*arguments)
        elapsed = time.perf_counter() - start
        if drain:
            drain()
        return elapsed / calls

    def warm(entry: Entry) -> float:
        end = time.perf_counter() + (_SPIN_SECONDS if threads > 1 else pace.warm_seconds)
        seconds = sample(entry, 1)
        while time.perf_counter() < end:
            seconds = sample(entry, calls_for(seconds))
        return seconds

    def calls_for(seconds: float) -> int:
        # A GPU's queue holds about a thousand launches, and blocks the host when it is full.
        return min(math.ceil(pace.sample_seconds / seconds), 200 if drain else 10_000)

    def turn(entry: Entry) -> float:
        calls = calls_for(warm(entry))
        return statistics.median(sample(entry, calls) for _ in range(5))

    # With several threads every turn starts with a warm-up, so the rounds are few and long.
    shared_cores = threads > 1 and not drain
    first = [(turn if shared_cores else warm)(entry) for entry in entries]
    times = [[seconds] for seconds in first]
    best_peer = min(first[1:], default=0.0)
    racing = [index for index, seconds in enumerate(first) if index == 0 or seconds < _HOPELESS * best_peer]
    if shared_cores:
        rounds = (pace.rounds if math.isinf(pace.host_seconds) else _FEWEST_ROUNDS) - 1
    else:
        affordable = pace.host_seconds / sum(first[index] for index in racing)
        rounds = int(min(pace.rounds, max(_FEWEST_ROUNDS, affordable)))
        times = [[] if index in racing else seconds for index, seconds in enumerate(times)]
    for _ in range(rounds):
        for index in random.sample(racing, len(racing)):
            entry = entries[index]
            times[index].append(turn(entry) if shared_cores else sample(entry, calls_for(first[index])))
    return [
        Timed(seconds, entry.function(*entry.arguments[-1]))
        for entry, seconds in zip(entries, times, strict=True)
    ]


def race_in_graphs(entries: list[Entry], pace: Pace) -> list[Timed]:
    """Time replays of CUDA graphs. The current stream must not be the default one, which cannot capture."""
    captured = [_capture(entry, pace.graph_seconds) for entry in entries]
    indices = range(len(entries))
    # Nothing waits between replays, so the card never idles. The first round uploads the graphs, untimed.
    for graph, _, _ in captured:
        graph.replay()
    order = [index for _ in range(pace.rounds) for index in random.sample(indices, len(indices))]
    marks = [_mark()]
    for index in order:
        captured[index].graph.replay()
        marks.append(_mark())
    results = [_replayed_result(one) for one in captured]
    times: list[list[float]] = [[] for _ in entries]
    for index, (start, end) in zip(order, itertools.pairwise(marks), strict=True):
        times[index].append(_elapsed(start, end) / captured[index].calls)
    return list(map(Timed, times, results))


def race_by_events(entries: list[Entry], pace: Pace) -> list[list[float]]:
    """Time long calls on a GPU with no graph, since some peers wait for the host. Ours is the first entry."""

    def queued(index: int, is_short: bool) -> tuple[Any, Any]:
        function, arguments = entries[index].function, entries[index].arguments[0]
        if is_short:  # so that the timed call meets the queue that its own predecessor leaves, as in training
            function(*arguments)
        start = _mark()
        function(*arguments)
        return start, _mark()

    first = [_elapsed(*queued(index, False)) for index in range(len(entries))]
    best_peer = min(first[1:], default=0.0)
    racing = [index for index, seconds in enumerate(first) if index == 0 or seconds < _HOPELESS * best_peer]
    rounds = int(min(pace.rounds, max(_FEWEST_ROUNDS, pace.host_seconds / sum(first[i] for i in racing))))
    order = [index for _ in range(rounds) for index in random.sample(racing, len(racing))]
    marks = [(index, queued(index, first[index] < _SHORT_SECONDS)) for index in order]
    return [
        [_elapsed(*pair) for own, pair in marks if own == index] or [seconds]
        for index, seconds in enumerate(first)
    ]


class _Captured(NamedTuple):
    graph: Any
    calls: int
    result: Any  # of the last call


def _capture(entry: Entry, seconds: float) -> _Captured:
    import torch

    def run(passes: int) -> Any:
        for arguments in (entry.arguments * passes)[:-1]:
            entry.function(*arguments)
        return entry.function(*entry.arguments[-1])

    entry.function(*entry.arguments[0])  # leaves the allocator a block for the result
    start = _mark()
    run(1)
    passes = math.ceil(seconds / _elapsed(start, _mark()))
    # `torch.cuda.graph` would empty the allocator's cache, and refilling it takes longer than a race.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        result = run(passes)
    finally:
        graph.capture_end()
    return _Captured(graph, passes * len(entry.arguments), result)


def _replayed_result(captured: _Captured) -> tuple[Any, ...]:
    """What a replay writes over spoiled memory."""
    outputs = captured.result if isinstance(captured.result, tuple) else (captured.result,)
    for output in outputs:
        output.fill_(math.nan if output.is_floating_point() else 99)
    captured.graph.replay()
    copies = tuple(output.clone() for output in outputs)
    _mark().synchronize()  # the graph's memory goes when the graph does
    return copies


def _mark() -> Any:
    import torch

    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _elapsed(start: Any, end: Any) -> float:
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3
