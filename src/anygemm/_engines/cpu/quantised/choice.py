"""Offers the first kernel that can run a problem. The planner decodes the weights for any other."""

from __future__ import annotations

from ...._core.blocks import Blocks
from ...._core.dtypes import FLOAT32
from ...._core.problem import Problem, product_of
from ...._core.protocols import Algorithm, Declined
from ..isa import Isa
from ..kernel import CYCLES_PER_SECOND
from . import columns, floats, integers


def algorithms(isa: Isa, problem: Problem, encoding: Blocks) -> list[Algorithm] | Declined:
    """An algorithm's configuration is the function that builds it."""
    product = product_of(problem)
    if product.accumulator is not FLOAT32 or product.summed or encoding.is_transposed or encoding.is_permuted:
        return Declined("it multiplies codes only in a forward product with float32 sums")
    if not columns.can_fold(encoding):
        return Declined("the blocks are too large for their super-blocks")
    reasons = []
    for kernel in (integers, floats):
        if not (reason := kernel.refusal(isa, problem, encoding)):
            seconds = columns.cycles_of(problem, kernel.costs(isa, problem)) / CYCLES_PER_SECOND
            return [Algorithm(f"cpu:{kernel.NAME}", seconds, kernel.build)]
        reasons.append(reason)
    return Declined("; ".join(reasons))
