"""What the product kernels share: the form of their offers, and their factors' fields and types."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..._core.dtypes import DType
from ..._core.problem import Problem, product_of
from ..._core.protocols import Schedule
from ..._runtime.cuda import elementwise
from ..._runtime.cuda.launch import CudaStep, Field, Pointer
from ..._runtime.cuda.sizes import integers


class Offer(NamedTuple):
    """One kernel that can run a product.

    If `splits` is more than 1, `step` is given the problem with a leading batch axis of that size, and
    stores the sum of one stretch of the terms at each of its indices.
    """

    name: str
    seconds: float
    step: Callable[[Problem, Schedule], CudaStep]
    splits: int = 1


def constants(problem: Problem) -> dict[str, int | DType]:
    product = product_of(problem)
    return {
        "A": product.a.dtype,
        "B": product.b[0].dtype,
        "Sum": product.accumulator,
        "PARTS": len(product.b),
        "SUMMED_RANK": len(product.summed),
    }


def fields(problem: Problem) -> list[Field]:
    """The members of the kernels' `Elementwise`, and then of their `Factors`."""
    product = product_of(problem)
    members = elementwise.fields(problem)
    for view in (product.a, *product.b):
        members += [Pointer(view), integers(*view.strides)]
    return [*members, integers(problem.m, problem.n, product.k)]
