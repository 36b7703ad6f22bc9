"""Finds the matrices in a contraction, and the copies that make them large.

A contraction arrives as a batch of 1 by 1 matrices, with a batch axis or a summed axis for each index. So do
its gradients. The strides tell which axes are rows, columns and terms.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import Literal, NamedTuple

from ..._core import dtypes
from ..._core.axes import Axis, in_memory_order, merged
from ..._core.dtypes import DType
from ..._core.graph import GraphBuilder, Node
from ..._core.permutations import are_components, even_side
from ..._core.problem import Factor, Output, Problem, Product, product_of
from ..._core.reducers import SUM
from ..._core.sizes import round_up
from ..._core.view import VECTOR_BYTES, WORKSPACE, WORKSPACE_ALIGNMENT, View, dense_strides
from . import bands, maps

A, B, OUT = ARRAYS = range(3)
Role = Literal["batch", "m", "n", "k"]
Copied = tuple[bool, ...]  # for each array
Scratch = Callable[[DType, Sequence[int], int], View]
Estimate = Callable[[Problem], float]  # in seconds

_MATRIX: tuple[tuple[Role, Role], ...] = (("m", "k"), ("k", "n"), ("m", "n"))  # of each array
_COPY_WEIGHT = 1.25  # a copy also takes fresh memory, and evicts what the cache held
_FEW_TERMS = 1 << 14  # in all: so little work is not worth a second kernel
# Of a band's copies. On a CPU they then stay in the cache; on a GPU more launches would cost what that saves.
_CPU_BAND_BYTES, _GPU_BAND_BYTES = 6 << 20, 256 << 20
_BAND_MULTIPLE = 16
_SHORTEST_RUN = 1024  # bytes that follow one another, in a band of each array


class Contraction(NamedTuple):
    """The result's contiguous axis is never one of the rows."""

    problem: Problem  # for its types and options
    arrays: tuple[View, ...]  # only their addresses and types count
    axes: tuple[Axis, ...]

    def view(self, array: int) -> View:
        """With each axis that the array does not have at size 1."""
        axes = [(size if strides[array] else 1, strides[array]) for size, strides in self.axes]
        return self.arrays[array].with_axes([(1, 0), (1, 0), *axes])

    def inner_axis(self, array: int) -> Axis | None:
        own = [axis for axis in self.axes if axis.strides[array]]
        return in_memory_order(own, array)[-1] if own else None

    def size_of(self, role: Role) -> int:
        return prod(axis.size for axis in self.axes if role_of(axis) == role)


class Arrangement(NamedTuple):
    before: list[Problem]
    product: Problem
    after: list[Problem]


def role_of(axis: Axis) -> Role:
    of_a, of_b, of_result = axis.strides
    return "k" if not of_result else "m" if not of_b else "n" if not of_a else "batch"


def contraction_of(problem: Problem) -> Contraction | None:
    product = problem.product
    if product is None or (problem.m, problem.n, product.k) != (1, 1, 1) or 0 in product.a.shape:
        return None
    if problem.operands or problem.reduces or problem.groups or problem.invariant or len(product.b) > 1:
        return None
    outputs = [output.view for output in problem.outputs]
    result = outputs[0]
    if len(outputs) == 2 and are_components(outputs) and result.dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
        result = result._replace(dtype=dtypes.BY_NAME[f"complex{2 * result.dtype.bits}"])
    if result.components != outputs or any(x.encoding or x.graph for x in product.factors):
        return None
    strides = product.a.strides, product.b[0].strides, result.strides[:-2] + (0,) * (len(product.summed) + 2)
    axes = [
        Axis(size, tuple(each)) for size, *each in zip(product.a.shape, *strides, strict=True) if size > 1
    ]
    for array in (OUT, A):
        axes = merged(in_memory_order(axes, array))
    found = Contraction(problem, (product.a, product.b[0], result), tuple(axes))
    if (inner := found.inner_axis(OUT)) and role_of(inner) == "m":
        swapped = (Axis(size, (of_b, of_a, of_result)) for size, (of_a, of_b, of_result) in axes)
        return Contraction(problem, (product.b[0], product.a, result), tuple(swapped))
    return found


