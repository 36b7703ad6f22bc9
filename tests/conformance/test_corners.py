"""Rare meetings of types, splits and layouts, each against the value that NumPy or Python gives."""

import numpy as np
import pytest

import anygemm
from anygemm import ops

from .backends import NUMPY, every_device
from .harness import every_algorithm
from .test_shapes import main_dtype, whole_numbers

ONES = np.ones((2, 2), np.float32)
LARGE = np.full((1, 64), 127, np.int8)
LARGE_SUM = 64 * 127 * 127


def by_reference(a, b, args=(), **keywords):
    return anygemm.plan(a, b, engine="reference", args=args, **keywords)(a, b, args=args)


def test_a_summed_batch_against_a_packed_row():
    a, b = whole_numbers(5, 2, 1), whole_numbers(1, 3, seed=1)
    np.testing.assert_array_equal(anygemm.matmul(a, anygemm.pack(b), sum_batch=0), (a @ b).sum(0))


@every_device
@pytest.mark.parametrize("rows", [1, 70])
def test_halves_meet_alternating_columns(backend, rows):
    a, b = whole_numbers(rows, 16), whole_numbers(16, 48, seed=1)
    arrays = [backend.array(x, main_dtype(backend)) for x in (a, b)]
    z = a @ b

    def difference(z):
        return ops.split(z)[1] - ops.split(z, interleaved=True)[0]

    for plan in every_algorithm(*arrays, epilogue=difference, out_dtype="float32", most=4):
        result = backend.to_numpy(plan(*arrays))
        np.testing.assert_array_equal(result, z[:, 24:] - z[:, ::2], plan.algorithm)


@pytest.mark.parametrize(
    "function",
    [
        lambda z: z**-2,
        lambda z: z < 2**32,
        lambda z: z >= -(2**31) - 1,
        lambda z: z == LARGE_SUM + 2**32,
    ],
)
def test_integer_sums_meet_constants_as_in_python(function):
    result = by_reference(LARGE, LARGE.T, epilogue=function).item()
    assert result == pytest.approx(function(LARGE_SUM), rel=1e-6, abs=0)


def test_limits_beyond_an_integer_type_clip_nothing():
    assert by_reference(LARGE, LARGE.T, epilogue=lambda z: ops.clip(z, -(2**40), 2**32 - 1)) == LARGE_SUM
    unsigned = np.ones((1, 1), np.uint32)
    assert by_reference(unsigned, unsigned, epilogue=lambda z: ops.maximum(-1, z)) == 1


def test_an_integer_number_meets_an_array_of_indices_exactly():
    labels = np.array([2**24, 2**24 + 1])
    result = by_reference(ONES, ONES, (labels, 2**24), epilogue=lambda z, x, k: ops.where(x == k, 0, z))
    assert result.tolist() == [[0, 2], [0, 2]]


def test_both_sides_of_a_join_take_the_wider_kind():
    def squared(z):
        joined = ops.join(z, z * 1.0)
        return joined * joined

    def doubled(z):
        joined = ops.join(z > 0, z)
        return joined + joined

    np.testing.assert_allclose(by_reference(LARGE, LARGE.T, epilogue=squared), LARGE_SUM**2, rtol=1e-6)
    assert by_reference(ONES, ONES, epilogue=doubled).tolist() == [[2, 2, 4, 4]] * 2


def test_a_reduction_of_joined_scalars_is_refused():
    with pytest.raises(ValueError, match="join of scalars"):
        anygemm.matmul(ONES[0], ONES[0], epilogue=lambda z: ops.sum(ops.join(z, z)))


def test_a_traced_exponent_names_the_way_round():
    with pytest.raises(TypeError, match=r"ops\.exp"):
        anygemm.matmul(ONES, ONES, epilogue=lambda z: 2**z)


@pytest.mark.parametrize("beta", [0, 1])
def test_the_value_of_beta_does_not_decide_the_type(beta):
    flag, c = np.ones((1, 1), bool), np.full((1, 1), 5, np.int32)
    result = anygemm.plan(flag, flag, c=c, beta=beta, engine="reference")(flag, flag, c=c)
    assert (result.dtype, result.item()) == (np.int32, 1 + 5 * beta)


def test_a_byte_swapped_out_may_not_overlap_itself():
    out = np.lib.stride_tricks.as_strided(np.zeros(2, np.dtype("f4").newbyteorder()), (2, 2), (0, 4))
    with pytest.raises(ValueError, match="overlaps itself"):
        anygemm.matmul(ONES, ONES, out=out)


@pytest.mark.parametrize(("rows", "groups"), [(1, 1), (2, 1), (1, 0), (2, 0)])
def test_maxima_when_every_row_is_past_the_groups(rows, groups):
    arrays = ONES[:rows], np.ones((groups, 2, 2), np.float32), np.zeros(groups, np.int32)
    plan = anygemm.plan(*arrays, engine="reference", epilogue=lambda z: (ops.max(z, -1), ops.max(z, -2)))
    of_rows, of_columns = plan(*arrays)
    assert (of_rows.tolist(), of_columns.tolist()) == ([0] * rows, [-np.inf] * 2)


