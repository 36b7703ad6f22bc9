"""The type table, and what each conversion does at its limits."""

import numpy as np
import pytest

import anygemm

from .backends import CUDA, NUMPY, every_device
from .harness import check
from .scenario import COLUMNS, ROWS, Array, Scenario, numpy_dtype, product
from .test_drawn import BF16, E4M3, E5M2, F16, F32, F64, TYPES


@pytest.mark.gpu
@pytest.mark.parametrize(("a", "b", "out_dtype"), TYPES)
def test_the_gpu_takes_every_type_that_the_cpu_does(a, b, out_dtype):
    check(product(70, 48, 96, a, b, out_dtype=out_dtype, out=None), CUDA, most=1)


@pytest.mark.parametrize(
    ("a", "b", "keywords", "result"),
    [
        (F16, F16, {}, F16),
        (F16, BF16, {}, F32),
        (BF16, "int8", {}, BF16),
        (F16, E5M2, {}, F16),
        (F32, "int32", {}, F64),
        ("int8", "uint8", {}, "int32"),
        ("int8", "int8", {"alpha": 2}, "int32"),
        ("int8", "int8", {"alpha": 1.0}, F32),
        ("int16", "int16", {}, "int16"),
        ("int16", "int16", {"alpha": 1.0}, F64),
        ("int8", "int8", {"epilogue": anygemm.ops.tanh}, F32),
        ("int8", "int8", {"epilogue": anygemm.ops.relu}, "int32"),
        (BF16, BF16, {"epilogue": anygemm.ops.sum}, F32),
        ("bool", "bool", {}, "bool"),
        (F64, "complex64", {}, "complex128"),
        (F32, F32, {"bias": np.ones(2)}, F32),
    ],
)
def test_default_result_type(a, b, keywords, result):
    operands = (np.ones((2, 2), numpy_dtype(name)) for name in (a, b))
    assert anygemm.plan(*operands, engine="reference", **keywords)(
        np.ones((2, 2), numpy_dtype(a)), np.ones((2, 2), numpy_dtype(b)), bias=keywords.get("bias")
    ).dtype == numpy_dtype(result)


def test_out_dtype_is_a_name_or_any_frameworks_type():
    torch = pytest.importorskip("torch")
    a = np.ones((2, 2), np.float32)
    for spelling in ("float16", np.float16, np.dtype(np.float16), torch.float16):
        assert anygemm.matmul(a, a, out_dtype=spelling).dtype == np.float16


@every_device
@pytest.mark.parametrize(
    ("dtype", "k", "out_dtype"), [(BF16, 1024, BF16), (F16, 4096, F16), (E4M3, 32768, F32)]
)
@pytest.mark.parametrize("m", [2, 144])
def test_a_sum_of_ones_is_not_kept_in_the_input_type(backend, m, dtype, k, out_dtype):
    a, b = Array((m, k), dtype, fill=1), Array((k, 32), dtype, COLUMNS, fill=1)
    check(Scenario(a, b, out_dtype=out_dtype, whole=True), backend, most=4)


@every_device
@pytest.mark.parametrize("m", [2, 144])
@pytest.mark.parametrize(
    ("dtype", "a", "b"), [("int8", 127, 127), ("int8", -128, -128), ("uint8", 255, -128)]
)
def test_byte_products_do_not_saturate(backend, m, dtype, a, b):
    for layout, packed in ((COLUMNS, False), (ROWS, False), (ROWS, True)):
        factors = Array((m, 64), dtype, fill=a), Array((64, 48), "int8", layout, fill=b)
        check(Scenario(*factors, packed=packed), backend, most=4 if layout is COLUMNS else 1)


@every_device
def test_byte_sums_wrap_at_32_bits(backend):
    k = 140_000
    check(
        Scenario(Array((3, k), "int8", fill=-128), Array((k, 16), "int8", COLUMNS, fill=-128)),
        backend,
        most=4,
    )


@every_device
def test_integer_terms_make_no_trip_through_float32(backend):
    a, b = Array((40, 2049), "int8", fill=127), Array((2049, 48), "int8", COLUMNS, fill=127)
    c, bias = Array((40, 48), "int32", fill=2**24 + 1), Array((48,), "int32", fill=2**25 + 1)
    check(Scenario(a, b, c=c, bias=bias, alpha=3, beta=-5), backend, most=3)


@every_device
def test_a_float_alpha_is_not_truncated(backend):
    check(product(40, 48, 64, "int8", alpha=0.5, out=None), backend, most=3)


