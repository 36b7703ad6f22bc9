"""Converts bfloat16 and float8 by their bits, as ml_dtypes does. CuPy has no float8 of its own."""

from __future__ import annotations

import numpy as np

from .._core import dtypes
from .namespace import Array, looked_up, where

_FLOAT32_MAGNITUDE = 0x7FFFFFFF
_E4M3_NAN = int(np.float32(480).view(np.int32))  # what its fields would spell
_E4M3_LEAST_NORMAL = 2.0**-6


def to_float32(x: Array) -> Array:
    if x.dtype == dtypes.BFLOAT16.numpy:
        return (x.view(np.int16).astype(np.int32) << 16).view(np.float32)
    values = np.arange(256, dtype=np.uint8).view(x.dtype).astype(np.float32)
    return looked_up(values, x.view(np.uint8))


def to_bfloat16(x: Array) -> Array:
    """Rounds float32 to bfloat16."""
    bits = x.view(np.int32)
    nan = bits >> 16 & -0x8000 | 0x7FC0
    return where(np.isnan(x), nan, _rounded_off(bits, 16)).astype(np.int16).view(dtypes.BFLOAT16.numpy)


def to_e4m3(x: Array) -> Array:
    """Rounds float32 to E4M3. A value that is too large becomes NaN."""
    bits = x.view(np.int32)
    signs = (bits < 0).view(np.uint8) << 7
    bits = np.minimum(bits & _FLOAT32_MAGNITUDE, _E4M3_NAN)
    normal = (_rounded_off(bits, 20) - (127 - 7 << 3)).astype(np.uint8)  # the exponents' biases differ
    # At 2 ** 14, float32 has the spacing of E4M3's subnormal numbers, so the sum's last bits count those.
    subnormal = (bits.view(np.float32) + 2.0**14).view(np.int32).astype(np.uint8)
    codes: Array = where(bits.view(np.float32) < _E4M3_LEAST_NORMAL, subnormal, normal) | signs
    return codes.view(dtypes.FLOAT8_E4M3.numpy)


def _rounded_off(bits: Array, count: int) -> Array:
    """Rounds away the lowest `count` bits. Ties go to even."""
    raised: Array = bits + ((1 << count - 1) - 1) + (bits >> count & 1)
    return raised >> count
