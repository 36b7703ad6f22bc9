"""JAX arrays: eager, and under `jit`, `vmap` and `grad`."""

import gc
import pickle

import numpy as np
import pytest
from conformance import float8_gradients, integer_gradients
from conformance.frameworks import JAX, JAX_GPU
from conformance.harness import check
from conformance.scenario import Array, product

import anygemm
from anygemm import grouped_matmul, linear, matmul, ops
from anygemm._api.maps import run_map

jax = pytest.importorskip("jax")
jnp = jax.numpy

ON_GPU = pytest.param(JAX_GPU, marks=pytest.mark.gpu)
everywhere = pytest.mark.parametrize("backend", [JAX, ON_GPU], ids=repr)


@pytest.fixture(autouse=True)
def on_the_cpu_unless_marked(request):
    """Beside a GPU, JAX would put new arrays and traced calls there."""
    with jax.default_device(None if request.node.get_closest_marker("gpu") else jax.devices("cpu")[0]):
        yield


def random(backend, *shapes, dtype="float64"):
    generator = np.random.default_rng(0)
    parts = (generator.standard_normal((2, *shape)) for shape in shapes)
    return [backend.array(x + 1j * y if "complex" in dtype else x, dtype) for x, y in parts]


def assert_close(found, expected, tolerance=1e-11):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert x.shape == y.shape
        np.testing.assert_allclose(np.asarray(x).astype(y.dtype), y, rtol=tolerance, atol=tolerance)


@everywhere
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_eager_calls(backend, dtype):
    check(
        product(40, 24, 32, dtype, bias=Array((24,), "float32"), alpha=0.5, epilogue="relu"), backend, most=1
    )


@everywhere
def test_jit_calls_the_kernel_with_no_transpose_or_host_callback(backend):
    x, weight, bias = random(backend, (2, 5, 7), (3, 7), (3,))
    layer = jax.jit(lambda *arrays: linear(*arrays, epilogue=ops.tanh))
    assert_close(layer(x, weight, bias), jnp.tanh(x @ weight.T + bias))
    text = layer.lower(x, weight, bias).as_text()
    assert "anygemm_product" in text and not any(word in text for word in ("transpose", "callback", "dot_"))


@everywhere
@pytest.mark.parametrize("axes", [(0, None, None), (None, 1, 0), (2, 0, None)])
def test_vmap_is_one_call_even_with_vectors_scalars_and_reductions(backend, axes):
    shapes = [(4, 5), (5,), ()]
    shapes = [x if axis is None else (*x[:axis], 3, *x[axis:]) for x, axis in zip(shapes, axes, strict=True)]
    a, b, alpha = random(backend, *shapes)

    def nested(function):
        inner = jax.vmap(function, axes)
        return jax.jit(jax.vmap(lambda scale: inner(a, b * scale, alpha)))

    ours = nested(lambda a, b, alpha: matmul(a, b, alpha=alpha, epilogue=lambda z: (z, ops.sum(z))))
    plain = nested(lambda a, b, alpha: (alpha * (a @ b), alpha * (a @ b).sum()))
    scales = backend.array([1.0, -2.0])
    assert_close(ours(scales), plain(scales))
    assert ours.lower(scales).as_text().count("@anygemm_product") == 1


def _gated(z, scale):
    gate, up = ops.split(z)
    return ops.tanh(gate) * up * scale


GRADIENTS = {
    "every term": (
        [(2, 4, 5), (5, 6), (4, 1), (), (), (6,)],
        lambda a, b, c, x, y, bias: matmul(a, b, c=c, alpha=x, beta=y, bias=bias, epilogue=ops.gelu),
        lambda a, b, c, x, y, bias: jax.nn.gelu(x * (a @ b) + y * c + bias, approximate=False),
    ),
    "linear": ([(2, 4, 5), (6, 5), (6,)], linear, lambda x, weight, bias: x @ weight.T + bias),
    "vectors": ([(5,), (5,)], matmul, jnp.matmul),
    "a vector by a batch": ([(5,), (2, 5, 3)], matmul, jnp.matmul),
    "summed batches": (
        [(3, 1, 4, 5), (2, 5, 6)],
        lambda a, b: matmul(a, b, sum_batch=(0,)),
        lambda a, b: (a @ b).sum(0),
    ),
    "a split": (
        [(4, 5), (5, 6), (3,)],
        lambda a, b, scale: matmul(a, b, epilogue=_gated, args=(scale,)),
        lambda a, b, scale: jnp.tanh(a @ b[:, :3]) * (a @ b[:, 3:]) * scale,
    ),
    "reductions": (
        [(4, 5), (5, 6)],
        lambda a, b: matmul(a, b, epilogue=lambda z: (ops.max(z, axis=-1), ops.sum(z * z, axis=-2))),
        lambda a, b: ((a @ b).max(-1), ((a @ b) ** 2).sum(-2)),
    ),
}