@every_device
@pytest.mark.parametrize("dtype", [F32, F64, "complex64"])
@pytest.mark.parametrize(("size", "layout"), [(46, "nn"), (256, "nt")])  # tensor cores would take the second
def test_the_identity_is_exact(backend, dtype, size, layout):
    counting, identity = np.arange(size * size).astype(dtype).reshape(size, size), np.eye(size, dtype=dtype)
    scenario = product(size, size, size, dtype, layout=layout, whole=True)
    check(scenario, backend, most=4, a=identity, b=counting)
    check(scenario, backend, most=4, a=counting, b=identity)


@every_device
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("m", [3, 150])
def test_nan_and_infinity_reach_their_row_and_column_alone(backend, dtype, m):
    a, b = np.ones((m, 72), numpy_dtype(dtype)), np.ones((72, 40), numpy_dtype(dtype))
    a[1, 71], a[2, 0], b[5, 39], b[0, 7] = np.nan, np.inf, -np.inf, 0
    check(product(m, 40, 72, dtype, whole=True), backend, a=a, b=b)


@every_device
@pytest.mark.parametrize(
    "out_dtype", ["int8", "uint8", "int16", "int32", "int64", E4M3, E5M2, F16, BF16, "bool"]
)
def test_stores_round_half_to_even_and_saturate(backend, out_dtype):
    halves = [
        0,
        0.5,
        1.5,
        2.5,
        127.5,
        254.5,
        257,
        259,
        2049,
        2051,
        464,
        500,
        65519,
        65520,
        2.0**31,
        1e30,
        np.inf,
    ]
    values = np.array([[*halves, *(-x for x in halves), np.nan]], np.float32)
    scenario = product(3, values.size, 1, F32, layout="nn", out_dtype=out_dtype, whole=True)
    check(scenario, backend, most=1, a=np.ones((3, 1), np.float32), b=values)


@every_device
@pytest.mark.parametrize(("out_dtype", "bits"), [(F16, 11), (BF16, 8), (E4M3, 4), (E5M2, 3)])
def test_a_float64_beside_a_tie_is_rounded_once(backend, out_dtype, bits):
    values = np.array([[1 + 2.0**-bits + 2.0**-40, 1 + 3 * 2.0**-bits - 2.0**-40]])
    scenario = product(1, 2, 1, F64, out_dtype=out_dtype, whole=True)
    check(scenario, backend, most=1, a=np.ones((1, 1)), b=values)


@every_device
@pytest.mark.parametrize(
    ("dtype", "out_dtype", "power", "bits"),
    [("int32", BF16, 30, 8), ("int64", BF16, 62, 8), ("int64", F32, 62, 24)],
)
def test_an_integer_beside_a_tie_is_rounded_once(backend, dtype, out_dtype, power, bits):
    half = 2 ** (power - bits)
    values = np.array([[2**power + half + 1, -(2**power) - 3 * half + 1]], dtype)
    check(product(1, 2, 1, dtype, out_dtype=out_dtype), backend, most=1, a=np.ones((1, 1), dtype), b=values)


@every_device
@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_split_is_as_accurate_as_float32_at_any_magnitude(backend, scale):
    generator = np.random.default_rng(0)
    a = (generator.standard_normal((256, 1024)) * scale).astype(np.float32)
    a[::2] *= np.float32(1e-5)  # rows of very different sizes
    b = generator.standard_normal((256, 1024)).astype(np.float32)
    exact = a.astype(float) @ b.T.astype(float)
    x, y = backend.array(a), backend.array(b).T
    for name in anygemm.plan(x, y, precision="split").algorithms:
        result = backend.to_numpy(anygemm.plan(x, y, precision="split", algorithm=name)(x, y))
        errors = np.linalg.norm(result - exact, axis=1) / np.linalg.norm(exact, axis=1)
        assert errors.max() < 1e-6, name  # a plain float32 sum of this length is off by 6e-7


@every_device
def test_split_keeps_the_largest_float32_finite_and_an_infinity_not(backend):
    a, b = np.zeros((128, 512), np.float32), np.full((128, 512), 0.25, np.float32)
    a[:3, 7] = np.finfo(np.float32).max, np.inf, -np.inf
    x, y = backend.array(a), backend.array(b).T
    for name in anygemm.plan(x, y, precision="split").algorithms:
        result = backend.to_numpy(anygemm.plan(x, y, precision="split", algorithm=name)(x, y))
        np.testing.assert_allclose(result[0], a[0, 7] / 4, rtol=1e-6, err_msg=name)
        assert not np.isfinite(result[1:3]).any() and not result[3:].any(), name


def test_numpy_is_the_definition_for_wide_integers():
    generator = np.random.default_rng(0)
    a, b = (generator.integers(-(2**62), 2**62, (9, 9)) for _ in "ab")
    np.testing.assert_array_equal(anygemm.matmul(NUMPY.array(a), b), a @ b, strict=True)
