"""Writes a kernel's generated CUDA C++: its constants, and graphs as calls into activations.cuh."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..._core.dtypes import BFLOAT16, BY_NAME, FLOAT16, FLOAT32, FLOAT64, DType
from ..._core.graph import FLOAT_ONLY, Graph, Node
from ..._core.problem import Problem
from ..._core.reducers import Reducer
from .nvrtc import CudaSource

_NAMED_TYPES = {
    "bool": "bool",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}
C_TYPES = {
    dtype: _NAMED_TYPES.get(name) or f"{'i' if dtype.signed else 'u'}{8 * dtype.size}"
    for name, dtype in BY_NAME.items()
}

_OPERATORS = {
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "not": "!{}",
    "and": "{} & {}",
    "or": "{} | {}",
    "where": "{} ? {} : {}",
}


Constants = Mapping[str, int | DType | tuple[int, ...]]


def constants(values: Constants) -> str:
    """Declarations of a kernel's compile-time parameters: integers, booleans, element types and arrays."""

    def declaration(name: str, value: int | DType | tuple[int, ...]) -> str:
        if isinstance(value, DType):
            return f"using {name} = {C_TYPES[value]};"
        if isinstance(value, tuple):
            return f"constexpr int {name}[] = {{{', '.join(map(str, value))}}};"
        return f"constexpr {type(value).__name__} {name} = {int(value)};"

    return "\n".join(['#include "elements.cuh"', *(declaration(*item) for item in values.items()), ""])


def source(file: Path, values: Constants, **headers: str) -> CudaSource:
    """The kernel in `file`, with its constants. A header such as `epilogue` is "generated_epilogue.cuh"."""
    texts = {"constants": constants(values), **headers}
    generated = tuple((f"generated_{name}.cuh", text) for name, text in texts.items())
    return CudaSource(f'#include "{file.name}"\n', file.parent, generated)


def node_eps(problem: Problem) -> tuple[float, ...]:
    """How accurate each node must be: the smallest epsilon among the outputs that depend on it."""
    graph = problem.graph
    needed = [1.0] * len(graph.nodes)
    for result, out in zip(graph.results, problem.outputs, strict=True):
        # The coarsest approximations are biased enough to show in a long sum.
        needed[result] = min(needed[result], out.view.dtype.eps, FLOAT16.eps if out.reducer else 1.0)
    for index in reversed(range(len(needed))):
        for earlier in graph.nodes[index].inputs:
            needed[earlier] = min(needed[earlier], needed[index])
    return tuple(needed)


def render(graph: Graph, leaf: Callable[[Node], str], eps: Sequence[float]) -> tuple[list[str], list[str]]:
    """Statements that define `v0`, `v1`, ..., and the name of each result, which has its node's type.

    `leaf` gives the expression of an acc, operand or number node, in that node's type. Which products
    fuse with a sum is settled here and not by the compiler, so a graph gives the same bits in any kernel.
    """
    uses = Counter([*graph.results, *(index for node in graph.nodes for index in node.inputs)])

    def is_fusible(index: int) -> bool:
        return graph.nodes[index].op == "mul" and uses[index] == 1

    def expression(node: Node, eps: float) -> str:
        inputs = [f"v{index}" for index in node.inputs]
        if node.op == "const":
            return _literal(node)
        if not inputs:
            return leaf(node)
        if node.op == "cast":
            return f"convert<{C_TYPES[node.dtype]}>({inputs[0]})"
        if node.op in _OPERATORS:
            return _OPERATORS[node.op].format(*inputs)
        if node.op in ("add", "sub") and node.dtype.kind == "float" and any(map(is_fusible, node.inputs)):
            signs = ["", "-" if node.op == "sub" else ""]
            side = 0 if is_fusible(node.inputs[0]) else 1
            x, y = graph.nodes[node.inputs[side]].inputs
            return f"op::multiply_add({signs[side]}v{x}, v{y}, {signs[1 - side]}{inputs[1 - side]})"
        accuracy = "COARSE" if eps >= BFLOAT16.eps else "MEDIUM" if eps >= FLOAT16.eps else "FINE"
        grade = f"<op::{accuracy}>" if node.op in FLOAT_ONLY and node.dtype is FLOAT32 else ""
        return f"op::{node.op}{grade}({', '.join(inputs)})"

    statements = [
        f"[[maybe_unused]] const {C_TYPES[node.dtype]} v{index} = {expression(node, eps[index])};"
        for index, node in enumerate(graph.nodes)
    ]
    return statements, [f"v{result}" for result in graph.results]


def reducer_struct(name: str, reducer: Reducer, dtype: DType) -> str:
    """A function object that joins two states, and knows the state to start from."""
    graph = reducer.combine(dtype)
    statements, (result,) = render(graph, lambda state: "xy"[state.value], [0.0] * len(graph.nodes))
    value = C_TYPES[dtype]
    ranking = f"static constexpr int K = {reducer.k}, LARGEST = {int(reducer.prefers_largest)};"
    return f"""struct {name} {{{ranking * bool(reducer.k)}
  static DEVICE {value} start() {{ return {_literal(reducer.start(dtype))}; }}
  DEVICE {value} operator()({value} x, {value} y) const {{ {" ".join(statements)} return {result}; }}
}};
"""


def _literal(node: Node) -> str:
    if node.dtype is FLOAT64:
        return f"__longlong_as_double({node.value % 2**64:#x}ull)"
    if node.dtype is FLOAT32:
        with np.errstate(over="ignore"):
            return f"__uint_as_float({int(np.float32(node.constant).view(np.uint32)):#x}u)"
    return f"({C_TYPES[node.dtype]}){node.value % 2**64:#x}ull"
