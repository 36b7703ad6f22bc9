"""Lists the configurations that can run a workload, and ranks them by their estimates."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import inf
from typing import NamedTuple

from .. import tma
from ..kernel.variants import KernelVariant, kernels_of
from . import estimates
from .grid import STREAM, Config, TileGrid, grid_of, resident_clusters
from .workload import Workload

_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2))
_SPLITS = (2, 3, 4, 6, 8, 12, 24)
_MIN_SHARE = 2  # steps
_MAX_TILES_LISTED = 6
_MAX_KERNELS = 6
_HOPELESS = 1.1  # times the best estimate so far


class Rated(NamedTuple):
    seconds: float
    config: Config


@lru_cache(maxsize=4096)
def shortlist(work: Workload) -> tuple[Rated, ...]:
    """The configurations to offer, best first: one for each good tile, cluster, split and schedule."""
    chosen, tiles, features = [], set[object](), set[object]()
    for entry in ranked(work, _HOPELESS):
        kernel, cluster, split = entry.config
        own = {cluster, min(split, 2), ("ping-pong", kernel.tile.ping_pong)}
        is_new_tile = kernel.tile not in tiles and len(tiles) < _MAX_TILES_LISTED
        if is_new_tile or not own <= features:
            chosen.append(entry)
            tiles.add(kernel.tile)
            features |= own
    return tuple(chosen)


def ranked(work: Workload, hopeless: float) -> list[Rated]:
    """Best first, without the kernels whose arithmetic alone takes `hopeless` times the best estimate."""
    rated, best = [], inf
    for kernel in sorted(usable_kernels(work), key=lambda kernel: estimates.least_seconds(work, kernel)):
        if estimates.least_seconds(work, kernel) > hopeless * best:
            break
        for config, grid in configurations(work, kernel):
            rated.append(Rated(estimates.seconds(work, config, grid), config))
            best = min(best, rated[-1].seconds)
    return sorted(rated, key=lambda entry: entry.seconds)


def usable_kernels(work: Workload) -> Sequence[KernelVariant]:
    usable = kernels_of(work.family, work.device.shared_bytes)
    if work.invariant and work.reduces:
        # The order of a reduction follows the tile, so there must be just one.
        return sorted(usable, key=lambda kernel: abs(kernel.tile.n - 128) + abs(kernel.tile.m - 128))[:1]
    return _menu(work, usable) if work.family.loop == "direct" and len(usable) > _MAX_KERNELS else usable


def _menu(work: Workload, kernels: Sequence[KernelVariant]) -> list[KernelVariant]:
    """A few kernels, chosen without regard to M, so that calls with different M share compiled code."""
    # The deep tiles are for a few rows, where one wave of them should cover N with the most blocks.
    deep = sorted((kernel for kernel in kernels if kernel.tile.lines > 1), key=lambda kernel: kernel.width)
    covering = [kernel for kernel in deep if kernel.width * work.device.multiprocessors >= work.n]
    shallow = [kernel for kernel in kernels if kernel.tile.lines == 1 and not kernel.is_short_of_registers]
    # A ping-pong tile this wide beats its cooperative twin, if the epilogue leaves it enough registers.
    if any(kernel.tile.n == 192 and kernel.tile.ping_pong for kernel in shallow):
        shallow = [kernel for kernel in shallow if kernel.tile.n != 192 or kernel.tile.ping_pong]
    if work.has_copies:  # they are kernels too, and their time dwarfs what the finer choices gain
        shallow = [kernel for kernel in shallow if kernel.tile[:2] not in ((64, 128), (128, 256))]
    return shallow + (covering or deep[-1:])[:1]


def configurations(work: Workload, kernel: KernelVariant) -> Iterator[tuple[Config, TileGrid]]:
    for cluster in _clusters(work, kernel):
        whole = Config(kernel, cluster, 1)
        grid = grid_of(work, whole)
        if grid.tiles > tma.MAX_SIZE:
            continue
        yield whole, grid
        # Every tile sums a row's terms in the same order, unless K is split.
        if not work.invariant and not work.grouped_axis:
            yield from _splits(work, whole, grid)


def _clusters(work: Workload, kernel: KernelVariant) -> list[tuple[int, int]]:
    if work.grouped_axis == "rows":
        return [(1, 1)]  # most groups are a few tiles high, and would leave half of a cluster idle
    return [
        (along_m, along_n)
        for along_m, along_n in _CLUSTERS
        if (along_m == 1 or work.m > kernel.tile.m) and (along_n == 1 or work.n > kernel.width)
        if not work.family.folds or kernel.tile.m * along_m == kernel.width * along_n
        if resident_clusters(work.device.multiprocessors, along_m * along_n)  # a share of a GPU may hold none
    ]


def _splits(work: Workload, whole: Config, grid: TileGrid) -> Iterator[tuple[Config, TileGrid]]:
    resident = resident_clusters(work.device.multiprocessors, whole.blocks)
    remainder = grid.tiles % resident
    if remainder == 0 or resident * grid.steps > tma.MAX_SIZE:
        return
    if work.family.reduces_rows and grid.tiles > resident:  # runs of tiles gain more
        return
    for split in (*(split for split in _SPLITS if split * remainder <= resident), STREAM):
        config = whole._replace(split=split)
        shared = grid_of(work, config)
        if _MIN_SHARE <= shared.stream_share < grid.steps:
            yield config, shared
