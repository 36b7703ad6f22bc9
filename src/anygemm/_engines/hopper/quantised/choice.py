"""Chooses a tile and deals the tiles out, by a simple model of the kernel's time."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod, sqrt
from typing import NamedTuple

from ...._core.blocks import Blocks
from ...._core.problem import Problem, product_of
from ...._core.protocols import Algorithm, Copy, Declined, Needs
from ...._core.sizes import ceil_div
from .. import tma
from ..heuristics.grid import STREAM, deal, resident_clusters
from .forms import ROUNDED_BLOCK, Form, forms_of
from .variants import Tile, Variant

_ROWS = (8, 16, 32, 64, 96, 128, 192, 256)
_SPLITS = (1, 2, 3, 4, 6, 8, 16, STREAM)
_OFFERED: int | None = 6


class Config(NamedTuple):
    variant: Variant
    cluster: tuple[int, int] = (1, 1)  # blocks along M and N, 1 or 2 each
    split: int = 1  # how many clusters share each tile's K, or STREAM
    prefetch: int = 32 << 10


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


def algorithms(problem: Problem, encoding: Blocks) -> list[Algorithm] | Declined:
    forms = forms_of(problem, encoding)
    if isinstance(forms, Declined):
        return forms
    is_readable = tma.can_address(product_of(problem).a)
    copies = [] if is_readable else [Copy("a is not aligned along K"), *[None] * len(problem.factors[1:])]
    unfused = "the epilogue has a reduction, which follows quantised weights in a pass of its own"
    needs = Needs(copies=copies, unfused=unfused if problem.reduces else None)
    timed = [(_seconds(config), config) for form in forms for config in _configs(form)]
    timed.sort(key=lambda entry: entry[0])
    return [Algorithm(name_of(config), seconds, config, needs) for seconds, config in timed[:_OFFERED]]


def name_of(config: Config) -> str:
    (form, tile), cluster, split = config[:3]
    fields = [
        f"hopper:{form.problem.precision if form.rounds else 'decoding'}",
        f"tile={tile.rows}x{tile.columns}",
    ]
    if cluster != (1, 1):
        fields.append("cluster={}x{}".format(*cluster))
    if split != 1:
        fields.append("stream-k" if split == STREAM else f"split-k={split}")
    return ",".join(fields)


def grid_of(config: Config) -> Grid:
    variant, (cluster_m, cluster_n), split = config[:3]
    problem, tile = variant.form.problem, variant.tile
    matrices, rows = prod(problem.batch), tile.rows * cluster_m
    tiles_m, tiles_n = ceil_div(problem.m, rows), ceil_div(problem.n, variant.width * cluster_n)
    tiles, steps = tiles_m * tiles_n * matrices, ceil_div(product_of(problem).k, tile.depth)
    if problem.groups:  # only the device knows them, so this is an estimate
        tiles = max(tiles_m + matrices // 2, min(matrices, problem.m)) * tiles_n
    resident = resident_clusters(problem.device.multiprocessors, cluster_m * cluster_n) * tile.resident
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
    is_read_once = _typical_rows(problem) <= tile.rows and (
        not problem.batch or any(product_of(problem).b[0].strides[:-2])
    )
    prefetch_steps = ceil_div(config.prefetch, tile.columns * variant.code_line) * is_read_once
    dealt = deal(tiles, steps, resident, split)
    return Grid(
        tiles_m, tiles_n, tiles, steps, *dealt, min(max(band, 1), tiles_m), is_read_once, prefetch_steps
    )


def _typical_rows(problem: Problem) -> int:
    return ceil_div(problem.m, problem.shape[0]) if problem.groups else problem.m


def _tiles(form: Form) -> Iterator[Tile]:
    if form.rounds:
        yield from (Tile(rows, ROUNDED_BLOCK) for rows in (32, 64, 128))
        yield Tile(128, ROUNDED_BLOCK, slabs=2)
        return
    for rows in _ROWS:
        depth = min(256 if rows <= 32 else 128 if rows <= 128 else 64, 128 * form.encoding.codes_in_a_byte)
        while form.block_size % depth and depth % form.block_size:
            depth //= 2
        if rows <= 64:
            yield Tile(rows, depth, warpgroups=1, resident=2)
        yield Tile(rows, depth)


def _configs(form: Form) -> Iterator[Config]:
    problem = form.problem
    splits = (1,) if problem.groups or problem.invariant else _SPLITS
    rows = _typical_rows(problem)
    for tile in _tiles(form):
        if (tile.rows > 2 * rows + 16 or 4 * tile.rows < min(rows, 256)) and not form.rounds:
            continue
        cluster = (1, 2) if tile.rows > 128 and problem.n > tile.columns else (1, 1)
        configs = (Config(Variant(form, tile), cluster, split) for split in splits)
        distinct: dict[Grid, Config] = {}
        for config in configs:
            distinct.setdefault(grid_of(config), config)
        yield from distinct.values()


def _seconds(config: Config) -> float:
    grid, tile = grid_of(config), config.variant.tile
    steps = ceil_div(grid.tiles - grid.streamed_tiles, grid.clusters) * grid.steps + grid.stream_share
    slices = steps * tile.depth / 16 * tile.columns / 64 * (1 + (grid.clusters > 132))
    each = max(0.3 * tile.rows + 4, 15 + 0.19 * tile.rows) * (0.7 if config.variant.form.rounds else 1)
    return 2e-6 + 1e-9 * slices * each + 2e-6 * bool(grid.streamed_tiles) + 4e-6 * config.variant.form.rounds
