"""The few operations that a `DeviceArray` takes from PyTorch or CuPy, each on the current stream.

Types are named as in NumPy. An operation's operands have one type, and a number is a NumPy scalar of it.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Protocol

import numpy as np

from .namespace import Array


class Library(Protocol):
    """Its arrays also have `shape`, `reshape`, `swapaxes`, slices, and assignment that converts types."""

    flushes_subnormals: bool

    def selected(self) -> AbstractContextManager[object]:
        """Makes its device the one that the other methods work on."""

    def wait(self) -> None: ...

    def new(self, shape: tuple[int, ...], dtype: str, is_zeroed: bool) -> Any: ...

    def from_host(self, array: Array) -> Any: ...

    def to_host(self, x: Any) -> Array: ...

    def flat(self, x: Any) -> Any:
        """The elements in row-major order, next to one another. It is a view if they already are."""

    def view(self, x: Any, dtype: str) -> Any: ...

    def ufunc(self, name: str, operands: list[Any], out: Any) -> Any: ...

    def reduce(self, name: str, x: Any, axis: int) -> Any:
        """`name` is "amax", "amin" or "sum"."""

    def where(self, condition: Any, first: Any, second: Any) -> Any: ...

    def take(self, x: Any, indices: Any, axis: int) -> Any: ...

    def searchsorted(self, bounds: Any, x: Any) -> Any: ...


class PyTorch:
    flushes_subnormals = False

    _NAMES: ClassVar = {
        "equal": "eq",
        "left_shift": "bitwise_left_shift",
        "right_shift": "bitwise_right_shift",
        "rint": "round",
    }
    # Two take no number. And CUDA would multiply by a divisor's reciprocal, which rounds twice.
    _NEED_TENSORS = ("maximum", "minimum", "divide")

    def __init__(self, torch: Any, device: Any) -> None:
        self._torch, self._device = torch, device

    def selected(self) -> AbstractContextManager[object]:
        return nullcontext()  # an operation goes where its operands are

    def wait(self) -> None:
        self._torch.cuda.current_stream(self._device).synchronize()

    def new(self, shape: tuple[int, ...], dtype: str, is_zeroed: bool) -> Any:
        make = self._torch.zeros if is_zeroed else self._torch.empty
        return make(shape, dtype=getattr(self._torch, dtype), device=self._device)

    def from_host(self, array: Array) -> Any:
        # The copy is pageable, so the driver has read it by the time that this returns.
        return self._torch.from_numpy(array.copy()).to(self._device, non_blocking=True)

    def to_host(self, x: Any) -> Array:
        array: Array = x.cpu().numpy()
        return array

    def flat(self, x: Any) -> Any:
        return x.contiguous().as_strided((x.numel(),), (1,))  # `reshape` leaves one element any stride

    def view(self, x: Any, dtype: str) -> Any:
        return x.view(getattr(self._torch, dtype))

    def ufunc(self, name: str, operands: list[Any], out: Any) -> Any:
        first, *others = operands
        convert = self._tensor if name in self._NEED_TENSORS else self._number
        function = getattr(self._torch, self._NAMES.get(name, name))
        operands = [self._tensor(first), *map(convert, others)]
        return function(*operands) if out is None else function(*operands, out=out)

    def reduce(self, name: str, x: Any, axis: int) -> Any:
        return getattr(self._torch, name)(x, axis)

    def where(self, condition: Any, first: Any, second: Any) -> Any:
        return self._torch.where(condition, self._tensor(first), self._tensor(second))

    def take(self, x: Any, indices: Any, axis: int) -> Any:
        return self._torch.index_select(x, axis, indices)

    def searchsorted(self, bounds: Any, x: Any) -> Any:
        return self._torch.searchsorted(bounds, x)

    def _tensor(self, x: Any) -> Any:
        if not isinstance(x, np.generic):
            return x
        return self._torch.full((), x.item(), dtype=getattr(self._torch, x.dtype.name), device=self._device)

    @staticmethod
    def _number(x: Any) -> Any:
        return x.item() if isinstance(x, np.generic) else x


class CuPy:
    flushes_subnormals = True  # it compiles every kernel with -ftz=true

    def __init__(self, cupy: Any, ordinal: int) -> None:
        self._cupy, self._ordinal = cupy, ordinal

    def selected(self) -> AbstractContextManager[object]:
        device: AbstractContextManager[object] = self._cupy.cuda.Device(self._ordinal)
        return device

    def wait(self) -> None:
        self._cupy.cuda.get_current_stream(self._ordinal).synchronize()

    def new(self, shape: tuple[int, ...], dtype: str, is_zeroed: bool) -> Any:
        return (self._cupy.zeros if is_zeroed else self._cupy.empty)(shape, dtype)

    def from_host(self, array: Array) -> Any:
        return self._cupy.asarray(array.copy())

    def to_host(self, x: Any) -> Array:
        with self.selected():
            array: Array = self._cupy.asnumpy(x)
        return array

    def flat(self, x: Any) -> Any:
        return self._cupy.ascontiguousarray(x).reshape(-1)

    def view(self, x: Any, dtype: str) -> Any:
        return x.view(dtype)

    def ufunc(self, name: str, operands: list[Any], out: Any) -> Any:
        function = getattr(self._cupy, name)
        return function(*operands) if out is None else function(*operands, out=out)

    def reduce(self, name: str, x: Any, axis: int) -> Any:
        return getattr(self._cupy, name)(x, axis=axis)

    def where(self, condition: Any, first: Any, second: Any) -> Any:
        return self._cupy.where(condition, first, second)

    def take(self, x: Any, indices: Any, axis: int) -> Any:
        return x.take(indices, axis=axis)

    def searchsorted(self, bounds: Any, x: Any) -> Any:
        return self._cupy.searchsorted(bounds, x)
