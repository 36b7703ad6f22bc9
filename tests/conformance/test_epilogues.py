"""Activations over their whole range, and the rules of tracing."""

import numpy as np
import pytest

import anygemm
from anygemm import ops
from anygemm._runtime import cache

from .backends import every_device
from .epilogues import ACTIVATIONS
from .harness import check
from .scenario import Array, Scenario, numpy_dtype, product

MAGNITUDES = [0, 1e-30, 1e-4, 2.7, 10.5, 20, 88, 89, 100, 1e4, 1e20, 3e38, np.inf]
POINTS = np.concatenate([MAGNITUDES, np.negative(MAGNITUDES), [np.nan], np.linspace(-9, 9, 2021)])


def at_points(points, dtype, out_dtype, epilogue):
    """A scenario whose sums are `points`, and its operands."""
    with np.errstate(over="ignore"):
        a, b = np.zeros((2, 16), numpy_dtype(dtype)), np.zeros((16, len(points)), numpy_dtype(dtype))
        a[:, 0], b[0] = 1, points
    return product(2, len(points), 16, dtype, out_dtype=out_dtype, epilogue=epilogue, whole=True), {
        "a": a,
        "b": b,
    }


@every_device
@pytest.mark.parametrize("name", [*ACTIVATIONS, "exp", "log"])
def test_each_activation_is_right_over_its_whole_range(backend, name):
    scenario, operands = at_points(POINTS, "float32", None, name)
    check(scenario, backend, most=2, **operands)


@every_device
@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [("float64", "float64"), ("bfloat16", "bfloat16"), ("float16", "float16"), ("float16", "float32")],
)
def test_activations_meet_the_bound_of_each_type(backend, dtype, out_dtype):
    scenario, operands = at_points(POINTS, dtype, (out_dtype,) * len(ACTIVATIONS), "activations")
    check(scenario, backend, most=2, **operands)


@every_device
@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
def test_a_narrow_store_keeps_the_two_forms_of_gelu_within_their_bound(backend, name):
    scenario, operands = at_points(POINTS, "bfloat16", "bfloat16", name)
    check(scenario, backend, most=2, **operands)


@every_device
def test_gelu_is_the_form_asked_for(backend):
    a, b = backend.array([[1.0]], "float32"), backend.array([[2.7]], "float32")
    for function, expected in ((ops.gelu, 2.6906392), (ops.gelu_tanh, 2.6911124)):
        assert backend.to_numpy(anygemm.matmul(a, b, epilogue=function)).item() == pytest.approx(
            expected, abs=3e-6
        )


@every_device
def test_a_reduction_over_all_but_the_columns(backend):
    dtype = "bfloat16" if backend.is_gpu else "float32"
    for b_batch in ((), (3,)):
        a, b = Array((3, 150, 32), dtype), Array((*b_batch, 32, 72), dtype)
        check(Scenario(a, b, bias=Array((72,), dtype), epilogue="sum of all but columns"), backend, most=3)


@every_device
@pytest.mark.parametrize("name", ["row statistics", "column statistics", "totals"])
def test_the_padding_of_a_tile_is_not_reduced_with_its_bias(backend, name):
    bias = Array((77,), "bfloat16", fill=3)
    check(product(131, 77, 64, "bfloat16", bias=bias, epilogue=name, whole=True), backend, most=2)


@every_device
def test_a_maximum_keeps_nan(backend):
    a, b = np.ones((150, 8), np.float32), np.ones((8, 72), np.float32)
    b[3, 70] = np.nan
    check(product(150, 72, 8, "float32", layout="nn", epilogue="column statistics"), backend, a=a, b=b)


ONE = np.ones((1, 1), np.float32)


def test_closures_that_share_code_keep_their_own_constants():
    def times(factor):
        return lambda z: z * factor

    results = [anygemm.matmul(ONE, ONE, epilogue=times(factor)).item() for factor in (2.0, 3.0, 0.0, -0.0)]
    assert results[:2] == [2, 3]
    assert np.signbit(results[2:]).tolist() == [False, True]


def test_an_integer_constant_and_an_equal_float_differ():
    one = np.ones((1, 1), np.int8)
    assert anygemm.matmul(one, one, epilogue=lambda z: z * 2).dtype == np.int32
    assert anygemm.matmul(one, one, epilogue=lambda z: z * 2.0).dtype == np.float32


def test_a_decorated_epilogue_is_traced_once():
    traces = []

    @anygemm.epilogue
    def double(z):
        traces.append(z)
        return z + z

    assert [anygemm.matmul(ONE, ONE * x, epilogue=double).item() for x in (1, 2)] == [2, 4]
    assert len(traces) == 1


def test_a_lambda_that_keeps_making_graphs_gets_a_warning():
    with pytest.warns(UserWarning, match="args"):
        for step in range(20):
            anygemm.plan(ONE, ONE, engine="reference", epilogue=lambda z: z * step)  # noqa: B023


@every_device
def test_numbers_never_recompile(backend):
    one = backend.array(ONE)

    def call(x):
        result = anygemm.matmul(one, one, c=one, alpha=x, beta=2 * x, epilogue=lambda z, y: z * y, args=(x,))
        return backend.to_numpy(result).item()

    call(0.25)
    before = cache.compiled.total()
    assert [call(x) for x in (1.0, 0.5, -3.0, 2)] == [3, 0.75, 27, 12]
    assert cache.compiled.total() == before


def test_an_entry_of_out_may_be_left_to_the_library():
    given = np.empty((1, 1), np.float64)
    first, second = anygemm.matmul(ONE, ONE, epilogue=lambda z: (z + 1, z + 2), out=(None, given))
    assert (first.item(), first.dtype, given.item()) == (2, np.float32, 3) and second is given
