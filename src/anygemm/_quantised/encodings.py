"""The bit fields and small number types that several formats share."""

from __future__ import annotations

import numpy as np

from .._core import dtypes
from .._core.sizes import ceil_div
from .namespace import Array, by_bands, dense, empty, padded, where

_NEGATIVE_ZERO = -(1 << 31)  # the bits of float32's


def held_bits(bits: int) -> int:
    return 4 if bits <= 4 else 8


def fields(data: Array, bits: int, run: int = 1) -> Array:
    """The fields of the last axis's bytes. Each run of bytes gives all its lowest fields, then the next."""
    *outer, size = data.shape
    runs = data.reshape(*outer, size // run, run)
    split = empty((*outer, size // run, 8 // bits, run), np.uint8, data)
    for i in range(8 // bits):
        split[..., i, :] = runs >> i * bits & (1 << bits) - 1
    return split.reshape(*outer, size * 8 // bits)


def stream(words: Array, bits: int, count: int) -> Array:
    """The first `count` codes of the last axis's words, lowest bits first. A code may straddle two words."""
    return by_bands(lambda band: _codes_in(band, bits)[..., :count], words)


def _codes_in(words: Array, bits: int) -> Array:
    data = dense(words).astype(words.dtype.newbyteorder("<"), copy=False).view(np.uint8)
    if 8 % bits == 0:
        return fields(data, bits)
    # Eight codes fill a whole number of bytes.
    outer, octets = data.shape[:-1], ceil_div(data.shape[-1], bits)
    data = padded(data, octets * bits)
    codes = empty((*outer, octets * 8), np.uint8, data)
    for i in range(8):
        byte, shift = divmod(i * bits, 8)
        code = data[..., byte::bits] >> shift
        if shift + bits > 8:
            code |= data[..., byte + 1 :: bits] << 8 - shift
        codes[..., i::8] = code & (1 << bits) - 1
    return codes


def from_e8m0(data: Array) -> Array:
    """2 ** (byte - 127) as bfloat16, which has the same exponent field. 255 is NaN."""
    words = data.astype(np.int16) << 7
    # The top bit of the fraction makes a zero into 2 ** -127, and an infinity into NaN.
    return where((data == 0) | (data == 255), words | 0x40, words).view(dtypes.BFLOAT16.numpy)


def narrowest(values: Array, *types: dtypes.DType) -> Array:
    """The values in the first of these types that holds them exactly, or else in float32."""
    with np.errstate(all="ignore"):
        wide = values.astype(np.float32)
        bits, is_nan = wide.view(np.int32), np.isnan(wide)
        for dtype in types:
            narrow = wide.astype(dtype.numpy)
            back = narrow.astype(np.float32)
            # Bits are compared, since a GPU may take a subnormal number for zero.
            if ((back.view(np.int32) == bits) | (bits == _NEGATIVE_ZERO) | is_nan & np.isnan(back)).all():
                return narrow
    return wide
