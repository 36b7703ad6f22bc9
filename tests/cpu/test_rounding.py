"""Products by scaled int8 panels, whose prologue rounds each row of `a`."""

import numpy as np
import pytest

from anygemm import matmul, ops, plan
from anygemm._api.matmul import forget_prepared_calls
from anygemm._api.pack import pack_scaled
from anygemm._engines.cpu import isa
from anygemm._planner import schedule

from .support import guarded, numpy_type


def scaled_matrix(k, n):
    random = np.random.default_rng([k, n])
    levels, scales = random.integers(-127, 128, (k, n), np.int8), random.uniform(-2, 2, n).astype(np.float32)
    return pack_scaled(levels, scales, levels.sum(0, np.float32)), levels * scales.astype(np.float64)


def rounded(a):
    """In float32, as the prologue rounds, so that every level is the same."""
    a = a.astype(np.float32)
    high, low = a.max(-1, keepdims=True), a.min(-1, keepdims=True)
    middle = high - (high - low) / 2
    step = np.maximum((high - middle) / 127, np.float32(1e-30))
    return np.rint((a - middle) * (1 / step)).clip(-128, 127).astype(np.float64) * step + middle


def assert_is_product(found, a, b, after=lambda z: z):
    bound = 2e-6 * np.abs(a.astype(np.float64)).max(-1, keepdims=True) * np.abs(b).sum(0) + 1e-6
    assert (np.abs(found - after(rounded(a) @ b)) <= bound).all()


@pytest.mark.parametrize("row", isa.runnable(), ids=str)
def test_every_instruction_set_rounds_alike(row, monkeypatch):
    monkeypatch.setattr(isa, "host", lambda: row)
    forget_prepared_calls()
    for k in (1, 7, 64, 101):
        (packed, b), a = (
            scaled_matrix(k, 19),
            np.random.default_rng(k).normal(3, 1, (9, k)).astype(np.float32),
        )
        assert_is_product(matmul(guarded(a), packed), a, b)
    forget_prepared_calls()


@pytest.mark.parametrize(("dtype", "order"), [("bfloat16", "C"), ("float16", "F"), ("float64", "C")])
def test_any_float_with_a_batch_and_an_epilogue(dtype, order):
    (packed, b), random = scaled_matrix(70, 33), np.random.default_rng(0)
    a, bias = random.normal(-1, 1, (2, 6, 70)).astype(numpy_type(dtype)), np.float32(random.normal(size=33))
    found = matmul(guarded(a, order)[:, :5], packed, bias=bias, epilogue=ops.relu, out_dtype="float32")
    assert_is_product(found, a[:, :5], b, lambda z: np.maximum(z + bias, 0))


@pytest.mark.parametrize("column", [0, 31, 69])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(value, column):
    (packed, b), a = scaled_matrix(70, 5), np.random.default_rng(0).normal(size=(3, 70)).astype(np.float32)
    a[1, column], a[2] = value, 4
    found = matmul(a, packed)
    assert np.isnan(found[1]).all()
    assert_is_product(found[::2], a[::2], b)


def test_it_is_two_steps_that_serve_a_range_of_rows(monkeypatch):
    (packed, b), a = scaled_matrix(300, 200), np.random.default_rng(0).normal(size=(192, 300)).astype("f")
    assert plan(a, packed).explain().count("\nstep ") == 2
    matmul(a[:150], packed)
    monkeypatch.setattr(schedule, "select", None)
    for m in (129, 160, 192):
        assert_is_product(matmul(a[:m], packed), a[:m], b)