def _gradients(function, arrays):
    def loss(*arrays):
        return sum(jnp.sin(result).sum().real for result in jax.tree.leaves(function(*arrays)))

    return jax.jit(jax.value_and_grad(loss, range(len(arrays))))(*arrays)


@everywhere
@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients(backend, name):
    shapes, ours, plain = GRADIENTS[name]
    arrays = random(backend, *shapes)
    assert_close(_gradients(ours, arrays), _gradients(plain, arrays))


def test_gradients_of_a_complex_by_a_real_matrix():
    arrays = [*random(JAX, (4, 5), dtype="complex128"), *random(JAX, (5, 3))]
    assert_close(_gradients(matmul, arrays), _gradients(jnp.matmul, arrays), 1e-9)


@everywhere
def test_bfloat16_gradients_keep_their_type(backend):
    arrays = [x / 4 for x in random(backend, (8, 16), (8, 16), (8,), dtype="bfloat16")]
    found = _gradients(lambda *arrays: linear(*arrays, epilogue=ops.tanh).astype(float), arrays)
    assert all(gradient.dtype == jnp.bfloat16 for gradient in found[1])
    wide = [x.astype(float) for x in arrays]
    assert_close(found, _gradients(lambda x, weight, bias: jnp.tanh(x @ weight.T + bias), wide), 2**-5)


def test_second_derivatives_and_gradients_for_each_example():
    x, weight = random(JAX, (3, 5), (4, 5))

    def derivatives(layer):
        slope = jax.grad(lambda weight, row: layer(row, weight).sum())
        curvature = jax.grad(lambda weight: (slope(weight, x) ** 2).sum())
        return jax.jit(lambda: (jax.vmap(slope, (None, 0))(weight, x), curvature(weight)))()

    ours = derivatives(lambda x, weight: linear(x, weight, epilogue=ops.tanh))
    assert_close(ours, derivatives(lambda x, weight: jnp.tanh(x @ weight.T)))


@everywhere
def test_groups_and_their_gradients(backend):
    ends = backend.array(np.array([2, 2, 7], np.int32))
    member = backend.array((np.repeat([0, 2, 3], [2, 5, 2]) == np.arange(3)[:, None]).astype(float))

    def by_rows(a, b, bias):
        return (jnp.tanh(a @ b + bias[:, None]) * member[..., None]).sum(0)

    def grouped(a, b, bias):
        return grouped_matmul(a, b, ends, bias=bias, epilogue=ops.tanh)

    arrays = random(backend, (9, 5), (3, 5, 4), (3, 4))
    assert_close(_gradients(grouped, arrays), _gradients(by_rows, arrays))
    twice = jnp.stack([arrays[0], -arrays[0]])
    assert_close(*(jax.vmap(each, (0, None, None))(twice, *arrays[1:]) for each in (grouped, by_rows)))
    arrays = random(backend, (5, 9), (9, 4))
    by_terms = _gradients(lambda a, b: (a * member[:, None]) @ b, arrays)
    assert_close(_gradients(lambda a, b: grouped_matmul(a, b, ends), arrays), by_terms)


@everywhere
def test_a_packed_matrix_lives_as_long_as_xla_needs_it(backend):
    a, b = random(backend, (4, 5), (5, 6))
    packed = pickle.loads(pickle.dumps(anygemm.pack(b)))
    split = matmul(a, packed, epilogue=_gated, args=(2.0,))
    gradient = jax.jit(jax.grad(lambda a, b=packed: (matmul(a, b) ** 2).sum())).lower(a).compile()
    del packed
    gc.collect()
    assert_close((gradient(a), split), (2 * a @ b @ b.T, jnp.tanh(a @ b[:, :3]) * (a @ b[:, 3:]) * 2))


