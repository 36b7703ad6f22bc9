"""Small arithmetic on sizes and strides."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd

from ..._core.view import VECTOR_BYTES, View
from .fields import Constant

WARP = 32


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def integers(*values: int) -> Constant:
    return Constant("q", values)


def divisors(sizes: Sequence[int]) -> Constant:
    """An array of the kernels' `Divisor`."""
    return Constant("Q", tuple(member for size in sizes for member in divisor(size, 64)))


def divisor(size: int, bits: int) -> tuple[int, int, int]:
    """The size, and the multiplier and shift that divide a number of fewer than `bits` bits by it."""
    shift = (size - 1).bit_length()
    return size, ((1 << shift) - size << bits) // size + 1, shift


def aligned_width(view: View, axis: int) -> int:
    """How many neighbours along `axis` one aligned access can take, from the start of every line."""
    if not view.is_contiguous_along(axis):
        return 1
    others = (stride for index, stride in enumerate(view.strides) if index != axis % len(view.shape))
    return max(gcd(VECTOR_BYTES, view.alignment, *others) // view.dtype.size, 1)
