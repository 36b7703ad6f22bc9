"""Runs one case from its operands to its figures. This happens in a worker process."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..._core import dtypes
from ..._core.errors import UnsupportedError
from ..._runtime import cache
from ..case import Case
from ..operands import Operands, gpu_torch, operand_sets
from . import autograd, contenders, contract, fresh, loss, memory, nearest, timing
from .check import FLOAT8_RELATIVE_ERROR, PEER_RELATIVE_ERROR, Reference, Verdict
from .contender import Contender
from .groups import Group
from .outcome import Outcome, Settings


def describe_machine(device: str) -> str:
    versions = []
    for package in ("numpy", "torch"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    if device == "cpu":
        from ..._engines import cpu

        return f"{cpu.describe()}; {', '.join(versions)}"
    return f"{gpu_torch().cuda.get_device_name()}; {', '.join(versions)}"


def compile_kernels(case: Case, settings: Settings) -> bool:
    """Leave the case's kernels in the disk cache. Returns whether any was missing."""
    _trim_gpu_memory()
    before = cache.compiled.total()
    (operands,) = operand_sets(case, settings.device)
    if case.subscripts:
        mine = contract.ours(case)
        mine.function(*mine.prepare(*operands))
    else:
        _, planned = contenders.ours(case, operands)
        if settings.against_tuned:
            _forced_contenders(case, operands, planned.algorithms)
    return cache.compiled.total() > before


def measure(case: Case, group: Group, settings: Settings) -> Outcome:
    if case.method == "fresh":
        return fresh.measure(case, settings)
    if case.method == "autograd":
        return autograd.measure(case, settings)
    if case.method == "loss":
        return loss.measure(case, settings)
    if settings.device == "cpu":
        _peak_rate(case.dtype)
        return _Bench(case, group, settings).measure()
    _trim_gpu_memory()
    with gpu_torch().cuda.stream(_side_stream()):
        return _Bench(case, group, settings).measure()


@functools.cache
def _side_stream() -> Any:
    return gpu_torch().cuda.Stream()


def _trim_gpu_memory() -> None:
    """Earlier graphs' memory stays reserved, and cannot be freed while another is being captured."""
    cuda = gpu_torch().cuda
    free, total = cuda.mem_get_info()
    if free < total / 2:
        cuda.empty_cache()


def _forced_contenders(case: Case, operands: Operands, algorithms: Sequence[str]) -> dict[str, Contender]:
    forced = {}
    for name in algorithms:
        with contextlib.suppress(UnsupportedError):  # a library may know only now that it cannot
            forced[name], _ = contenders.ours(case, operands, name)
    return forced