@everywhere
def test_plans(backend):
    a, b = random(backend, (4, 5), (5, 6))
    plan = anygemm.plan(a, b, alpha=0.5)
    assert_close((plan(a[:2], b), jax.jit(lambda a: plan(a, b, alpha=3.0))(a)), (a[:2] @ b / 2, 3 * a @ b))
    with pytest.raises(ValueError, match="N is 3"):
        plan(a, b[:, :3])


def test_a_new_number_traces_nothing_and_a_beta_of_zero_reads_nothing():
    from anygemm._jax import handler

    a, b = random(JAX, (4, 5), (5, 6))
    c = jnp.full((4, 6), np.nan)
    matmul(a, b, c=c, alpha=2.0, beta=0)
    known = dict(handler._programs)
    assert_close(matmul(a, b, c=c, alpha=3, beta=0.0), 3 * a @ b)
    assert handler._programs == known


def test_subnormals_survive_xlas_threads():
    tiny = np.full((3, 3), 1e-40, np.float32)
    np.testing.assert_array_equal(matmul(JAX.array(tiny), np.eye(3, dtype=np.float32)), tiny)


def test_the_result_has_the_array_type_of_a_unless_something_is_traced():
    a, b = random(JAX, (4, 5), (5, 6))
    results = (
        matmul(np.asarray(a), b),
        matmul(a, np.asarray(b)),
        jax.jit(lambda b: matmul(np.asarray(a), b))(b),
    )
    assert [isinstance(result, jax.Array) for result in results] == [False, True, True]
    assert_close(results, [a @ b] * 3)


def test_errors():
    a = JAX.array(np.ones((4, 4), np.int32))
    for first, out in ((a, np.ones((4, 4), np.int32)), (np.asarray(a), a)):
        with pytest.raises(TypeError, match="immutable"):
            matmul(first, a, out=out)
    with pytest.raises(ValueError, match=r"\(4, 4\).*\(3, 4\)"):
        jax.jit(matmul)(a, a[:3])
    with jax.enable_x64(False):
        assert matmul(a, a, alpha=2).tolist() == [[8] * 4] * 4
        for alpha, error in ((0.5, TypeError), (2**40, ValueError)):
            with pytest.raises(error, match="jax_enable_x64"):
                matmul(a, a, alpha=alpha)
        with pytest.raises(ValueError, match="bias holds an integer too large"):
            matmul(a, a, bias=[2**40] * 4)
    with pytest.raises(ValueError, match="too large to be a float"):
        matmul(a * 1.0, a * 1.0, alpha=10**400)


def test_a_failing_kernel_is_an_error_and_not_an_unwritten_result(monkeypatch):
    from anygemm._jax import handler

    (a,) = random(JAX, (4, 4))
    with monkeypatch.context() as patch, pytest.raises(Exception, match="anygemm: ZeroDivisionError"):
        patch.setattr(handler.ForeignCall, "launches", lambda *_: 1 / 0)
        matmul(a, a).block_until_ready()
    assert_close(matmul(a, a), a @ a)


@pytest.mark.gpu
def test_nothing_moves_between_devices():
    (a,), (b,) = random(JAX_GPU, (4, 4)), random(JAX, (4, 4))
    for other in (b, np.asarray(b)):
        with pytest.raises(ValueError, match="b is on cpu, but a is on cuda"):
            matmul(a, other)


def test_lists_and_numpy_offsets_need_no_64_bit_types():
    with jax.enable_x64(False):
        a, b = jnp.ones((4, 8)), jnp.ones((2, 8, 3))
        for ends in ([1, 4], np.array([1, 2**40])):
            assert (grouped_matmul(a, b, ends, bias=[1.0, 2.0, 3.0]) == jnp.array([9, 10, 11])).all()


def test_a_traced_array_cannot_be_packed():
    with pytest.raises(TypeError, match="outside jax"):
        jax.jit(lambda b: matmul(b, anygemm.pack(b)))(jnp.ones((4, 4)))


def test_an_integer_that_would_wrap_in_args_is_refused():
    a = jax.numpy.ones((2, 2), "int16")
    assert (anygemm.matmul(a, a, epilogue=ops.minimum, args=(2**15 - 1,)) == 2).all()
    with pytest.raises(ValueError, match=r"args\[0\] is 32768.*int16"):
        anygemm.matmul(a, a, epilogue=ops.minimum, args=(2**15,))


