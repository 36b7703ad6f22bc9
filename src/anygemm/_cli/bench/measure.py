"""Runs one case from its operands to its figures. This happens in a worker process."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..._core import dtypes
from ..case import Case
from ..operands import gpu_torch, operand_sets
from . import contenders, timing
from .check import PEER_RELATIVE_ERROR, Reference, Verdict


class Settings(NamedTuple):
    device: str
    threads: int = 1
    rounds: int | None = None
    compiled_peer: bool = False


@dataclass
class Outcome:
    fault: str | None = None  # why the case failed; the figures may then be missing
    algorithm: str = ""
    seconds: float | None = None
    peer: str | None = None  # the fastest
    ratio: float | None = None
    peer_seconds: dict[str, float] = field(default_factory=dict)
    share_of_peak: float | None = None
    relative_error: float | None = None
    notes: list[str] = field(default_factory=list)


def describe_machine(device: str) -> str:
    versions = []
    for package in ("numpy", "torch"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    if device == "cpu":
        from ..._engines import cpu

        return f"{cpu.describe()}; {', '.join(versions)}"
    return f"{gpu_torch().cuda.get_device_name()}; {', '.join(versions)}"


def compile_kernels(case: Case, settings: Settings) -> None:
    """Leave the case's kernels in the disk cache."""
    (operands,) = operand_sets(case, settings.device)
    contender, _ = contenders.ours(case, operands)
    contender.function(*contender.prepare(*operands))
    gpu_torch().cuda.synchronize()


def measure(case: Case, host_time: bool, settings: Settings) -> Outcome:
    if settings.device == "cpu":
        _peak_rate(case.dtype)
        return _measure(case, host_time, settings)
    with gpu_torch().cuda.stream(_side_stream()):
        return _measure(case, host_time, settings)


@functools.cache
def _side_stream() -> Any:
    return gpu_torch().cuda.Stream()


def _measure(case: Case, host_time: bool, settings: Settings) -> Outcome:
    sets = operand_sets(case, settings.device, 1 if host_time else _set_count(case, settings.device))
    reference = Reference(case, sets[0])
    mine, algorithm = contenders.ours(case, sets[0])
    outcome = Outcome(algorithm=algorithm)

    def enter(contender: contenders.Contender) -> timing.Entry:
        entry = timing.Entry(contender.function, [contender.prepare(*operands) for operands in sets])
        entry.function(*entry.arguments[0])  # compiles
        return entry

    entries = {mine.name: enter(mine)}
    for peer in contenders.peers(case, settings.device, settings.compiled_peer and not host_time):
        try:
            entries[peer.name] = enter(peer)
        except (RuntimeError, TypeError) as error:
            outcome.notes.append(f"{peer.name} cannot run this: {str(error).strip().splitlines()[0]}")
    ours, *others = _race(list(entries.values()), host_time, settings)

    def judge(result: Any) -> Verdict:
        return reference.judge(gpu_torch().from_dlpack(result) if case.on_cupy else result)

    outcome.fault, outcome.relative_error = judge(ours.result)
    outcome.seconds = statistics.median(ours.seconds)
    ratios = {}
    for name, timed in zip(list(entries)[1:], others, strict=True):
        peer_error = judge(timed.result).relative_error
        if peer_error > PEER_RELATIVE_ERROR:
            outcome.notes.append(f"{name} is left out: its relative error is {peer_error:.2g}")
            continue
        outcome.peer_seconds[name] = statistics.median(timed.seconds)
        ratios[name] = timing.paired_ratio(timed, ours)
        if case.precision == "split":
            outcome.notes.append(
                f"relative error {outcome.relative_error:.2g}, and {peer_error:.2g} for {name}"
            )
            if outcome.relative_error > peer_error:
                outcome.fault = outcome.fault or f"less accurate than {name}"
    if ratios:
        outcome.peer = min(ratios, key=outcome.peer_seconds.__getitem__)
        outcome.ratio = ratios[outcome.peer]
    if settings.device == "cpu" and (peak := _peak_rate(case.dtype)):
        outcome.share_of_peak = case.operations / outcome.seconds / (peak * settings.threads)
    return outcome


def _race(entries: list[timing.Entry], host_time: bool, settings: Settings) -> list[timing.Timed]:
    if settings.device == "cpu":
        return timing.race_on_host(entries, settings.threads, settings.rounds)
    if host_time:
        return timing.race_on_host(entries, 1, settings.rounds, drain=gpu_torch().cuda.synchronize)
    return timing.race_in_graphs(entries, settings.rounds)


_peak_rates: dict[str, float] = {}


def _peak_rate(dtype: str) -> float:
    """The best reading so far, since a busy neighbour on the core lowers any one of them."""
    from ..._engines.cpu.peak import peak_rate

    _peak_rates[dtype] = max(_peak_rates.get(dtype, 0.0), peak_rate(dtypes.BY_NAME[dtype]) or 0.0)
    return _peak_rates[dtype]


def _set_count(case: Case, device: str) -> int:
    """Enough sets of operands to overflow the last-level cache."""
    if device == "cpu":
        return min(math.ceil(1.5 * _last_level_cache_bytes() / case.input_bytes), 20_000)
    cache_bytes: int = gpu_torch().cuda.get_device_properties(device).L2_cache_size
    return min(1 + math.ceil(2 * cache_bytes / case.input_bytes), 1000)


@functools.cache
def _last_level_cache_bytes() -> int:
    sizes = []
    for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(path.read_text().strip().removesuffix("K")) << 10)
    return max(sizes, default=64 << 20)
