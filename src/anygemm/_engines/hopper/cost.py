"""Estimates how long a configuration takes."""

from __future__ import annotations

from math import prod

from .forms import Form
from .grid import Config, Grid, ceil_div

CLOCK = 1.65e9


def preparation_seconds(form: Form) -> float:
    """The copies before the kernel, and the second passes after it."""
    bandwidth = form.problem.device.bandwidth * 0.8
    seconds = 2.5e-6 * sum(output.reduce is not None for output in form.problem.outputs)
    for factor, views in ((form.a, (form.product.a,)), (form.b, form.product.b)):
        for view in views:
            elements = view.stored_bytes // view.dtype.size
            if factor.copy_reason:
                seconds += 2e-6 + elements * (view.dtype.size + factor.dtype.size) / bandwidth
            if form.is_split:
                seconds += 2e-6 + elements * 10 / bandwidth
    return seconds


def kernel_seconds(form: Form, config: Config, grid: Grid) -> float:
    kernel, (cluster_m, cluster_n), _ = config
    tile, family = kernel.tile, kernel.family
    math = tile.m * tile.n * kernel.tile_k * family.b.size / 4096
    load = (kernel.a_bytes(grid.a_rows) / cluster_n + kernel.b_bytes / cluster_m) / 40
    step = max(math * (1 + 12 / tile.n), load, 200)
    epilogue = tile.sums * (4 + len(family.graph.nodes) * 3) + 300
    waves = ceil_div(grid.tiles - grid.streamed_tiles, grid.clusters)
    each = max(grid.steps * step, epilogue) if tile.ping_pong else grid.steps * step + epilogue
    cycles = waves * each + (epilogue if tile.ping_pong else 0)
    if grid.streamed_tiles:
        cycles += grid.stream_share * step + epilogue + 2500
        cycles += (1 + ceil_div(grid.steps, grid.stream_share)) * (tile.m * tile.n / 12 + 200)
    memory = form.problem.traffic / form.problem.device.bandwidth / 0.9
    return (
        2e-6
        + max(cycles / CLOCK, memory)
        + 0.05 * min(cycles / CLOCK, memory)
        + 2e-7 * (prod(config.cluster) > 1)
    )
