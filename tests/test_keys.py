"""Options that compare equal but mean different things must never share a prepared call."""

import itertools

import numpy as np
import pytest

import anygemm
from anygemm import ops
from anygemm._api.matmul import default_dispatcher, forget_prepared_calls

A = np.arange(16, dtype=np.float32).reshape(4, 4)
PRODUCT = A.astype(np.float64) @ A
# NumPy's dtypes equal None, their names and Python's `float`.
SPELLINGS = {"float32": [None, np.dtype("float32")], "float64": [np.dtype("float64"), float, "double"]}
CALLS = {
    "matmul": lambda a, dtype: anygemm.matmul(a, a, out_dtype=dtype),
    "linear": lambda a, dtype: anygemm.linear(a, a.T, out_dtype=dtype),
    "plan": lambda a, dtype: anygemm.plan(a, a, out_dtype=dtype)(a, a),
    "grouped": lambda a, dtype: anygemm.grouped_matmul(a, a[None], [4], out_dtype=dtype),
    "several": lambda a, dtype: anygemm.matmul(a, a, epilogue=lambda z: (z, z), out_dtype=[None, dtype])[1],
}


@pytest.fixture(params=["numpy", "torch", "jax"])
def a(request):
    if request.param == "jax":
        jax = pytest.importorskip("jax")
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            yield jax.numpy.asarray(A)
    else:
        yield pytest.importorskip(request.param).asarray(A)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_each_call_gets_its_own_result_type(a, call):
    cases = [(name, spelling) for name, spellings in SPELLINGS.items() for spelling in spellings]
    for pair in itertools.permutations(cases, 2):
        forget_prepared_calls()
        for name, spelling in pair * 2:
            result = np.asarray(call(a, spelling))
            assert result.dtype.name == name, pair
            np.testing.assert_array_equal(result, PRODUCT)


def test_spellings_of_one_call_share_it():
    forget_prepared_calls()
    for dtype, axis, precision, invariant in [
        ("float64", 0, "ieee", True),
        (np.dtype("float64"), [np.int8(0)], np.str_("ieee"), 1),
        (np.float64, np.array(0), "ieee", np.True_),
    ]:
        keywords = {"out_dtype": dtype, "sum_batch": axis, "precision": precision, "invariant": invariant}
        np.testing.assert_array_equal(anygemm.matmul(A[None], A, **keywords), PRODUCT)
    assert len(default_dispatcher.calls) == 1


def test_an_axis_that_is_changed_in_place_is_read_again():
    torch = pytest.importorskip("torch")
    a, axis = np.arange(64, dtype=np.float32).reshape(2, 2, 4, 4), torch.tensor(0)
    for value in (0, 1):
        np.testing.assert_array_equal(anygemm.matmul(a, A, sum_batch=axis.fill_(value)), (a @ A).sum(value))


@pytest.mark.parametrize("axis", [0.0, False, (0.0,), np.False_, np.array(0.0)], ids=repr)
def test_what_only_equals_an_axis_is_refused_by_a_warm_call(axis):
    anygemm.matmul(A[None], A, sum_batch=0)
    with pytest.raises(TypeError, match="sum_batch must hold integers"):
        anygemm.matmul(A[None], A, sum_batch=axis)


def test_equal_numbers_keep_their_kinds_and_signs():
    flags = np.ones((1, 1), bool)
    for one, name in [(True, "bool"), (1, "int32"), (1.0, "float32")] * 2:
        captured = anygemm.matmul(flags, flags, epilogue=lambda z, one=one: ops.where(z, one, one))
        assert captured.dtype.name == anygemm.matmul(flags, flags, alpha=one).dtype.name == name
    for zero in (0.0, -0.0) * 2:
        captured = anygemm.matmul(A, A, epilogue=lambda z, zero=zero: z * zero)
        for result in (captured, anygemm.matmul(A, A, alpha=zero)):
            assert (np.signbit(result) == np.signbit(zero)).all()
    for number in (-1, -2) * 2:  # which have one hash
        np.testing.assert_array_equal(
            anygemm.matmul(A, A, epilogue=lambda z, x=number: z * x), PRODUCT * number
        )
        np.testing.assert_array_equal(
            anygemm.matmul(A, A, epilogue=lambda z, axis=number: ops.sum(z, axis)), PRODUCT.sum(number)
        )


def test_options_keep_their_meaning_under_torch_compile():
    torch = pytest.importorskip("torch")
    a = torch.arange(64.0).reshape(2, 2, 4, 4)

    def summed(b, axis, dtype):
        return anygemm.matmul(a, b, sum_batch=axis, out_dtype=dtype)

    whole, broken = (torch.compile(summed, backend="eager", fullgraph=each) for each in (True, False))
    for axis, dtype in [(0, torch.float64), (1, None), ([0], None)]:
        expected = (a @ torch.asarray(A)).sum(axis).to(dtype)
        torch.testing.assert_close(whole(torch.asarray(A), axis, dtype), expected, rtol=0, atol=0)
        torch.testing.assert_close(broken(anygemm.pack(A), axis, dtype), expected, rtol=0, atol=0)
