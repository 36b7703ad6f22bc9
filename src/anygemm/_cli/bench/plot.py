"""Draws results: for each machine, the ratios by group beside a roofline."""

from __future__ import annotations

import importlib.util
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ..._core.errors import UnsupportedError
from ..case import Case
from .results import Machines, Point, Series

_SUFFIXES = (".png", ".svg", ".pdf")
_INK, _GREY, _WIN, _LOSS = "#222222", "#9aa0a6", "#2a78b5", "#d9541e"
_TYPE_COLOURS = {
    "float64": "#7b52ab",
    "float32": "#2a78b5",
    "float16": "#d6549c",
    "bfloat16": "#2e9e5b",
    "int8": "#d9541e",
    "float8_e4m3fn": "#d4a017",
}
_OTHER_TYPES = "#8c6d5a"
_STYLE = {
    "font.size": 10,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.axisbelow": True,
    "grid.color": "#e8eaed",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.handletextpad": 0.2,
}


def check_possible(path: str) -> None:
    """Refuses now what `draw` would refuse after the whole run."""
    if not importlib.util.find_spec("matplotlib"):
        raise UnsupportedError(f"--plot needs matplotlib: {sys.executable} -m pip install matplotlib")
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--plot takes a name that ends in {', '.join(_SUFFIXES)}, not {path!r}")
    if not Path(path).parent.is_dir():
        raise ValueError(f"{path}: there is no such folder")


def draw(machines: Machines, path: str) -> Any:
    """Saves the figure, and returns it."""
    import matplotlib
    from matplotlib.figure import Figure

    machines = {name: groups for name, groups in machines.items() if any(x.points for x in groups.values())}
    if not machines:
        raise ValueError("there is nothing to plot: no case of a group was measured")
    heights = [max(3.2, 1.2 + 0.24 * len(groups)) for groups in machines.values()]
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(11, sum(heights)), layout="constrained")
        rows = figure.subfigures(len(machines), squeeze=False, height_ratios=heights)[:, 0]
        for row, (machine, groups) in zip(rows, machines.items(), strict=True):
            row.suptitle(machine, x=0.01, ha="left", fontweight="bold")
            left, right = row.subplots(1, 2, gridspec_kw={"wspace": 0.06})
            _ratios(left, groups)
            _roofline(right, [point for x in groups.values() if not x.host_time for point in x.points])
        figure.savefig(path, dpi=120)
    return figure


def _ratios(axes: Any, groups: dict[str, Series]) -> None:
    found = {name: [point.ratio for point in x.points if point.ratio] for name, x in groups.items()}
    ratios = {name: values for name, values in found.items() if values}
    if not ratios:
        axes.set_axis_off()
        return
    for row, (name, values) in enumerate(ratios.items()):
        mean = statistics.geometric_mean(values)
        # Spread in height, so that equal ratios do not hide one another.
        heights = row + np.linspace(-0.25, 0.25, len(values) + 2)[1:-1]
        colours = [_WIN if value >= 1 else _LOSS for value in values]
        axes.scatter(
            values, heights, s=22 if len(values) < 30 else 7, c=colours, alpha=0.6, lw=0, label="a case"
        )
        axes.plot(groups[name].target, row, "|", color=_GREY, ms=13, mew=2, label="target")
        axes.plot(mean, row, "D", color=_INK, ms=4.5, label="geometric mean")
        axes.text(1.01, row, f"{mean:.2f}", transform=axes.get_yaxis_transform(), va="center", weight="bold")
    axes.axvline(1, color=_INK, linewidth=0.8, zorder=0.9)
    axes.set(xscale="log", xlabel="the fastest peer's time over anygemm's", ylim=(len(ratios) - 0.4, -0.6))
    low, high = axes.get_xlim()
    ticks = [0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 20, 50, 100] + [0.75, 1.5] * bool(high / low < 20)
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xlim(min(low, 0.72), max(high, 1.6))
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.minorticks_off()
    axes.grid()
    handles, labels = axes.get_legend_handles_labels()
    legend = axes.legend(handles[:3], labels[:3], ncols=3, loc="lower left", bbox_to_anchor=(0, 0.97))
    legend.legend_handles[0].set_color(_WIN)


def _type_name(case: Case) -> str:
    return case.dtype if case.dtype in _TYPE_COLOURS and case.precision == "ieee" else "other"


def _roofline(axes: Any, points: list[Point]) -> None:
    """The roofs are the best that anyone reached in these runs, or a processor's measured peak."""
    if not points:
        axes.set_axis_off()
        return
    on_cpu = any(point.share_of_peak for point in points)
    unit, scale = ("GOP/s", 1e9) if on_cpu else ("TOP/s", 1e12)
    intensities = np.array([point.case.operations / point.case.moved_bytes for point in points])
    ours = np.array([point.case.operations / point.seconds / scale for point in points])
    theirs = ours / [point.ratio or np.nan for point in points]
    best = np.fmax(ours, theirs)
    peaks = np.fmax(best, ours / [point.share_of_peak or np.nan for point in points])
    bandwidth = (best / intensities).max()
    first, last = intensities.min() / 1.5, intensities.max() * 1.5

    axes.vlines(intensities, ours, theirs, color=_GREY, linewidth=0.5, alpha=0.6)
    axes.plot(intensities, theirs, "o", color=_GREY, mfc="none", ms=3.5, mew=0.7, label="fastest peer")
    types = np.array([_type_name(point.case) for point in points])
    for name in dict.fromkeys(types):
        own, colour = types == name, _TYPE_COLOURS.get(name, _OTHER_TYPES)
        axes.plot(intensities[own], ours[own], "o", color=colour, ms=4, mew=0, alpha=0.85, label=name)
        ridge = peaks[own].max() / bandwidth
        if name != "other" and intensities[own].max() > 2 * ridge:  # else no case can show this roof
            axes.plot([max(ridge, first), last], [ridge * bandwidth] * 2, color=colour, linewidth=0.8)
    slope = np.array([first, np.clip(peaks.max() / bandwidth, first, last)])
    memory = f"{bandwidth * scale / 1e9:,.0f} GB/s"
    axes.plot(slope, slope * bandwidth, color=_INK, linewidth=0.8, label=memory)
    axes.set(
        xscale="log", yscale="log", xlabel="operations for each byte of operands and result", ylabel=unit
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid()
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), handlelength=1.2, borderaxespad=0)
