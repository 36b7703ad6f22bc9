"""Recognises the epilogues that cuBLASLt computes exactly as we define them.

Its activations are left out: its GELU is the tanh form, and its ReLU turns NaN into 0. So are scales that
arrive at run time: given a 0 it skips the term, and with it any NaN or infinity that the term holds.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._core.graph import Graph, Node
from ..._core.problem import Problem, product_of
from ..._core.view import View
from .matrices import is_row_major

_MOST_NODES = 11  # three scaled terms and two sums; a long graph would take `_terms` exponential time


class Affine(NamedTuple):
    """`out = alpha * product + beta * c + bias`."""

    out: View
    alpha: float = 1.0
    beta: float = 0.0
    c: View | None = None
    bias: View | None = None


def match(problem: Problem) -> Affine | None:
    """The whole problem as one call, whose `out` is row-major, if it is one."""
    product = product_of(problem)
    if len(product.b) > 1 or problem.reduces or len(problem.outputs) != product.accumulators:
        return None
    out = _whole_output(problem)
    if out is None or not is_row_major(out):
        return None
    if problem.graph.is_identity:
        return Affine(out)
    (result, *others), nodes = problem.graph.results, problem.graph.nodes
    if others or len(nodes) > _MOST_NODES:
        return None
    if product.accumulator.kind != "float" or nodes[result].dtype is not product.accumulator:
        return None
    terms = _terms(problem.graph, result)
    scales = [scale for scale, node in terms if node.op == "acc"]
    if len(scales) != 1:
        return None
    found = Affine(out, alpha=scales[0])
    for scale, node in terms:
        if node.op == "acc":
            continue
        if node.op != "operand" or (view := problem.operands[node.value]).dtype is not out.dtype:
            return None
        if found.c is None and is_row_major(view) and view.stored_shape == out.shape:
            found = found._replace(c=view, beta=scale)
        elif found.bias is None and scale == 1 and _is_bias(view, out):
            found = found._replace(bias=view)
        else:
            return None
    return found


def _whole_output(problem: Problem) -> View | None:
    """The one output, put together again if it is complex."""
    views = [output.view for output in problem.outputs]
    whole = views[0] if len(views) == 1 else views[0]._replace(dtype=product_of(problem).accumulator)
    return whole if views == whole.components else None


def _terms(graph: Graph, index: int) -> list[tuple[float, Node]]:
    """The node as a sum of scaled nodes."""
    node = graph.nodes[index]
    if node.op == "add":
        return [term for source in node.inputs for term in _terms(graph, source)]
    if node.op == "mul":
        for first, second in (node.inputs, node.inputs[::-1]):
            scale = graph.nodes[first]
            if scale.op == "const" and _is_ordinary(scale):
                return [(scale.constant, graph.nodes[second])]
    return [(1.0, node)]


def _is_ordinary(scale: Node) -> bool:
    limits = np.finfo(scale.dtype.numpy)
    return float(limits.tiny) <= abs(scale.constant) <= float(limits.max)


def _is_bias(view: View, out: View) -> bool:
    # One with the output's strides might be the output, which the library does not promise to allow.
    return view.is_contiguous_along(-1) and not any(view.strides[:-1]) and view.strides != out.strides
