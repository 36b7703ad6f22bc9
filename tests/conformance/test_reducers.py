"""min, logsumexp, the rankings, indices, sin and cos, on exact products, against NumPy for every element."""

import numpy as np
import pytest
from scipy.special import logsumexp

import anygemm
from anygemm import grouped_matmul, matmul, ops
from anygemm._api.matmul import forget_prepared_calls
from anygemm._planner.rewrites import bands

from .backends import NUMPY, every_backend, every_device
from .harness import every_algorithm
from .scenario import Layout


@pytest.fixture(params=["whole", "in bands"])
def banding(request, monkeypatch):
    if request.param == "in bands":
        for limit in ("_CPU_BYTES", "_GPU_BYTES"):
            monkeypatch.setattr(bands, limit, 1 << 13)
    forget_prepared_calls()
    yield
    forget_prepared_calls()


def whole(*shape, seed=0):
    """Small whole numbers, whose products are exact and full of ties."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(np.float32)


def topk(z, k, largest=True):
    keys = np.broadcast_to(np.arange(z.shape[-1]), z.shape), -z if largest else z, z == z
    order = np.lexsort(keys)[..., :k]
    return np.take_along_axis(z, order, -1), order


def everything(z, k=5):
    by_axis = (f(z, axis) for axis in (-1, -2) for f in (ops.argmax, ops.argmin, ops.min, ops.logsumexp))
    return *by_axis, *ops.topk(z, k), *ops.topk(z, k, largest=False)


def everything_in_numpy(z, k=5):
    with np.errstate(all="ignore"):
        by_axis = [
            f(z, axis) for axis in (-1, -2) for f in (np.argmax, np.argmin, np.min, np.logaddexp.reduce)
        ]
    return *by_axis, *topk(z, k), *topk(z, k, largest=False)


def assert_same(backend, results, expected):
    for position, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        found, wanted = backend.to_numpy(result), np.asarray(wanted)
        assert found.shape == wanted.shape, position
        np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=1e-6, err_msg=f"result {position}")


def with_extremes(m, n):
    added = np.zeros((m, n), np.float32)
    added[1], added[2, 3:], added[3, [7, n - 1]], added[4, [n - 2, 9]] = -np.inf, -np.inf, np.nan, np.inf
    added[5, : n - 3], added[6] = -np.inf, np.inf
    return added


@every_backend
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "int8"])
def test_every_reducer_at_once(backend, dtype, banding):
    a, b = whole(2, 70, 32), whole(32, 300)
    results = matmul(backend.array(a, dtype), backend.array(b, dtype), epilogue=everything)
    assert_same(backend, results, everything_in_numpy(a.astype(float) @ b))
    assert {backend.to_numpy(results[position]).dtype.name for position in (0, 1, 4, 5, 9, 11)} == {"int64"}


@every_device
def test_nan_wins_and_ties_go_to_the_lowest_index_on_every_algorithm(backend, banding):
    a, b, c = whole(70, 32), whole(32, 300), with_extremes(70, 300)
    factors, keywords = [backend.array(x, "float16") for x in (a, b)], {"c": backend.array(c), "beta": 1.0}
    for plan in every_algorithm(*factors, most=1, epilogue=everything, **keywords):
        assert_same(backend, plan(*factors, **keywords), everything_in_numpy(a.astype(float) @ b + c))


def test_the_reference_engine(banding):
    a, b, c = whole(70, 32), whole(32, 300), with_extremes(70, 300)
    results = anygemm.plan(a, b, c=c, epilogue=everything, engine="reference")(a, b, c=c)
    assert_same(NUMPY, results, everything_in_numpy(a.astype(float) @ b + c))


@every_device
@pytest.mark.parametrize(
    ("n", "k"), [(1, 1), (32, 32), (33, 33), (200, 64), (128, 128), (70_001, 100), (1_100_000, 3)]
)
def test_every_k(backend, n, k):
    a, b, ramp = whole(3, 8), whole(8, n), np.arange(n, dtype=np.float32) * np.float32([[0], [1], [-1]])
    results = matmul(*map(backend.array, (a, b)), c=backend.array(ramp), epilogue=lambda z: ops.topk(z, k))
    assert_same(backend, results, topk(a @ b + ramp, k))


@every_device
@pytest.mark.parametrize("shapes", [((8,), (8, 9)), ((9, 8), (8,)), ((4, 9, 8), (8,)), ((4, 1, 8), (8, 9))])
def test_vectors_and_axes_of_one(backend, shapes):
    a, b = (whole(*shape) for shape in shapes)
    z = a @ b
    axis = -min(z.ndim, 2)

    def epilogue(z):
        row, column = ops.indices(z)
        return ops.argmax(z, -1), ops.argmin(z, axis), *ops.topk(z, 3), row * 100 + column

    row, column = np.indices(z.shape)[-2:] if z.ndim > 1 else (0, np.arange(9))
    expected = z.argmax(-1), z.argmin(axis), *topk(z, 3), row * 100 + column
    assert_same(backend, matmul(backend.array(a), backend.array(b), epilogue=epilogue), expected)


@every_device
@pytest.mark.parametrize("interleaved", [False, True])
def test_columns_are_those_of_the_joined_value(backend, interleaved, banding):
    a, b = whole(40, 8), whole(8, 140)

    def epilogue(z):
        x, y = ops.split(z, interleaved=interleaved)
        joined = ops.join(y + ops.indices(y)[1], -x, interleaved=not interleaved)
        return *everything(joined, 100), ops.indices(joined)[1]

    z = a.astype(float) @ b
    x, y = (z[:, ::2], z[:, 1::2]) if interleaved else (z[:, :70], z[:, 70:])
    joined = np.stack([y + np.arange(70), -x], 1 if interleaved else 2).reshape(40, 140)
    expected = *everything_in_numpy(joined, 100), np.indices(z.shape)[1]
    assert_same(backend, matmul(backend.array(a), backend.array(b), epilogue=epilogue), expected)


@every_device
@pytest.mark.parametrize("shapes", [((17, 8), (8,)), ((2, 17, 8), (8,)), ((8,), (8, 17)), ((3, 8), (8,))])
def test_topk_of_a_joined_product_with_a_vector(backend, shapes):
    a, b = (whole(*shape) for shape in shapes)
    z = a.astype(float) @ b
    results = matmul(backend.array(a), backend.array(b), epilogue=lambda z: ops.topk(ops.join(z, 1 - z), 5))
    assert_same(backend, results, topk(np.concatenate([z, 1 - z], -1), 5))


@every_backend
def test_indices_mask_and_pick_for_each_m_and_in_batches(backend, banding):
    def epilogue(z, target):
        row, column = ops.indices(z)
        masked = ops.where(column <= row, z, -np.inf)
        return ops.sum(ops.where(column == target, z, 0), -1), ops.logsumexp(masked, -1), row - column

    b = whole(16, 90)
    for shape in [(66,), (70,), (3, 70)]:
        a, target = whole(*shape, 16), np.random.default_rng(0).integers(0, 90, (*shape, 1))
        z = a.astype(float) @ b
        row, column = np.indices(z.shape)[-2:]
        picked, causal = np.take_along_axis(z, target, -1)[..., 0], np.where(column <= row, z, -np.inf)
        factors = (backend.array(x, "float16") for x in (a, b))
        results = matmul(*factors, epilogue=epilogue, args=(backend.array(target),))
        assert_same(backend, results, [picked, logsumexp(causal, -1), row - column])


@every_device
def test_groups_leave_out_the_rows_past_the_last_end(backend, banding):
    a, b, ends = whole(90, 8), whole(3, 8, 50), np.array([20, 20, 75])
    z = (
        np.concatenate([a[:20] @ b[0], a[20:75] @ b[2], np.zeros((15, 50))])
        - 100 * (np.arange(90) < 75)[:, None]
    )
    results = grouped_matmul(*map(backend.array, (a, b, ends)), epilogue=lambda z: everything(z - 100))
    expected = everything_in_numpy(z)
    assert_same(backend, results, [*expected[:4], *everything_in_numpy(z[:75])[4:8], *expected[8:]])


@every_device
def test_no_groups_at_all(backend, banding):
    operands = map(backend.array, (whole(70, 8), whole(0, 8, 300), np.zeros(0, np.int32)))
    results = grouped_matmul(
        *operands, epilogue=lambda z: (ops.sum(z, -2), ops.logsumexp(z, -1), ops.argmin(z, -1))
    )
    assert_same(backend, results, [np.zeros(300), np.full(70, np.log(300)), np.zeros(70)])


@every_device
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_quantised_weights(backend, format, banding):
    packed = anygemm.quantize(
        backend.array(np.random.default_rng(0).standard_normal((128, 300)), "float32"), format
    )
    a = backend.array(whole(20, 128), "bfloat16" if backend.is_gpu else "float32")
    z, *results = matmul(
        a, packed, epilogue=lambda z: (z, *everything(z)), out_dtype=("float32", *[None] * 12)
    )
    np.testing.assert_allclose(
        backend.to_numpy(z), whole(20, 128) @ packed.unpack(), atol=2 * backend.is_gpu + 1e-3
    )
    assert_same(backend, results, everything_in_numpy(backend.to_numpy(z).astype(float)))


@every_device
def test_out_may_be_strided_narrow_and_an_input(backend):
    a, b = whole(6, 4), whole(4, 30)
    factor, indices = backend.array(a), backend.array(np.zeros((6, 4)), "uint8", Layout("columns", pad=3))
    matmul(factor, backend.array(b), epilogue=lambda z: ops.topk(z, 4), out=(factor, indices))
    assert_same(backend, [factor, indices], topk(a @ b, 4))


def test_the_values_of_topk_may_be_stored_as_complex_numbers():
    a, b, out = whole(6, 4), whole(4, 30), np.full((6, 4), np.nan * 1j, np.complex64)
    matmul(a, b, epilogue=lambda z: ops.topk(z, 4)[0], out=out)
    np.testing.assert_array_equal(out, topk(a @ b, 4)[0])


@every_device
def test_empty_axes_follow_numpy(backend):
    def product(m, n, k, epilogue):
        return matmul(backend.array(whole(m, k)), backend.array(whole(k, n)), epilogue=epilogue)

    assert_same(backend, [product(3, 0, 2, lambda z: ops.logsumexp(z, -1))], [np.full(3, -np.inf)])
    assert_same(backend, product(0, 5, 2, lambda z: ops.topk(z, 2)), [np.zeros((0, 2))] * 2)
    assert_same(backend, product(3, 6, 0, everything), everything_in_numpy(np.zeros((3, 6))))
    for reducer in (ops.min, ops.argmax, ops.argmin):
        with pytest.raises(ValueError, match="nothing to choose from"):
            product(3, 0, 2, lambda z, reducer=reducer: reducer(z, -1))


@pytest.mark.parametrize(
    ("epilogue", "keywords", "error", "message"),
    [
        (lambda z: ops.argmax(z, 0), {}, ValueError, "must be -1 or -2"),
        (lambda z: ops.argmin(z, None), {}, TypeError, "must be an integer"),
        (lambda z: ops.topk(z, 0), {}, ValueError, "from 1 to 128"),
        (lambda z: ops.topk(z, 129), {}, ValueError, "from 1 to 128"),
        (lambda z: ops.topk(z, 2.0), {}, TypeError, "must be an integer"),
        (lambda z: ops.topk(ops.split(z)[0], 101), {}, ValueError, "is shorter"),
        (lambda z: ops.topk(z, 2)[0] + 1, {}, TypeError, "can only be returned"),
        (lambda z: ops.argmax(z, -1), {"out_dtype": "int8"}, TypeError, "as large as 199"),
        (lambda z: ops.argmax(z, -1), {"out_dtype": "complex64"}, TypeError, "cannot be stored"),
    ],
)
def test_errors(epilogue, keywords, error, message):
    with pytest.raises(error, match=message):
        matmul(whole(3, 4), whole(4, 200), epilogue=epilogue, **keywords)


def test_complex_values_and_indices_that_would_wrap_are_errors():
    for reducer in (ops.min, ops.logsumexp, ops.argmax):
        with pytest.raises(TypeError, match="not defined for complex"):
            matmul(whole(3, 4) * 1j, whole(4, 5), epilogue=lambda z, reducer=reducer: reducer(z, -1))
    with pytest.raises(ValueError, match="reaches 39999"):
        matmul(np.ones((1, 1), np.int16), np.ones((1, 40_000), np.int16), epilogue=ops.indices)


@every_device
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sin_and_cos_are_accurate_for_every_size_of_argument(backend, dtype):
    generator, limits = np.random.default_rng(0), np.finfo(dtype)
    sizes = generator.uniform(-1, 1, 8000) * 2.0 ** generator.integers(-30, limits.maxexp, 8000)
    near_zeros = np.arange(1, 600_000, 211) * (np.pi / 2)
    special = [0, 2.0**19, limits.max, np.inf, -np.inf, np.nan]
    x = np.concatenate([sizes, generator.uniform(-10, 10, 2000), near_zeros, special]).astype(dtype)[None]
    results = matmul(
        backend.array([[1]], dtype), backend.array(x), epilogue=lambda z: (ops.sin(z), ops.cos(z))
    )
    with np.errstate(invalid="ignore"):
        for result, function in zip(results, (np.sin, np.cos), strict=True):
            np.testing.assert_allclose(
                backend.to_numpy(result), function(x.astype(float)), rtol=3 * limits.eps
            )


@every_device
def test_the_float64_that_is_nearest_to_a_multiple_of_a_quarter_turn(backend):
    result = matmul(backend.array([[6381956970095103.0]]), backend.array([[2.0**797]]), epilogue=ops.cos)
    np.testing.assert_allclose(backend.to_numpy(result), -4.6871659242546276e-19, rtol=1e-15)


@pytest.mark.slow
@every_device
def test_a_product_of_several_real_bands(backend):
    a, b = whole(2500, 16), whole(16, 17_000)
    keywords = {"epilogue": lambda z: (ops.argmin(z, -1), ops.logsumexp(z, -1), *ops.topk(z, 3))}
    plan = anygemm.plan(*(factors := [backend.array(x) for x in (a, b)]), **keywords)
    assert "bands" in plan.explain() or "epilogue: fused" in plan.explain()
    z = a @ b
    assert_same(backend, plan(*factors), [z.argmin(-1), logsumexp(z.astype(float), -1), *topk(z, 3)])
