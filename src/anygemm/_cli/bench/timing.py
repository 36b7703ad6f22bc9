"""Races contenders: interleaved, in shuffled order, over operands that rotate through memory."""

from __future__ import annotations

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ..operands import Operands

_WARM_SECONDS = 0.15  # long enough for the last contender's idle threads to stop spinning
_HOPELESS = 2.5  # a peer this many times slower than another leaves the race
_GRAPH_SECONDS = 0.005


class Entry(NamedTuple):
    function: Callable[..., Any]
    arguments: list[Operands]  # for each set of operands


class Timed(NamedTuple):
    seconds: list[float]  # for one call, in each round
    result: Any  # of a call made as the timed ones were


def paired_ratio(peer: Timed, ours: Timed) -> float:
    """The median over rounds, which cancels the drift of a power-limited clock."""
    return statistics.median(theirs / mine for theirs, mine in zip(peer.seconds, ours.seconds, strict=False))


def race_on_host(
    entries: list[Entry], threads: int, rounds: int | None, drain: Callable[[], None] | None = None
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
        end = time.perf_counter() + _WARM_SECONDS
        seconds = sample(entry, 1)
        while time.perf_counter() < end:
            seconds = sample(entry, calls_for(seconds))
        return seconds

    def calls_for(seconds: float) -> int:
        # A GPU's queue holds about a thousand launches, and blocks the host when it is full.
        return min(math.ceil(0.004 / seconds), 200 if drain else 10_000)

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
        rounds = (rounds or 3) - 1
    else:
        rounds = rounds or max(3, min(25, int(2.0 / sum(first[index] for index in racing))))
        times = [[] if index in racing else seconds for index, seconds in enumerate(times)]
    for _ in range(rounds):
        for index in random.sample(racing, len(racing)):
            entry = entries[index]
            times[index].append(turn(entry) if shared_cores else sample(entry, calls_for(first[index])))
    return [
        Timed(seconds, entry.function(*entry.arguments[-1]))
        for entry, seconds in zip(entries, times, strict=True)
    ]


def race_in_graphs(entries: list[Entry], rounds: int | None) -> list[Timed]:
    """Time replays of CUDA graphs. The current stream must not be the default one, which cannot capture."""
    import torch

    def elapsed(work: Callable[[], object]) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        work()  # keeps the card busy while the timed work is queued
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def run(entry: Entry, passes: int) -> Any:
        for arguments in (entry.arguments * passes)[:-1]:
            entry.function(*arguments)
        return entry.function(*entry.arguments[-1])

    def capture(entry: Entry) -> tuple[Any, int, Any]:
        passes = math.ceil(_GRAPH_SECONDS / elapsed(lambda: run(entry, 1)))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            result = run(entry, passes)
        return graph, passes * len(entry.arguments), result

    captured = [capture(entry) for entry in entries]
    times: list[list[float]] = [[] for _ in entries]
    for _ in range(rounds or 31):
        for index in random.sample(range(len(entries)), len(entries)):
            graph, calls, _ = captured[index]
            times[index].append(elapsed(graph.replay) / calls)

    timed = []
    for (graph, _, result), seconds in zip(captured, times, strict=True):
        outputs = result if isinstance(result, tuple) else (result,)
        for output in outputs:
            output.fill_(math.nan if output.is_floating_point() else 99)
        graph.replay()
        timed.append(Timed(seconds, tuple(output.clone() for output in outputs)))
    torch.cuda.synchronize()
    return timed
