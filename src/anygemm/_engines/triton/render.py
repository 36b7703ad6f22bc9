"""A graph, and the conversions round it, as Triton source in terms of library.py."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..._core.dtypes import BOOL, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT8_MAX, FLOAT32, FLOAT64, INT32, INT64, DType
from ..._core.graph import Node, constant
from ..._core.problem import Problem
from .writer import Writer

OPERATIONS = {
    **{name: f"tl.{name}({{}})" for name in ("abs", "exp", "log", "sqrt", "erf", "sin", "cos")},
    **{name: f"{name}({{}})" for name in ("tanh", "sigmoid", "gelu")},
    **{name: f"{name}({{}}, {{}})" for name in ("maximum", "minimum")},
    "neg": "-{}",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "not": "~{}",
    "and": "{} & {}",
    "or": "{} | {}",
    "where": "tl.where({}, {}, {})",
}
_NEGATION = {"neg": "{} * -1.0"}  # Triton's subtracts from zero, which loses the sign of a zero
_BY_TYPE = {
    BOOL: {"add": "{} | {}", "maximum": "{} | {}", "mul": "{} & {}", "minimum": "{} & {}", "abs": "{}"},
    FLOAT32: {**_NEGATION, "gelu": "gelu_float32({})"},
    FLOAT64: _NEGATION,
}
# For outputs that keep all of a float32, where Triton's own approximations would show.
_EXACT_FLOAT32 = {"exp": "exp_float32({})", "sqrt": "tl.sqrt_rn({})", "div": "tl.div_rn({}, {})"}
_FLOAT8_FIELDS = {FLOAT8_E4M3: "3, 7", FLOAT8_E5M2: "2, 15"}  # mantissa bits and exponent bias


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype is BOOL else f"tl.{dtype.name}"


def literal(node: Node, shape: tuple[int, int] = (1, 1)) -> str:
    if node.dtype.kind != "float":
        return f"tl.full({shape}, {node.value}, {type_name(node.dtype)})"
    carrier = INT32 if node.dtype is FLOAT32 else INT64
    with np.errstate(over="ignore"):
        bits = int(np.array(node.constant).astype(node.dtype.numpy).view(carrier.numpy))
    return f"tl.full({shape}, {bits}, {type_name(carrier)}).to({type_name(node.dtype)}, bitcast=True)"


def converted(value: str, source: DType, target: DType) -> str:
    """As C would, from a value in registers."""
    if source is target:
        return value
    if target is BOOL:
        return f"({value} != 0)"
    if target.kind == "float" and target.size == 2:
        value = converted(value, source, FLOAT32)
    return f"{value}.to({type_name(target)})"


def loaded(value: str, source: DType, target: DType) -> str:
    """As C would, from an element as it lies in memory."""
    if source in FLOAT8_MAX:
        return converted(f"from_{source.name}({value})", FLOAT32, target)
    return converted(f"({value} != 0)" if source is BOOL else value, source, target)


def stored(writer: Writer, value: str, source: DType, target: DType) -> str:
    """The element as it will lie in memory, by the rules of `Output`."""
    if target is BOOL:
        return f"{converted(value, source, BOOL)}.to(tl.uint8)"
    if target.kind == "int":
        return _saturated(writer, value, source, target)
    if target.size >= 4:
        return converted(value, source, target)
    if source.kind == "int" and source.size == 8:
        value, source = f"odd_float64({value})", FLOAT64
    if source.size >= 4 and source is not FLOAT32:
        value, source = f"odd_float32({converted(value, source, FLOAT64)})", FLOAT32
    if target in FLOAT8_MAX:
        single = converted(value, source, FLOAT32)
        return f"to_float8({single}, {_FLOAT8_FIELDS[target]}, {FLOAT8_MAX[target]})"
    return converted(value, source, target)


def _saturated(writer: Writer, value: str, source: DType, target: DType) -> str:
    low, high = target.limits
    if source.kind == "float":
        # The highest integer may be no float, but the one after it is.
        lowest, beyond = (literal(constant(float(end), source)) for end in (low, high + 1))
        writer.write(f"{value}_whole = maximum(rounded({value}), {lowest})")
        inside = converted(f"{value}_whole", source, target)
        return f"tl.where({value}_whole >= {beyond}, {literal(constant(high, target))}, {inside})"
    if source.kind == "int" and source.limits[0] < low:
        value = f"tl.maximum({value}, {literal(constant(low, source))})"
    if source.kind == "int" and source.limits[1] > high:
        value = f"tl.minimum({value}, {literal(constant(high, source))})"
    return converted(value, source, target)


def evaluate(writer: Writer, problem: Problem, leaf: Callable[[Node], str]) -> list[tuple[str, DType]]:
    """Write the graph. `leaf` gives an acc or operand node in its type. Returns each result and its type."""
    nodes = problem.graph.nodes
    is_fine = any(output.view.dtype.eps <= FLOAT32.eps for output in problem.outputs)

    def expression(node: Node) -> str:
        inputs = [f"v{source}" for source in node.inputs]
        if node.op == "const":
            return literal(node)
        if node.op == "number":
            dtype = problem.numbers[node.value]
            number = f"tl.full((1, 1), {writer.number(node.value, dtype)}, {type_name(dtype)})"
            return converted(number, dtype, node.dtype)
        if not inputs:
            return leaf(node)
        if node.op == "cast":
            return converted(inputs[0], nodes[node.inputs[0]].dtype, node.dtype)
        special = _BY_TYPE.get(node.dtype, {}) | (_EXACT_FLOAT32 if is_fine and node.dtype is FLOAT32 else {})
        return (special.get(node.op) or OPERATIONS[node.op]).format(*inputs)

    for index, node in enumerate(nodes):
        writer.write(f"v{index} = {expression(node)}")
    if problem.operands and len(problem.outputs) > 1:
        # An output may be an operand's memory, which another thread still has to read for another output.
        writer.write("tl.debug_barrier()")
    return [(f"v{result}", nodes[result].dtype) for result in problem.graph.results]
