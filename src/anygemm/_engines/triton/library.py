"""Functions for the kernels. This text starts every kernel's source, and is never imported.

It uses only what Triton has on every GPU, so float8 is converted as bits and no vendor library is named.
"""

import triton
import triton.language as tl


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def row_maximum(x: tl.tensor) -> tl.tensor:
    largest = tl.max(x, 1, keep_dims=True)
    if x.dtype.is_floating():  # tl.max skips NaN
        nans = tl.sum(tl.where(x != x, x, 0.0), 1, keep_dims=True)
        largest = tl.where(nans != nans, nans, largest)
    return largest


@triton.jit
def row_minimum(x: tl.tensor) -> tl.tensor:
    least = tl.min(x, 1, keep_dims=True)
    if x.dtype.is_floating():
        nans = tl.sum(tl.where(x != x, x, 0.0), 1, keep_dims=True)
        least = tl.where(nans != nans, nans, least)
    return least


@triton.jit
def beats(x: tl.tensor, x_at: tl.tensor, y: tl.tensor, y_at: tl.tensor, largest: tl.constexpr) -> tl.tensor:
    """The order of a ranking's candidates."""
    is_better = (x > y if largest else x < y) | ((x != x) & (y == y))
    return is_better | (((x == y) | ((x != x) & (y != y))) & (x_at < y_at))


@triton.jit
def ranked(
    kept: tl.tensor,
    kept_at: tl.tensor,
    place: tl.tensor,
    k: tl.tensor,
    value: tl.tensor,
    index: tl.tensor,
    is_real: tl.tensor,
    worst: tl.tensor,
    largest: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Inserts a row's best candidate among those kept, for as long as one beats the last of them."""
    last = tl.gather(kept, tl.full((1, 1), 0, tl.int32) + (k - 1).to(tl.int32), 1)
    last_at = tl.sum(tl.where(place == k - 1, kept_at, 0), 1, keep_dims=True)
    waiting = is_real & beats(value, index, last, last_at, largest)
    while tl.max(waiting.to(tl.int32)) > 0:
        offered = tl.where(waiting, value, worst)
        new = (row_maximum(offered) if largest else row_minimum(offered)).to(value.dtype)
        is_new = waiting & ((value == new) | (value != value))
        new_at = tl.min(tl.where(is_new, index, 0x7FFFFFFFFFFFFFFF), 1, keep_dims=True)
        above = tl.gather(kept, tl.maximum(place - 1, 0), 1)
        above_at = tl.gather(kept_at, tl.maximum(place - 1, 0), 1)
        moves = beats(new, new_at, kept, kept_at, largest)
        takes_above = (place > 0) & beats(new, new_at, above, above_at, largest)
        kept = tl.where(moves, tl.where(takes_above, above, new), kept)
        kept_at = tl.where(moves, tl.where(takes_above, above_at, new_at), kept_at)
        last = tl.gather(kept, tl.full((1, 1), 0, tl.int32) + (k - 1).to(tl.int32), 1)
        last_at = tl.sum(tl.where(place == k - 1, kept_at, 0), 1, keep_dims=True)
        waiting = waiting & (index != new_at) & beats(value, index, last, last_at, largest)
    return kept, kept_at


@triton.jit
def exp_float32(x: tl.tensor) -> tl.tensor:
    """tl.exp loses a bit for each doubling of x, so take out the whole powers of two first."""
    bounded = tl.where(x > 90.0, 90.0, tl.where(x < -110.0, -110.0, x))
    whole = tl.floor(bounded * 1.44269504 + 0.5)
    rest = (bounded - whole * 0.693359375) + whole * 2.12194440e-4
    half = tl.floor(whole * 0.5)
    return tl.exp2(rest * 1.44269504) * tl.exp2(half) * tl.exp2(whole - half)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(x * -1.0))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0, where the difference cancels, the series takes over."""
    far = 1.0 - 2.0 / (tl.exp(x + x) + 1.0)
    square = x * x
    series = ((square * (62 / 2835) - 17 / 315) * square + 2 / 15) * square - 1 / 3
    reach: tl.constexpr = 0.1 if x.dtype == tl.float32 else 0.001
    return tl.where(square < reach, series * square * x + x, far)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    bounded = tl.where(x < -40.0, -40.0, x)
    return 0.5 * bounded * (1.0 + tl.erf(bounded * 0.70710678118654752))


@triton.jit
def gelu_float32(x: tl.tensor) -> tl.tensor:
    """max(x, 0) - |x| Phi(-|x|), where log2 Phi is nearly a polynomial. The error is 1.3e-7."""
    size = tl.minimum(tl.abs(x), 16.0)
    tail = ((2.65735052e-05 * size - 0.000711012923) * size + 0.00788567681) * size - 0.0531052165
    tail = ((tail * size - 0.459001839) * size - 1.1511277) * size - 1.0
    return tl.where(x < 0.0, 0.0, x) - size * tl.exp2(tail)


@triton.jit
def rounded(x: tl.tensor) -> tl.tensor:
    """To a whole number, half to even, with NaN as 0. From `limit` on, every float is whole."""
    limit: tl.constexpr = 8388608.0 if x.dtype == tl.float32 else 4503599627370496.0
    size = tl.abs(x)
    whole = tl.where(size < limit, (size + limit) - limit, size)
    return tl.where(x < 0.0, 0.0 - whole, tl.where(x == x, whole, 0.0))


@triton.jit
def odd_float32(x: tl.tensor) -> tl.tensor:
    """A float64 rounded to odd, so that rounding it again to a narrower float is like rounding once."""
    near = x.to(tl.float32)
    back = near.to(tl.float64)
    toward_zero = near.to(tl.int32, bitcast=True) - (tl.abs(back) > tl.abs(x)).to(tl.int32)
    return (toward_zero | (back != x).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def odd_float64(x: tl.tensor) -> tl.tensor:
    """A 64-bit integer likewise, which a float64 holds to 53 bits."""
    low = x & 2047
    odd = (x - low) | ((low != 0).to(x.dtype) << 11)
    near = x.to(tl.float64)
    return tl.where(tl.abs(near) < 9007199254740992.0, near, odd.to(tl.float64))


@triton.jit
def from_float8_e5m2(code: tl.tensor) -> tl.tensor:
    return (code.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def from_float8_e4m3fn(code: tl.tensor) -> tl.tensor:
    wide = code.to(tl.uint16)
    size = wide & 0x7F
    bits = tl.where(size == 0x7F, 0x7E00, size << 7) | ((wide & 0x80) << 8)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def to_float8(x: tl.tensor, mantissa: tl.constexpr, bias: tl.constexpr, largest: tl.constexpr) -> tl.tensor:
    """From float32: saturates, rounds half to even, and keeps NaN."""
    size = tl.minimum(tl.abs(x), largest)
    bits = size.to(tl.int32, bitcast=True)
    dropped: tl.constexpr = 23 - mantissa
    nearest = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
    normal = nearest - ((127 - bias) << mantissa)
    # Adding a power of two whose last bit is worth one subnormal leaves their count in the low bits.
    subnormal = (size + 2.0 ** (24 - bias - mantissa)).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(x == x, tl.where(size < 2.0 ** (1 - bias), subnormal, normal), 0x7F)
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def tile_position(index: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Tiles go down bands of 8 rows, so that those in flight share their operands in the cache."""
    band = index // tiles_n // 8 * 8
    height = tl.minimum(tiles_m - band, 8)
    within = index - band * tiles_n
    return band + within % height, within // height


