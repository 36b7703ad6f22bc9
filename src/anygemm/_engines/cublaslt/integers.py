"""Multiplies integers in float64, which may have tensor cores, where that holds every sum exactly."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from ..._core.dtypes import FLOAT64, INT64
from ..._core.graph import GraphBuilder, Node
from ..._core.problem import Problem, product_of
from ..._core.view import View

_EXACT_BITS = 53
_LEAST_SIZE = 16  # a narrower product takes less time than its copies
# The copies' workspace is limited. A thin product gains less and gets less, and a reduction gets none.
_MOST_COPIED_BYTES, _MOST_BYTES_A_LINE = 1 << 30, 8 << 20


def suit_float64(problem: Problem) -> bool:
    product = product_of(problem)
    a, b, lines = product.a.dtype, product.b[0].dtype, min(problem.m, problem.n)
    if product.accumulator.kind != "int" or a.size == b.size == 1:
        return False
    if a is FLOAT64:  # the planner has made the copies
        return True
    copied = sum(prod(view.stored_shape) for view in (product.a, *product.b)) * FLOAT64.size
    fits = copied <= min(_MOST_COPIED_BYTES, _MOST_BYTES_A_LINE * lines) and not problem.reduces
    is_exact = a.bits + b.bits + (product.k - 1).bit_length() <= _EXACT_BITS
    return is_exact and fits and min(lines, product.k) >= _LEAST_SIZE


def in_float64(problem: Problem, sums: Sequence[View]) -> Problem:
    """The bare product, which stores the sums of each part of b in float64."""
    return problem._replace(product=product_of(problem)._replace(accumulator=FLOAT64)).storing_sums(sums)


def wrapping(problem: Problem, sums: Sequence[View]) -> Problem:
    """The map that wraps those sums to the accumulator's type, and stores a bare product's outputs."""
    builder, accumulator = GraphBuilder(), product_of(problem).accumulator
    whole = [builder.add(Node("operand", INT64, value=part)) for part in range(len(problem.outputs))]
    graph = builder.finish([builder.add(Node("cast", accumulator, (node,))) for node in whole])
    return problem._replace(product=None, graph=graph, operands=tuple(sums))
