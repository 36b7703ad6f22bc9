"""Estimates how long a configuration takes. tools/fit_hopper_costs.py fits the rates."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from ..._core.sizes import ceil_div
from ..._core.view import View
from .forms import Factor, Form
from .grid import Config, Grid
from .kernels import Kernel, Tile

_PASS_SECONDS = 1.5e-6  # a copy or a reduction, beyond its traffic
_PASS_EFFICIENCY = 0.85  # of the nominal bandwidth
_SPLIT_TRAFFIC = 10  # bytes an element: a float32 read, and three bfloat16 written


class Load(NamedTuple):
    """What a configuration asks of the hardware. A flag is 0 or 1."""

    # One step of one block
    math_cycles: float
    tile_slowdown: float
    stage_bytes: float
    fetched_bytes: float  # from L2, over all blocks, after multicast
    straddling: float  # the share of those in lines that straddle cache lines
    stages: float
    is_promoted: float
    is_converted: float
    is_ping_pong: float
    is_clustered: float
    busy_share: float  # of the multiprocessors
    # One block's work
    steps: float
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
    writing: float
    staggered_reading: float  # by streamed shares that start at different K, and so share nothing


class Rates(NamedTuple):
    """Times are in microseconds."""

    cycle: float = 0.0005049
    throttling: float = 0.0193  # with every multiprocessor busy, the card slows its clock
    promotion: float = 0.254
    lone_promotion: float = 0.0848
    conversion: float = 0.118
    byte_in: float = 4.87e-06  # into one multiprocessor
    byte_from_l2: float = 2.14e-08
    straddling: float = 5.26
    straddling_in: float = 0.0538
    latency: float = 0.0883  # of a load, which the stages share
    filled_byte: float = 7.89e-06
    step_overlap: float = 1.72  # the order of the norm that stands for "the slowest of these"
    epilogue: float = 0.22
    result: float = 0.000983
    instruction: float = 0.00124
    lone_instruction: float = 0.00138  # in ping-pong, with no second warp to hide latencies
    stored_byte: float = 3.14e-07
    crowded_store: float = 33.9  # when all multiprocessors store at once
    spilling: float = 0.732
    epilogue_overlap: float = 3.44
    hand_over: float = 1.3
    contributor: float = 0.0147
    partial_byte: float = 1.62e-05
    reading: float = 1.05
    writing: float = 1.13
    staggered_reading: float = 0.218
    memory_overlap: float = 2.53
    launch: float = 1.38
    cluster_drag: float = 0.201
    long_run: float = 148.0
    first_stage_byte: float = 8.38e-06
    straddling_read: float = 0.0639


RATES = Rates()
# By (M, N, ping-pong): how much longer a tile's arithmetic takes, mostly for re-reading shared memory.
TILE_SLOWDOWNS: dict[tuple[int, int, bool], float] = {
    (64, 32, True): 2.679,
    (64, 64, True): 1.794,
    (64, 96, True): 1.194,
    (64, 112, True): 1.255,
    (64, 128, True): 1.255,
    (128, 16, False): 3.806,
    (128, 64, False): 1.436,
    (128, 128, False): 1.085,
    (128, 128, True): 1.000,
    (128, 192, False): 1.085,
    (128, 192, True): 1.000,
    (128, 256, False): 1.055,
    (256, 128, False): 1.012,
}


def preparation_seconds(form: Form) -> float:
    """The copies before the kernel, and the second passes after it."""
    passes, traffic = sum(output.reduce is not None for output in form.problem.outputs), 0
    for factor, views in ((form.a, (form.product.a,)), (form.b, form.product.b)):
        elements = sum(prod(view.stored_shape) for view in views)
        copies = factor.copy_reason is not None
        passes += len(views) * (copies + form.is_split)
        traffic += elements * (
            copies * (views[0].dtype.size + factor.dtype.size) + form.is_split * _SPLIT_TRAFFIC
        )
    return passes * _PASS_SECONDS + traffic / (_PASS_EFFICIENCY * form.problem.device.bandwidth)


class Estimator:
    """For the configurations of one form."""

    def __init__(self, form: Form) -> None:
        self.form, problem = form, form.problem
        self._microseconds = 1e6 / problem.device.bandwidth  # for a byte
        self._written = sum(output.view.stored_bytes for output in problem.outputs)
        self._read = problem.traffic - self._written
        self._straddles = _straddles(form.a, form.product.a), _straddles(form.b, form.product.b[0])

    def seconds(self, config: Config, grid: Grid) -> float:
        return 1e-6 * microseconds(self.load(config, grid), RATES)

    def least_seconds(self, kernel: Kernel) -> float:
        """What its arithmetic alone would take on all multiprocessors: a cheap reason to look no further."""
        problem, tile = self.form.problem, kernel.tile
        padding = (1 + -problem.m % tile.m / problem.m) * (1 + -problem.n % kernel.width / problem.n)
        cycles = problem.flops * padding * kernel.family.b.size / 8192 / problem.device.multiprocessors
        return 1e-6 * RATES.cycle * cycles * _slowdown(tile) * (not problem.groups)

    def load(self, config: Config, grid: Grid) -> Load:
        kernel, (cluster_m, cluster_n), _ = config
        tile, family, problem = kernel.tile, kernel.family, self.form.problem
        blocks = grid.clusters * cluster_m * cluster_n
        # TMA fetches nothing for the part of a tile that overhangs.
        rows = problem.m / (grid.tiles_m * cluster_m)
        of_a = min(rows, tile.m) * kernel.tile_k * family.a.size / cluster_n
        of_b = kernel.b_bytes * problem.n / (grid.tiles_n * cluster_n * kernel.width) / cluster_m
        share = grid.stream_share
        shares_memory = min(grid.tiles_m, grid.tiles_n) > 1 or not (family.a_k_major and family.b_k_major)
        is_staggered = share > 0 and grid.steps % share > 0 and shares_memory
        return Load(
            math_cycles=tile.m * tile.n * kernel.tile_k * family.b.size / 4096,
            tile_slowdown=_slowdown(tile),
            stage_bytes=kernel.a_bytes(grid.a_rows) + kernel.b_bytes,
            fetched_bytes=blocks * (of_a + of_b),
            straddling=(of_a * self._straddles[0] + of_b * self._straddles[1]) / (of_a + of_b),
            stages=grid.stages,
            is_promoted=family.loop == "promoted",
            is_converted=family.loop == "converted",
            is_ping_pong=tile.ping_pong,
            is_clustered=cluster_m * cluster_n > 1,
            busy_share=blocks / problem.device.multiprocessors,
            steps=grid.steps,
            k_overhang=-self.form.product.k % kernel.tile_k / kernel.tile_k,
            whole_tiles=ceil_div(grid.tiles - grid.streamed_tiles, grid.clusters),
            streamed_steps=share,
            contributors=share and ceil_div(grid.steps, share) - 1 + (grid.steps % share > 0) / 2,
            partial_bytes=4 * min(rows + 8, tile.m) * tile.n,
            results=tile.sums / family.parts,
            instructions=family.instructions,
            stored_bytes=self._written / (grid.tiles * cluster_m * cluster_n),
            is_spilling=kernel.is_short_of_registers,
            reading=self._read * self._microseconds,
            writing=self._written * self._microseconds,
            staggered_reading=is_staggered * share * blocks * (of_a + of_b) * self._microseconds,
        )


def _slowdown(tile: Tile) -> float:
    return TILE_SLOWDOWNS[tile.m, tile.n, tile.ping_pong]


def _straddles(factor: Factor, view: View) -> float:
    """How badly a factor's lines fit cache lines."""
    pitch = 0 if factor.copy_reason else max(view.strides[-2:])
    return 0.0 if pitch % 128 == 0 else 0.5 if pitch % 32 == 0 else 1.0


