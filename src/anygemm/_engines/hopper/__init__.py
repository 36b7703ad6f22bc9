"""Persistent, warp-specialised wgmma and TMA kernels for the H100 and H200, with the epilogue fused."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..._core.problem import Problem
from ..._core.protocols import Algorithm, Declined, Schedule
from . import cost, steps, tma
from .forms import Form, forms_of
from .grid import STREAM, Config, Grid, grid_of, resident_clusters
from .kernels import Kernel, family_of, kernels_of

TAKES_GROUPS = True

_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2))
_SPLITS = (2, 3, 4, 6, 8, 12, 16, 32)
_MIN_SHARE = 2  # steps
_MAX_TILES_LISTED = 6


def algorithms(problem: Problem) -> Sequence[Algorithm] | Declined:
    offered = forms_of(problem)
    if isinstance(offered, Declined):
        return offered
    rated = []
    for form in offered:
        preparation = cost.preparation_seconds(form)
        for config, grid in configurations(form):
            rated.append((preparation + cost.kernel_seconds(form, config, grid), form, config))
    if not rated:
        return Declined("no tile has room for this epilogue's operands and outputs")
    rated.sort(key=lambda entry: entry[0])
    return [
        Algorithm(name_of(form, config), seconds, (form, config)) for seconds, form, config in _varied(rated)
    ]


def build(problem: Problem, algorithm: Algorithm, schedule: Schedule) -> None:
    form, config = algorithm.config
    steps.emit(form, config, schedule)


def name_of(form: Form, config: Config) -> str:
    fields = [f"hopper:{config.kernel.tile}"]
    if config.cluster != (1, 1):
        fields.append("cluster={}x{}".format(*config.cluster))
    if config.split != 1:
        fields.append("stream-k" if config.split == STREAM else f"split-k={config.split}")
    if form.loop == "converted":
        fields.append("converting")
    return ",".join(fields)


def configurations(form: Form) -> Iterator[tuple[Config, Grid]]:
    problem = form.problem
    usable = kernels_of(family_of(form), problem.device.shared_bytes)
    if problem.invariant and problem.reduces:
        # The order of a reduction follows the tile.
        usable = tuple(
            sorted(usable, key=lambda kernel: abs(kernel.tile.n - 128) + abs(kernel.tile.m - 128))[:1]
        )
    for kernel in usable:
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


def _varied(rated: list[tuple[float, Form, Config]]) -> list[tuple[float, Form, Config]]:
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
