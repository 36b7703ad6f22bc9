"""How the tiles are dealt out to the multiprocessors. All of it is decided at launch."""

from __future__ import annotations

from math import prod, sqrt
from typing import NamedTuple

from ...._core.problem import product_of
from ...._core.sizes import ceil_div
from ..heuristics.grid import deal, resident_clusters
from .variants import Variant

_PREFETCH_BYTES = 32 << 10  # for each block: about what memory delivers between two kernels


class Config(NamedTuple):
    variant: Variant
    cluster: tuple[int, int] = (1, 1)  # blocks along M and N, 1 or 2 each
    split: int = 1  # how many clusters share each tile's K, or STREAM

    @property
    def blocks(self) -> int:
        return self.cluster[0] * self.cluster[1]


class Grid(NamedTuple):
    """The tiles of one cluster's blocks count as one tile."""

    tiles_m: int
    tiles_n: int
    tiles: int
    steps: int
    clusters: int
    streamed_tiles: int
    stream_share: int
    band: int
    b_is_read_once: bool
    prefetch_steps: int


def grid_of(config: Config) -> Grid:
    variant, (cluster_m, cluster_n), split = config
    problem, tile = variant.form.problem, variant.tile
    matrices, rows = prod(problem.batch), tile.rows * cluster_m
    tiles_m, tiles_n = ceil_div(problem.m, rows), ceil_div(problem.n, variant.width * cluster_n)
    tiles, steps = tiles_m * tiles_n * matrices, ceil_div(product_of(problem).k, tile.depth)
    if problem.groups:  # only the device knows them, so this is an estimate
        tiles = max(tiles_m + matrices // 2, min(matrices, problem.m)) * tiles_n
    resident = resident_clusters(problem.device.multiprocessors, config.blocks) * tile.resident
    # The tiles in flight read as many bytes of one factor as of the other.
    band = round(
        sqrt(
            resident
            * tile.columns
            * variant.code_line
            * cluster_n
            / (rows * tile.depth * variant.form.term.size)
        )
    )
    is_read_once = problem.typical_rows <= tile.rows and (
        not problem.batch or any(product_of(problem).b[0].strides[:-2])
    )
    prefetch_steps = ceil_div(_PREFETCH_BYTES, tile.columns * variant.code_line) * is_read_once
    dealt = deal(tiles, steps, resident, split)
    return Grid(
        tiles_m, tiles_n, tiles, steps, *dealt, min(max(band, 1), tiles_m), is_read_once, prefetch_steps
    )
