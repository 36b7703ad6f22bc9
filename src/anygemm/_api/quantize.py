"""Float weights rounded to few bits, for many products."""

from __future__ import annotations

from numbers import Integral
from typing import Any

from .._core import dtypes
from .._quantised.namespace import on_device_of
from .._quantised.tensors import in_place
from .pack import Packed, pack_quantised


def quantize(b: Any, format: str, /, *, block_size: int | None = None) -> Packed:
    """Round the float matrix `b`, which is (K, N) or (G, K, N), to few bits. The result is on `b`'s device.

    Each block of `block_size` weights along K shares a scale, and the last may be short. The formats, with
    their default block sizes, are "int8" (128), "int4" (128, asymmetric), "nf4" (64), "mxfp4" (32),
    "nvfp4" (16) and "fp8" (128, the side of a square block). NaN or infinity in `b` is a ValueError.
    """
    from .._quantised.rounding import FORMATS, round_weights  # not at the top, where it would slow the import

    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(map(repr, FORMATS))}, not {format!r}")
    if block_size is None:
        block_size = FORMATS[format].block_size
    elif isinstance(block_size, bool) or not isinstance(block_size, Integral) or block_size < 1:
        raise ValueError(f"block_size must be a positive integer, not {block_size!r}")
    if isinstance(b, Packed):
        raise TypeError("b is already packed; quantize takes an array, such as b.unpack()")
    matrix, place = in_place(b, "b")
    if dtypes.parse(matrix.dtype, "b").kind != "float":
        raise TypeError(f"b must have a real float type, not {matrix.dtype}")
    if matrix.ndim not in (2, 3):
        raise ValueError(f"b must be (K, N) or (G, K, N), but has shape {matrix.shape}")
    block_size = min(
        int(block_size), max(*matrix.shape[-2:], FORMATS[format].block_size)
    )  # one block at most
    with on_device_of(matrix):
        return pack_quantised(round_weights(matrix.mT, format, block_size), place)
