"""Rounds float weights to the formats that `quantize` takes.

The work is done in tiles, which on the host fit the cache. A tile's axes are (place in the block, block,
row), so that what is found for each block, or applied to it, runs along whole vectors.

A GPU gives the host's bits: each step is one correctly rounded operation, and a block's sums have one order.
What is found for each row is on the host.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._core import dtypes
from .._core.blocks import E2M1
from .._core.sizes import ceil_div, round_up
from . import namespace as xp
from .namespace import Array
from .weights import Weights

_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
)
_E2M1_MAX = 6.0
_E4M3_MAX = dtypes.FLOAT8_MAX[dtypes.FLOAT8_E4M3]

_TILE_ROWS = 128
_TILE_SIZE = 1 << 16
_DEVICE_TILE_SIZE = 1 << 24  # so that an operation takes a GPU longer than its launch takes the host
_SMALLEST, _SMALLEST_NORMAL = 2.0**-149, 2.0**-126  # of float32
_TINY = 2.0**-90  # larger weights lead to no subnormal scale or difference
_LARGEST = 2.0**128 * (1 - 2.0**-20)  # a little inside float32, so that no decoded weight overflows


class _Tile(NamedTuple):
    expert: tuple[int, ...]
    rows: slice
    columns: slice
    blocks: slice

    def at(self, last_axis: slice | int) -> tuple[Any, ...]:
        """An index of the tile's rows, for the matrix or for a plane."""
        return (*self.expert, self.rows, last_axis)


class _Fit(NamedTuple):
    """A tile's codes on one choice of scales. The other arrays have a number for each block."""

    codes: Array
    scales: Array
    minimums: Array | None = None
    squared_error: Any = None  # an array, where there is a choice to make


def round_weights(matrix: Array, format: str, block_size: int) -> Weights:
    """Quantises an (N, K) or (G, N, K) matrix, which may have any strides."""
    peaks = _row_peaks(matrix)
    if xp.flushes_subnormals(matrix) and _has_tiny_weights(matrix):
        matrix = xp.to_host(matrix)
    # A poor choice of scale has an infinite error, and loses.
    with np.errstate(over="ignore", under="ignore"):
        return FORMATS[format].round(matrix, block_size, peaks)


def _int8(matrix: Array, block_size: int, peaks: Array) -> Weights:
    # Scales stay in float32. bfloat16 is too coarse for 255 levels, and float16 too short in range.
    weights = _blank("int8", matrix, 8, block_size, dtypes.FLOAT32)._replace(zeros=128.0)
    for tile, x in _read(matrix, block_size, peaks):
        scales = _peaks(x) / 127
        levels = np.rint(_divided(x, scales)).clip(-127, 127)
        _write(weights, tile, _Fit(levels.astype(np.int8).view(np.uint8) ^ 0x80, scales))
    return weights


def _int4(matrix: Array, block_size: int, peaks: Array) -> Weights:
    is_huge = peaks.max(initial=0) > 2.0**126  # so that a block's range may overflow
    if not is_huge and (narrow := _in_bfloat16("int4", matrix, block_size, peaks, _int4_choices)):
        return narrow
    weights = _blank("int4", matrix, 4, block_size, dtypes.FLOAT32)
    for tile, x in _read(matrix, block_size, peaks):
        x = x / 4 if is_huge else x
        low, high = _ends(x)
        _write(weights, tile, _fit_int4(x, (high - low) / 15, low))
    return weights._replace(row_scales=np.full_like(peaks, 4)) if is_huge else weights


def _int4_choices(x: Array) -> tuple[_Fit, _Fit]:
    low, high = _ends(x)
    step = (high - low) / 15
    fits = []
    # Levels that stop short of one end lie closer together, which usually more than pays for that end.
    # The end that is further from zero keeps its level, since a model suffers most when that one shrinks.
    for scales in (_cut_to_bfloat16(step), _cut_to_bfloat16(step * 0.975)):
        anchored = xp.where(-low > high, low, high - 15 * scales)
        minimums = anchored.astype(dtypes.BFLOAT16.numpy).astype(np.float32)
        fits.append(_fit_int4(x, scales, minimums, limit=step / 2))
    return _fit_int4(x, step, low), _better(*fits)


