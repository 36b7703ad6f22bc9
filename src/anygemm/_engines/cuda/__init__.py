"""The `cuda` engine: kernels for any NVIDIA GPU. It accepts every problem."""

from __future__ import annotations

from ..._core.problem import Problem
from ..._core.protocols import Algorithm, Declined, Schedule
from . import maps, products

TAKES_GROUPS = True


def algorithms(problem: Problem) -> list[Algorithm] | Declined:
    if problem.product is None:
        return [Algorithm("cuda:map", maps.seconds(problem))]
    if problem.product.panels:
        return Declined("b is packed for the CPU")
    return products.algorithms(problem)


def build(problem: Problem, algorithm: Algorithm, schedule: Schedule) -> None:
    if problem.product is None:
        maps.build(problem, schedule)
    else:
        products.build(problem, algorithm.config, schedule)
