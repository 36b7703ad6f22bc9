"""Code that loads and stores a run of elements, and never touches a byte outside them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ...._core.dtypes import DType
from ...._core.view import View
from ...._runtime.ir import I32, Value, Variable
from ..isa import Isa
from .convert import storage

Spacing = Literal["contiguous", "broadcast", "strided"]


class Access(NamedTuple):
    """What a kernel knows, when it is compiled, about a view along one axis."""

    dtype: DType
    spacing: Spacing

    @staticmethod
    def of(view: View, axis: int = -1) -> Access:
        if view.is_contiguous_along(axis):
            return Access(view.dtype, "contiguous")
        return Access(view.dtype, "strided" if view.strides[axis] else "broadcast")

    def step(self, stride: Value) -> Value | int:
        """The view's stride, as a constant where the spacing fixes it."""
        return {"contiguous": self.dtype.size, "broadcast": 0}.get(self.spacing, stride)

    def load(
        self, isa: Isa, first: Value, stride: Value | int, elements: int, count: Value | None = None
    ) -> Value:
        """A stored vector. If `count` is given, only so many elements exist, and the other lanes are 0."""
        f, vector, element = first.function, storage(self.dtype, elements), storage(self.dtype, 1)
        if count is None and self.spacing == "contiguous":
            return first.load(vector)
        if count is None and self.spacing == "broadcast":
            return first.load(element).shuffle(list(range(element.lanes)) * elements)
        if count is None:
            return gather(self.dtype, [first + stride * index for index in range(elements)])
        if self.is_maskable(isa):
            return first.load(vector, self._mask(elements, count))
        if self._goes_by_halves(elements):
            return self._load_by_halves(first, elements, count)
        staged = f.stack(vector.size)
        staged.store(f.constant(vector, 0))
        for position in f.range(count.at_most(elements)):
            (staged + position * element.size).store((first + position * stride).load(element))
        return staged.load(vector)

    def store(
        self, isa: Isa, first: Value, stride: Value | int, stored: Value, count: Value | None = None
    ) -> None:
        f, element = first.function, storage(self.dtype, 1)
        elements = stored.lanes // element.lanes
        if count is None and self.spacing == "contiguous":
            first.store(stored)
        elif count is not None and self.is_maskable(isa) and isa.vector_bytes == 64:  # AVX2's is slow
            first.store(stored, self._mask(elements, count))
        elif count is not None and self._goes_by_halves(elements):
            self._store_by_halves(first, stored, count)
        elif count is None and element.lanes == 1:
            for lane in range(elements):
                (first + stride * lane).store(stored.lane(lane))
        else:
            staged = f.stack(stored.type.size)
            staged.store(stored)
            for position in f.range(elements if count is None else count.at_most(elements)):
                (first + position * stride).store((staged + position * element.size).load(element))

    def is_maskable(self, isa: Isa) -> bool:
        return self.spacing == "contiguous" and self.dtype.real.size in isa.masked_sizes

    def _goes_by_halves(self, elements: int) -> bool:
        """Whether a partial run can move as a piece for each bit of its count, not through the stack."""
        return self.spacing == "contiguous" and elements.bit_count() == 1

    def _load_by_halves(self, first: Value, elements: int, count: Value) -> Value:
        f, count = first.function, count.at_most(elements).at_least(0)
        rest = f.constant(storage(self.dtype, 1), 0)  # the elements after those of this piece, then zeros
        for size in _sizes_of_pieces(elements):
            both = range(2 * rest.lanes)
            joined = Variable(rest.shuffle(both, rest.like(0)))
            with f.when((count & size).differs(0)):
                piece = (first + (count & -2 * size) * self.dtype.size).load(rest.type)
                joined.value = piece.shuffle(both, rest)
            rest = joined.value
        loaded = Variable(rest)
        with f.when(count.equals(elements)):
            loaded.value = first.load(rest.type)
        return loaded.value

    def _store_by_halves(self, first: Value, stored: Value, count: Value) -> None:
        f, elements = first.function, stored.type.size // self.dtype.size
        count = count.at_most(elements).at_least(0)
        with f.when(count.equals(elements)):
            first.store(stored)
        for size in reversed(_sizes_of_pieces(elements)):
            half = stored.lanes // 2
            rest = Variable(stored.shuffle(range(half)))
            with f.when((count & size).differs(0)):
                (first + (count & -2 * size) * self.dtype.size).store(rest.value)
                rest.value = stored.shuffle(range(half, 2 * half))
            stored = rest.value

    def _mask(self, elements: int, count: Value) -> Value:
        components = storage(self.dtype, 1).lanes
        positions = count.function.vector(I32, [lane // components for lane in range(elements * components)])
        return positions < count.at_most(elements).at_least(0).to(I32)


def gather(dtype: DType, addresses: Sequence[Value]) -> Value:
    """A stored vector of the element at each address."""
    element = storage(dtype, 1)
    gathered = addresses[0].function.constant(storage(dtype, len(addresses)), 0)
    for lane in range(gathered.lanes):
        index, component = divmod(lane, element.lanes)
        address = addresses[index] + component * element.scalar.size
        gathered = gathered.with_lane(lane, address.load(element.scalar))
    return gathered


def _sizes_of_pieces(elements: int) -> list[int]:
    """The powers of two below `elements`, from 1 up."""
    return [1 << bit for bit in range(elements.bit_length() - 1)]