def _fit_int4(x: Array, scales: Array, minimums: Array, limit: Array | None = None) -> _Fit:
    exact = _divided(x - minimums, scales)
    levels = np.rint(exact)
    np.minimum(np.maximum(levels, 0, out=levels), 15, out=levels)  # `clip` is slow when it often acts
    return _Fit(levels.astype(np.uint8), scales, minimums, _squared_error(exact, levels, scales, limit))


def _nf4(matrix: Array, block_size: int, peaks: Array) -> Weights:
    weights = _in_bfloat16("nf4", matrix, block_size, peaks, _nf4_choices)
    if weights is None:
        weights = _blank("nf4", matrix, 4, block_size, dtypes.FLOAT32)
        for tile, x in _read(matrix, block_size, peaks):
            _write(weights, tile, _fit_table(x, _peaks(x), _NF4))
    return weights._replace(table=np.array(_NF4, np.float32))


def _nf4_choices(x: Array) -> tuple[_Fit, _Fit]:
    peaks = _peaks(x)
    limit = peaks * ((_NF4[1] - _NF4[0]) / 2)  # half the widest gap
    fits = (_fit_table(x, _cut_to_bfloat16(scales), _NF4, limit) for scales in (peaks, peaks * 0.94))
    return _fit_table(x, peaks, _NF4), _better(*fits)


def _mxfp4(matrix: Array, block_size: int, peaks: Array) -> Weights:
    weights = _blank("mxfp4", matrix, 4, block_size, dtypes.BFLOAT16)
    for tile, x in _read(matrix, block_size, peaks):
        # The standard's scale puts a block's peak between 4 and 8, so may clip it. Twice that never does.
        block_peaks = _peaks(x)
        powers = xp.where(block_peaks > 0, _cut_to_a_power_of_two(block_peaks), 0.5)
        lower, upper = ((powers / divisor).clip(2.0**-127, 2.0**125) for divisor in (4, 2))
        _write(weights, tile, _better_e2m1(x, lower, upper))
    return weights._replace(table=np.array(E2M1, np.float32))


def _nvfp4(matrix: Array, block_size: int, peaks: Array) -> Weights:
    weights = _blank("nvfp4", matrix, 4, block_size, dtypes.FLOAT8_E4M3)
    float8 = weights.scales.dtype
    # A row takes the matrix's scale over a power of two. That keeps every level, and spares small rows.
    peaks = peaks.astype(np.float64).clip(_SMALLEST, _LARGEST)
    top = peaks.max(-2, keepdims=True, initial=_SMALLEST)
    row_tops = np.ldexp(top, 1 - np.frexp(top / peaks)[1])
    row_scales = np.maximum(row_tops / (_E2M1_MAX * _E4M3_MAX), _SMALLEST_NORMAL).astype(np.float32)
    for tile, x in _read(matrix, block_size, peaks):
        x /= row_scales[tile.at(0)]
        exact = np.minimum(_peaks(x) / _E2M1_MAX, _E4M3_MAX)
        nearest = exact.astype(float8)
        # Positive floats are in the order of their bytes, so these are the two neighbours.
        byte, value = nearest.view(np.uint8), nearest.astype(np.float32)
        lower, upper = (
            each.view(float8).astype(np.float32) for each in (byte - (value > exact), byte + (value < exact))
        )
        _write(weights, tile, _better_e2m1(x, lower, upper))
    row_scales = row_scales[..., : matrix.shape[-1]]  # an empty row has none
    return weights._replace(row_scales=row_scales, table=np.array(E2M1, np.float32))