def as_map(contraction: Contraction) -> Problem | None:
    """For real products that have no matrices to gain by: nothing is summed, or all is dot products."""
    problem, accumulator = contraction.problem, product_of(contraction.problem).accumulator
    terms, is_dots = contraction.size_of("k"), contraction.size_of("m") == contraction.size_of("n") == 1
    if accumulator.kind == "complex" or len(problem.outputs) > 1 or not problem.graph.is_identity:
        return None
    largest = max((A, B), key=lambda array: contraction.view(array).stored_bytes)
    inner = contraction.inner_axis(largest)
    if terms > 1 and not (is_dots and inner and role_of(inner) != "k" and accumulator.kind != "bool"):
        return None
    builder = GraphBuilder()
    factors = [builder.add(Node("operand", accumulator, value=array)) for array in (A, B)]
    graph = builder.finish([builder.apply("and" if accumulator is dtypes.BOOL else "mul", *factors)])
    axes = [Axis(1, (0, 0, 0))] * 2 + in_memory_order(contraction.axes, largest if terms > 1 else OUT)
    a, b, result = (_view(contraction.arrays[array], axes, array) for array in ARRAYS)
    return Problem(
        problem.device, a.shape, None, graph, (a, b), (Output(result, SUM if terms > 1 else None),)
    )


def best_copies(contraction: Contraction, estimate: Estimate) -> Copied:
    if prod(axis.size for axis in contraction.axes) <= _FEW_TERMS:
        return (False,) * len(ARRAYS)
    best, *others = _worthwhile_copies(contraction)
    return min(best, *others, key=lambda copied: _seconds(contraction, copied, estimate)) if others else best


def _worthwhile_copies(contraction: Contraction) -> list[Copied]:
    """Those that leave no array scattered, and in which each copy makes some matrix larger or contiguous."""
    found: dict[Copied, list[int]] = {}
    for copied in itertools.product((False, True), repeat=len(ARRAYS)):  # each follows those that it contains
        matrix_axes = _matrix_axes(contraction, copied)
        if any(_is_scattered(contraction, matrix_axes, array) for array in ARRAYS if not copied[array]):
            continue
        sizes = [prod(axis.size for axis in own) for own in matrix_axes.values()]
        if not any(sizes == own and all(map(operator.le, fewer, copied)) for fewer, own in found.items()):
            found[copied] = sizes
    return list(found)


