"""The shape rules: how operands of any rank become a batch of matrices."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from math import prod
from typing import Any

from .._core.dtypes import INT32, INT64
from .._core.limits import MAX_ELEMENTS, MAX_RANK, MAX_TERMS
from .._core.problem import Groups
from .._core.view import View


class CallGeometry:
    """The product of two views. `shape` is its shape as the caller sees it, and as epilogues do.

    Its last axis is always the problem's N, since that is the axis that epilogues split. So where the
    second operand is a vector, the two trade places.
    """

    def __init__(self, a: View, b: View | None, sum_batch: Sequence[Any]) -> None:
        if b is None:  # a map, which has the shape of its input
            self.shape, self.leading, self.width = a.shape, a.shape[:-1], a.shape[-1] if a.shape else 1
            self.has_rows, self.swapped, self.terms = len(a.shape) > 1, False, 0
            return
        shapes = f"a has shape {a.shape} and b has shape {b.shape}"
        if not (0 < len(a.shape) <= MAX_RANK and 0 < len(b.shape) <= MAX_RANK):
            raise ValueError(f"a and b must each have from 1 to {MAX_RANK} axes, but {shapes}")
        a_is_vector, b_is_vector = len(a.shape) == 1, len(b.shape) == 1
        k_of_a, k_of_b = a.shape[-1], b.shape[-1 if b_is_vector else -2]
        if k_of_a != k_of_b:
            hint = "; is b transposed?" * (b.shape[-1] == k_of_a)
            raise ValueError(f"the inner sizes differ ({k_of_a} and {k_of_b}): {shapes}{hint}")
        self.has_rows = not (a_is_vector or b_is_vector)
        self.swapped = b_is_vector and not a_is_vector
        if a_is_vector:
            a = a.broadcast((1, k_of_a))
        if b_is_vector:
            b = b.broadcast((1, k_of_b)).transposed()
        if self.swapped:
            a, b = b.transposed(), a.transposed()

        whole = _broadcast_batches(a.shape[:-2], b.shape[:-2], shapes)
        summed = _summed_axes(sum_batch, whole)
        kept = [axis for axis in range(len(whole)) if axis not in summed]
        self._batch, self._order = whole, (*kept, *summed, -2, -1)
        self.a, self.b = self.as_factor(a), self.as_factor(b)
        self.summed = tuple(whole[axis] for axis in summed)
        self.width, self.terms = b.shape[-1], prod(self.summed) * k_of_a
        self.leading = tuple(whole[axis] for axis in kept) + a.shape[-2:-1] * self.has_rows
        self.shape = () if a_is_vector and b_is_vector else (*self.leading, self.width)

    def as_factor(self, matrices: View) -> View:
        """Broadcast a factor to the whole batch shape, and move the summed axes to the end of that."""
        return matrices.broadcast(self._batch + matrices.shape[-2:]).permuted(self._order)

    def check_size(self) -> None:
        """Refuse a product that is too large to count. With broadcast operands, memory sets no limit."""
        elements, terms = prod(self.shape), self.terms
        if elements > MAX_ELEMENTS or elements * terms > MAX_TERMS:
            raise ValueError(
                f"the product is too large: it has shape {self.shape}, with {terms} terms in each sum, but "
                f"may have at most {MAX_ELEMENTS:.1e} elements and {MAX_TERMS:.1e} terms in all"
            )

    def shape_at(self, width: int) -> tuple[int, ...]:
        """The shape of a value of the epilogue."""
        return (*self.leading, width) if self.shape or width != 1 else ()

    def check_broadcasts(self, name: str, shape: tuple[int, ...], whole: bool) -> None:
        """With `whole` the last axis is checked too; otherwise that is left to the epilogue."""
        pairs = list(zip(reversed(shape), reversed(self.shape), strict=False))[not whole :]
        if len(shape) > len(self.shape) or any(own not in (1, size) for own, size in pairs):
            raise ValueError(
                f"{name} has shape {shape}, which does not broadcast to the product's {self.shape}"
            )

    def operand(self, name: str, view: View) -> View:
        return self.as_matrices(view)

    def as_matrices(self, view: View) -> View:
        """An operand or output as (*batch, m, its own width)."""
        view = view.broadcast((*self.leading, view.shape[-1] if view.shape else 1))
        return view if self.has_rows else view.with_axes([*view.axes[:-1], (1, 0), view.axes[-1]])


class RowGroups(CallGeometry):
    """(M, K) by (G, K, N). The caller sees (M, N), and the problem a batch of G such matrices."""

    def __init__(self, a: View, b: View | None, count: int) -> None:
        super().__init__(a, b, ())
        self.count, self.leading, self.shape = count, self.leading[-1:], self.shape[-2:]

    def check_broadcasts(self, name: str, shape: tuple[int, ...], whole: bool) -> None:
        if name != "bias" or len(shape) != 2:
            super().check_broadcasts(name, shape, whole)
        elif shape[0] not in (1, self.count) or shape[1] not in (1, self.width):
            raise ValueError(f"a 2-D bias has a row for each group, {(self.count, self.width)}, not {shape}")

    def operand(self, name: str, view: View) -> View:
        if name != "bias" or len(view.shape) != 2:
            return self.as_matrices(view)
        return view.with_axes([(self.count, view.strides[0]), (self.leading[0], 0), view.axes[1]])

    def as_matrices(self, view: View) -> View:
        view = super().as_matrices(view)
        return view.broadcast((self.count, *view.shape))


def grouped_geometry(a: View, b: View | None, ends: View) -> tuple[CallGeometry, Groups]:
    if ends.dtype not in (INT32, INT64):
        raise TypeError(f"offsets must be int32 or int64, not {ends.dtype}")
    if b is None:
        return RowGroups(a, b, *ends.shape), Groups(ends, "rows")
    if len(a.shape) != 2 or len(b.shape) not in (2, 3) or len(ends.shape) != 1:
        raise ValueError(
            "a grouped product takes (M, K) by (G, K, N) or by (K, N), and G offsets, but "
            f"a has shape {a.shape}, b has shape {b.shape} and offsets has shape {ends.shape}"
        )
    if len(b.shape) == 2:
        CallGeometry(a, b, ())  # reports a mismatch in the caller's own shapes
        return CallGeometry(a.broadcast((*ends.shape, *a.shape)), b, ()), Groups(ends, "k")
    if b.shape[0] != ends.shape[0]:
        hint = "; it holds the end of each group, with no leading 0" * (ends.shape[0] == b.shape[0] + 1)
        raise ValueError(
            f"b has shape {b.shape}, a matrix for each group, but offsets has shape {ends.shape}{hint}"
        )
    return RowGroups(a, b, *ends.shape), Groups(ends, "rows")


def _broadcast_batches(first: tuple[int, ...], second: tuple[int, ...], shapes: str) -> tuple[int, ...]:
    pairs = list(zip_longest(first[::-1], second[::-1], fillvalue=1))[::-1]
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        raise ValueError(f"the batch axes do not broadcast: {shapes}")
    return tuple(y if x == 1 else x for x, y in pairs)


def _summed_axes(axes: Sequence[int], batch: tuple[int, ...]) -> list[int]:
    rank = len(batch)
    if not all(-rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) < len(axes):
        raise ValueError(f"sum_batch={tuple(axes)} does not name distinct axes of the batch shape {batch}")
    return sorted(axis % rank for axis in axes)
