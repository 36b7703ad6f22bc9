"""Persistent, warp-specialised wgmma and TMA kernels for the H100 and H200, with the epilogue fused."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import inf

from ..._core.problem import Problem
from ..._core.protocols import Algorithm, Declined, Schedule
from . import batch_loop, cost, steps, tma
from .forms import Form, forms_of
from .grid import STREAM, Config, Grid, grid_of, resident_clusters
from .kernels import Kernel, family_of, kernels_of

TAKES_GROUPS = True

_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2))
_SPLITS = (2, 3, 4, 6, 8, 12, 24)
_MIN_SHARE = 2  # steps
_MAX_TILES_LISTED = 6
_MAX_KERNELS = 6
_HOPELESS = 1.1  # times the best estimate so far

Rated = tuple[float, Form, Config]


def algorithms(problem: Problem) -> Sequence[Algorithm] | Declined:
    if (axis := batch_loop.spare_axis(problem)) is not None:
        each = algorithms(batch_loop.at(problem, axis, 0))
        if isinstance(each, Declined):
            return each
        return [Algorithm(name, seconds * problem.shape[axis]) for name, seconds, _ in each]
    offered = forms_of(problem)
    if isinstance(offered, Declined):
        return offered
    rated = [entry for form in offered for entry in _rated(form)]
    if not rated:
        return Declined("no tile has room for this epilogue's operands and outputs")
    rated.sort(key=lambda entry: entry[0])
    return [
        Algorithm(name_of(form, config), seconds, (form, config)) for seconds, form, config in _varied(rated)
    ]


def build(problem: Problem, algorithm: Algorithm, schedule: Schedule) -> None:
    axis = batch_loop.spare_axis(problem)
    if axis is None:
        form, config = algorithm.config
        steps.emit(form, config, schedule)
        return
    for index in range(problem.shape[axis]):
        part = batch_loop.at(problem, axis, index)
        offered = algorithms(part)  # its alignment may differ from the first one's
        assert not isinstance(offered, Declined)
        build(part, next((entry for entry in offered if entry.name == algorithm.name), offered[0]), schedule)


def name_of(form: Form, config: Config) -> str:
    fields = [f"hopper:{config.kernel.tile}"]
    if config.cluster != (1, 1):
        fields.append("cluster={}x{}".format(*config.cluster))
    if config.split != 1:
        fields.append("stream-k" if config.split == STREAM else f"split-k={config.split}")
    if form.loop == "converted":
        fields.append("converting")
    return ",".join(fields)


def _rated(form: Form) -> Iterator[Rated]:
    preparation, estimator, best = cost.preparation_seconds(form), cost.Estimator(form), inf
    for kernel in sorted(usable_kernels(form), key=estimator.least_seconds):
        if estimator.least_seconds(kernel) > _HOPELESS * best:
            break
        for config, grid in configurations(form, kernel):
            seconds = estimator.seconds(config, grid)
            best = min(best, seconds)
            yield preparation + seconds, form, config


def usable_kernels(form: Form) -> Sequence[Kernel]:
    usable = kernels_of(family_of(form), form.problem.device.shared_bytes)
    if form.problem.invariant and form.problem.reduces:
        # The order of a reduction follows the tile, so there must be just one.
        return sorted(usable, key=lambda kernel: abs(kernel.tile.n - 128) + abs(kernel.tile.m - 128))[:1]
    return _menu(form, usable) if form.loop == "direct" and len(usable) > _MAX_KERNELS else usable


def _menu(form: Form, kernels: Sequence[Kernel]) -> list[Kernel]:
    """A few kernels, chosen without a look at M, so that all values of M together compile little."""
    problem = form.problem
    # The deep tiles are for a few rows, where one wave of them should cover N with the most blocks.
    deep = sorted((kernel for kernel in kernels if kernel.tile.lines > 1), key=lambda kernel: kernel.width)
    covering = [kernel for kernel in deep if kernel.width * problem.device.multiprocessors >= problem.n]
    # The widest ping-pong tile beats its cooperative twin, if the epilogue leaves it enough registers.
    widest = [kernel for kernel in kernels if kernel.tile.n == 192 and not kernel.is_short_of_registers]
    menu = [kernel for kernel in kernels if kernel.tile.lines == 1 and kernel.tile.n != 192] + widest[-1:]
    if form.a.copy_reason or form.b.copy_reason:  # the copies are kernels too
        return [kernel for kernel in menu if kernel.tile[:2] != (128, 64)]
    return menu + (covering or deep[-1:])[:1]


def configurations(form: Form, kernel: Kernel) -> Iterator[tuple[Config, Grid]]:
    problem = form.problem
    for cluster in _clusters(problem, kernel):
        whole = Config(kernel, cluster, 1)
        grid = grid_of(form, whole)
        if grid.tiles > tma.MAX_SIZE:
            continue
        yield whole, grid
        # Every tile sums a row's terms in the same order, unless K is split.
        if not problem.invariant and not problem.groups:
            yield from _splits(form, whole, grid)


def _clusters(problem: Problem, kernel: Kernel) -> list[tuple[int, int]]:
    if problem.groups and problem.groups.axis == "rows":
        return [(1, 1)]  # most groups are a few tiles high, and would leave half of a cluster idle
    return [
        (along_m, along_n)
        for along_m, along_n in _CLUSTERS
        if (along_m == 1 or problem.m > kernel.tile.m) and (along_n == 1 or problem.n > kernel.width)
    ]


def _splits(form: Form, whole: Config, grid: Grid) -> Iterator[tuple[Config, Grid]]:
    resident = resident_clusters(form.problem.device.multiprocessors, whole.cluster[0] * whole.cluster[1])
    remainder = grid.tiles % resident
    if remainder == 0 or resident * grid.steps > tma.MAX_SIZE:
        return
    for split in (*(split for split in _SPLITS if split * remainder <= resident), STREAM):
        config = whole._replace(split=split)
        shared = grid_of(form, config)
        if _MIN_SHARE <= shared.stream_share < grid.steps:
            yield config, shared


def _varied(rated: list[Rated]) -> list[Rated]:
    """A list short enough to race: the best use of the best tiles, and of each other feature."""
    chosen, tiles, features = [], set[object](), set[object]()
    for entry in rated:
        _, form, config = entry
        own = {form.loop, config.cluster, min(config.split, 2), ("ping-pong", config.kernel.tile.ping_pong)}
        is_new_tile = config.kernel.tile not in tiles and len(tiles) < _MAX_TILES_LISTED
        if is_new_tile or not own <= features:
            chosen.append(entry)
            tiles.add(config.kernel.tile)
            features |= own
    return chosen
