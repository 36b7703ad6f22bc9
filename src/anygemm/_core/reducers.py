"""The ways in which an output combines many values into one. Every engine reads them from here."""

from __future__ import annotations

import math
from typing import NamedTuple

from .dtypes import BOOL, DType
from .graph import Graph, Node, constant


class Reducer(NamedTuple):
    """A running state that begins as `start`, takes in values by `combine`, and is finished by the store."""

    name: str
    operation: str  # the graph's primitive that joins two states
    identity: float  # which an integer type takes as the nearest value that it has

    def start(self, dtype: DType) -> Node:
        low, high = (-math.inf, math.inf) if dtype.kind == "float" else dtype.limits
        return constant(min(max(self.identity, low), high), dtype)

    def combine(self, dtype: DType) -> Graph:
        """From two states, operands 0 and 1, to the state that holds both."""
        states = (Node("operand", dtype, value=index) for index in range(2))
        return Graph((*states, Node("or" if dtype is BOOL else self.operation, dtype, (0, 1))), (2,))


SUM, MAX = Reducer("sum", "add", 0), Reducer("max", "maximum", -math.inf)
BY_NAME = {reducer.name: reducer for reducer in (SUM, MAX)}
