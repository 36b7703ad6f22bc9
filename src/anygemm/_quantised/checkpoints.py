"""The tensors of quantised checkpoints. Any of them may have a leading axis of experts.

Those of a few numbers are on the host: `g_idx`, `shape`, `global_scale` and `table`.
"""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np

from .._core import dtypes
from .._core.blocks import E2M1
from .._core.sizes import ceil_div
from .encodings import from_e8m0, held_bits, narrowest, stream
from .namespace import Array, bands, by_bands, dense, empty, to_host
from .weights import Weights

_WORDS = ("int32", "uint32")
_BYTES = ("uint8", "int8")
_FLOAT8_BYTES = ("float8_e4m3fn", "uint8")
_FLOATS = ("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2")
_INTEGERS = (*_BYTES, "int16", "uint16", *_WORDS, "int64", "uint64")

_AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)  # of a word's nibbles, lowest first
_FP8_SIDES = (128, 64, 32, 16)


def from_gptq(
    qweight: Array, qzeros: Array, scales: Array, g_idx: Array | None = None, bits: int = 4, version: int = 1
) -> Weights:
    bits = _whole_number(bits, "bits", 2, 8)
    version = _whole_number(version, "version", 1, 2)
    *experts, words, n = _matrix_shape(qweight, "qweight", _WORDS)
    k = words * 32 // bits
    if g_idx is not None and g_idx.ndim and ceil_div(g_idx.shape[-1] * bits, 32) == words:
        k = g_idx.shape[-1]  # the last word need not be full
    elif words * 32 % bits:
        raise ValueError(f"qweight has {words} rows, which hold no whole number of {bits}-bit codes")
    blocks = _matrix_shape(scales, "scales", _FLOATS)[-2]
    _expect(scales, "scales", _FLOATS, (*experts, blocks, n), "qweight")
    _expect(qzeros, "qzeros", _WORDS, (*experts, blocks, ceil_div(n * bits, 32)), "qweight and scales")
    zeros = stream(qzeros, bits, n).astype(np.int16) + (version == 1)  # version 1 stores one less
    weights = Weights(
        "gptq",
        stream(qweight.mT, bits, k),
        held_bits(bits),
        # Of these formats, only GPTQ's writers leave a short last block.
        _block_size(k, blocks, "scales", prefer_even=False) if g_idx is None else 1,
        _plane(scales.mT),
        _zero_points(zeros.mT),
    )
    return weights if g_idx is None else _in_block_order(weights, g_idx)


def from_awq(qweight: Array, qzeros: Array, scales: Array) -> Weights:
    *experts, k, words = _matrix_shape(qweight, "qweight", _WORDS)
    blocks = _matrix_shape(scales, "scales", _FLOATS)[-2]
    _expect(scales, "scales", _FLOATS, (*experts, blocks, words * 8), "qweight")
    _expect(qzeros, "qzeros", _WORDS, (*experts, blocks, words), "qweight and scales")
    block_size = _block_size(k, blocks, "scales")
    return Weights(
        "awq", _awq_rows(qweight), 4, block_size, _plane(scales.mT), _zero_points(_awq_rows(qzeros))
    )


def _awq_rows(words: Array) -> Array:
    """(..., N, K) codes of (..., K, N / 8) words."""
    *experts, k, count = words.shape
    return by_bands(_awq_nibbles, words.view(np.int32).mT).reshape(*experts, count * 8, k)


def _awq_nibbles(words: Array) -> Array:
    words = dense(words)
    codes = empty((*words.shape[:-1], 8, words.shape[-1]), np.uint8, words)
    for nibble, column in enumerate(_AWQ_COLUMNS):
        codes[..., column, :] = words >> 4 * nibble & 15
    return codes