@everywhere
@pytest.mark.parametrize("name", ["sum", "max", "tanh"])
def test_the_gradient_of_a_real_value_stored_as_complex(backend, name):
    def ours(a, b):
        return (matmul(a, b, epilogue=getattr(ops, name), out_dtype="complex128") * (2 + 3j)).real.sum()

    arrays = random(backend, (4, 5), (5, 3))
    known = jax.grad(lambda a, b: 2 * getattr(jnp, name)(a @ b).sum(), (0, 1))(*arrays)
    assert_close(jax.grad(ours, (0, 1))(*arrays), known)


@everywhere
def test_unused_rows_reach_no_gradient(backend):
    a, b = backend.array([[0], [-1], [5], [5]], "float32"), backend.array([[[1]]], "float32")
    offsets, c = backend.array([2], "int32"), backend.array([[1], [2], [np.nan], [np.inf]], "float32")
    da = jax.grad(lambda a: grouped_matmul(a, b, offsets, epilogue=ops.max))(a)
    assert da[:, 0].tolist() == [1, 0, 0, 0]
    assert jax.grad(lambda beta: grouped_matmul(a, b, offsets, c=c, beta=beta).sum())(a[1, 0]) == 3


@everywhere
@pytest.mark.parametrize("epilogue", [None, ops.relu])
def test_a_cotangent_beyond_the_range_of_float16(backend, epilogue):
    w = backend.array([[2.0**-8]], "float16")
    assert jax.grad(lambda x: matmul(x, w, epilogue=epilogue, out_dtype="float32").sum() * 2**17)(w) == 512


def test_an_argument_added_to_a_single_column():
    a, b, p = random(JAX, (3, 4), (4, 2), ())
    assert (
        jax.grad(lambda p: matmul(a, b, epilogue=lambda z, p: ops.split(z)[1] + p, args=(p,)).sum())(p) == 3
    )


def test_an_integer_that_meets_an_integer_array_stays_exact():
    ones, indices = JAX.array([[1, 1]], "float32"), JAX.array([2**24, 2**24 + 1], "int32")
    chosen = matmul(
        ones[:, :1], ones, epilogue=lambda z, i, n: ops.where(i == n, z, 0), args=(indices, 2**24 + 1)
    )
    assert chosen.tolist() == [[0, 1]]


@everywhere
@pytest.mark.parametrize("name", integer_gradients.CASES)
def test_integer_arithmetic_is_the_same_going_back(backend, name):
    x, epilogue, bias, expected = integer_gradients.CASES[name]
    x, one = backend.array(x, x.dtype.name), backend.array(np.ones(()), "float32")
    found = jax.value_and_grad(lambda s: matmul(x, x.T, bias=bias, epilogue=epilogue, args=(s,)).sum())(one)
    assert list(map(float, found)) == pytest.approx([expected] * 2, rel=1e-7)


def test_the_gradient_for_a_python_number():
    a = JAX.array(np.ones((2, 2)), "float32")
    assert jax.grad(lambda s: matmul(a, a, epilogue=lambda z, s: z * s, args=(s,)).sum())(1.5) == 8
    assert jax.grad(lambda bias: matmul(a, a, bias=bias).sum())(1.5) == 4


@everywhere
@pytest.mark.parametrize("epilogue", [None, ops.tanh])
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_the_gradients_of_float8_factors(backend, name, epilogue):
    def call(a, b, alpha, bias):
        return matmul(a, b, alpha=alpha, bias=bias, epilogue=epilogue, out_dtype="float32")

    case = float8_gradients
    factors = (backend.array(x, name) for x in (case.A, case.B))
    _, pull_back = jax.vjp(call, *factors, jnp.asarray(case.ALPHA), jnp.asarray(case.BIAS))
    found = pull_back(jnp.asarray(case.COTANGENT))
    case.check(getattr(jnp, name), epilogue is not None, *(np.asarray(x).astype(np.float64) for x in found))


def test_a_map_under_jit_vmap_and_grad():
    (x,) = random(JAX, (3, 4, 5))
    mapped = jax.vmap(lambda x: run_map(x, lambda z, s: ops.sum(ops.tanh(z) * s, -1), (2,)))
    ours, known = (lambda x: (mapped(x) ** 2).sum()), (lambda x: ((2 * jnp.tanh(x)).sum(-1) ** 2).sum())
    assert_close(jax.jit(jax.value_and_grad(ours))(x), jax.value_and_grad(known)(x))