def _slowest(order: float, *times: float) -> float:
    """Things that overlap take a little longer than the slowest of them."""
    total: float = sum([time**order for time in times]) ** (1 / order)
    return total


def microseconds(x: Load, rates: Rates) -> float:
    """Plain arithmetic, so that the fit can run it on arrays."""
    slowdown = x.tile_slowdown + x.busy_share * rates.throttling
    slowdown += x.is_promoted * (rates.promotion + rates.lone_promotion * x.is_ping_pong)
    step = _slowest(
        rates.step_overlap,
        rates.cycle * x.math_cycles * slowdown + rates.conversion * x.is_converted,
        rates.byte_in * x.stage_bytes * (1 + rates.straddling_in * x.straddling),
        rates.byte_from_l2 * x.fetched_bytes * (1 + rates.straddling * x.straddling),
        rates.latency / x.stages,
    )
    instruction = rates.lone_instruction * x.is_ping_pong + rates.instruction * (1 - x.is_ping_pong)
    epilogue = rates.epilogue + x.results * (rates.result + instruction * x.instructions)
    epilogue += rates.stored_byte * x.stored_bytes * (1 + rates.crowded_store * x.busy_share)
    epilogue *= 1 + rates.spilling * x.is_spilling

    filling = rates.filled_byte * x.stage_bytes * x.k_overhang
    sums, is_streamed = x.steps * step + filling, x.streamed_steps > 0
    in_turns = _slowest(rates.epilogue_overlap, sums, (sums + epilogue) / 2)
    tile = x.is_ping_pong * in_turns + (1 - x.is_ping_pong) * (sums + epilogue)
    adding_up = rates.hand_over + x.contributors * rates.contributor
    adding_up += (1 + x.contributors) * rates.partial_byte * x.partial_bytes
    # In ping-pong the last epilogue is bare, and the first turn waits for none.
    ends = x.is_ping_pong * (epilogue - (in_turns - sums) * (x.whole_tiles > 0))
    streamed = x.streamed_steps * step + is_streamed * (1 - x.is_ping_pong) * epilogue
    memory = (
        (rates.reading + rates.straddling_read * x.straddling) * x.reading
        + rates.writing * x.writing
        + rates.staggered_reading * x.staggered_reading
    )
    main = _slowest(rates.memory_overlap, x.whole_tiles * tile + streamed + ends, memory)
    start = rates.launch + rates.first_stage_byte * x.stage_bytes
    # Blocks that share loads also share their stalls. Over a long run, the power that they save repays it.
    drag = (
        rates.cluster_drag
        * x.is_clustered
        * (1 - x.straddling)
        * main**0.5
        / (1 + (main / rates.long_run) ** 2)
    )
    total: float = start + main + drag + is_streamed * adding_up
    return total
