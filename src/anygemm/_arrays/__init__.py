"""One adapter for each kind of array, imported when such an array is first seen."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from typing import Any, Protocol, cast

import numpy as np

from .._core.dtypes import DType
from .._core.problem import Device
from .._runtime import forking
from .layout import Layout as Layout


class Adapter(Protocol):
    """A module with these functions. `inspect`, `address` and what the others return run on every call.

    An adapter may also have:

    - `check_class`, which is called once for each class of array, and may refuse it;
    - `is_plain` and `plain`, which makes a copy, where memory can be byte-swapped or lazily negated;
    - `detached`, where arrays can need gradients, and `finish`, where a result of rank 0 is no array;
    - `opened`, whose result stands in for an array that must be exported before it can be read;
    - `claims` and `FRAMEWORK`, for calls that its framework must see, to differentiate or trace them;
    - `result_allocator`, where results are made like `a`, and `transposed`, where arrays have no views;
    - `origin`, where an array's class does not tell who makes the results;
    - `check`, `checks` and `note_writing`, where native shortcuts can read its arrays;
    - `from_host` and `dense_copy`, for memory on a GPU.
    """

    RESULT_ALIGNMENT: int

    def inspect(self, array: Any) -> tuple[Hashable, int]:
        """A key that covers all that `is_plain` and `layout` depend on, and the first element's address."""

    def address(self, array: Any) -> int: ...

    def layout(self, array: Any, name: str) -> Layout:
        """Raises, naming the argument, for an array that we cannot use."""

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: Device) -> Callable[[], Any]: ...

    def stream_getter(self, device: Device) -> Callable[[], int]: ...

    def prepare_to_write(self, array: Any) -> None:
        """Raises if the array is read-only, and tells its framework that it changes."""

    def to_bytes(self, array: Any) -> bytes:
        """The elements in row-major order."""


KINDS = "an array of NumPy, PyTorch, CuPy, JAX or another DLPack producer"

_ARRAY_CLASSES = {"numpy": "ndarray", "torch": "Tensor", "cupy": "ndarray", "jax": "Array"}
_known: dict[type, Adapter | None] = {}


def adapter_for(array: Any) -> Adapter | None:
    kind = type(array)
    if kind not in _known:
        module = None
        if name := _adapter_name(array):
            module = forking.imported(f"{__name__}.{name}")
            if check_class := getattr(module, "check_class", None):
                check_class(kind)
        _known[kind] = cast(Adapter | None, module)
    return _known[kind]


def _adapter_name(array: Any) -> str | None:
    for package, class_name in _ARRAY_CLASSES.items():
        if isinstance(array, getattr(sys.modules.get(package), class_name, ())):
            return package
    package, _, module = type(array).__module__.rpartition(".")
    if package == __name__:  # an adapter's own stand-in
        return module
    if isinstance(array, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        return "jax"
    return "dlpack" if hasattr(type(array), "__dlpack__") and hasattr(array, "__dlpack_device__") else None


def to_array(operand: Any, name: str) -> tuple[Any, Adapter]:
    """An array whose memory holds its values, and its adapter. As in NumPy, lists are taken."""
    adapter = adapter_for(operand)
    if adapter is None and isinstance(operand, list | tuple):
        try:
            return to_array(np.asarray(operand), name)
        except ValueError as error:
            raise ValueError(f"{name} is a list that makes no array: {error}") from None
    if adapter is None:
        raise TypeError(f"{name} must be {KINDS}, or a list, not {type(operand).__name__}")
    if opened := getattr(adapter, "opened", None):
        operand = opened(operand, name)
        adapter = cast(Adapter, adapter_for(operand))
    return plain(operand, adapter), adapter


def is_plain(array: Any, adapter: Any) -> bool:
    """Whether memory holds the array's values as they are."""
    return not hasattr(adapter, "is_plain") or adapter.is_plain(array)


def plain(array: Any, adapter: Any) -> Any:
    return array if is_plain(array, adapter) else adapter.plain(array)


def transposed(matrix: Any, name: str) -> Any:
    """A view of a matrix's transpose, even where its framework has none."""
    if getattr(matrix, "ndim", None) != 2:
        matrix, _ = to_array(matrix, name)
        if len(matrix.shape) != 2:
            raise ValueError(f"{name} must be an (N, K) matrix, but has shape {tuple(matrix.shape)}")
    own = getattr(adapter_for(matrix) or to_array(matrix, name), "transposed", None)
    return own(matrix, name) if own else matrix.T
