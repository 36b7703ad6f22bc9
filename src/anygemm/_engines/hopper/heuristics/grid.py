"""How a kernel's tiles are dealt out to the multiprocessors. All of it is decided at launch."""

from __future__ import annotations

from math import sqrt
from typing import NamedTuple

from ...._core.sizes import ceil_div, round_up
from ..kernel.variants import LINE_BYTES, KernelVariant
from .workload import Workload

STREAM = 0  # as a split: deal out the steps of the last, partial wave evenly among all clusters
_CACHED_STEPS = 64  # L2 holds what a wave of tiles reads in about this many
_LAUNCH_STEPS, _MOST_LAUNCHES = 4096, 256


class Config(NamedTuple):
    kernel: KernelVariant
    cluster: tuple[int, int]  # blocks along M and N, 1 or 2 each
    split: int  # how many clusters share each tile's K, or STREAM

    @property
    def blocks(self) -> int:
        return self.cluster[0] * self.cluster[1]


class TileGrid(NamedTuple):
    """How one launch covers the output. The tiles of one cluster's blocks count as one tile."""

    tiles_m: int
    tiles_n: int
    tiles: int
    steps_per_term: int
    steps: int
    clusters: int
    streamed_tiles: int
    stream_share: int
    a_rows: int
    b_columns: int
    stages: int
    band: int


def resident_clusters(multiprocessors: int, blocks: int) -> int:
    """How many clusters run at once. Each lies within one GPC, so those of four blocks leave gaps."""
    return multiprocessors // blocks if blocks <= 2 else multiprocessors * 10 // 11 // blocks


def read_once(work: Workload, kernel: KernelVariant) -> tuple[bool, bool]:
    """For a and for b: whether it is most of the traffic, and no two tiles read the same part of it."""
    most = 0.75 * work.traffic
    return (
        work.n <= kernel.width and work.m * work.a_bytes > most,
        work.m <= kernel.tile.m and work.b_bytes > most,
    )


def deal(tiles: int, steps: int, resident: int, split: int) -> tuple[int, int, int]:
    """The clusters to launch, the tiles whose steps they share out, and how many of those each takes."""
    clusters, streamed, share = min(tiles, resident), 0, 0
    if split != 1 and (streamed := tiles % resident):
        sharing = resident if split == STREAM else min(resident, streamed * split)
        share = ceil_div(streamed * steps, sharing)
        clusters = max(clusters, ceil_div(streamed * steps, share))
    return clusters, streamed, share


def stream_k_bytes(blocks: int, tile_elements: int, warps: int) -> int:
    """The workspace of stream_k.cuh: each block's 4-byte sums, and a cache line for each warp's flag."""
    return blocks * (4 * tile_elements + warps * LINE_BYTES)


def tile_counts(work: Workload, config: Config) -> tuple[int, int]:
    """How many clusters' tiles cover M, and N."""
    kernel, (cluster_m, cluster_n), _ = config
    return ceil_div(work.m, kernel.tile.m * cluster_m), ceil_div(work.n, kernel.width * cluster_n)


def grid_of(work: Workload, config: Config) -> TileGrid:
    kernel, (cluster_m, cluster_n), split = config
    tile = kernel.tile
    tiles_m, tiles_n = tile_counts(work, config)
    if kernel.family.folds:  # a rectangle of as many tiles as the triangle has: see work.cuh
        tiles_m, tiles_n = ceil_div(tiles_n, 2), tiles_n | 1
    tiles = tiles_m * tiles_n * work.matrices
    steps_per_term = ceil_div(work.k, kernel.tile_k)
    # Only the device knows the groups. These are estimates, for groups that end anywhere in a tile.
    if work.grouped_axis == "rows":
        tiles = max(tiles_m + work.matrices // 2, min(work.matrices, work.m)) * tiles_n
    elif work.grouped_axis:
        steps_per_term = steps_per_term // work.matrices + 1
    steps = steps_per_term * work.passes

    resident = resident_clusters(work.device.multiprocessors, config.blocks)
    clusters, streamed, share = deal(tiles, steps, resident, split)

    a_rows = tile.m
    if kernel.family.a_k_major and cluster_m == 1:
        a_rows = min(tile.m, round_up(work.m, 8 * cluster_n))
    b_columns = kernel.width
    if kernel.family.b_k_major and cluster_n == 1:
        b_columns = min(kernel.width, round_up(work.n, 8 * cluster_m))
    # The tiles in flight cover a square, which shares the most of both factors.
    band = round(sqrt(resident * tile.n * cluster_n / (tile.m * cluster_m)))
    return TileGrid(
        *(tiles_m, tiles_n, tiles, steps_per_term, steps, clusters, streamed, share),
        *(a_rows, b_columns, kernel.stages(a_rows), min(band, tiles_m)),
    )


def launches_of(grid: TileGrid) -> list[TileGrid]:
    """The grid as successive launches, each of which starts all blocks in step again.

    Over a long run blocks drift apart, until one's part of a factor has left L2 when another wants it.
    """
    waves = ceil_div(grid.tiles - grid.streamed_tiles, grid.clusters)
    if grid.steps <= _CACHED_STEPS or waves * grid.steps <= _LAUNCH_STEPS:
        return [grid]
    launches = min(ceil_div(waves * grid.steps, _LAUNCH_STEPS), _MOST_LAUNCHES)
    tiles = ceil_div(waves, launches) * grid.clusters
    # A later launch skips the earlier ones' tiles by calling them streamed, and taking no share of them.
    later = [
        grid._replace(streamed_tiles=first, stream_share=0, tiles=min(first + tiles, grid.tiles))
        for first in range(grid.streamed_tiles + tiles, grid.tiles, tiles)
    ]
    return [grid._replace(tiles=min(grid.streamed_tiles + tiles, grid.tiles)), *later]