def cut(contraction: Contraction, copied: Copied) -> tuple[Problem, bands.Cut] | None:
    """Bands of the result whose copies are small, if one axis gives them without spoiling the matrices."""
    problem, sizes = contraction.problem, [contraction.view(array).stored_bytes for array in ARRAYS]
    limit = _CPU_BAND_BYTES if problem.device.kind == "cpu" else _GPU_BAND_BYTES
    if (needed := sum(itertools.compress(sizes, copied))) <= limit:
        return None
    axes = sorted(contraction.axes, key=lambda axis: role_of(axis) == "k")
    offers = []
    for at, axis in enumerate(axes):
        # An array that lacks the axis is read, and perhaps copied, for every band.
        repeated = sum(size for size, stride in zip(sizes, axis.strides, strict=True) if not stride)
        side = even_side(axis.size, max(axis.size * limit // needed, 1))
        side = round_up(side, _BAND_MULTIPLE if side > _BAND_MULTIPLE else 1)
        run = side * min(abs(stride) for stride in axis.strides if stride) if axis.strides[OUT] else 0
        if repeated <= limit // 8 and run >= _SHORTEST_RUN and side < axis.size:
            offers.append((run, at, side))
    if not offers:
        return None
    _, at, side = max(offers)
    units, kept = [Axis(1, (0, 0, 0))] * 2, [axis for axis in axes if role_of(axis) != "k"]
    a, b = (_view(contraction.arrays[array], axes + units, array) for array in (A, B))
    whole = _product(problem, a, b, _view(contraction.arrays[OUT], kept + units, OUT))
    return whole, bands.Cut(at - len(whole.shape), side)


def _seconds(contraction: Contraction, copied: Copied, estimate: Estimate) -> float:
    before, product, after = arranged(contraction, copied, _unplaced)
    return estimate(product) + _COPY_WEIGHT * sum(map(estimate, before + after))


def arranged(contraction: Contraction, copied: Copied, scratch: Scratch) -> Arrangement:
    """The product whose matrices are as large as the arrays that stay in place allow, and its copies."""
    problem, matrix_axes = contraction.problem, _matrix_axes(contraction, copied)
    others = [axis for axis in contraction.axes if axis not in matrix_axes.get(role_of(axis), ())]
    leader = max(ARRAYS, key=lambda array: (not copied[array], contraction.view(array).stored_bytes))
    others = sorted(in_memory_order(others, leader), key=lambda axis: role_of(axis) == "k")
    views, before, after = [], [], []
    for array in ARRAYS:
        outer = [axis for axis in others if array != OUT or role_of(axis) != "k"]
        rows, columns = (matrix_axes[role] for role in _MATRIX[array])
        view = _view(contraction.arrays[array], [*outer, *rows, *columns], array)
        if copied[array]:
            is_turned = array == B and _wants_k_inner(problem, view.dtype)
            room = _room(view, len(rows), len(columns), is_turned, scratch)
            stored = [
                x.with_axes([(1, 0), (1, 0), *x._replace(shape=x.stored_shape).axes]) for x in (view, room)
            ]
            if array == OUT:
                after.append(maps.copy(problem.device, *stored[::-1]))
            else:
                before.append(maps.copy(problem.device, *stored))
            view = room
        matrix = [_as_one(view.axes[len(outer) :][: len(rows)]), _as_one(view.axes[len(outer) + len(rows) :])]
        views.append(view.with_axes([*view.axes[: len(outer)], *matrix]))
    return Arrangement(before, _product(problem, *views), after)


def _product(like: Problem, a: View, b: View, result: View) -> Problem:
    product = Product(
        (Factor(a), Factor(b)), product_of(like).accumulator, a.shape[len(result.shape) - 2 : -2]
    )
    return like._replace(shape=result.shape, product=product, outputs=tuple(map(Output, result.components)))


def _matrix_axes(contraction: Contraction, copied: Copied) -> dict[Role, list[Axis]]:
    """The axes that merge into each of M, N and K, outermost first."""
    found: dict[Role, list[Axis]] = {}
    for role in ("m", "n", "k"):
        owners = [array for array in ARRAYS if role in _MATRIX[array]]
        starts = [x for x in owners if (inner := contraction.inner_axis(x)) and role_of(inner) == role]
        leader = max(owners, key=lambda x: (not copied[x], x in starts, contraction.view(x).stored_bytes))
        runs: list[list[Axis]] = [[]]
        for axis in in_memory_order((axis for axis in contraction.axes if role_of(axis) == role), leader):
            if runs[-1] and not all(_follows(runs[-1][-1], axis, x, copied[x]) for x in owners):
                runs.append([])
            runs[-1].append(axis)
        keeps_inner = leader in starts and not copied[leader]
        found[role] = runs[-1] if keeps_inner else max(runs, key=lambda run: prod(x.size for x in run))
    return found


def _follows(outer: Axis, inner: Axis, array: int, is_copied: bool) -> bool:
    if is_copied:  # a broadcast axis stays so
        return bool(outer.strides[array]) == bool(inner.strides[array])
    return outer.strides[array] == inner.strides[array] * inner.size


def _is_scattered(contraction: Contraction, matrix_axes: dict[Role, list[Axis]], array: int) -> bool:
    """Whether its matrices lack its innermost axis, so that each of their elements takes a cache line."""
    own, inner = (
        [axis for role in _MATRIX[array] for axis in matrix_axes[role]],
        contraction.inner_axis(array),
    )
    return inner is not None and bool(own) and inner not in own


def _wants_k_inner(problem: Problem, dtype: DType) -> bool:
    """Tensor cores read only 16-bit types along N."""
    is_tf32 = problem.precision == "tf32" and dtype is dtypes.FLOAT32
    return problem.device.kind != "cpu" and (dtype.size == 1 or is_tf32)


def _room(like: View, rows: int, columns: int, is_turned: bool, scratch: Scratch) -> View:
    """Workspace for a view whose last axes are so many of rows, and then so many of columns."""
    order = list(range(len(like.shape)))
    outer, inner = order[: len(order) - rows - columns], order[len(order) - columns :]
    middle = order[len(outer) : len(outer) + rows]
    if is_turned:
        middle, inner = inner, middle
    shapes = [[like.stored_shape[axis] for axis in group] for group in (outer + middle, inner)]
    is_padded = prod(shapes[1]) * like.dtype.size > 2 * VECTOR_BYTES  # for a GPU's wide loads
    room = scratch(like.dtype, (*shapes[0], prod(shapes[1])), VECTOR_BYTES if is_padded else 1)
    in_order = (*room.strides[:-1], *dense_strides(shapes[1], like.dtype.size))
    strides = dict(zip(outer + middle + inner, in_order, strict=True))
    return room.with_axes([(size, strides[axis]) for axis, size in enumerate(like.shape)])


def _view(address: View, axes: Sequence[Axis], array: int) -> View:
    return address.with_axes([(axis.size, axis.strides[array]) for axis in axes])


def _as_one(axes: Sequence[tuple[int, int]]) -> tuple[int, int]:
    return prod(size for size, _ in axes), axes[-1][1] if axes else 0


def _unplaced(dtype: DType, shape: Sequence[int], row_alignment: int) -> View:
    strides = dense_strides(shape, dtype.size, row_alignment)
    return View(WORKSPACE, dtype, tuple(shape), strides, 0, WORKSPACE_ALIGNMENT)
