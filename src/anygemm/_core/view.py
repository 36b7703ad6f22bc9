"""A strided window on memory whose address is known only at run time."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from math import gcd, prod
from typing import NamedTuple

from .dtypes import DType
from .sizes import round_up

WORKSPACE = -1  # the slot of the scratch block, which comes last among a call's pointers
COUNTING = -2  # the slot of an endless vector 0, 1, 2..., which the planner replaces with workspace
WORKSPACE_ALIGNMENT = 256
VECTOR_ALIGNMENT = 16  # the most that a GPU kernel asks of an address
VECTOR_BYTES = 16  # the widest access of a GPU thread, to which rows of workspace are padded


class View(NamedTuple):
    """Element `index` lies at `pointers[slot] + offset + sum(index * strides)`.

    Offset and strides count bytes, and strides may be negative or zero. On the CPU they need not be
    multiples of the element size, nor the pointer aligned. The stride of an axis of size 1 is 0.
    """

    slot: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    pointer_alignment: int = 1  # a power of two that divides pointers[slot]

    @property
    def alignment(self) -> int:
        """A power of two that divides the first element's address."""
        return gcd(self.pointer_alignment, self.offset)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape with each broadcast axis counted once."""
        return tuple([size if stride else min(size, 1) for size, stride in self.axes])

    @property
    def stored_bytes(self) -> int:
        return 0 if 0 in self.shape else prod(compress(self.shape, self.strides)) * self.dtype.size

    @property
    def axes(self) -> tuple[tuple[int, int], ...]:
        return tuple(zip(self.shape, self.strides, strict=True))

    @property
    def extent(self) -> tuple[int, int]:
        """The half-open range of bytes touched, from `pointers[slot]`."""
        if 0 in self.shape:
            return 0, 0
        reach = [(size - 1) * stride for size, stride in self.axes]
        low, high = sum(step for step in reach if step < 0), sum(step for step in reach if step > 0)
        return self.offset + low, self.offset + high + self.dtype.size

    def is_contiguous_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == self.dtype.size

    def with_axes(self, axes: Sequence[tuple[int, int]]) -> View:
        """The same first element under other (size, stride) pairs."""
        shape = tuple([size for size, _ in axes])
        return self._laid_out(shape, tuple([0 if size == 1 else stride for size, stride in axes]))

    def _laid_out(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> View:
        # Planning makes hundreds of views, and `_replace` takes several times as long.
        return View(self.slot, self.dtype, shape, strides, self.offset, self.pointer_alignment)

    def permuted(self, order: Sequence[int]) -> View:
        axes = self.axes
        return self.with_axes([axes[axis] for axis in order])

    def transposed(self) -> View:
        shape, strides = self.shape, self.strides
        return self._laid_out(shape[:-2] + shape[:-3:-1], strides[:-2] + strides[:-3:-1])

    def sliced(self, axis: int, start: int, count: int, step: int = 1) -> View:
        axes = list(self.axes)
        stride = self.strides[axis]
        axes[axis] = count, stride * step
        return self._replace(offset=self.offset + start * stride).with_axes(axes)

    def at(self, axis: int, index: int) -> View:
        """One index of an axis, which is dropped."""
        return self.sliced(axis, index, 1).with_axes(self.axes[:axis] + self.axes[axis + 1 :])

    def broadcast(self, shape: Sequence[int]) -> View:
        """Stretch axes of size 1, and add leading ones, as NumPy does. The caller has checked the shapes."""
        if shape == self.shape:
            return self
        strides = (0,) * (len(shape) - len(self.shape)) + self.strides
        return self.with_axes(list(zip(shape, strides, strict=True)))

    @property
    def components(self) -> list[View]:
        """The real and the imaginary parts of a complex view. A real view is its own one component."""
        if (real := self.dtype.real) is self.dtype:
            return [self]
        return [self._replace(dtype=real, offset=self.offset + shift) for shift in (0, real.size)]


def in_workspace(dtype: DType, shape: Sequence[int], row_alignment: int = 1, offset: int = 0) -> View:
    """A row-major array in workspace. It reserves nothing, so estimates can use it as a `Scratch`."""
    strides = dense_strides(shape, dtype.size, row_alignment)
    return View(WORKSPACE, dtype, tuple(shape), strides, offset, WORKSPACE_ALIGNMENT)


def dense_strides(shape: Sequence[int], element_size: int, row_alignment: int = 1) -> tuple[int, ...]:
    """Row-major strides, with rows padded to a multiple of `row_alignment` bytes."""
    strides, stride = [], element_size
    for size in reversed(shape):
        strides.append(0 if size == 1 else stride)
        stride = round_up(stride * max(size, 1), row_alignment)
    return tuple(reversed(strides))
