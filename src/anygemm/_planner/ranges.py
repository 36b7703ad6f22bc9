"""Plans once for a range of M, so that a new M costs only a new argument to the launch.

A problem runs as the largest of its range would, with fewer rows. So its bits do not depend on which other
sizes were met before it.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from functools import partial
from typing import Any

from .._core.problem import Problem
from .._core.protocols import Launch, Resizer
from .._core.sizes import bucket, round_up
from .rewrites.simplify import simplified

_MOST_EXACT_ON_A_GPU = 16  # up to here its kernels are compiled for their number of rows


def top_of(rows: int, is_cpu: bool) -> int:
    """The largest M of the range that holds `rows`. On a GPU, all M of a range need as many tiles."""
    if is_cpu:
        return bucket(rows)
    return rows if rows <= _MOST_EXACT_ON_A_GPU else round_up(rows, 8 if rows <= 128 else 64)


def bottom_of(top: int) -> int:
    """The least M of a CPU's range."""
    return 2 + bisect.bisect_left(range(2, top), top, key=bucket)


def as_one_matrix(problem: Problem) -> Problem | None:
    """The simplified problem, if its rows follow one another in memory and can be dropped from the end."""
    if problem.product is None or problem.groups or problem.reduces or 0 in problem.shape:
        return None
    if problem.is_symmetric:  # its N changes with M
        return None
    if problem.product.summed:  # even if they merge away, its rows are not all the leading axes of `a`
        return None
    (simple,) = simplified(problem)
    product = simple.product
    if product is None or simple.batch or min(simple.m, simple.n, product.k) == 1:
        return None
    if any(factor.graph for factor in product.factors):
        return None
    varying = (product.a, *(x for x in simple.elementwise_views if x.strides[-2]))
    return simple if all(x.strides[-2] >= max(x.shape[-1] * abs(x.strides[-1]), 1) for x in varying) else None


def in_turn(resizers: Sequence[Resizer]) -> Resizer:
    """The resizer of several steps, one after another."""

    def launch(launches: list[Launch], pointers: Sequence[int], numbers: Sequence[Any], stream: int) -> None:
        for each in launches:
            each(pointers, numbers, stream)

    return (
        resizers[0] if len(resizers) == 1 else lambda m: partial(launch, [resize(m) for resize in resizers])
    )
