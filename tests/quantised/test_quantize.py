"""`quantize`, against plain min-max rounding in float64."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.special import ndtri

import anygemm
from anygemm._quantised.rounding import round_weights

BLOCK_SIZES = {"int8": 128, "int4": 128, "nf4": 64, "mxfp4": 32, "nvfp4": 16, "fp8": 128}
every_format = pytest.mark.parametrize("format", BLOCK_SIZES)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def levels_of(dtype, count):
    values = np.arange(count, dtype=np.uint8).view(dtype).astype(np.float64)
    return np.unique(values[np.isfinite(values)])


def normal_quantiles():
    """NF4's levels, from their definition."""
    top = 0.9677083
    quantiles = np.r_[-ndtri(np.linspace(top, 0.5, 8))[:-1], ndtri(np.linspace(0.5, top, 9))]
    return quantiles / quantiles[-1]


E2M1, E4M3 = levels_of(ml_dtypes.float4_e2m1fn, 16), levels_of(ml_dtypes.float8_e4m3fn, 256)
LEVELS = {"int8": np.arange(-127.0, 128), "nf4": normal_quantiles(), "fp8": E4M3}


def nearest(x, levels):
    return levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, x)]


def plain_block(x, format, top):
    """`x` is (weights, columns). `top` is the matrix's largest magnitude."""
    peak = abs(x).max(None if format == "fp8" else 0)
    low, levels = 0, LEVELS.get(format, E2M1)
    if format == "int4":
        low, levels, scale = x.min(0), np.arange(16.0), np.ptp(x, 0) / 15
    elif format == "mxfp4":
        scale = 2.0 ** np.maximum(np.frexp(peak)[1] - 3, -127)
    elif format == "nvfp4":
        unit = (top or 1) / (6 * 448)
        scale = nearest(peak / 6 / unit, E4M3) * unit
    else:
        scale = peak / levels[-1]
    return nearest((x - low) / np.where(scale, scale, 1), levels) * scale + low


def assert_no_worse_than_plain(b, format, block_size=None):
    packed = anygemm.quantize(b, format, block_size=block_size)
    values, b, size = packed.unpack(), b.astype(np.float64), block_size or BLOCK_SIZES[format]
    assert (packed.format, packed.shape, values.shape, values.dtype) == (format, b.shape, b.shape, np.float32)
    plain, width = np.empty_like(b), size if format == "fp8" else b.shape[1]
    for i in range(0, b.shape[0], size):
        for j in range(0, b.shape[1], width):
            block = np.s_[i : i + size, j : j + width]
            plain[block] = plain_block(b[block], format, abs(b).max())
        x = b[i : i + size]
        peak = abs(x).max(0)
        # No block may pay for the others: each stays within half the widest gap between its plain levels.
        bounds = {"int8": peak / 254, "int4": np.ptp(x, 0) / 30, "nf4": peak * 0.152}
        if format in bounds:
            assert (abs(values[i : i + size] - x) <= bounds[format] * 1.0001 + peak * 2e-6).all()
    assert np.linalg.norm(values - b) <= np.linalg.norm(plain - b) + 2e-6 * np.linalg.norm(b)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


KINDS = {
    "normal": lambda x: x * 0.02,
    "heavy_tails": lambda x: x**3,
    "tiny": lambda x: x * 1e-36,
    "huge": lambda x: x * 1e36,
    "largest": lambda x: x / abs(x).max() * np.finfo(np.float32).max,
    "largest_of_both_signs": lambda x: np.sign(x) * np.finfo(np.float32).max,
    "constant": lambda x: np.full_like(x, -0.1),
    "positive": abs,
    "far_from_zero": lambda x: x - 1000,
    "on_a_grid": lambda x: np.rint(x * 6).clip(-8, 7) * 0.0123,
    "sparse": lambda x: x * (x > 2.5),
    "blocks_of_many_sizes": lambda x: x * np.float32([1e-30, 0, 1e20]).repeat(128)[:, None],
}


@every_format
@pytest.mark.parametrize("kind", KINDS)
def test_error(format, kind):
    assert_no_worse_than_plain(KINDS[kind](normal(384, 20)), format)


@every_format
@pytest.mark.parametrize(
    ("k", "n", "block_size"),
    [
        (1, 1, None),
        (129, 3, None),
        (700, 261, None),
        (9, 5, 1),
        (50, 140, 7),
        (600, 131, 600),
        (40, 9, 10**6),
    ],
)
def test_any_shape_and_block_size(format, k, n, block_size):
    assert_no_worse_than_plain(normal(k, n), format, block_size)


