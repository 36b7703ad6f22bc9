"""The ways in which an output combines many values into one, or into the best few."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from .dtypes import BOOL, DType
from .graph import Graph, GraphBuilder, Node, constant


class Ranked(NamedTuple):
    """What a ranking's result receives. Only the planner reads it."""

    gives_indices: bool
    stride: int = 0  # of the result, in bytes from one rank to the next
    start: int = 0  # position p along the reduced axis has the index start + p * step
    step: int = 1


class Reducer(NamedTuple):
    """A running state that begins as `start`, takes in values by `combine`, and is finished by the store.

    A ranking has `k` above 0, and keeps the k best values with their indices: see `rankings`.
    """

    name: str
    operation: str  # that joins two states: a primitive of graphs, or "logaddexp"
    identity: float  # which an integer type takes as the nearest value that it has
    k: int = 0
    result: Ranked | None = None

    @property
    def is_primitive(self) -> bool:
        """Whether every engine's maps do it. The planner composes the others."""
        return self in (SUM, MAX, MIN)

    @property
    def prefers_largest(self) -> bool:
        return self.operation == "maximum"

    def start(self, dtype: DType) -> Node:
        low, high = (-math.inf, math.inf) if dtype.kind == "float" else dtype.limits
        return constant(min(max(self.identity, low), high), dtype)

    def combine(self, dtype: DType) -> Graph:
        """From two states, operands 0 and 1, to the state that holds both."""
        builder = GraphBuilder()
        x, y = (builder.add(Node("operand", dtype, value=index)) for index in range(2))
        return builder.finish([self.joined(builder, x, y)])

    def joined(self, builder: GraphBuilder, x: int, y: int) -> int:
        """Adds the nodes of `combine` to a graph."""
        apply, dtype = builder.apply, builder.nodes[x].dtype
        if dtype is BOOL:
            return apply("and" if self.operation == "minimum" else "or", x, y)
        if self.operation != "logaddexp":
            return apply(self.operation, x, y)
        high = apply("maximum", x, y)
        share = apply("exp", apply("sub", apply("minimum", x, y), high))
        return with_log_of(builder, high, apply("add", share, builder.add(constant(1, dtype))))


def with_log_of(builder: GraphBuilder, largest: int, total: int) -> int:
    """A logsumexp, from the largest value and the sum of exp(value - largest), which is NaN beside ±inf."""
    apply, infinity = builder.apply, builder.add(constant(math.inf, builder.nodes[largest].dtype))
    is_finite = apply("lt", apply("abs", largest), infinity)
    return apply("where", is_finite, apply("add", largest, apply("log", total)), largest)


SUM = Reducer("sum", "add", 0)
MAX, MIN = Reducer("max", "maximum", -math.inf), Reducer("min", "minimum", math.inf)
LOGSUMEXP = Reducer("logsumexp", "logaddexp", -math.inf)
BY_NAME = {reducer.name: reducer for reducer in (SUM, MAX, MIN, LOGSUMEXP)}

# The operations of a trace that reduce.
GIVE_INDICES = ("argmax", "argmin", "topk_indices")
KEEP_K = ("topk", "topk_indices")  # whose results have k in place of the last axis
REDUCTIONS = (*BY_NAME, "topk", *GIVE_INDICES)


def reduction_of(op: str, attribute: Any) -> tuple[Reducer, tuple[int, ...] | None]:
    """The reducer of a trace's reduction, and its axes as they were written."""
    if op in BY_NAME:
        return BY_NAME[op], attribute
    (k, largest), axes = (attribute, (-1,)) if op in KEEP_K else ((1, op == "argmax"), attribute)
    extreme = MAX if largest else MIN
    name = "topk" if k > 1 else f"arg{extreme.name}"
    return extreme._replace(name=name, k=k, result=Ranked(op in GIVE_INDICES)), axes
