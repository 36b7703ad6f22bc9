"""NumPy arrays, with ml_dtypes for bfloat16 and float8."""

from __future__ import annotations

import ctypes
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core import dtypes
from .._core.problem import CPU, Device
from .._core.protocols import OWN_THREADS
from .._runtime.shortcuts import Check, Checks, Kind
from .layout import Layout

RESULT_ALIGNMENT = 1

_word_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__


def _address_from_header(array: NDArray[Any]) -> int:
    # NumPy's ABI puts the data pointer straight after the object header. `array.ctypes` takes 1 µs.
    return _word_at(id(array) + _DATA_FIELD).value


def _address_from_ctypes(array: NDArray[Any]) -> int:
    return array.ctypes.data


_sample = np.empty(1)
_header_is_known = (
    sys.implementation.name == "cpython" and _address_from_header(_sample) == _sample.ctypes.data
)
address = _address_from_header if _header_is_known else _address_from_ctypes


def check_class(kind: type) -> None:
    if issubclass(kind, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError("masked arrays are not supported, as the mask would be ignored: pass x.filled(0)")


def inspect(array: NDArray[Any]) -> tuple[Hashable, int]:
    return (array.shape, array.strides, array.dtype), address(array)


def is_plain(array: NDArray[Any]) -> bool:
    return array.dtype.isnative


def plain(array: NDArray[Any]) -> NDArray[Any]:
    stored = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    native = stored.astype(array.dtype.newbyteorder("="))
    return native if native.shape == array.shape else np.broadcast_to(native, array.shape)


def layout(array: NDArray[Any], name: str) -> Layout:
    return Layout(dtypes.parse(array.dtype, name), array.shape, array.strides, 1, CPU)


def allocator(shape: tuple[int, ...], dtype: dtypes.DType, device: Device) -> Callable[[], NDArray[Any]]:
    return partial(np.empty, shape, dtype.numpy)


def stream_getter(device: Device) -> Callable[[], int]:
    return OWN_THREADS.__index__  # which runs no Python


def prepare_to_write(array: NDArray[Any]) -> None:
    if not array.flags.writeable:
        raise ValueError("out is read-only")


def to_bytes(array: NDArray[Any]) -> bytes:
    return array.tobytes()


finish = operator.itemgetter(())


def check(array: Any) -> Check | None:
    return Check(Kind.ARRAY, np.ndarray) if type(array) is np.ndarray else None


def checks(operands: Sequence[Check], arrays: Sequence[Any], is_guarded: bool) -> Checks:
    return Checks(operands)
