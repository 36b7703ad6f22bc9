"""Turns an epilogue's graph into vector code."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence

from ...._core.graph import Graph
from ...._runtime.ir import Function, Value
from ..codegen.convert import arithmetic, cast
from . import elementary, trigonometry

_ELEMENTARY = ("exp", "log", "tanh", "erf", "sigmoid", "gelu")
TRANSCENDENTAL = (*_ELEMENTARY, "sin", "cos")
_OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(elementary, name) for name in _ELEMENTARY},
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    **{name: getattr(operator, name) for name in ("neg", "abs", "add", "sub", "mul", "lt", "le")},
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "div": operator.truediv,
    "maximum": lambda x, y: y.is_nan().where(y, x.at_least(y)),
    "minimum": lambda x, y: y.is_nan().where(y, x.at_most(y)),
    "eq": Value.equals,
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "where": Value.where,
}


def render(f: Function, graph: Graph, lanes: int, leaves: Mapping[str, Sequence[Value]]) -> list[Value]:
    """The graph's results, given a decoded vector for each "acc", "operand" and "number"."""
    values: list[Value] = []
    for node in graph.nodes:
        inputs = [values[source] for source in node.inputs]
        if node.op == "const":
            values.append(f.constant(arithmetic(node.dtype)[lanes], node.constant))
        elif node.op in leaves:
            values.append(cast(leaves[node.op][node.value], node.dtype))
        elif node.op == "cast":
            values.append(cast(inputs[0], node.dtype))
        else:
            values.append(_OPERATIONS[node.op](*inputs))
    return [values[result] for result in graph.results]
