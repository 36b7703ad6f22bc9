"""One adapter for each kind of array, imported when such an array is first seen."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from importlib import import_module
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from .._core.dtypes import DType
from .._core.problem import Device


class Layout(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    alignment: int  # of the address, as far as `inspect` tells layouts apart
    device: Device


class Adapter(Protocol):
    """A module with these functions. `inspect`, `address` and what the others return run on every call."""

    RESULT_ALIGNMENT: int

    def inspect(self, array: Any) -> tuple[Hashable, int]:
        """A key that covers all that `is_plain` and `layout` depend on, and the first element's address."""

    def address(self, array: Any) -> int: ...

    def is_plain(self, array: Any) -> bool:
        """Whether memory holds the array's values as they are: not byte-swapped, or lazily negated."""

    def plain(self, array: Any) -> Any:
        """A copy for which `is_plain` holds."""

    def detached(self, array: Any) -> Any:
        """The same memory, needing no gradient."""

    def layout(self, array: Any, name: str) -> Layout:
        """Raises, naming the argument, for an array that we cannot use."""

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: Device) -> Callable[[], Any]: ...

    def stream_getter(self, device: Device) -> Callable[[], int]: ...

    def prepare_to_write(self, array: Any) -> None:
        """Raises if the array is read-only, and tells its framework that it changes."""

    def to_bytes(self, array: Any) -> bytes:
        """The elements in row-major order."""

    def finish(self, array: Any) -> Any:
        """A result of rank 0 as its framework would return it."""


_ARRAY_CLASSES = {"numpy": "ndarray", "torch": "Tensor"}
_known: dict[type, Adapter] = {}


def adapter_for(array: Any) -> Adapter | None:
    kind = type(array)
    if kind not in _known:
        for package, class_name in _ARRAY_CLASSES.items():
            if issubclass(kind, getattr(sys.modules.get(package), class_name, ())):
                module = import_module(f"{__name__}.{package}")
                module.check_class(kind)
                _known[kind] = cast(Adapter, module)
    return _known.get(kind)


def to_array(operand: Any, name: str) -> tuple[Any, Adapter]:
    """An array whose memory holds its values, and its adapter. As in NumPy, lists are taken."""
    if isinstance(operand, list | tuple):
        operand = np.asarray(operand)
    adapter = adapter_for(operand)
    if adapter is None:
        raise TypeError(
            f"{name} must be a NumPy array, a PyTorch tensor or a list, not a {type(operand).__name__}"
        )
    return operand if adapter.is_plain(operand) else adapter.plain(operand), adapter
