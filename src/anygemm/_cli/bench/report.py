"""Prints the benchmark's results as they come, and keeps them for the JSON file."""

from __future__ import annotations

import dataclasses
import statistics
from typing import Any

from rich.console import Console

from ... import __version__
from ..case import Case
from ..terminal import duration, significant, size
from . import models
from .groups import Group
from .outcome import Outcome, Settings
from .results import FORMAT
from .startup import Reading

_LONG_GROUP = 20  # cases, from which the worst tenth are listed again


class Report:
    def __init__(self, output: Console, shows_targets: bool = False) -> None:
        self._output, self._shows_targets = output, shows_targets
        self._device = ""
        self._label_width = 0
        self._lines: list[tuple[float, str]] = []  # of this group, with their ratios
        self.failures = 0
        self.record: dict[str, Any] = {"format": FORMAT, "version": __version__, "devices": {}}

    def start_device(self, settings: Settings, machine: str) -> None:
        self._device = settings.device
        entry = {"machine": machine, **settings._asdict(), "groups": {}, "startup": []}
        self.record["devices"][settings.device] = entry
        self._output.print(f"{settings.device}: {machine}", style="bold")
        self._output.print("A ratio is the fastest peer's time over ours: above 1, anygemm is faster.")

    def start_group(self, name: str, group: Group) -> None:
        self._groups[name] = {
            "target": group.target,
            "floor": group.floor,
            "host_time": group.host_time,
            "floor_share": group.floor_share,
            "exempt_types": group.exempt_types,
            "cases": [],
        }
        self._lines = []
        self._label_width = max(len(name), *(len(case.label) for case in group.cases))
        rate = "GOP/s  peak" if self._device == "cpu" else "TOP/s"
        columns = f"{'anygemm':>8}  {rate:>6} {'peer':>8}  ratio  {'fastest peer':<17} algorithm"
        self._output.print(f"\n{name:<{self._label_width}} {columns}", style="bold")

    def add_case(self, name: str, case: Case, outcome: Outcome) -> None:
        self._groups[name]["cases"].append(
            {"label": case.label, **case._asdict(), **dataclasses.asdict(outcome)}
        )
        floor = self._groups[name]["floor"] if self._shows_targets else 1.0
        is_exempt = case.dtype in self._groups[name]["exempt_types"]
        if outcome.seconds is not None:
            style = "yellow" if outcome.ratio is not None and outcome.ratio < floor else None
            line = self._line(case, outcome, outcome.seconds, floor)
            self._output.print(line + " (exempt)" * is_exempt, style=style)
            if outcome.ratio and not is_exempt:
                self._lines.append((outcome.ratio, line))
        if outcome.seconds is not None and outcome.peak_bytes is not None:
            each = [("anygemm", outcome.seconds, outcome.peak_bytes)]
            each += [(peer, outcome.peer_seconds[peer], x) for peer, x in outcome.peer_peak_bytes.items()]
            self._output.print("  " + "; ".join(f"{who} {duration(t)} in {size(x)}" for who, t, x in each))
        if outcome.fault:
            self.failures += 1
            self._output.print(f"{case.label}: FAILED: {outcome.fault}", style="bold red")
        for note in outcome.notes:
            self._output.print(f"  {note}", style="dim")

    def finish_group(self, name: str) -> None:
        group = self._groups[name]
        by_type: dict[str, list[float]] = {}
        for case in group["cases"]:
            if case["ratio"] and not case["fault"] and case["dtype"] not in group["exempt_types"]:
                by_type.setdefault(case["dtype"], []).append(case["ratio"])
        ratios = [ratio for of_type in by_type.values() for ratio in of_type]
        failed = sum(bool(case["fault"]) for case in group["cases"])
        if len(self._lines) >= _LONG_GROUP:
            self._output.print(f"\n{name}, the worst tenth:", style="bold")
            for _, line in sorted(self._lines)[: len(self._lines) // 10]:
                self._output.print(line)
            if len(by_type) > 1:
                means = (
                    f"{dtype} {statistics.geometric_mean(by_type[dtype]):.2f}" for dtype in sorted(by_type)
                )
                self._output.print(f"{name}, means by type: {', '.join(means)}")
        if gains := [case["tuning_gain"] for case in group["cases"] if case["tuning_gain"]]:
            group["tuning_gain"] = gain = statistics.geometric_mean(gains)
            self._output.print(
                f"{name}: the default algorithm takes {gain - 1:.1%} longer than the best on average, "
                f"and {max(gains) - 1:.0%} at worst"
            )
        if not ratios:
            why = f"{failed} FAILED" if failed else "no peer ran; most come from PyTorch (pip install torch)"
            self._output.print(f"{name}: {why}")
            return
        mean, lowest = statistics.geometric_mean(ratios), min(ratios)
        target, floor, share = group["target"], group["floor"], group["floor_share"]
        below = sum(ratio < floor for ratio in ratios)
        met = not failed and mean >= target and (len(ratios) - below) / len(ratios) >= share
        group.update(mean=mean, lowest=lowest, met=met)
        if self._shows_targets:
            scope = f" for {share:.0%} of cases" if share < 1 else ""
            figures = f"mean {mean:.3f} (target {target:.2f}), lowest {lowest:.3f} (floor {floor:.2f}{scope})"
            figures += f", {below} of {len(ratios)} below it" * bool(below)
        else:
            figures = f"mean {mean:.2f}, lowest {lowest:.2f}"
        if failed:
            self._output.print(f"{name}: {figures}: {failed} FAILED", style="bold red")
        else:
            self._print_judged(f"{name}: {figures}", met)

    def _print_judged(self, line: str, met: bool, target: str = "") -> None:
        if self._shows_targets:
            self._output.print(
                f"{line}{target}: {'met' if met else 'missed'}", style="green" if met else "yellow"
            )
        else:
            self._output.print(line)

    def start_models(self) -> None:
        self.record["devices"][self._device]["models"] = []
        self._output.print("\nmodels", style="bold")

    def add_model(self, model: models.Model, result: models.Result) -> None:
        if not result.relative_error <= model.tolerance:
            self.fail_model(model, f"it differs from the unchanged model by {result.relative_error:.2g}")
            return
        entry = self.record["devices"][self._device]
        target = models.target(model)
        peaks = result.peer_peak_bytes or {}
        share = (
            result.peak_bytes / peaks[result.peer] if result.peak_bytes and peaks.get(result.peer) else None
        )
        fits = model.memory_target is None or share is None or share <= model.memory_target
        met = result.ratio >= target and fits
        entry["models"].append({"label": model.label, **result._asdict(), "target": target, "met": met})
        times = ", ".join(f"{peer} {duration(seconds)}" for peer, seconds in result.peer_seconds.items())
        line = f"{model.label}: anygemm {duration(result.seconds)}, {times}; ratio {result.ratio:.2f}"
        self._print_judged(line, met, f" (target {target:.2f})")
        if share is not None and result.peak_bytes:
            each = ", ".join(f"{who} {size(x)}" for who, x in {"anygemm": result.peak_bytes, **peaks}.items())
            limit = (
                f" (target {model.memory_target:.2f})" if model.memory_target and self._shows_targets else ""
            )
            self._output.print(f"  peak memory: {each}; {share:.2f} of {result.peer}'s{limit}")

    def fail_model(self, model: models.Model, fault: str) -> None:
        self.failures += 1
        self.record["devices"][self._device]["models"].append({"label": model.label, "fault": fault})
        self._output.print(f"{model.label}: FAILED: {fault}", style="bold red")

    def skip_model(self, model: models.Model, package: str) -> None:
        self._output.print(f"{model.label}: skipped (pip install {package})", style="dim")

    def start_readings(self) -> None:
        self._output.print("\nstartup", style="bold")

    def add_reading(self, reading: Reading) -> None:
        self.record["devices"][self._device]["startup"].append(reading._asdict())
        if reading.value is None:
            self.failures += 1
            self._output.print(f"{reading.what}: FAILED: {reading.fault}", style="bold red")
            return
        line = f"{reading.what:<34} {reading.value:6.3g} {reading.unit}"
        self._print_judged(line, reading.value <= reading.limit, f" (limit {reading.limit:g})")

    @property
    def _groups(self) -> dict[str, Any]:
        groups: dict[str, Any] = self.record["devices"][self._device]["groups"]
        return groups

    def _line(self, case: Case, outcome: Outcome, seconds: float, floor: float) -> str:
        on_cpu = self._device == "cpu"
        rate = f"{significant(case.operations / seconds / (1e9 if on_cpu else 1e12)):>6}"
        if on_cpu:
            rate += f" {f'{outcome.share_of_peak:.0%}' if outcome.share_of_peak else '-':>5}"
        peer_time, ratio = "-", "- "
        if outcome.peer and outcome.ratio:
            peer_time = duration(outcome.peer_seconds[outcome.peer])
            ratio = f"{outcome.ratio:.2f}{'!' if outcome.ratio < floor and self._shows_targets else ' '}"
        figures = f"{duration(seconds):>8} {rate:>7} {peer_time:>8} {ratio:>7}"
        algorithm = outcome.algorithm
        if outcome.best_algorithm not in (None, algorithm):
            algorithm += f" ({outcome.best_algorithm} is {outcome.tuning_gain:.2f} times as fast)"
        return f"{case.label:<{self._label_width}} {figures} {outcome.peer or '-':<17} {algorithm}"
