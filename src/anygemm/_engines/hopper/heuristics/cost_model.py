"""The cost model: what a configuration asks of the tensor cores, shared memory, L2 and memory."""

from __future__ import annotations

from typing import NamedTuple

from ...._core.sizes import ceil_div
from ..kernel.variants import LINE_BYTES, KernelVariant
from .grid import Config, TileGrid, read_once, tile_counts
from .workload import Workload

_CACHED_BYTES = 16e6  # L2 keeps about half of a factor of this size from one wave of tiles to the next


class Demand(NamedTuple):
    """The quantities that estimates.py turns into a time. A flag is 0 or 1."""

    # One step of one block
    math_cycles: float
    operand_bytes: float  # that wgmma reads from shared memory
    stage_bytes: float
    stages: float
    boxes: float
    producers: float
    is_promoted: float
    is_converted: float
    is_ping_pong: float
    is_clustered: float
    # One step of all blocks
    fetched_bytes: float  # from L2, after multicast
    repeated_bytes: float  # of those, what the next block fetches at the same time
    straddling: float  # the share of those in lines that straddle cache lines
    half_lines: float  # and in lines of 64 bytes
    short_lines: float  # lines that TMA completes with zeros, at a rate that all blocks share
    busy_share: float  # of the multiprocessors
    leaves_room: float  # for all blocks of a next kernel like it, which then start early
    # One block's work
    steps: float
    mean_steps: float  # over all multiprocessors, idle ones too
    filled_share: float  # of the tiles' area; the rest draws less power
    k_overhang: float  # the share of the last step that is filled with zeros
    whole_tiles: float
    streamed_steps: float
    contributors: float  # to a streamed tile
    partial_bytes: float
    results: float  # of one thread, in a tile
    instructions: float  # for each of them
    stored_bytes: float  # of a tile
    is_spilling: float
    # All blocks, in microseconds at the nominal bandwidth
    reading: float
    reading_once: float  # of that, what is marked to leave L2 first
    rereading: float  # what L2 does not keep from one wave to the next
    crowded_reading: float  # what several blocks fetch, with no multicast
    staggered_reading: float  # by streamed shares that start at different K, and so share nothing
    writing: float


def demand_of(work: Workload, config: Config, grid: TileGrid) -> Demand:
    kernel, (cluster_m, cluster_n), _ = config
    tile, family, multiprocessors = kernel.tile, kernel.family, work.device.multiprocessors
    blocks, tiles, share = grid.clusters * config.blocks, grid.tiles * config.blocks, grid.stream_share
    whole_tiles = ceil_div(grid.tiles - grid.streamed_tiles, grid.clusters)
    a_bytes, b_bytes = kernel.a_bytes(grid.a_rows), kernel.b_bytes
    # TMA fetches nothing for the part of a tile that overhangs.
    down, across = tile_counts(work, config)
    rows = work.m / (down * cluster_m)
    filled_columns = work.n / (across * cluster_n * kernel.width)
    of_a = min(rows, tile.m) * kernel.tile_k * family.a.size / cluster_n
    of_b = b_bytes * filled_columns / cluster_m
    # Tiles are dealt out down a band, so neighbours have the same b; in a single row of tiles, the same a.
    repeated = of_b * (cluster_m == 1) if grid.tiles_m > 1 else of_a * (cluster_n == 1 < grid.tiles_n)
    short_a = not family.a_k_major and _short_boxes(work.m, tile.m, LINE_BYTES // family.a.size)
    short_b = not family.b_k_major and _short_boxes(
        work.n, kernel.width, kernel.b_line_bytes // family.b.size
    )

    byte = 1e6 / work.device.bandwidth
    all_of_a, (a_once, b_once) = work.m * work.a_bytes, read_once(work, kernel)
    crowded = all_of_a * (cluster_n == 1 < grid.tiles_n) + work.b_bytes * (cluster_m == 1 < grid.tiles_m)
    smaller_factor = min(all_of_a, work.b_bytes) / work.matrices
    wave_bytes = 2 * (blocks * a_bytes * b_bytes) ** 0.5 * grid.steps  # its tiles cover a square
    shares_memory = min(grid.tiles_m, grid.tiles_n) > 1 or not (family.a_k_major and family.b_k_major)
    is_staggered = share > 0 and grid.steps % share > 0 and shares_memory
    return Demand(
        math_cycles=math_cycles(kernel),
        operand_bytes=tile.m // 64 * (64 + tile.n) * kernel.tile_k * family.b.size,
        stage_bytes=a_bytes + b_bytes,
        stages=grid.stages,
        boxes=kernel.boxes,
        producers=tile.producers,
        is_promoted=family.loop == "promoted",
        is_converted=family.loop == "converted",
        is_ping_pong=tile.ping_pong,
        is_clustered=config.blocks > 1,
        fetched_bytes=blocks * (of_a + of_b),
        repeated_bytes=0 if share else blocks * repeated / whole_tiles,  # they drift apart, tile by tile
        straddling=(of_a * work.straddling[0] + of_b * work.straddling[1]) / (of_a + of_b),
        half_lines=(kernel.b_line_bytes < LINE_BYTES) * of_b / (of_a + of_b),
        short_lines=blocks * kernel.tile_k * (short_a / cluster_n + short_b / cluster_m),
        busy_share=blocks / multiprocessors,
        leaves_room=2 * blocks <= multiprocessors,
        steps=grid.steps,
        mean_steps=tiles * grid.steps / multiprocessors,
        filled_share=rows / tile.m * filled_columns,
        k_overhang=-work.k % kernel.tile_k / kernel.tile_k,
        whole_tiles=whole_tiles,
        streamed_steps=share,
        contributors=share and ceil_div(grid.steps, share) - 1 + (grid.steps % share > 0) / 2,
        partial_bytes=4 * min(rows + 8, tile.m) * tile.n,
        results=tile.sums / family.parts,
        instructions=family.instructions,
        stored_bytes=work.m * work.output_bytes / tiles,
        is_spilling=kernel.is_short_of_registers,
        reading=work.input_bytes * byte,
        reading_once=(a_once * (cluster_n == 1) * all_of_a + b_once * (cluster_m == 1) * work.b_bytes) * byte,
        rereading=smaller_factor / (smaller_factor + _CACHED_BYTES) * tiles / blocks * wave_bytes * byte,
        crowded_reading=0 if work.grouped_axis == "rows" else crowded * byte,  # those have no clusters
        staggered_reading=is_staggered * share * blocks * (of_a + of_b) * byte,
        writing=work.m * work.output_bytes * byte,
    )


def math_cycles(kernel: KernelVariant) -> float:
    return kernel.tile.m * kernel.tile.n * kernel.tile_k * kernel.family.b.size / 4096


def _short_boxes(size: int, extent: int, line: int) -> float:
    """Counts the boxes of an average tile that overhang the matrix, weighted by how far they do."""
    boxes = extent // line if size < line else 1 / ceil_div(size, extent)
    return boxes * (-size % line / line) ** 2
