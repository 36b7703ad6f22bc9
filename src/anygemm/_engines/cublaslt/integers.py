"""Multiplies 16-bit integers in float64, which holds their sums exactly and may have tensor cores."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from ..._core.dtypes import FLOAT64, INT64
from ..._core.graph import GraphBuilder, Node
from ..._core.problem import Problem, product_of
from ..._core.view import View

_EXACT_BITS = 53
_LEAST_SIZE = 16  # a narrower product takes less time than its copies
_MOST_COPIED_BYTES = 1 << 30


def suit_float64(problem: Problem) -> bool:
    product = product_of(problem)
    if product.accumulator.kind != "int" or product.a.dtype.size == product.b[0].dtype.size == 1:
        return False
    if problem.reduces:  # its bands are sized for sums of the accumulator's type
        return False
    bits = product.a.dtype.bits + product.b[0].dtype.bits + (product.k - 1).bit_length()
    copied = sum(prod(view.stored_shape) for view in (product.a, *product.b)) * FLOAT64.size
    is_wide = min(problem.m, problem.n, product.k) >= _LEAST_SIZE
    return bits <= _EXACT_BITS and is_wide and copied <= _MOST_COPIED_BYTES


def in_float64(problem: Problem, sums: Sequence[View]) -> Problem:
    """The bare product, which stores the sums of each part of b in float64."""
    return problem._replace(product=product_of(problem)._replace(accumulator=FLOAT64)).storing_sums(sums)


def epilogue_over(problem: Problem, sums: Sequence[View]) -> Problem:
    """The map that wraps those sums to the accumulator's type, and applies the epilogue."""
    builder = GraphBuilder()

    def add_leaf(leaf: Node) -> int:
        if leaf.op != "acc":
            return builder.add(leaf)
        whole = builder.add(Node("operand", INT64, value=len(problem.operands) + leaf.value))
        return builder.add(Node("cast", leaf.dtype, (whole,)))

    graph = builder.finish(builder.include(problem.graph, add_leaf))
    return problem._replace(product=None, graph=graph, operands=(*problem.operands, *sums))
