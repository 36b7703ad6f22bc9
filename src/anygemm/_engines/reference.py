"""The definition of every problem, in NumPy. Floats are computed in float64 and integers exactly.

It is slow, and runs only when it is named.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.dtypes import FLOAT8_MAX, DType
from .._core.graph import LOGICAL, Node
from .._core.problem import Output, Problem, Product
from .._core.protocols import Algorithm, Fuses, Launch, Schedule
from .._core.rankings import NO_INDEX, Merge
from .._runtime.host_arrays import array_at

Array = NDArray[Any]

_REDUCERS = ("sum", "max", "min", "logsumexp")
FUSES = Fuses(reducers=_REDUCERS, map_reducers=_REDUCERS)

_erf, _erfc = (np.vectorize(function, otypes=[np.float64]) for function in (math.erf, math.erfc))

_OPERATIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("abs", "exp", "log", "sqrt", "tanh", "add", "where")},
    **{name: getattr(np, name) for name in ("sin", "cos", "logaddexp")},
    **{name: getattr(np, f"logical_{name}") for name in LOGICAL},
    "neg": np.negative,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "gelu": lambda x: np.where(x == -np.inf, 0.0, x * (0.5 * _erfc(-x / math.sqrt(2)))),
}


def algorithms(problem: Problem) -> Sequence[Algorithm]:
    return [Algorithm("reference:numpy", math.inf)]


def build(problem: Problem, algorithm: Algorithm, schedule: Schedule) -> None:
    schedule.emit(_Evaluation(problem))


class _Evaluation(NamedTuple):
    problem: Problem
    description: str = "NumPy, in float64 or exact integers"

    def load(self) -> Launch:
        return self._run

    def _run(self, pointers: Sequence[int], numbers: Sequence[Any], stream: int) -> None:
        problem = self.problem
        with np.errstate(all="ignore"):
            sums = _multiply(problem.product, pointers, problem.invariant) if problem.product else []
            values: list[Array] = []
            for node in problem.graph.nodes:
                inputs = [values[source] for source in node.inputs]
                if node.op == "acc":
                    values.append(sums[node.value])
                elif node.op == "operand":
                    values.append(_converted(array_at(problem.operands[node.value], pointers), node))
                elif node.op == "number":
                    values.append(_converted(np.array(numbers[node.value]), node))
                elif node.op == "const":
                    values.append(_converted(np.array(node.constant), node))
                elif node.op == "cast":
                    values.append(_converted(inputs[0], node))
                else:
                    values.append(_OPERATIONS[node.op](*inputs))
            for output, result in zip(problem.outputs, problem.graph.results, strict=True):
                _store(output, np.broadcast_to(values[result], problem.shape), pointers)


class _Merging(NamedTuple):
    merge: Merge
    description: str = "NumPy's sort of candidates"

    def load(self) -> Launch:
        return self._run

    def _run(self, pointers: Sequence[int], numbers: Sequence[Any], stream: int) -> None:
        values, given, best, kept, seen = (array_at(view, pointers) for view in self.merge.views)
        positions = given if self.merge.positions else np.arange(values.shape[-1])
        indices = np.concatenate([kept, np.where(positions < 0, NO_INDEX, seen + positions)], -1)
        values = np.concatenate([best, values], -1)
        turned = -values if values.dtype.kind == "f" else ~values
        keys = indices, turned if self.merge.reducer.prefers_largest else values, values == values
        order = np.lexsort((*keys, indices == NO_INDEX))[..., : best.shape[-1]]
        best[...], kept[...] = (np.take_along_axis(each, order, -1) for each in (values, indices))
        seen += self.merge.length


merging_step = _Merging


def _converted(array: Array, node: Node) -> Array:
    """A copy in the node's type, and then in float64 if that is a float."""
    array = array.astype(node.dtype.numpy)
    return array.astype(np.float64) if node.dtype.kind == "float" else array


def _multiply(product: Product, pointers: Sequence[int], invariant: bool) -> list[Array]:
    accumulator = product.accumulator
    # float64 holds sums of 8-bit products exactly, and NumPy multiplies it far faster than integers.
    needs_integers = accumulator.kind == "int" and max(product.a.dtype.size, product.b[0].dtype.size) > 1
    working = np.int64 if needs_integers else np.complex128 if accumulator.kind == "complex" else np.float64
    views = (x._replace(shape=(*x.stored_shape[:-2], *x.shape[-2:])) for x in (product.a, *product.b))
    a, *parts = (array_at(view, pointers).astype(working) for view in views)
    if needs_integers:  # NumPy's integer loop is many times faster when it can run along K
        a, parts = np.ascontiguousarray(a), [np.ascontiguousarray(b.mT).mT for b in parts]
    summed_axes = tuple(range(-2 - len(product.summed), -2))
    sums: list[Array] = []
    for b in parts:
        each = sum(a[..., [k]] * b[..., [k], :] for k in range(product.k)) if invariant else a @ b
        total = np.broadcast_to(each, (*product.a.shape[:-1], b.shape[-1])).sum(axis=summed_axes)
        if accumulator.kind == "complex":
            sums += [total.real, total.imag]
        else:
            sums.append(
                total if accumulator.kind == "float" else total.astype(np.int64).astype(accumulator.numpy)
            )
    return sums


def _store(output: Output, value: Array, pointers: Sequence[int]) -> None:
    view = output.view
    if output.reducer:
        combine: Any = _OPERATIONS[output.reducer.operation]
        value = combine.reduce(value, axis=output.reduced_axes, dtype=value.dtype, keepdims=True)
        view = view._replace(shape=view.stored_shape)
    array_at(view, pointers)[...] = _saturated(value, view.dtype)


def _saturated(value: Array, dtype: DType) -> Array:
    if dtype in FLOAT8_MAX:
        value = np.clip(value.astype(np.float64), -FLOAT8_MAX[dtype], FLOAT8_MAX[dtype])
    elif dtype.kind == "int" and value.dtype.kind == "f":
        low, high = dtype.limits
        rounded = np.rint(np.where(np.isnan(value), 0.0, value))
        # The limit of a 64-bit integer is no float64, so it is put in after the conversion.
        return np.where(rounded >= high, dtype.numpy.type(high), np.maximum(rounded, low).astype(dtype.numpy))
    elif dtype.kind == "int" and value.dtype.kind != "b":
        (low, high), own = dtype.limits, np.iinfo(value.dtype)
        value = np.clip(value, max(low, own.min), min(high, own.max))
    if dtype.kind == "float" and dtype.size < 4:
        value = _rounded_to_odd(value)
    return value.astype(dtype.numpy)


def _rounded_to_odd(value: Array) -> Array:
    """In float32, with an odd last bit where that is inexact. Older ml_dtypes would round twice."""
    if value.dtype.kind in "iu" and value.dtype.itemsize == 8:  # the same step for float64
        value = np.where(abs(value / 2**53) < 1, value, (value >> 11 | (value & 0x7FF != 0)) << 11)
    exact = value.astype(np.float64)
    nearest = exact.astype(np.float32)
    towards_zero = nearest.view(np.uint32) - (abs(nearest) > abs(exact))
    return np.asarray(towards_zero | (nearest != exact)).view(np.float32)
