"""A PyTorch or CuPy array with NumPy's types, methods and ufuncs, and the same bits in each result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from . import small_floats
from .libraries import Library
from .namespace import Array

# The frameworks hold these as integers, and must do no arithmetic on them.
_HELD_AS = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}
_FROM_FLOAT32 = {"bfloat16": small_floats.to_bfloat16, "float8_e4m3fn": small_floats.to_e4m3}


@cache
def _held_type(dtype: np.dtype[Any]) -> str:
    return _HELD_AS.get(dtype.name, dtype.name)


@cache
def _is_small_float(dtype: np.dtype[Any]) -> bool:
    return dtype.name in _HELD_AS


class DeviceArray(NDArrayOperatorsMixin):
    """Implements only what this package uses. A NumPy operand is uploaded.

    Reducing the whole array gives a NumPy scalar, and so waits for the device. Nothing else waits.
    """

    def __init__(self, held: Any, dtype: np.dtype[Any], library: Library) -> None:
        self.held, self.dtype, self.library = held, dtype, library
        self.shape: tuple[int, ...] = tuple(held.shape)
        self.ndim, self.size, self.itemsize = len(self.shape), prod(self.shape), dtype.itemsize

    @classmethod
    def of(cls, array: Any, dtype: np.dtype[Any], library: Library) -> DeviceArray:
        """A view of the framework's array, which has this type."""
        held = library.view(array, _held_type(dtype)) if _is_small_float(dtype) else array
        return cls(held, dtype, library)

    def new(self, shape: Sequence[int], dtype: DTypeLike, is_zeroed: bool = False) -> DeviceArray:
        dtype = np.dtype(dtype)
        return self._holding(self.library.new(tuple(shape), _held_type(dtype), is_zeroed), dtype)

    def uploaded(self, array: Array) -> DeviceArray:
        return self._holding(self.library.from_host(array.view(_held_type(array.dtype))), array.dtype)

    def to_host(self) -> Array:
        return self.library.to_host(self.held).view(self.dtype)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("NumPy cannot read a DeviceArray: use the functions of `namespace`")

    def __bool__(self) -> NoReturn:
        raise TypeError("a DeviceArray has no truth value: use `any` or `all`")

    # Views and copies

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> DeviceArray:
        return self._holding(self.held[index])

    def __setitem__(self, index: Any, values: DeviceArray | Array) -> None:
        target = self.held[index]
        if 0 not in target.shape:
            target[...] = self._operand(values, self.dtype)

    @property
    def T(self) -> DeviceArray:
        assert self.ndim <= 3
        return self._holding(self.held.swapaxes(0, -1))

    @property
    def mT(self) -> DeviceArray:
        return self._holding(self.held.swapaxes(-2, -1))

    def reshape(self, *shape: Any) -> DeviceArray:
        return self._holding(self.held.reshape(shape[0] if isinstance(shape[0], tuple) else shape))

    def dense(self) -> DeviceArray:
        return self._holding(self.library.flat(self.held).reshape(self.shape))

    def view(self, dtype: DTypeLike) -> DeviceArray:
        """Reinterprets the bytes. For a type of another size, the array must be dense and aligned."""
        dtype = np.dtype(dtype)
        if dtype.itemsize == self.itemsize:
            return self._holding(self.library.view(self.held, _held_type(dtype)), dtype)
        flat = self.library.view(self.library.flat(self.held), _held_type(dtype))
        shape = (*self.shape[:-1], self.shape[-1] * self.itemsize // dtype.itemsize)
        return self._holding(flat.reshape(shape), dtype)

    def copy(self) -> Any:
        return self.astype(self.dtype)

    def astype(self: Any, dtype: DTypeLike, copy: bool = True) -> Any:
        dtype = np.dtype(dtype)
        if dtype == self.dtype and not copy:
            return self
        if dtype != self.dtype and _is_small_float(self.dtype):
            return small_floats.to_float32(self).astype(dtype, copy=False)
        if dtype != self.dtype and _is_small_float(dtype):
            return _FROM_FLOAT32[dtype.name](self.astype(np.float32, copy=False))
        converted = self.new(self.shape, dtype)
        converted.held[...] = self.held
        return converted

    def take(self, indices: DeviceArray | Array, axis: int) -> DeviceArray:
        """As NumPy's `take`, for a vector of indices, which are not checked."""
        wide = self._operand(indices, np.dtype(np.int64 if indices.itemsize == 8 else np.int32))
        return self._holding(self.library.take(self.held, wide, axis % self.ndim))

    # Arithmetic

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, out: tuple[DeviceArray] | None = None
    ) -> DeviceArray:
        """The operands take NumPy's common type first, so the framework's own rules never apply."""
        common = _common_type(inputs)
        assert method == "__call__" and not _is_small_float(common)
        dtype = _result_type(ufunc, common)
        assert out is None or out[0].dtype == dtype
        operands = [self._operand(x, common) for x in inputs]
        return self._holding(self.library.ufunc(ufunc.__name__, operands, out and out[0].held), dtype)

    def clip(self, lowest: float, highest: float) -> Any:
        return np.minimum(np.maximum(self, lowest), highest)

    def choose_between(self, first: Any, second: Any) -> DeviceArray:
        """`first` where this is true, and `second` elsewhere."""
        dtype = _common_type((first, second))
        choices = self._operand(first, dtype), self._operand(second, dtype)
        return self._holding(self.library.where(self.held, *choices), dtype)

    def searchsorted(self, x: DeviceArray) -> DeviceArray:
        return self._holding(self.library.searchsorted(self.held, x.dense().held), np.dtype(np.int64))

    # Reductions. One of the whole array ends on the host, as CuPy may give it a single block of threads.

    def max(self, axis: int | None = None, **options: Any) -> Any:
        if axis is None:
            return self.max(-1).to_host().max(**options)
        return self._reduced("amax", axis)

    def min(self, axis: int | None = None, **options: Any) -> Any:
        if axis is None:
            return self.min(-1).to_host().min(**options)
        return self._reduced("amin", axis)

    def sum(self) -> Any:
        """Sums floats, in whatever order the framework chooses."""
        return self._reduced("sum", -1).to_host().sum()

    def any(self) -> bool:
        return bool(self.view(np.uint8).max())

    def all(self) -> bool:
        return bool(self.view(np.uint8).min())

    def _reduced(self, name: str, axis: int) -> DeviceArray:
        return self._holding(self.library.reduce(name, self.held, axis % self.ndim))

    def _holding(self, held: Any, dtype: np.dtype[Any] | None = None) -> DeviceArray:
        return DeviceArray(held, self.dtype if dtype is None else dtype, self.library)

    def _operand(self, x: Any, dtype: np.dtype[Any]) -> Any:
        """Converts an operand to the framework's own array or scalar."""
        if isinstance(x, DeviceArray):
            return x.astype(dtype, copy=False).held
        array = np.asarray(x, dtype)
        return self.uploaded(array).held if array.ndim else array[()]


def _common_type(operands: Sequence[Any]) -> np.dtype[Any]:
    return np.result_type(*(getattr(x, "dtype", x) for x in operands))


@cache
def _result_type(ufunc: np.ufunc, common: np.dtype[Any]) -> np.dtype[Any]:
    return ufunc.resolve_dtypes((*[common] * ufunc.nin, None))[-1]