def _fp8(matrix: Array, side: int, peaks: Array) -> Weights:
    weights = _blank("fp8", matrix, 8, side, dtypes.FLOAT32)
    float8 = dtypes.FLOAT8_E4M3.numpy
    for tile, x in _read(matrix, side, peaks, side):
        _, blocks, rows = x.shape
        squares = xp.padded(_peaks(x), round_up(rows, side)).reshape(blocks, -1, side)
        scales = squares.max(-1).take(np.arange(rows) // side, -1) / _E4M3_MAX
        codes = _divided(x, scales).clip(-_E4M3_MAX, _E4M3_MAX).astype(float8)
        _write(weights, tile, _Fit(codes.view(np.uint8), scales))
    return weights._replace(codes=weights.codes.view(float8))


class Format(NamedTuple):
    block_size: int  # by default
    round: Callable[[Array, int, Array], Weights]


FORMATS = {
    "int8": Format(128, _int8),
    "int4": Format(128, _int4),
    "nf4": Format(64, _nf4),
    "mxfp4": Format(32, _mxfp4),
    "nvfp4": Format(16, _nvfp4),
    "fp8": Format(128, _fp8),
}


def _in_bfloat16(
    format: str, matrix: Array, block_size: int, peaks: Array, choices: Callable[[Array], tuple[_Fit, _Fit]]
) -> Weights | None:
    """Weights with bfloat16 planes, or None if any matrix would be less accurate than with plain rounding.

    `choices` gives a tile's plain rounding, and its best with such planes.
    """
    weights = _blank(format, matrix, 4, block_size, dtypes.BFLOAT16)
    excess = np.zeros(matrix.shape[:-2])
    for tile, x in _read(matrix, block_size, peaks):
        plain, narrow = choices(x)
        excess[tile.expert] += (narrow.squared_error - plain.squared_error).sum()
        if not np.isfinite(excess[tile.expert]):
            return None
        _write(weights, tile, narrow)
    return weights if (excess <= 0).all() else None


def _fit_table(x: Array, scales: Array, table: tuple[float, ...], limit: Array | None = None) -> _Fit:
    """Rounds to the nearest value of an ascending table. Ties go to the even code."""
    exact = _divided(x, scales)
    bounds, values = _bounds_and_values(table)
    codes = xp.count_below(bounds, exact)
    errors = _squared_error(exact, xp.looked_up(values, codes), scales, limit)
    return _Fit(codes.astype(np.uint8, copy=False), scales, None, errors)


@cache
def _bounds_and_values(table: tuple[float, ...]) -> tuple[Array, Array]:
    """A bound is the largest float32 that rounds to its code."""
    bounds = np.array([(low + high) / 2 for low, high in pairwise(table)], np.float32)
    bounds[1::2] = np.nextafter(bounds[1::2], -np.inf)
    return bounds, np.array(table, np.float32)


def _better_e2m1(x: Array, lower: Array, upper: Array) -> _Fit:
    magnitudes = np.abs(x)
    fit = _better(_fit_table(magnitudes, lower, E2M1[:8]), _fit_table(magnitudes, upper, E2M1[:8]))
    return fit._replace(codes=fit.codes + (x < 0).view(np.uint8) * 8)


def _squared_error(exact: Array, levels: Array, scales: Array, limit: Array | None) -> Array:
    """Each block's squared error, or infinity if a weight is off by more than `limit`. Overwrites `exact`."""
    squares = np.square(np.subtract(exact, levels, out=exact), out=exact)
    unit = np.square(_divisors(scales).astype(np.float64))
    if limit is None:
        errors: Array = _sums(squares) * unit
        return errors
    is_too_far = squares.max(0) * unit > np.square(limit.astype(np.float64)) * (1 + 2.0**-16)
    return xp.where(is_too_far, np.inf, _sums(squares) * unit)


def _sums(x: Array) -> Array:
    """Sums each block pairwise, so that every framework gives the same bits. Overwrites `x`."""
    while (half := len(x) // 2) > 0:
        first = x[:half]
        first += x[-half:]
        x = x[:-half]
    sums: Array = x[0]
    return sums


def _better(first: _Fit, second: _Fit) -> _Fit:
    """Whichever has less error, block by block."""
    wins = np.less(second.squared_error, first.squared_error)
    minimums = None
    if first.minimums is not None and second.minimums is not None:
        minimums = xp.where(wins, second.minimums, first.minimums)
    return _Fit(
        first.codes + (second.codes - first.codes) * wins.view(np.uint8),  # `where` is slow on bytes
        xp.where(wins, second.scales, first.scales),
        minimums,
        np.minimum(first.squared_error, second.squared_error),
    )


def _peaks(x: Array) -> Array:
    peaks: Array = np.maximum(x.max(0), -x.min(0))
    return np.abs(peaks)  # never a negative zero


def _ends(x: Array) -> tuple[Array, Array]:
    """Each block's minimum and maximum. Adding zero drops a zero's sign, which varies by framework."""
    return x.min(0) + 0.0, x.max(0) + 0.0


def _divisors(scales: Array) -> Array:
    divisors: Array = np.maximum(scales, _SMALLEST_NORMAL if xp.flushes_subnormals(scales) else _SMALLEST)
    return divisors


def _divided(x: Array, scales: Array) -> Array:
    quotient: Array = x / _divisors(scales)
    return quotient


def _cut_to_bfloat16(x: Array) -> Array:
    """Rounds toward zero, so that levels are never farther apart than was asked."""
    return (x.view(np.int32) & -0x10000).view(np.float32)


def _cut_to_a_power_of_two(x: Array) -> Array:
    return (x.view(np.int32) & 0x7F800000).view(np.float32)


def _magnitude_bits(x: Array) -> Array:
    """The magnitudes as integers, which have the same order, with NaN last, and compare faster."""
    bits: Array = x.view(f"i{x.itemsize}") & (1 << 8 * x.itemsize - 1) - 1
    return bits


def _has_tiny_weights(matrix: Array) -> bool:
    bound = int(_magnitude_bits(np.array(_TINY).astype(matrix.dtype)))  # 0, for a type that has none
    tiles = (_magnitude_bits(matrix[tile.at(tile.columns)]) for tile in _tiles(matrix))
    return bound > 0 and any(((bits > 0) & (bits < bound)).any() for bits in tiles)


def _row_peaks(matrix: Array) -> Array:
    """The largest magnitude of each row, as (..., N, 1) float32. Refuses what cannot be rounded."""
    largest = xp.zeros((*matrix.shape[:-1], 1), f"i{matrix.itemsize}", matrix)
    for tile in _tiles(matrix):
        magnitudes = _magnitude_bits(matrix[tile.at(tile.columns)])
        largest[tile.at(0)] = np.maximum(largest[tile.at(0)], magnitudes.max(-1))
    largest = xp.to_host(largest)
    with np.errstate(all="ignore"):
        peaks = largest.view(matrix.dtype).astype(np.float32)
        if not np.isfinite(largest.view(matrix.dtype)).all():
            raise ValueError("b holds NaN or infinity, which cannot be quantised")
    if not np.isfinite(peaks).all():
        raise ValueError(
            "b holds a value beyond the range of float32, in which quantised weights are decoded"
        )
    return peaks


def _tiles(matrix: Array, block_size: int = 1, block_rows: int = 1) -> Iterator[_Tile]:
    """Cuts the matrix into tiles. A short last block gets its own, so a tile's blocks have one length."""
    *experts, n, k = matrix.shape
    size, height = _TILE_SIZE, _TILE_ROWS
    if xp.is_on_device(matrix):
        size, height = _DEVICE_TILE_SIZE, max(_DEVICE_TILE_SIZE // k, 1)
    height = round_up(height, block_rows)
    width = round_up(ceil_div(size, max(min(height, n), 1)), block_size)
    edges = sorted({*range(0, k, width), k - k % block_size, k})
    for expert in np.ndindex(*experts):
        for row in range(0, n, height):
            for start, stop in pairwise(edges):
                blocks = slice(start // block_size, ceil_div(stop, block_size))
                yield _Tile(expert, slice(row, row + height), slice(start, stop), blocks)


def _read(matrix: Array, block_size: int, peaks: Array, block_rows: int = 1) -> Iterator[tuple[_Tile, Array]]:
    """Each tile, with a float32 copy of its weights."""
    needs_clipping = peaks.max(initial=0) > _LARGEST
    for tile in _tiles(matrix, block_size, block_rows):
        # Copy in the matrix's own order first: transposing straight from long rows thrashes the cache.
        x = matrix[tile.at(tile.columns)].astype(np.float32)
        x = xp.dense(x.reshape(len(x), tile.blocks.stop - tile.blocks.start, -1).T)
        yield tile, x.clip(-_LARGEST, _LARGEST) if needs_clipping else x


def _blank(format: str, matrix: Array, bits: int, block_size: int, plane_type: dtypes.DType) -> Weights:
    *rows, k = matrix.shape
    shape = (*rows, ceil_div(k, block_size))
    codes, scales = xp.empty(matrix.shape, np.uint8, matrix), xp.empty(shape, plane_type.numpy, matrix)
    minimums = xp.empty(shape, plane_type.numpy, matrix) if format == "int4" else None
    return Weights(format, codes, bits, block_size, scales, minimums=minimums)


def _write(weights: Weights, tile: _Tile, fit: _Fit) -> None:
    weights.codes[tile.at(tile.columns)] = fit.codes.T.reshape(fit.codes.shape[-1], -1)
    for plane, values in ((weights.scales, fit.scales), (weights.minimums, fit.minimums)):
        if plane is not None and values is not None:
            plane[tile.at(tile.blocks)] = values.T
