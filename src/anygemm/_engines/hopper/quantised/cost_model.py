"""Estimates the time of one configuration."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from ...._core.problem import product_of
from ...._core.sizes import ceil_div
from ...._runtime.cuda import codes
from .grid import Config, grid_of


class Rates(NamedTuple):
    """In nanoseconds, fitted on an H100 and an H200. A slice is 16 terms of 64 columns."""

    launch: float = 1380
    multiplied_row: float = 0.27  # of a slice, on the tensor cores
    decoding_in_pairs: float = 17.4  # of a slice
    decoding_in_float32: float = 28.8
    decoded_row: float = 0.156  # what each row adds to that
    loaded_byte: float = 0.0148  # from L2
    alone: float = 1.28  # a factor, where one warpgroup has the multiprocessor to itself
    crowded: float = 784  # where two blocks leave no room for the next kernel to start early
    finished_row: float = 20.2  # of 64 columns, in the epilogue
    sharing: float = 1090  # where blocks share a tile's K
    collected_row: float = 1.9  # of 64 columns, from each other block
    second_tile: float = 1290  # where a block's share of K lies in two tiles
    bandwidth: float = 0.96  # the share of memory's that is reached


RATES = Rates()
# A slice of the rounded loop: each row, by the kind of its sums; and the rest, by the tile's columns.
_ROUNDED_ROW = {"float": 0.15, "int": 0.27}
_ROUNDED_REST = {128: 10.0, 192: 3.2, 256: 5.0}


def seconds_of(config: Config, rates: Rates = RATES) -> float:
    (form, tile), (cluster_m, cluster_n), _ = config
    problem, grid, product = form.problem, grid_of(config), product_of(form.problem)
    slabs = tile.columns / 64
    if form.rounds:
        of_a_slice = _ROUNDED_ROW[form.term.kind] * tile.rows + _ROUNDED_REST[tile.columns]
    else:
        in_float32 = codes.method(form.encoding, form.term) is codes.Method.IN_FLOAT32
        decoding = rates.decoding_in_float32 if in_float32 else rates.decoding_in_pairs
        of_a_slice = max(rates.multiplied_row * tile.rows, decoding + rates.decoded_row * tile.rows)
    loaded = 16 * tile.rows * form.term.size / slabs / cluster_n + 128 * form.encoding.bits / cluster_m
    sharers = ceil_div(grid.clusters * config.blocks, problem.device.multiprocessors)
    of_a_slice *= rates.alone if sharers * tile.warpgroups == 1 else 1
    waves = ceil_div(grid.tiles - grid.streamed_tiles, grid.clusters)
    slices = sharers * (waves * grid.steps + grid.stream_share) * slabs * tile.depth / 16
    working = slices * max(of_a_slice, rates.loaded_byte * loaded)

    a_bytes, matrices = (
        product.a.stored_bytes,
        min(prod(problem.batch), problem.m) if problem.groups else prod(problem.batch),
    )
    b_bytes = matrices * len(product.b) * problem.n * product.k * form.encoding.bits / 8
    of_a_byte = 1e9 / (rates.bandwidth * problem.device.bandwidth)
    total: float = rates.launch + (working**6 + ((a_bytes + b_bytes) * of_a_byte) ** 6) ** (1 / 6)
    total += (waves + bool(grid.streamed_tiles)) * rates.finished_row * min(tile.rows, problem.m) * slabs
    total += rates.crowded * (sharers - 1)
    if grid.streamed_tiles:
        others = ceil_div(grid.steps, grid.stream_share) - 1
        total += rates.sharing + others * rates.collected_row * tile.rows * slabs
        total += rates.second_tile * bool(grid.steps % grid.stream_share)
    return 1e-9 * (total + form.rounds * (3 * rates.launch + 1.5 * a_bytes * of_a_byte))
