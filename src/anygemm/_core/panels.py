"""The layout of a packed matrix."""

from __future__ import annotations

from collections.abc import Sequence
from math import lcm
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .sizes import ceil_div

# A product by scaled panels rounds each row of `a` to levels too.
MOST_LEVEL = 127.0
LEAST_STEP = 1e-30  # that of a row whose elements are all equal


class Panels(NamedTuple):
    """A (K, N) matrix stored as a dense array of shape (N / width, K / depth, width, depth).

    N is padded with zeros to a multiple of `width`, and K to a multiple of `k_multiple`.
    """

    width: int
    depth: int
    k_multiple: int
    staggered: bool = False  # K goes to an odd multiple: streams a power of two apart evict one another
    # If so it holds int8 levels, and then in float32 each column's scale, and each column's sum of levels.
    scaled: bool = False

    @property
    def is_in_panels(self) -> bool:
        return True

    @property
    def has_loose_columns(self) -> bool:
        return False

    def padded_k(self, k: int) -> int:
        step = lcm(self.k_multiple, self.depth)
        return (ceil_div(k, step) | self.staggered) * step

    def stored_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        *batch, k, n = shape
        return *batch, ceil_div(n, self.width), self.padded_k(k) // self.depth, self.width, self.depth

    def arranged(self, matrix: NDArray[Any]) -> NDArray[Any]:
        *batch, columns, rows, width, depth = self.stored_shape(matrix.shape)
        padded = np.zeros((*batch, rows * depth, columns * width), matrix.dtype)
        padded[..., : matrix.shape[-2], : matrix.shape[-1]] = matrix
        blocks = padded.reshape(*batch, rows, depth, columns, width)
        return np.ascontiguousarray(blocks.transpose(*range(len(batch)), -2, -4, -1, -3))

    def matrix(self, stored: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
        """The inverse of `arranged`, for a matrix of this shape. It takes any framework's array."""
        *batch, columns, rows, width, depth = blocks = self.stored_shape(shape)
        turned = stored.reshape(blocks).swapaxes(-4, -3).swapaxes(-3, -1).swapaxes(-2, -1)
        return turned.reshape(*batch, rows * depth, columns * width)[..., : shape[-2], : shape[-1]]
