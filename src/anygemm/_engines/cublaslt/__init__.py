"""The `cublaslt` engine: NVIDIA's library, with our copies before it and our epilogues after it."""

from __future__ import annotations

from ..._core.problem import Problem
from ..._core.protocols import Algorithm, Declined, Schedule
from . import costs, passes
from .route import refusal, route_for
from .step import CANDIDATES


def algorithms(problem: Problem) -> list[Algorithm] | Declined:
    """Each is a place in the list that the library's heuristic gives when the step is loaded."""
    if reason := refusal(problem):
        return Declined(reason)
    route = route_for(problem)
    seconds = costs.seconds(problem, route)
    return [
        Algorithm(f"cublaslt:{rank}", seconds * (1 + 0.05 * rank), (route, rank))
        for rank in range(CANDIDATES)
    ]


def is_direct(algorithm: Algorithm) -> bool:
    """Whether the library does it all, with no copy before it and no pass after it."""
    route, _ = algorithm.config
    return route.fused is not None and not any(route.copies)


def build(problem: Problem, algorithm: Algorithm, schedule: Schedule) -> None:
    route, rank = algorithm.config
    passes.build(problem, route, rank, schedule)
