"""The `cuda` engine: kernels for any NVIDIA GPU. It accepts every problem."""

from __future__ import annotations

from ..._core.problem import Problem
from ..._core.protocols import Algorithm, Fuses, Schedule
from . import maps, products
from .costs import LAUNCH_SECONDS, memory_seconds

FUSES = Fuses(parts=products.MOST_PARTS, groups=True)


def algorithms(problem: Problem) -> list[Algorithm]:
    if problem.product is None:
        return [Algorithm("cuda:map", LAUNCH_SECONDS + memory_seconds(problem.device, problem.traffic))]
    return products.algorithms(problem)


def build(problem: Problem, algorithm: Algorithm, schedule: Schedule) -> None:
    if problem.product is None:
        maps.build(problem, schedule)
    else:
        schedule.emit(algorithm.config.step(problem, schedule))
