"""The `cublaslt` engine: NVIDIA's library, with our copies before it and our epilogues after it."""

from __future__ import annotations

from math import prod

from ..._core.dtypes import FLOAT64, UINT8
from ..._core.problem import Problem, product_of
from ..._core.protocols import Algorithm, Declined, Fuses, Needs, Schedule
from ..._core.view import VECTOR_BYTES, in_workspace
from . import costs, integers
from .affine import Affine
from .route import needs_of, refusal, route_for, uses_tf32
from .step import CANDIDATES, MatmulStep

FUSES = Fuses()

# Given less than 32 MiB the heuristic ranks other kernels first, some 20 times slower, though those it
# passes over need only a fraction of that. Only small products with a short K lose nothing by it.
_SMALL_WORKSPACE, _LARGE_WORKSPACE = 1 << 20, 32 << 20
_SHORT_K, _FEW_ELEMENTS = 128, 1 << 20


def algorithms(problem: Problem) -> list[Algorithm] | Declined:
    """One algorithm for each rank in the library's heuristic list, which is fetched as the step loads."""
    if reason := refusal(problem):
        return Declined(reason)
    if integers.suit_float64(problem):
        sums = [in_workspace(FLOAT64, problem.shape, VECTOR_BYTES) for _ in product_of(problem).b]
        route = route_for(integers.in_float64(problem, sums))
        seconds = costs.seconds(route._replace(fused=None))
        unfused = None if problem.graph.is_identity else "cuBLASLt sums these integers in float64"
        needs = Needs(copies=route.copies, partial_bytes=sum(x.stored_bytes for x in sums), unfused=unfused)
    else:
        route = route_for(problem)
        seconds, needs = costs.seconds(route), needs_of(route)
    return [
        Algorithm(f"cublaslt:{rank}", seconds * (1 + 0.05 * rank), (route.fused, rank), needs)
        for rank in range(CANDIDATES)
    ]


def build(problem: Problem, algorithm: Algorithm, schedule: Schedule) -> None:
    fused, rank = algorithm.config
    if not integers.suit_float64(problem):
        _emit(problem, fused, rank, schedule)
        return
    sums = [schedule.scratch(FLOAT64, problem.shape, VECTOR_BYTES) for _ in product_of(problem).b]
    _emit(integers.in_float64(problem, sums), None, rank, schedule)
    schedule.solve(integers.wrapping(problem, sums))


def _emit(problem: Problem, fused: Affine | None, rank: int, schedule: Schedule) -> None:
    product = product_of(problem)
    is_small = product.k <= _SHORT_K and prod(problem.shape) <= _FEW_ELEMENTS
    workspace = schedule.scratch(UINT8, (_SMALL_WORKSPACE if is_small else _LARGE_WORKSPACE,))
    settings = product.accumulator, uses_tf32(problem, product.a.dtype), workspace, rank
    # A complex sum is two outputs, of which the first starts where the whole does.
    for b, output in zip(product.b, problem.outputs[:: product.accumulators // len(product.b)], strict=False):
        target = fused or Affine(output.view._replace(dtype=product.accumulator))
        schedule.emit(MatmulStep(problem.device, product.a, b, target, *settings))