def from_compressed_tensors(
    packed: Array,
    scale: Array,
    shape: Array,
    zero_point: Array | None = None,
    g_idx: Array | None = None,
    bits: int = 4,
) -> Weights:
    bits = _whole_number(bits, "bits", 2, 8)
    *rows, words = _matrix_shape(packed, "packed", _WORDS)
    *experts, n = rows
    k = int(shape.flat[-1]) if shape.size and shape.dtype.name in _INTEGERS else -1
    spellings = ([n, k], [*rows, k], [[n, k]] * experts[0] if experts else None)
    if k < 0 or shape.tolist() not in spellings or ceil_div(k * bits, 32) != words:
        raise ValueError(
            f"shape is {shape.tolist()}, but packed has {packed.shape} words of {bits}-bit codes"
        )
    blocks = _matrix_shape(scale, "scale", _FLOATS)[-1]
    _expect(scale, "scale", _FLOATS, (*rows, blocks), "packed")
    middle = 1 << bits - 1
    zeros: Array | float = float(middle)
    if zero_point is not None and zero_point.dtype == np.int8:  # older checkpoints do not pack them
        _expect(zero_point, "zero_point", _BYTES, scale.shape, "scale")
        zeros = _zero_points(zero_point.astype(np.int16) + middle)
    elif zero_point is not None:
        _expect(zero_point, "zero_point", _WORDS, (*experts, ceil_div(n * bits, 32), blocks), "scale")
        zeros = _zero_points(stream(zero_point.mT, bits, n).mT)
    if g_idx is not None and g_idx.shape[-1:] == (k,) and (g_idx == -1).all():  # never filled in
        g_idx = None
    block_size = _block_size(k, blocks, "scale") if g_idx is None else 1
    codes = stream(packed, bits, k)
    weights = Weights("compressed_tensors", codes, held_bits(bits), block_size, _plane(scale), zeros)
    return weights if g_idx is None else _in_block_order(weights, g_idx)


def from_mxfp4(blocks: Array, scales: Array) -> Weights:
    *rows, count = _matrix_shape(scales, "scales", ("uint8", "bfloat16"))
    shape = (*rows, count * 16) if blocks.ndim == scales.ndim else (*rows, count, 16)
    _expect(blocks, "blocks", _BYTES, shape, "scales")
    codes = stream(blocks.reshape(*rows, count * 16), 4, count * 32)
    scales = from_e8m0(scales) if scales.dtype == np.uint8 else scales
    return Weights("mxfp4", codes, 4, 32, scales, table=np.array(E2M1, np.float32))


def from_nvfp4(codes: Array, scales: Array, global_scale: Array) -> Weights:
    *rows, pairs = _matrix_shape(codes, "codes", _BYTES)
    _expect(scales, "scales", _FLOAT8_BYTES, (*rows, ceil_div(pairs, 8)), "codes")
    _check_type(global_scale, "global_scale", _FLOATS + _INTEGERS)
    if global_scale.size == 1:
        each_matrix: Array = global_scale.reshape(1, 1)
    elif global_scale.squeeze().shape == tuple(rows[:-1]):
        each_matrix = global_scale.reshape(global_scale.size, 1, 1)
    else:
        raise ValueError(
            f"global_scale must be one number, or one for each expert, but has shape {global_scale.shape}"
        )
    return Weights(
        "nvfp4",
        stream(codes, 4, pairs * 2),
        4,
        16,
        scales.view(dtypes.FLOAT8_E4M3.numpy),
        row_scales=np.broadcast_to(each_matrix, (*rows, min(pairs, 1))).astype(np.float32),
        table=np.array(E2M1, np.float32),
    )


