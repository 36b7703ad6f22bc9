"""What rounding, importing and arranging need beside NumPy's ufuncs and an array's own methods.

Each function takes a NumPy array or a `DeviceArray`, so that the code above it is written once. The names of
NumPy's other functions do not work on a `DeviceArray`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]  # or a DeviceArray, which behaves as one

# The bytes of a band. A host's fit its cache, and a GPU's take longer to work on than to launch.
_HOST_BAND, _DEVICE_BAND = 1 << 20, 1 << 24


def _device_array(x: object) -> Any:
    """Recognises a `DeviceArray` by an attribute, so that its module is imported only for a GPU."""
    return x if hasattr(x, "library") else None


def is_on_device(x: object) -> bool:
    return _device_array(x) is not None


def is_array(x: object) -> bool:
    return isinstance(x, np.ndarray) or is_on_device(x)


def flushes_subnormals(x: Array) -> bool:
    """Whether its float32 arithmetic takes subnormal numbers for zero."""
    return is_on_device(x) and _device_array(x).library.flushes_subnormals


def on_device_of(x: object) -> AbstractContextManager[object]:
    """A context that selects the array's device, which all work on the array needs."""
    return _device_array(x).library.selected() if is_on_device(x) else nullcontext()


def to_host(x: Array) -> Array:
    """The array in NumPy. Copying from a GPU waits for its pending work."""
    return _device_array(x).to_host() if is_on_device(x) else x


def finished(x: Array) -> Any:
    """The framework's own array in a `DeviceArray`, once any stream may read it."""
    _device_array(x).library.wait()
    return _device_array(x).held


def empty(shape: Sequence[int], dtype: DTypeLike, beside: Array) -> Array:
    return _device_array(beside).new(shape, dtype) if is_on_device(beside) else np.empty(shape, dtype)


def zeros(shape: Sequence[int], dtype: DTypeLike, beside: Array) -> Array:
    if is_on_device(beside):
        blank: Array = _device_array(beside).new(shape, dtype, is_zeroed=True)
        return blank
    return np.zeros(shape, dtype)


def dense(x: Array) -> Array:
    """The array in row-major order, copied if necessary."""
    return _device_array(x).dense() if is_on_device(x) else np.ascontiguousarray(x)


def where(condition: Array, first: Array | float, second: Array | float) -> Array:
    if is_on_device(condition):
        chosen: Array = _device_array(condition).choose_between(first, second)
        return chosen
    return np.where(condition, first, second)


def looked_up(table: Array, indices: Array) -> Array:
    """`table[indices]`, for a table on the host. The indices are not checked."""
    if is_on_device(indices):
        found: Array = _device_array(indices).uploaded(table).take(indices.reshape(-1), 0)
        return found.reshape(indices.shape)
    return table.take(indices, mode="clip")


def count_below(bounds: Array, x: Array) -> Array:
    """How many of a few ascending bounds, which are on the host, are below each element."""
    if is_on_device(x):
        found: Array = _device_array(x).uploaded(bounds).searchsorted(x)
        return found
    counts = np.zeros(x.shape, np.uint8)
    for bound in bounds:  # NumPy's own search is several times slower
        counts += (x > bound).view(np.uint8)
    return counts


def joined(first: Array, second: Array) -> Array:
    """Concatenates along the last axis."""
    *rows, count = first.shape
    both = empty((*rows, count + second.shape[-1]), first.dtype, first)
    both[..., :count], both[..., count:] = first, second
    return both


def padded(x: Array, count: int) -> Array:
    """Pads each row with zeros to this length."""
    if x.shape[-1] == count:
        return x
    longer = zeros((*x.shape[:-1], count), x.dtype, x)
    longer[..., : x.shape[-1]] = x
    return longer


def bands(matrix: Array) -> Iterator[tuple[slice, ...]]:
    """Indices that cut (N, K) or (G, N, K) into runs of whole rows. There is at least one."""
    most = (_DEVICE_BAND if is_on_device(matrix) else _HOST_BAND) // matrix.itemsize
    *experts, n, k = matrix.shape
    if matrix.size <= most:
        yield ()
    elif n * k <= most:
        count = most // (n * k)
        yield from ((slice(first, first + count),) for first in range(0, experts[0], count))
    else:
        height = max(most // k, 1)
        for expert in np.ndindex(*experts):
            for row in range(0, n, height):
                yield (*(slice(i, i + 1) for i in expert), slice(row, row + height))


def by_bands(function: Callable[[Array], Array], matrix: Array) -> Array:
    """`function(matrix)`, for one that takes each row by itself. Its temporaries stay the size of a band."""
    first, *others = bands(matrix)
    part = function(matrix[first])
    if not others:
        return part
    result = empty((*matrix.shape[:-1], *part.shape[matrix.ndim - 1 :]), part.dtype, matrix)
    result[first] = part
    for band in others:
        result[band] = function(matrix[band])
    return result
