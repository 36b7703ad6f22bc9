"""Turns the options that a caller passed into plain values, which are all that a cache's key may hold.

A caller's objects cannot be compared safely: `np.dtype("float64") == None` is true, so is `0.0 == 0`, and a
tensor that names an axis can change while it is a key.
"""

from __future__ import annotations

import operator
from functools import lru_cache
from typing import Any

from .._core import dtypes
from .._core.trace import Trace

_PRECISIONS = ("ieee", "split", "tf32", "int8", "fp8")
_LISTS = (tuple, list, range)


def plain_options(
    epilogue: Trace, out_dtype: Any, sum_batch: Any, precision: Any, invariant: Any, *internal: Any
) -> tuple[Any, ...]:
    """The fields of `Options`, made of None and of Python's own strings, integers, bools and tuples."""
    if isinstance(out_dtype, _LISTS):
        out_dtype = tuple(map(_type_name, out_dtype))
    elif out_dtype is not None:
        out_dtype = _type_name(out_dtype)
    if type(sum_batch) is not tuple or sum_batch:
        sum_batch = summed_axes(sum_batch)
    if not isinstance(precision, str) or precision not in _PRECISIONS:
        error = ValueError if _is_hashable(precision) else TypeError
        raise error(f'precision must be "ieee", "split", "tf32", "int8" or "fp8", not {precision!r}')
    if type(precision) is not str:
        precision = _PRECISIONS[_PRECISIONS.index(precision)]
    if type(invariant) is not bool:
        if not _is_hashable(invariant) or invariant not in (True, False):
            raise TypeError(f"invariant must be True or False, not {invariant!r}")
        invariant = bool(invariant)
    return epilogue, out_dtype, sum_batch, precision, invariant, *internal


def summed_axes(sum_batch: Any) -> tuple[int, ...]:
    axes = []
    for axis in sum_batch if isinstance(sum_batch, _LISTS) else (sum_batch,):
        try:
            axes.append(operator.index(None if type(axis) is bool else axis))  # type: ignore[arg-type]
        except TypeError:
            raise TypeError(f"sum_batch must hold integers, but is {sum_batch!r}") from None
    return tuple(axes)


def _type_name(dtype: Any) -> str | None:
    try:
        return _remembered_name(dtype)
    except TypeError:  # it is no type, or has no hash
        return dtypes.parse(dtype, "out_dtype").name


@lru_cache(maxsize=256, typed=True)  # so an object is compared only with others of its class
def _remembered_name(dtype: Any) -> str | None:
    return None if dtype is None else dtypes.parse(dtype, "out_dtype").name


def _is_hashable(option: Any) -> bool:
    return type(option).__hash__ is not None