class _Bench:
    """One case's operands and exact result, and the races that are run on them."""

    def __init__(self, case: Case, group: Group, settings: Settings) -> None:
        self._case, self._host_time, self._settings = case, group.host_time, settings
        self._shows_memory = group.shows_memory
        self._pace, self._widening_peers = group.pace.with_rounds(settings.rounds), group.widening_peers
        count = 1 if group.host_time else _set_count(case, settings.device, self._pace)
        self._sets = operand_sets(case, settings.device, count)
        kind = contract.Reference if case.subscripts else nearest.Reference if case.neighbours else Reference
        self._reference = kind(case, self._sets[0])
        self._outcome = Outcome()

    def measure(self) -> Outcome:
        case, settings, outcome = self._case, self._settings, self._outcome
        if case.subscripts:  # which has no plan
            outcome.algorithm = "einsum"
            self._race_peers(contract.ours(case))
        else:
            mine, planned = contenders.ours(case, self._sets[0])
            outcome.algorithm = planned.algorithm
            self._race_peers(mine)
            if settings.against_tuned and not case.invariant:
                self._race_algorithms(planned.algorithms)
        if settings.device == "cpu" and outcome.seconds and (peak := _peak_rate(case.dtype)):
            outcome.share_of_peak = case.operations / outcome.seconds / (peak * settings.threads)
        return outcome

    def _race_peers(self, mine: Contender) -> None:
        settings, outcome = self._settings, self._outcome
        entries = {mine.name: self._enter(mine)}
        with_compiled = settings.torch_compile and not self._host_time
        for peer in contenders.peers(self._case, settings.device, with_compiled, self._widening_peers):
            try:
                entries[peer.name] = self._enter(peer)
            except (RuntimeError, TypeError) as error:
                outcome.notes.append(f"{peer.name} cannot run this: {str(error).strip().splitlines()[0]}")
        if self._widening_peers and len(entries) > 1:
            outcome.notes.clear()  # no library has every type, so refusals are expected
        ours, *others = self._race(list(entries.values()), self._pace)
        outcome.fault, error_of_ours = self._judge(ours)
        outcome.relative_error = error_of_ours
        peer_times = {}
        for name, timed in zip(list(entries)[1:], others, strict=True):
            peer_error = self._judge(timed).relative_error
            if peer_error > PEER_RELATIVE_ERROR + FLOAT8_RELATIVE_ERROR * (self._case.precision == "fp8"):
                outcome.notes.append(f"{name} is left out: its relative error is {peer_error:.2g}")
                continue
            peer_times[name] = timed.seconds
            if self._case.precision == "split":
                outcome.notes.append(f"relative error {error_of_ours:.2g}, and {peer_error:.2g} for {name}")
                if error_of_ours > peer_error:
                    outcome.fault = outcome.fault or f"less accurate than {name}"
        outcome.set_times(ours.seconds, peer_times)
        if self._shows_memory:
            names = (mine.name, *peer_times)
            outcome.set_peaks({name: memory.peak_bytes(entries[name], settings.device) for name in names})

    def _race_algorithms(self, algorithms: Sequence[str]) -> None:
        """The heat's winner meets the default afresh, since the least of many noisy times reads too low."""
        outcome = self._outcome
        forced = _forced_contenders(self._case, self._sets[0], algorithms)
        outcome.best_algorithm, outcome.tuning_gain = outcome.algorithm, 1.0
        if len(forced) < 2:
            return
        entries = {name: self._enter(contender) for name, contender in forced.items()}
        heat = [timed.seconds for timed in self._race(list(entries.values()), timing.HEAT)]
        outcome.algorithm_seconds = dict(zip(entries, map(statistics.median, heat), strict=True))
        best = min(entries, key=outcome.algorithm_seconds.__getitem__)
        if best == outcome.algorithm:
            return
        default, rival = self._race([entries[outcome.algorithm], entries[best]], self._pace)
        if fault := self._judge(rival).fault:
            outcome.fault = outcome.fault or f"with {best}, {fault}"
        elif (gain := timing.paired_ratio(default.seconds, rival.seconds)) > 1:
            outcome.best_algorithm, outcome.tuning_gain = best, gain

    def _enter(self, contender: Contender) -> timing.Entry:
        entry = timing.Entry(contender.function, [contender.prepare(*operands) for operands in self._sets])
        entry.function(*entry.arguments[0])  # compiles
        return entry

    def _race(self, entries: list[timing.Entry], pace: timing.Pace) -> list[timing.Timed]:
        if self._settings.device == "cpu":
            return timing.race_on_host(entries, self._settings.threads, pace)
        if self._host_time:
            return timing.race_on_host(entries, 1, pace, drain=gpu_torch().cuda.synchronize)
        return timing.race_in_graphs(entries, pace)

    def _judge(self, timed: timing.Timed) -> Verdict:
        result = gpu_torch().from_dlpack(timed.result) if self._case.on_cupy else timed.result
        return self._reference.judge(result)


_peak_rates: dict[str, float] = {}


def _peak_rate(dtype: str) -> float:
    """The best reading so far, since a busy neighbour on the core lowers any one of them."""
    from ..._engines.cpu.peak import peak_rate

    _peak_rates[dtype] = max(_peak_rates.get(dtype, 0.0), peak_rate(dtypes.BY_NAME[dtype]) or 0.0)
    return _peak_rates[dtype]


def _set_count(case: Case, device: str, pace: timing.Pace) -> int:
    """Enough sets of operands to overflow the last-level cache, if the pace allows so many."""
    if device == "cpu":
        return min(math.ceil(1.5 * _last_level_cache_bytes() / case.input_bytes), pace.most_host_sets)
    cache_bytes: int = gpu_torch().cuda.get_device_properties(device).L2_cache_size
    return min(1 + math.ceil(2 * cache_bytes / case.input_bytes), pace.most_graph_sets)


@functools.cache
def _last_level_cache_bytes() -> int:
    sizes = []
    for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(path.read_text().strip().removesuffix("K")) << 10)
    return max(sizes, default=64 << 20)