def from_fp8_blocks(weight: Array, scale_inv: Array) -> Weights:
    *experts, n, k = _matrix_shape(weight, "weight", _FLOAT8_BYTES)
    shapes = {side: (*experts, ceil_div(n, side), ceil_div(k, side)) for side in _FP8_SIDES}
    side = next((side for side in shapes if shapes[side] == scale_inv.shape), _FP8_SIDES[0])
    _expect(scale_inv, "scale_inv", (*_FLOATS, "uint8"), shapes[side], "weight")
    scales = from_e8m0(scale_inv) if scale_inv.dtype == np.uint8 else _plane(scale_inv)
    codes = weight.view(dtypes.FLOAT8_E4M3.numpy)
    return Weights("fp8", codes, 8, side, scales.take(np.arange(n) // side, -2))


def from_codes(
    codes: Array,
    scales: Array,
    bits: int,
    block_size: int,
    zeros: Array | None = None,
    minimums: Array | None = None,
    table: Array | None = None,
) -> Weights:
    bits = _whole_number(bits, "bits", 2, 8)
    block_size = _whole_number(block_size, "block_size", 1)
    *rows, k = _matrix_shape(codes, "codes", (*_BYTES, "float8_e4m3fn"))
    if zeros is None:
        zeros = np.zeros(())
    shape, source = (*rows, ceil_div(k, block_size)), f"codes in blocks of {block_size}"
    _expect(scales, "scales", _FLOATS + _INTEGERS, shape, source)
    _expect(zeros, "zeros", _FLOATS + _INTEGERS, shape if zeros.ndim else (), source)
    if minimums is not None:
        _expect(minimums, "minimums", _FLOATS + _INTEGERS, shape, source)
        minimums = _plane(minimums)
    if table is not None:
        table = _full_table(table, codes, bits)
    if codes.dtype.name in _BYTES:
        lowest = -(1 << bits - 1) if codes.dtype == np.int8 else 0
        highest = lowest + (1 << bits) - 1
        if codes.min(initial=0) < lowest or codes.max(initial=0) > highest:
            raise ValueError(f"codes of {bits} bits in {codes.dtype} must be from {lowest} to {highest}")
        if lowest:
            codes, zeros = codes.view(np.uint8) + np.uint8(-lowest), zeros.astype(np.float32) - lowest
    elif bits != 8:
        raise ValueError(f"bits must be 8 for float8 codes, not {bits}")
    return Weights(
        "codes",
        codes,
        held_bits(bits),
        block_size,
        _plane(scales),
        _zero_points(zeros),
        minimums,
        table=table,
    )


def _full_table(table: Array, codes: Array, bits: int) -> Array:
    if bits > 4 or codes.dtype != np.uint8:
        raise ValueError(f"table needs uint8 codes of at most 4 bits, not {codes.dtype} codes of {bits}")
    size = 16 if table.size == 16 else 1 << bits
    _expect(table, "table", _FLOATS + _INTEGERS, (size,), f"codes of {bits} bits")
    return np.pad(table.astype(np.float32), (0, 16 - size))


def _in_block_order(weights: Weights, g_idx: Array) -> Weights:
    """Brings each block's columns together. `g_idx` names the block of each, and so sets the block size."""
    *experts, _, k = weights.codes.shape
    _expect(g_idx, "g_idx", _INTEGERS, (k,) if g_idx.ndim == 1 else (*experts, k), "the codes")
    blocks, columns = weights.scales.shape[-1], np.arange(k)
    g_idx = np.broadcast_to(g_idx, (*experts, k))
    size = max(int((g_idx == 0).sum(-1).max()), 1) if g_idx.size else _block_size(k, blocks, "g_idx")
    if ceil_div(k, size) != blocks or (np.sort(g_idx) != columns // size).any():
        raise ValueError(
            f"g_idx must give each of the scales' {blocks} blocks the same number of columns, "
            "or the last one fewer"
        )
    order = np.argsort(g_idx, kind="stable").astype(np.int32)
    if (order == columns).all():
        return weights._replace(block_size=size)
    codes = empty(weights.codes.shape, np.uint8, weights.codes)
    for expert in np.ndindex(*experts):
        for band in bands(matrix := weights.codes[expert]):
            codes[(*expert, *band)] = matrix[band].take(order[expert], -1)
    return weights._replace(codes=codes, block_size=size, permutation=order)


def _block_size(k: int, blocks: int, name: str, prefer_even: bool = True) -> int:
    """Infers the block size from the shapes. It divides K, or is a power of two with a short last block."""
    least = max(ceil_div(k, max(blocks, 1)), 1)
    power = 1 << (least - 1).bit_length()
    even = [least] if k % least == 0 else []
    for size in [*even, power] if prefer_even or blocks == 1 else [power, *even]:
        if ceil_div(k, size) == blocks:
            return size
    raise ValueError(f"{name} has {blocks} blocks for a row of {k} weights, which fits no block size")


def _plane(values: Array) -> Array:
    if values.dtype.name in ("float16", "bfloat16", "float8_e4m3fn", *_BYTES):
        return values
    return narrowest(values, dtypes.FLOAT16, dtypes.BFLOAT16)


def _zero_points(values: Array) -> Array | float:
    if not values.size:
        return 0.0
    values = values.astype(np.float32)
    first = float(to_host(values.reshape(-1)[:1])[0])
    if (values == first).all():
        return first
    # int8 comes first, as the GPU's fast kernel reads that.
    return narrowest(values, dtypes.INT8, dtypes.UINT8, dtypes.FLOAT16, dtypes.BFLOAT16)


def _whole_number(value: Any, name: str, lowest: int, highest: float = np.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not lowest <= int(value) <= highest:
        limits = f"of at least {lowest}" if highest == np.inf else f"from {lowest} to {highest}"
        raise ValueError(f"{name} must be an integer {limits}, not {value!r}")
    return int(value)


def _check_type(array: Array, name: str, types: tuple[str, ...]) -> None:
    if array.dtype.name not in types:
        raise ValueError(f"{name} is {array.dtype}, but must be one of {', '.join(types)}")


def _matrix_shape(array: Array, name: str, types: tuple[str, ...]) -> tuple[int, ...]:
    _check_type(array, name, types)
    if array.ndim not in (2, 3):
        raise ValueError(f"{name} must be a matrix, or one for each expert, but has shape {array.shape}")
    return array.shape


def _expect(array: Array, name: str, types: tuple[str, ...], shape: tuple[int, ...], source: str) -> None:
    _check_type(array, name, types)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but needs {shape} to match {source}")
