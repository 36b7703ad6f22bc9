"""Conversions and elementary functions, over whole types and ranges."""

import math

import numpy as np
import pytest

import anygemm
from anygemm import ops
from anygemm._core.dtypes import BY_NAME, FLOAT8_MAX

from .support import numpy_type

SMALL_FLOATS = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
# The second has neither fused multiply-add nor float16 instructions.
levels = pytest.mark.parametrize("level", ["avx2", "generic"], indirect=True)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def apply(function, values, out_type):
    """`function` of each value, as an epilogue computes and stores it."""
    a, b = (
        np.zeros((1, 0), "float64" if values.dtype == "float64" else "float32"),
        np.zeros((0, values.size), "f"),
    )
    planned = anygemm.plan(
        a, b, epilogue=lambda z, x: function(ops.where(z == 0, x, z)), args=(values,), out_dtype=out_type
    )
    return planned(a, b, args=(values,))[0]


def every_value(name):
    dtype = numpy_type(name)
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


@levels
@pytest.mark.parametrize("name", SMALL_FLOATS)
def test_every_small_float_widens_exactly(level, name):
    values = every_value(name)
    np.testing.assert_array_equal(apply(lambda x: x, values, "float32"), values.astype("float32"))


@levels
@pytest.mark.parametrize("wide", ["float32", "float64"])
@pytest.mark.parametrize("name", SMALL_FLOATS)
def test_narrowing_rounds_once_to_even(level, name, wide):
    ladder = every_value(name)[: 128 * 256 ** (numpy_type(name).itemsize - 1)].astype(float)
    ladder = ladder[np.isfinite(ladder)]
    past_the_end = FLOAT8_MAX.get(BY_NAME[name], np.inf)
    ties = (ladder + np.diff(ladder, append=2 * ladder[-1] - ladder[-2]) / 2).astype(wide)
    above = np.append(ladder[1:], past_the_end)
    even = np.where(np.arange(ladder.size) % 2, above, ladder)
    given = np.hstack([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf), [np.inf, np.nan]], dtype=wide)
    expected = np.hstack([ladder, even, above, [past_the_end, np.nan]])
    stored = apply(lambda x: x, np.hstack([given, -given]), name)
    np.testing.assert_array_equal(stored.astype(float), np.hstack([expected, -expected]))


@pytest.mark.parametrize("wide", ["float32", "float64"])
@pytest.mark.parametrize("name", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_stores_to_integers_round_to_even_and_saturate(name, wide):
    low, high = BY_NAME[name].limits
    powers = 2.0 ** np.arange(70)
    given = np.hstack([np.arange(0, 300, 0.25), powers, powers - 0.5, powers + 1, powers * (1 - 2.0**-24)])
    given = np.hstack([given, -given], dtype=wide)
    expected = [min(max(round(value), low), high) for value in given.tolist()]
    stored = apply(lambda x: x, np.hstack([given, [np.nan, np.inf, -np.inf]], dtype=wide), name)
    assert stored.tolist() == [*expected, 0, high, low]


erfc = np.vectorize(math.erfc)
FUNCTIONS = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "gelu": lambda x: np.where(x == -np.inf, 0, x / 2 * erfc(-x / math.sqrt(2))),
}


@levels
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_elementary_functions(level, name, dtype):
    limits = np.finfo(dtype)
    powers = np.exp2(np.linspace(limits.minexp - limits.nmant, limits.maxexp - 0.01, 5000))
    x = np.hstack([np.linspace(0, 10, 20001), np.linspace(10, 800, 5000), powers, [np.inf, np.nan]])
    x = np.hstack([x, -x], dtype=dtype)
    expected = FUNCTIONS[name](x.astype(float)).astype(dtype)
    # GELU's far negative tail is only promised to be small; the others are accurate relative to their size.
    floor = 2 * limits.eps if name == "gelu" else limits.tiny
    np.testing.assert_allclose(apply(getattr(ops, name), x, dtype), expected, rtol=5 * limits.eps, atol=floor)
