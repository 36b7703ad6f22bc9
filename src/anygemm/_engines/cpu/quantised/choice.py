"""Offers the first kernel that can run a problem. The planner decodes the weights for any other."""

from __future__ import annotations

from ...._core.blocks import Blocks
from ...._core.dtypes import FLOAT32
from ...._core.problem import Problem, product_of
from ...._core.protocols import Algorithm
from ..blocked.decoding import TERMS_AT_ONCE
from ..codegen import codes
from ..isa import Isa
from ..kernel import CYCLES_PER_SECOND
from . import columns, floats, integers
from .records import Records


def refusal(isa: Isa, problem: Problem, encoding: Blocks) -> str | None:
    """Why no kernel takes these weights as they are."""
    product = product_of(problem)
    if product.accumulator is not FLOAT32 or product.summed or encoding.is_transposed or encoding.is_permuted:
        return "it multiplies codes only in a forward product with float32 sums"
    if encoding.size % TERMS_AT_ONCE:
        return f"it cannot decode blocks of {encoding.size} in registers"
    return None if codes.can_decode(isa, encoding) else "this processor cannot look a vector up in a table"


def gains_by_panels(isa: Isa, encoding: Blocks, precision: str) -> bool:
    """Whether a few rows have a faster kernel for panels. Only x86 processors have been timed."""
    is_suited = isa.architecture == "x86_64" and encoding.size % TERMS_AT_ONCE == 0
    return is_suited and precision == "int8" and Records.of(isa, encoding) is not None


def algorithm(isa: Isa, problem: Problem, encoding: Blocks) -> Algorithm | None:
    """Its configuration is the function that builds it. With none, the blocked kernel decodes as it packs."""
    for kernel in (integers, floats):
        if kernel.applies(isa, problem, encoding):
            seconds = columns.cycles_of(problem, kernel.costs(isa, problem)) / CYCLES_PER_SECOND
            return Algorithm(f"cpu:{kernel.NAME}", seconds, kernel.build)
    return None