@pytest.mark.parametrize(
    ("epilogue", "args"), [(lambda z: ops.leaky_relu(z, 0), ()), (ops.leaky_relu, (0.0,))]
)
def test_a_slope_of_zero_closes_on_minus_infinity(epilogue, args):
    result = anygemm.matmul([[1.0]], [[-np.inf, -2, 3, np.inf, np.nan]], epilogue=epilogue, args=args)
    np.testing.assert_array_equal(result, [[0, 0, 3, np.inf, np.nan]])


@pytest.mark.parametrize(
    "keywords",
    [
        {"alpha": 10**400},
        {"epilogue": lambda z: z + 10**400},
        {"epilogue": ops.minimum, "args": (-(10**400),)},
    ],
    ids=["a scale", "a constant", "an argument"],
)
def test_an_integer_beyond_every_float(keywords):
    with pytest.raises(ValueError, match="too large to be a float"):
        anygemm.matmul(ONES, ONES, **keywords)


@every_device
@pytest.mark.parametrize("flag", [True, False, np.True_])
def test_a_bool_in_args_is_a_bool(backend, flag):
    def gated(z, flag):
        return ops.where(~flag | (z > 2), z, z * flag + 1), flag & (z > 0)

    values, mask = anygemm.matmul(backend.array(ONES), backend.array(ONES), epilogue=gated, args=(flag,))
    np.testing.assert_array_equal(backend.to_numpy(values), ONES * (2 + flag))
    np.testing.assert_array_equal(backend.to_numpy(mask), np.full((2, 2), flag), strict=True)


@pytest.mark.parametrize("dtype", ["complex64", "float32", "int64"])
@pytest.mark.parametrize("exponent", [0, 0.0])
def test_a_power_of_zero_has_numpys_type(dtype, exponent):
    a = ONES.astype(dtype)
    result = anygemm.matmul(a, a, epilogue=lambda z: z**exponent)
    np.testing.assert_array_equal(result, (a @ a) ** exponent, strict=True)


@every_device
@pytest.mark.parametrize(("dtype", "sums"), [("int8", "int32"), ("uint32", "uint32"), ("int16", "int16")])
def test_an_integer_in_args_is_ordered_by_its_value(backend, dtype, sums):
    def orderings(z, h, other):
        return (
            ops.minimum(z, h),
            ops.maximum(z, h),
            z < h,
            z <= h,
            z > h,
            z >= h,
            z == h,
            (h < other) & (z == z),
        )

    low, high = np.iinfo(sums).min, np.iinfo(sums).max
    z = np.array([[0, 5, np.iinfo(dtype).min, np.iinfo(dtype).max]], np.int64)
    a, b = backend.array([[1]], dtype), backend.array(z, dtype)
    for h in (5, -1, low, high, low - 1, high + 1, 2**32 + 5, 2**63 - 1, -(2**63)):
        results = anygemm.matmul(a, b, epilogue=orderings, args=(h, 2**40))
        extremes = np.clip([np.minimum(z, h), np.maximum(z, h)], low, high)
        expected = (*extremes, z < h, z <= h, z > h, z >= h, z == h, np.full(z.shape, h < 2**40))
        np.testing.assert_array_equal(list(map(backend.to_numpy, results)), expected, f"h={h}")


@pytest.mark.parametrize(("dtype", "fits", "wraps"), [("int64", 2**63 - 1, 2**63), ("uint64", 2**64 - 1, -1)])
def test_an_integer_in_args_that_64_bits_would_wrap_is_refused(dtype, fits, wraps):
    a = ONES.astype(dtype)
    np.testing.assert_array_equal(anygemm.matmul(a, a, epilogue=ops.minimum, args=(fits,)), a @ a)
    with pytest.raises(ValueError, match=f"must fit {dtype}"):
        anygemm.matmul(a, a, epilogue=ops.minimum, args=(wraps,))


@every_device
def test_an_unsigned_integer_in_args_keeps_its_value_as_a_float(backend):
    a = backend.array([[1]], "uint64")
    for number in (5, 2**63, 2**64 - 1):
        results = anygemm.matmul(
            a, a, epilogue=lambda z, n: (z * 0.5 * n, z * 0.5 < n, z * n), args=(number,)
        )
        assert [backend.to_numpy(x).item() for x in results] == [0.5 * number, True, number]


def test_float8_gradients_ask_for_out():
    x = NUMPY.array(ONES, "float8_e4m3fn")
    with pytest.raises(TypeError, match="dweight in out"):
        anygemm.linear_backward(x, x, x, out=(ONES.copy(), None, None))
