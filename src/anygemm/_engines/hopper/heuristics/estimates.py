"""Estimates how long a configuration takes. tools/fit_hopper_costs.py fits the rates."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from ...._core.dtypes import FLOAT32
from ...._core.problem import Problem
from ...._core.sizes import ceil_div
from .. import tma
from ..forms import Form
from ..kernel.variants import KernelVariant
from .cost_model import Demand, demand_of, math_cycles
from .grid import Config, TileGrid
from .workload import Workload

_PASS_SECONDS = 1.2e-6  # a copy or a reduction, beyond its traffic
_PASS_EFFICIENCY = 0.85  # of the nominal bandwidth
_BYTE_TRANSPOSITION = 3.4  # how many times as long as its traffic
_SCATTER_SECONDS = 1.2e-12  # for an element of an output that TMA cannot store
_HIDING_K = 256  # from about here the main loop hides that
_LONG_STEPS = 1024  # beyond this many steps of K, ping-pong tiles draw more power
_SPLIT_TRAFFIC = 10  # bytes an element: a float32 read, and three bfloat16 written


class Rates(NamedTuple):
    """Times are in microseconds. Most multiply the field of `Demand` that they are named for."""

    # A step
    cycle: float = 0.000565
    promotion: float = 0.134
    lone_promotion: float = 1.24
    conversion: float = 0.25
    byte_in: float = 1.29e-06  # into one multiprocessor
    straddling_in: float = 4.75
    byte_from_l2: float = 6.12e-08
    repeated: float = 0.234  # the share saved, which leaves multicast less to gain
    straddling_from_l2: float = 1.04
    half_line: float = 0.572  # as a share of straddling
    short_line: float = 0.000103
    latency: float = 1.15  # of a load, which the stages share
    step_issue: float = 0.0733
    box_issue: float = 0.0195
    cluster_step: float = 0.0239
    filled_byte: float = 6.93e-06
    # An epilogue
    epilogue: float = 0.453
    result: float = 0.0036
    instruction: float = 0.00115
    stored_byte: float = 5.41e-06
    spilling: float = 0.458
    last_stores: float = 1.06
    # Adding up a shared tile
    hand_over: float = 1.17
    contributor: float = 0.0511
    partial_byte: float = 1.81e-05
    # Memory
    reading: float = 0.88
    reading_once: float = 0.0784
    straddling_read: float = 0.293
    rereading: float = 1.19
    staggered_reading: float = 0.132
    crowded_reading: float = 0.212  # so it is the larger factor that is worth multicasting
    writing: float = 1.07
    idle_multiprocessors: float = 0.345
    streaming: float = 1.04  # bounds the whole time
    # The start
    launch: float = 0.808
    late_start: float = 0.279
    cluster_start: float = 0.0805
    first_stage_byte: float = 1.17e-05
    # Energy, as the time in which the card's power limit supplies it
    cycle_energy: float = 2.28e-05
    filled_energy: float = 0.199
    operand_energy: float = 1.53e-06
    stage_energy: float = 8.08e-06
    fetch_energy: float = 1.98e-09
    epilogue_energy: float = 0.458
    long_ping_pong_energy: float = 0.04  # the share more that ping-pong tiles take over a very long K


RATES = Rates()
# By (M, N, ping-pong): a correction to the time of a tile's arithmetic.
TILE_SLOWDOWNS: dict[tuple[int, int, bool], float] = {
    (64, 32, True): 1.66,
    (64, 64, True): 0.741,
    (64, 96, True): 1.04,
    (64, 112, True): 1.26,
    (64, 128, True): 0.823,
    (128, 16, False): 2.1,
    (128, 64, False): 1.02,
    (128, 128, False): 1.03,
    (128, 128, True): 0.9,
    (128, 160, True): 1.11,
    (128, 192, False): 1.07,
    (128, 192, True): 1.03,
    (128, 256, False): 1.15,
    (192, 128, True): 1.06,
    (256, 128, False): 1.01,
}


def preparation_seconds(form: Form) -> float:
    """The copies before the kernel, the second passes after it, and its stores to unaligned rows."""
    problem = form.problem
    passes, traffic = sum(output.reducer is not None for output in problem.outputs), 0.0
    for factor, views in ((form.a, (form.product.a,)), (form.b, [x.transposed() for x in form.product.b])):
        elements, stored = sum(prod(view.stored_shape) for view in views), views[0]
        copies = factor.copy_reason is not None
        passes += len(views) * (copies + form.is_split)
        turns_bytes = stored.dtype.size == 1 and factor.k_major and not stored.is_contiguous_along(-1)
        copied_size = (
            copies * (stored.dtype.size + factor.dtype.size) * (_BYTE_TRANSPOSITION if turns_bytes else 1)
        )
        traffic += elements * (copied_size + form.is_split * _SPLIT_TRAFFIC)
    scattered = sum(not (reducer or tma.can_address(view)) for view, reducer in problem.outputs)
    storing = scattered * prod(problem.shape) * _SCATTER_SECONDS / (1 + form.product.k / _HIDING_K)
    storing /= 1 + form.folds
    return passes * _PASS_SECONDS + traffic / (_PASS_EFFICIENCY * problem.device.bandwidth) + storing


def unfused_seconds(problem: Problem) -> float:
    """The extra time of an unfused epilogue, which stores the sums and reads them again."""
    return _PASS_SECONDS + 2 * FLOAT32.size * prod(problem.shape) / (
        _PASS_EFFICIENCY * problem.device.bandwidth
    )


def seconds(work: Workload, config: Config, grid: TileGrid) -> float:
    return 1e-6 * microseconds(demand_of(work, config, grid), _slowdown(config.kernel), RATES)


def least_seconds(work: Workload, kernel: KernelVariant) -> float:
    """What its arithmetic alone would take on all multiprocessors: a cheap reason to look no further."""
    if work.grouped_axis:
        return 0.0
    tiles = ceil_div(work.m, kernel.tile.m) * ceil_div(work.n, kernel.width) * work.matrices
    tiles //= 1 + work.family.folds
    steps = tiles * ceil_div(work.k, kernel.tile_k) * work.passes / work.device.multiprocessors
    return 1e-6 * RATES.cycle * steps * math_cycles(kernel) * _slowdown(kernel)


def microseconds(x: Demand, tile_slowdown: float, rates: Rates) -> float:
    """The estimated time. It has no branches, so that the fit can evaluate it on arrays."""
    straddling = x.straddling + rates.half_line * x.half_lines
    step, epilogue = _step(x, tile_slowdown, straddling, rates), _epilogue(x, rates)
    is_streamed, has_whole_tiles = x.streamed_steps > 0, x.whole_tiles > 0
    items = x.whole_tiles + is_streamed

    sums = x.steps * step + rates.filled_byte * x.stage_bytes * x.k_overhang
    in_turns = _slowest(7, sums, (sums + epilogue) / 2)
    exposed = x.is_ping_pong * (in_turns - sums) + (1 - x.is_ping_pong) * epilogue
    epilogues = x.whole_tiles - has_whole_tiles * (1 - is_streamed / 2)  # but the last
    loops = x.whole_tiles * sums + x.streamed_steps * step + epilogues * exposed
    memory = (
        (rates.reading + rates.straddling_read * straddling) * x.reading
        - rates.reading_once * x.reading_once
        + rates.rereading * x.rereading
        + rates.staggered_reading * x.staggered_reading
        + rates.writing * x.writing * (1 - 1 / items)
    ) * (1 + rates.idle_multiprocessors * (1 - x.busy_share))

    start = rates.launch + rates.first_stage_byte * x.stage_bytes
    start += rates.cluster_start * x.is_clustered + rates.late_start * (1 - x.leaves_room)
    adding_up = rates.hand_over + x.contributors * rates.contributor
    adding_up += (1 + x.contributors) * rates.partial_byte * x.partial_bytes
    end = is_streamed * adding_up + _slowest(2, epilogue, rates.last_stores * x.writing / items)
    streaming = rates.streaming * (x.reading + x.writing)
    middle = _slowest(3.5, loops, memory) + rates.crowded_reading * x.crowded_reading
    return _slowest(6, start + middle + end, streaming, _energy(x, epilogue, rates))


def _step(x: Demand, tile_slowdown: float, straddling: float, rates: Rates) -> float:
    slowdown = tile_slowdown + x.is_promoted * (rates.promotion + rates.lone_promotion * x.is_ping_pong)
    from_l2 = x.fetched_bytes - rates.repeated * x.repeated_bytes
    return rates.cluster_step * x.is_clustered + _slowest(
        3,
        rates.cycle * x.math_cycles * slowdown + rates.conversion * x.is_converted,
        rates.byte_in * x.stage_bytes * (1 + rates.straddling_in * straddling),
        rates.byte_from_l2 * from_l2 * (1 + rates.straddling_from_l2 * straddling),
        rates.short_line * x.short_lines,
        rates.latency / x.stages,
        (rates.step_issue + rates.box_issue * x.boxes) / x.producers,
    )


def _epilogue(x: Demand, rates: Rates) -> float:
    computing = x.results * (rates.result + rates.instruction * x.instructions)
    storing = rates.stored_byte * x.stored_bytes
    return (rates.epilogue + computing + storing) * (1 + rates.spilling * x.is_spilling)


def _energy(x: Demand, epilogue: float, rates: Rates) -> float:
    of_a_step = (
        rates.cycle_energy * x.math_cycles * (1 + rates.filled_energy * x.filled_share)
        + rates.operand_energy * x.operand_bytes
        + rates.stage_energy * x.stage_bytes
        + rates.fetch_energy * x.fetched_bytes / x.busy_share
        + rates.epilogue_energy * epilogue / x.steps
    )
    is_long_ping_pong = x.is_ping_pong * (x.steps > _LONG_STEPS)
    return x.mean_steps * of_a_step * (1 + rates.long_ping_pong_energy * is_long_ping_pong)


def _slowdown(kernel: KernelVariant) -> float:
    return TILE_SLOWDOWNS[kernel.tile.m, kernel.tile.n, kernel.tile.ping_pong]


def _slowest(order: float, *times: float) -> float:
    """A smooth maximum of times that overlap. The higher the order, the nearer it is to the largest."""
    total: float = sum([time**order for time in times]) ** (1 / order)
    return total
