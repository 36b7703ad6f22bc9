"""Merges a contraction's axes into M, N and K, given the arrays that may be copied to another order."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from math import prod

from ...._core import dtypes
from ...._core.axes import Axis, in_memory_order
from ...._core.dtypes import DType
from ...._core.problem import Problem
from ...._core.protocols import Scratch
from ...._core.view import VECTOR_BYTES, View, dense_strides
from .contraction import (
    ARRAYS,
    OUT,
    A,
    Arrangement,
    B,
    Contraction,
    Role,
    copy_of,
    product_like,
    role_of,
    view_of,
)

Copied = tuple[bool, ...]  # for each array

_MATRIX: tuple[tuple[Role, Role], ...] = (("m", "k"), ("k", "n"), ("m", "n"))  # of each array


def worthwhile_copies(contraction: Contraction) -> list[Copied]:
    """The sets of arrays worth copying: none stays scattered, and each copy improves some matrix."""
    found: dict[Copied, list[int]] = {}
    for copied in itertools.product((False, True), repeat=len(ARRAYS)):  # each follows those that it contains
        matrix_axes = _matrix_axes(contraction, copied)
        if any(_is_scattered(contraction, matrix_axes, array) for array in ARRAYS if not copied[array]):
            continue
        sizes = [prod(axis.size for axis in own) for own in matrix_axes.values()]
        if not any(sizes == own and all(map(operator.le, fewer, copied)) for fewer, own in found.items()):
            found[copied] = sizes
    return list(found)


def arranged(contraction: Contraction, copied: Copied, scratch: Scratch) -> Arrangement:
    """The product whose matrices are as large as the arrays that stay in place allow, and its copies."""
    problem, matrix_axes = contraction.problem, _matrix_axes(contraction, copied)
    taken = {id(axis) for own in matrix_axes.values() for axis in own}  # two axes may be alike
    others = [axis for axis in contraction.axes if id(axis) not in taken]
    leader = max(ARRAYS, key=lambda array: (not copied[array], contraction.bytes_of(array)))
    others = sorted(in_memory_order(others, leader), key=lambda axis: role_of(axis) == "k")
    of_a, of_b = (
        view_of(contraction.arrays[array], [*others, *own, *matrix_axes["k"]], array)
        for array, own in ((A, matrix_axes["m"]), (B, matrix_axes["n"]))
    )
    views, before, after = list[View](), [], []
    for array in ARRAYS:
        if array == B and of_a == of_b:  # a symmetric product stays one, even if `a` is copied
            views.append(views[A].transposed())
            continue
        outer = [axis for axis in others if array != OUT or role_of(axis) != "k"]
        rows, columns = (matrix_axes[role] for role in _MATRIX[array])
        view = view_of(contraction.arrays[array], [*outer, *rows, *columns], array)
        if copied[array]:
            is_turned = array == B and _wants_k_inner(problem, view.dtype)
            room = _room(view, len(rows), len(columns), is_turned, scratch)
            if array == OUT:
                after.append(copy_of(problem, room, view))
            else:
                before.append(copy_of(problem, view, room))
            view = room
        matrix = [_as_one(view.axes[len(outer) :][: len(rows)]), _as_one(view.axes[len(outer) + len(rows) :])]
        views.append(view.with_axes([*view.axes[: len(outer)], *matrix]))
    return Arrangement(before, product_like(problem, *views), after)


def _matrix_axes(contraction: Contraction, copied: Copied) -> dict[Role, list[Axis]]:
    """The axes that merge into each of M, N and K, outermost first."""
    found: dict[Role, list[Axis]] = {}
    for role in ("m", "n", "k"):
        owners = [array for array in ARRAYS if role in _MATRIX[array]]
        starts = [x for x in owners if (inner := contraction.inner_axis(x)) and role_of(inner) == role]
        leader = max(owners, key=lambda x: (not copied[x], x in starts, contraction.bytes_of(x)))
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
    own = [axis for role in _MATRIX[array] for axis in matrix_axes[role]]
    inner = contraction.inner_axis(array)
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


def _as_one(axes: Sequence[tuple[int, int]]) -> tuple[int, int]:
    return prod(size for size, _ in axes), axes[-1][1] if axes else 0
