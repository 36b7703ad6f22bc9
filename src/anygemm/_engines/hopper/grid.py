"""How a kernel's tiles are dealt out to the multiprocessors. All of it is decided at launch."""

from __future__ import annotations

from math import prod, sqrt
from typing import NamedTuple

from ..._core.sizes import ceil_div, round_up
from .forms import SPLIT_PRODUCTS, Form
from .kernels import Kernel

STREAM = 0  # as a split: deal out the steps of the last, partial wave evenly among all clusters


class Config(NamedTuple):
    kernel: Kernel
    cluster: tuple[int, int]  # blocks along M and N, 1 or 2 each
    split: int  # how many clusters share each tile's K, or STREAM


class Grid(NamedTuple):
    """Tiles are counted by the cluster."""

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
    """A cluster lies within one GPC, and clusters of four leave a few multiprocessors of each unused."""
    return multiprocessors // blocks if blocks <= 2 else multiprocessors * 10 // 11 // blocks


def grid_of(form: Form, config: Config) -> Grid:
    problem, product = form.problem, form.product
    kernel, (cluster_m, cluster_n), split = config
    tile = kernel.tile
    tiles_m, tiles_n = ceil_div(problem.m, tile.m * cluster_m), ceil_div(problem.n, kernel.width * cluster_n)
    tiles = tiles_m * tiles_n * prod(problem.batch)
    steps_per_term = ceil_div(product.k, kernel.tile_k)
    # Only the device knows the groups. These are estimates, for groups that end anywhere in a tile.
    if problem.groups and problem.groups.axis == "rows":
        tiles = max(tiles_m + problem.shape[0] // 2, min(problem.shape[0], problem.m)) * tiles_n
    elif problem.groups:
        steps_per_term = steps_per_term // problem.shape[0] + 1
    steps = steps_per_term * (SPLIT_PRODUCTS if form.is_split else prod(product.summed))

    resident = resident_clusters(problem.device.multiprocessors, cluster_m * cluster_n)
    clusters, streamed, share = min(tiles, resident), 0, 0
    if split != 1 and (streamed := tiles % resident):
        sharing = resident if split == STREAM else min(resident, streamed * split)
        share = ceil_div(streamed * steps, sharing)
        clusters = max(clusters, ceil_div(streamed * steps, share))

    a_rows = tile.m
    if kernel.family.a_k_major and cluster_m == 1:
        a_rows = min(tile.m, round_up(problem.m, 8 * cluster_n))
    b_columns = kernel.width
    if kernel.family.b_k_major and cluster_n == 1:
        b_columns = min(kernel.width, round_up(problem.n, 8 * cluster_m))
    # The tiles in flight cover a square, which shares the most of both factors.
    band = round(sqrt(resident * tile.n * cluster_n / (tile.m * cluster_m)))
    return Grid(
        *(tiles_m, tiles_n, tiles, steps_per_term, steps, clusters, streamed, share),
        *(a_rows, b_columns, kernel.stages(a_rows), min(band, tiles_m)),
    )