@triton.jit
def terms_of_group(
    ends: tl.tensor, stride: tl.tensor, group: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    # Only `begin` is carried: Triton misses a variable that a loop sets to another with the same first value.
    begin = length * 0
    for earlier in range(group):
        begin = tl.minimum(tl.maximum(tl.load(ends + earlier * stride), begin), length).to(length.dtype)
    return begin, tl.minimum(tl.maximum(tl.load(ends + group * stride), begin), length).to(length.dtype)


@triton.jit
def rows_of_tile(
    ends: tl.tensor,
    stride: tl.tensor,
    groups: tl.tensor,
    tile: tl.tensor,
    length: tl.tensor,
    height: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's group, its first row, and its group's end. The rows after the last end are one more group."""
    found, first, last = groups, length, length
    begin, ahead = length * 0, tile.to(length.dtype)
    for group in range(groups + 1):
        given = tl.load(ends + tl.minimum(group, groups - 1) * stride)
        end = tl.where(group < groups, tl.minimum(tl.maximum(given, begin), length), length).to(length.dtype)
        count = (end - begin + (height - 1)) // height
        is_here = (ahead >= 0) & (ahead < count)
        found = tl.where(is_here, group, found)
        first = tl.where(is_here, begin + ahead * height, first)
        last = tl.where(is_here, end, last)
        begin, ahead = end, ahead - count
    return found, first, last
