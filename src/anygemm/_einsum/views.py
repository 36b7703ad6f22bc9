"""Views of any framework's arrays. They are the framework's own, so its gradients flow through them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._api.pack import Packed
from .._arrays import adapter_for, dlpack, to_array
from .subscripts import Shape

UNIT = "1"  # the index of an axis of size 1 that no array has


def viewable(operand: Any, name: str) -> Any:
    """The operand as an array that an `Alignment` can take views of."""
    if type(operand) is np.ndarray:
        return operand
    adapter = adapter_for(operand)
    if isinstance(operand, np.ndarray | np.generic | int | float | complex):
        return np.asarray(operand)
    if isinstance(operand, Packed):
        raise TypeError(f"{name} is a packed matrix, which only matmul and its siblings take")
    return to_array(operand, name)[0] if adapter is None or adapter is dlpack else operand


def type_of(array: Any) -> Any:
    return array.layout.dtype if type(array) is dlpack.Opened else array.dtype


def permuted(array: Any, axes: Sequence[int]) -> Any:
    """A view with its axes in this order."""
    return array.permute(axes) if hasattr(array, "permute") else array.transpose(axes)


class Alignment(NamedTuple):
    """Gives an array one axis for each wanted index, which has size 1 if the array lacks the index."""

    indices: str
    wanted: str
    diagonals: tuple[tuple[int, int], ...]
    order: tuple[int, ...] | None
    shape: Shape
    reshapes: bool

    @staticmethod
    def of(indices: str, shape: Shape, wanted: str) -> Alignment:
        """A repeated index takes the diagonal. One that is not wanted must have size 1."""
        sizes, left, diagonals = dict(zip(indices, shape, strict=True)), indices, []
        while repeated := next((index for index in left if left.count(index) > 1), None):
            first, last = left.index(repeated), left.rindex(repeated)
            diagonals.append((first, last))
            left = left[:first] + left[first + 1 : last] + left[last + 1 :] + repeated
        ordered = "".join([x for x in left if x not in wanted] + [x for x in wanted if x in left])
        order = None if ordered == left else tuple(map(left.index, ordered))
        final = tuple(sizes.get(index, 1) for index in wanted)
        return Alignment(indices, wanted, tuple(diagonals), order, final, ordered != wanted)

    def __call__(self, array: Any) -> Any:
        indices, wanted, diagonals, order, shape, reshapes = self
        if type(array) is dlpack.Opened:
            axes = list(zip(indices, array.layout.strides, strict=True))
            strides = tuple(sum(stride for own, stride in axes if own == index) for index in wanted)
            return array.viewed(array.layout._replace(shape=shape, strides=strides))
        for first, second in diagonals:
            array = array.diagonal(0, first, second)
        if order:
            array = permuted(array, order)
        return array.reshape(shape) if reshapes else array


def without_matrix_axes(result: Any, shape: Shape) -> Any:
    """Drop the last two axes of a batch of 1 by 1 matrices. A NumPy result of rank 0 becomes a scalar."""
    if type(result) is np.ndarray:
        return result[..., 0, 0] if shape else result[0, 0]
    # The gradient of indexing would be a copy.
    return result.reshape(shape) if hasattr(result, "reshape") else result[..., 0, 0]
