"""The `triton` engine: portable kernels for AMD GPUs, and for NVIDIA's from Ampere on."""

from __future__ import annotations

from ..._core.problem import Problem
from ..._core.protocols import Algorithm, Declined, Fuses, Schedule
from . import compiler, counting, gather, maps, products, ranking, targets

FUSES = Fuses(parts=products.MOST_PARTS, groups=True)
counting_step, gather_step, merging_step = counting.step, gather.step, ranking.step


def algorithms(problem: Problem) -> list[Algorithm] | Declined:
    if reason := compiler.why_unavailable(targets.target_of(problem.device)):
        return Declined(reason)
    if problem.device.kind == "cuda" and problem.device.capability < (8, 0):
        return Declined("Triton needs compute capability 8.0 or later")
    if problem.product:
        return products.algorithms(problem)
    return [Algorithm("triton:map", maps.seconds(problem))]


def build(problem: Problem, algorithm: Algorithm, schedule: Schedule) -> None:
    if algorithm.config:
        products.build(problem, algorithm.config, schedule)
    else:
        maps.build(problem, schedule)
