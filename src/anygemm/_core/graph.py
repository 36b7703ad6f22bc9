"""The epilogue as engines see it: typed, real, and purely elementwise.

Splits, joins and complex numbers are gone by this point (see `lower`), and a reduction belongs to
the problem's output. A node's type is bool, an integer of 16 bits or more, float32 or float64; only
a plain copy has narrower integer nodes. The inputs of an operation all have its type, except those of a
comparison, a `cast`, and the condition of a `where`.

The primitives, beside the three kinds that are listed below:
- `const`; and `acc`, `operand` and `number`, which read entry `value` of the problem's accumulators, operands
  and numbers. An operand is converted to the node's type as C would: integers wrap, and bool is "not zero".
- `neg`, `abs`, `add`, `sub`, `mul`, `maximum` and `minimum`. Integers wrap, and NaN propagates.
- `where`.
- `cast`, which widens bool to a number or an integer to a float, or narrows a value as C would.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .dtypes import BOOL, DType, as_float

FLOAT_ONLY = ("div", "exp", "log", "sqrt", "tanh", "erf", "sigmoid", "gelu", "sin", "cos")
COMPARISONS = ("lt", "le", "eq")
LOGICAL = ("not", "and", "or")


class Node(NamedTuple):
    op: str
    dtype: DType
    inputs: tuple[int, ...] = ()
    value: int = 0  # a leaf's index, an integer constant, or a float constant's float64 bits

    @property
    def constant(self) -> int | float:
        if self.dtype.kind == "float":
            number: float = struct.unpack("d", struct.pack("q", self.value))[0]
            return number
        return self.value


class Graph(NamedTuple):
    """Nodes in evaluation order, and the node that each of the problem's outputs receives."""

    nodes: tuple[Node, ...]
    results: tuple[int, ...]

    @property
    def is_identity(self) -> bool:
        """Whether output i is accumulator i, untouched."""
        stored = [self.nodes[result] for result in self.results]
        return all(node.op == "acc" and node.value == index for index, node in enumerate(stored))

    def rewritten(self, change: Callable[[Node], Node], results: Sequence[int] | None = None) -> Graph:
        """The graph of `results` alone, with each leaf passed through `change`."""
        results = self.results if results is None else results
        live = set(results)
        for index in reversed(range(len(self.nodes))):
            if index in live:
                live.update(self.nodes[index].inputs)
        builder, moved = GraphBuilder(), dict[int, int]()
        for index in sorted(live):
            node = self.nodes[index]
            inputs = tuple(moved[source] for source in node.inputs)
            moved[index] = builder.add(node._replace(inputs=inputs) if inputs else change(node))
        return builder.finish([moved[result] for result in results])

    def with_zero_sums(self) -> Graph:
        return self.rewritten(lambda leaf: constant(0, leaf.dtype) if leaf.op == "acc" else leaf)


def constant(value: float, dtype: DType) -> Node:
    """Floats are kept as bits, so that 0.0 and -0.0 differ and NaN equals itself."""
    if dtype.kind == "float":
        return Node("const", dtype, value=struct.unpack("q", struct.pack("d", as_float(value)))[0])
    if dtype is BOOL:
        return Node("const", dtype, value=int(bool(value)))
    low, high = dtype.limits
    return Node("const", dtype, value=(int(value) - low) % (high - low + 1) + low)


def passthrough(leaf: str, dtypes: Sequence[DType]) -> Graph:
    """The graph whose output i is leaf i."""
    nodes = tuple(Node(leaf, dtype, value=index) for index, dtype in enumerate(dtypes))
    return Graph(nodes, tuple(range(len(nodes))))


class GraphBuilder:
    """Collects nodes, sharing equal ones."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._positions: dict[Node, int] = {}

    def add(self, node: Node) -> int:
        if node not in self._positions:
            self._positions[node] = len(self.nodes)
            self.nodes.append(node)
        return self._positions[node]

    def apply(self, op: str, *inputs: int) -> int:
        dtype = BOOL if op in COMPARISONS else self.nodes[inputs[-1]].dtype
        return self.add(Node(op, dtype, inputs))

    def include(self, graph: Graph, add_leaf: Callable[[Node], int]) -> list[int]:
        """Adds a graph, with whatever `add_leaf` adds for each of its leaves, and gives its results."""
        moved: list[int] = []
        for node in graph.nodes:
            inputs = tuple(moved[source] for source in node.inputs)
            moved.append(self.add(node._replace(inputs=inputs)) if inputs else add_leaf(node))
        return [moved[result] for result in graph.results]

    def finish(self, results: Sequence[int]) -> Graph:
        return Graph(tuple(self.nodes), tuple(results))
