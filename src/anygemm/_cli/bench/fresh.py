"""The `fresh` group: calls with an M that the process has never met, timed by the host's clock."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

from ..._runtime import cache
from ..case import Case
from ..operands import Operands, operand_sets
from ..terminal import duration
from . import contenders, timing
from .check import PEER_RELATIVE_ERROR, Reference
from .contender import Contender
from .outcome import Outcome, Settings

_ROUNDS = 16
_CALLS_A_ROUND = 8
_FAR_APART = 5  # how many values of M, each half the last, are timed as the first of their ranges


def measure(case: Case, settings: Settings) -> Outcome:
    """M runs from 1 to the case's."""
    generator = random.Random(0)
    drain = timing.drain_of(settings.device)
    far_apart = [case.m >> halvings for halvings in range(_FAR_APART) if case.m >> halvings]
    warm_up = sorted({*far_apart, *(m for m in range(1, case.m) if m <= 4 or m % 3 == 1)}, reverse=True)
    unmet = sorted(set(range(1, case.m)) - set(warm_up))
    generator.shuffle(unmet)
    del unmet[(settings.rounds or _ROUNDS) * _CALLS_A_ROUND :]

    # A slightly deeper layer loads everybody's kernels, and leaves nobody a plan for the layer that is timed.
    deeper = _Layer(case._replace(k=case.k + 64), settings.device, drain)
    mine, _ = contenders.ours(deeper.case, deeper.operands(case.m))
    racing = [mine, *contenders.peers(case, settings.device, compiled=False)]
    for contender in racing:
        deeper.seconds_a_call(contender, warm_up)

    layer = _Layer(case, settings.device, drain)
    first_of_range = []
    for m in far_apart:
        compiled = cache.compiled.total()
        seconds = layer.seconds_a_call(mine, [m])
        if cache.compiled.total() == compiled:
            first_of_range.append(seconds)
    for contender in racing:
        layer.seconds_a_call(contender, warm_up)

    times: dict[str, list[float]] = {contender.name: [] for contender in racing}
    for start in range(0, len(unmet), _CALLS_A_ROUND):
        for contender in generator.sample(racing, len(racing)):
            seconds = layer.seconds_a_call(contender, unmet[start : start + _CALLS_A_ROUND])
            times[contender.name].append(seconds)

    outcome = Outcome(algorithm=contenders.ours(case, layer.operands(case.m))[1].algorithm)
    if first_of_range:
        outcome.first_of_range_seconds = statistics.median(first_of_range)
        cost = duration(outcome.first_of_range_seconds)
        outcome.notes.append(f"the first M of a range, with its kernel already compiled, takes {cost}")
    _check(layer, racing, unmet, times, outcome)
    outcome.set_times(times.pop(mine.name), times)
    return outcome


class _Layer:
    """One `b`, and rows of `a` for any M up to the case's."""

    def __init__(self, case: Case, device: str, drain: Callable[[], None] | None) -> None:
        self.case, self._drain = case, drain
        ((self._a, self._b, *_),) = operand_sets(case, device)

    def operands(self, m: int) -> Operands:
        if not self.case.groups:
            return self._a[:m], self._b
        # Some experts are more popular than others, and each M is routed afresh.
        popularity = np.random.default_rng(0).dirichlet(np.ones(self.case.groups))
        counts = np.random.default_rng(m).multinomial(m, popularity)
        return self._a[:m], self._b, np.cumsum(counts, dtype=np.int32)

    def seconds_a_call(self, contender: Contender, row_counts: Sequence[int]) -> float:
        function = contender.function
        calls = [contender.prepare(*self.operands(m)) for m in row_counts]
        start = time.perf_counter()
        for arguments in calls:
            function(*arguments)
        elapsed = time.perf_counter() - start
        if self._drain:
            self._drain()
        return elapsed / len(calls)


def _check(
    layer: _Layer,
    racing: list[Contender],
    row_counts: list[int],
    times: dict[str, list[float]],
    outcome: Outcome,
) -> None:
    """Check our result at every timed M, and each peer's at one. A wrong peer is taken out of `times`."""
    mine, *peers = racing
    for m in row_counts:
        operands = layer.operands(m)
        reference = Reference(layer.case._replace(m=m), operands)
        verdict = reference.judge(mine.function(*mine.prepare(*operands)))
        outcome.relative_error = max(outcome.relative_error or 0.0, verdict.relative_error)
        if verdict.fault:
            outcome.fault = f"at M = {m}, {verdict.fault}"
            break
    for peer in peers:
        error = reference.judge(peer.function(*peer.prepare(*operands))).relative_error
        if error > PEER_RELATIVE_ERROR:
            outcome.notes.append(f"{peer.name} is left out: its relative error is {error:.2g}")
            del times[peer.name]
