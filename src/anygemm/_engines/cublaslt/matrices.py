"""Which views cuBLASLt can take as they are."""

from __future__ import annotations

from math import gcd

from ..._core.sizes import round_up
from ..._core.view import View

_PITCH_LIMIT = 1 << 31  # bytes: wider pitches give wrong results before cuBLAS 13.2


def pitch(view: View) -> int:
    """The bytes from one row to the next. A single row gets a pitch that spoils no alignment."""
    row_bytes = view.shape[-1] * view.dtype.size
    return view.strides[-2] if view.shape[-2] > 1 else round_up(row_bytes, 16)


def alignment(view: View) -> int:
    """A power of two that divides the address of every row of a row-major view."""
    return gcd(256, view.alignment, *view.strides[:-1])


def is_row_major(view: View) -> bool:
    return (
        view.is_contiguous_along(-1)
        and view.shape[-1] * view.dtype.size <= pitch(view) < _PITCH_LIMIT
        and alignment(view) >= view.dtype.size
        and all(stride >= 0 for stride in view.strides[:-2])
    )


def as_stored(view: View) -> View:
    """The view if it is row-major, and otherwise its transpose."""
    return view if is_row_major(view) else view.transposed()
