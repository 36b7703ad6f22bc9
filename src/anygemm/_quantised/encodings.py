"""The bit fields and small number types that several formats share."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core import dtypes
from .._core.sizes import ceil_div

Array = NDArray[Any]

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def held_bits(bits: int) -> int:
    return 4 if bits <= 4 else 8


def fields(data: Array, bits: int, run: int = 1) -> Array:
    """The fields of the last axis's bytes. Each run of bytes gives all its lowest fields, then the next."""
    *outer, size = data.shape
    runs = data.reshape(*outer, size // run, run)
    split = np.empty((*outer, size // run, 8 // bits, run), np.uint8)
    for i in range(8 // bits):
        split[..., i, :] = runs >> i * bits & (1 << bits) - 1
    return split.reshape(*outer, size * 8 // bits)


def stream(words: Array, bits: int, count: int) -> Array:
    """The first `count` codes of the last axis's words, lowest bits first. A code may straddle two words."""
    data = np.ascontiguousarray(words, words.dtype.newbyteorder("<")).view(np.uint8)
    if 8 % bits == 0:
        return fields(data, bits)[..., :count]
    # Eight codes fill a whole number of bytes.
    outer, octets = data.shape[:-1], ceil_div(data.shape[-1], bits)
    padded = np.zeros((*outer, octets * bits), np.uint8)
    padded[..., : data.shape[-1]] = data
    codes = np.empty((*outer, octets * 8), np.uint8)
    for i in range(8):
        byte, shift = divmod(i * bits, 8)
        code = padded[..., byte::bits] >> shift
        if shift + bits > 8:
            code |= padded[..., byte + 1 :: bits] << 8 - shift
        codes[..., i::8] = code & (1 << bits) - 1
    return codes[..., :count]


def from_e8m0(data: Array) -> Array:
    """2 ** (byte - 127) as bfloat16, which has the same exponent field. 255 is NaN."""
    words = data.astype(np.uint16) << 7
    # The top bit of the fraction makes a zero into 2 ** -127, and an infinity into NaN.
    return np.where((data == 0) | (data == 255), words | 0x40, words).view(dtypes.BFLOAT16.numpy)


def narrowest(values: Array, *types: dtypes.DType) -> Array:
    """The values in the first of these types that holds them exactly, or else in float32."""
    with np.errstate(all="ignore"):
        wide = values.astype(np.float32)
        for dtype in types:
            narrow = wide.astype(dtype.numpy)
            if np.array_equal(narrow.astype(np.float32), wide, equal_nan=True):
                return narrow
    return wide