@every_format
@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, np.float64, ml_dtypes.float8_e4m3fn, ">f4"]
)
def test_float_types(format, dtype):
    assert_no_worse_than_plain(normal(150, 9).astype(dtype), format)


@every_format
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 0), (0, 4, 4), (2, 0, 3), (130, 3)])
def test_empty_and_zero_matrices(format, shape):
    b = np.zeros(shape, np.float32)
    assert_array_equal(anygemm.quantize(b, format).unpack(), b, strict=True)


@every_format
def test_subnormal_weights_stay_near(format):
    b = normal(128, 4) * np.float32(1e-43)
    assert abs(anygemm.quantize(b, format).unpack() - b).max() <= abs(b).max()


@pytest.mark.parametrize("format", [format for format in BLOCK_SIZES if format != "fp8"])
def test_a_small_column_keeps_its_precision_beside_a_large_one(format):
    b = normal(256, 2) * np.float32([1e-15, 1e15])
    errors = anygemm.quantize(b, format).unpack() - b.astype(np.float64)
    assert (errors.std(0) < 0.15 * b.std(0, np.float64)).all()


@every_format
def test_experts_are_rounded_one_by_one(format):
    b = normal(3, 200, 130) * np.float32([1, 1e-3, 50])[:, None, None]
    each = np.stack([anygemm.quantize(matrix, format).unpack() for matrix in b])
    assert_array_equal(anygemm.quantize(b, format).unpack(), each)


@every_format
def test_strides_do_not_matter_and_b_is_not_written(format):
    b = normal(256, 130)
    expected = anygemm.quantize(b, format).unpack()
    for same in (np.asfortranarray(b), b.repeat(2, 1)[:, ::2], b[::-1].copy()[::-1]):
        same.flags.writeable = False
        assert_array_equal(anygemm.quantize(same, format).unpack(), expected)


def test_a_pytorch_parameter():
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.from_numpy(normal(20, 200)).bfloat16())
    expected = anygemm.quantize(weight.detach().float().numpy().T, "int4").unpack()
    assert_array_equal(anygemm.quantize(weight.T, "int4").unpack(), expected)


@pytest.mark.parametrize(
    ("format", "bits"),
    [("int8", 8.25), ("int4", 4.25), ("nf4", 4.25), ("mxfp4", 4.5), ("nvfp4", 4.53125), ("fp8", 8.25)],
)
def test_bits_for_each_weight(format, bits):
    weight = normal(64, 1024) * 0.02
    weight[3], weight[4] = 0, weight[4] * 1e-20  # trained models have such rows
    weights = round_weights(weight, format, BLOCK_SIZES[format])
    assert weights.bits + sum(plane.nbytes for plane in weights.planes.values()) * 8 / weight.size == bits


@every_format
def test_little_memory_beside_the_result(format):
    weight = normal(1024, 4096)
    tracemalloc.start()
    try:
        weights = round_weights(weight, format, BLOCK_SIZES[format])
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert weights.codes.shape == weight.shape
    assert peak - held < weight.nbytes / 4


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_weights_must_be_finite(value, dtype):
    b = normal(2, 600, 130).astype(dtype)
    b[-1, -1, -1] = value
    with pytest.raises(ValueError, match="b holds NaN or infinity"):
        anygemm.quantize(b, "int4")


@pytest.mark.parametrize(
    ("b", "format", "block_size", "error", "message"),
    [
        (np.ones((4, 4)), "int3", None, ValueError, "format must be one of 'int8'"),
        (np.ones((4, 4)), ["int4"], None, ValueError, "format must be"),
        *((np.ones((4, 4)), "int4", size, ValueError, "block_size must be") for size in (0, -1, 2.0, True)),
        (np.ones(4), "int4", None, ValueError, r"b must be \(K, N\)"),
        (np.ones((1, 1, 4, 4)), "int4", None, ValueError, r"b must be \(K, N\)"),
        (np.full((4, 4), 1e39), "int4", None, ValueError, "beyond the range of float32"),
        (np.ones((4, 4), np.int8), "int4", None, TypeError, "b must have a real float type"),
        (np.ones((4, 4), np.complex64), "int4", None, TypeError, "b must have a real float type"),
    ],
)
def test_bad_arguments(b, format, block_size, error, message):
    with pytest.raises(error, match=message):
        anygemm.quantize(b, format, block_size=block_size)


def test_a_packed_matrix_is_refused():
    with pytest.raises(TypeError, match="b is already packed"):
        anygemm.quantize(anygemm.quantize(normal(4, 4), "int8"), "int4")
