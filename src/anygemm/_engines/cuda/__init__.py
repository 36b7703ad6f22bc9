"""The `cuda` engine: kernels for any NVIDIA GPU. It accepts every problem of plain matrices."""

from __future__ import annotations

from ..._core.blocks import Blocks
from ..._core.problem import Problem
from ..._core.protocols import Algorithm, Declined, Fuses, Schedule
from . import counting, decoding, gather, maps, products, quantised, ranking
from .costs import LAUNCH_SECONDS, memory_seconds

FUSES = Fuses(parts=products.MOST_PARTS, groups=True, encodings=(Blocks,))
decoding_step, gather_step = decoding.step, gather.step
counting_step, merging_step = counting.step, ranking.step


def algorithms(problem: Problem) -> list[Algorithm] | Declined:
    if problem.product is None:
        return [Algorithm("cuda:map", LAUNCH_SECONDS + memory_seconds(problem.device, problem.traffic))]
    if isinstance(problem.encoding, Blocks):
        return quantised.algorithms(problem, problem.encoding)
    return products.algorithms(problem)


def build(problem: Problem, algorithm: Algorithm, schedule: Schedule) -> None:
    if problem.product is None:
        maps.build(problem, schedule)
    else:
        schedule.emit(algorithm.config.step(problem, schedule))
