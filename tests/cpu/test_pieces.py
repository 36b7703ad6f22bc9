"""Float16 and wide integers on AMX, which multiplies them in narrower pieces."""

import numpy as np
import pytest

import anygemm
from anygemm._engines.cpu.blocked import plan as blocked_plan

from .support import draw, exact_product, guarded

pytestmark = pytest.mark.parametrize("level", ["amx"], indirect=True)


def on_amx(a, b, **keywords):
    name = next(name for name in anygemm.plan(a, b, **keywords).algorithms if "unit=amx" in name)
    return anygemm.plan(a, b, algorithm=name, **keywords)(a, b)


@pytest.mark.parametrize(
    ("a_type", "b_type", "orders"),
    [
        ("int32", "int32", "FC"),
        ("uint32", "uint16", "CP"),
        ("int64", "int64", "CF"),
        ("float16", "int8", "CP"),
    ],
)
def test_products_are_exact(level, a_type, b_type, orders):
    a, b = draw((71, 501), a_type, 1), draw((501, 85), b_type, 2)
    expected = exact_product(a, b)
    b = anygemm.pack(b) if orders[1] == "P" else guarded(b, orders[1])
    np.testing.assert_array_equal(on_amx(guarded(a, orders[0]), b, out_dtype=expected.dtype), expected)


def test_every_float16_multiplies_exactly(level):
    """Each sum has one term, and 22 bits hold a product of two float16."""
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite = every[np.isfinite(every)].reshape(-1, 128)
    diagonal = np.diag([1, 2.0**-24, 65504, *np.random.default_rng(0).choice(finite.ravel(), 125)])
    expected = finite.astype(float) @ diagonal
    diagonal = diagonal.astype(np.float16)
    np.testing.assert_array_equal(on_amx(finite, diagonal, out_dtype="float32"), expected)
    np.testing.assert_array_equal(on_amx(diagonal, finite.T.copy(), out_dtype="float32"), expected.T)


def test_infinities_and_nan_propagate(level):
    values = np.array([0, 1, -1, 1 + 2.0**-10, 2.0**-24, 65504, np.inf, -np.inf, np.nan] * 9, np.float16)
    a, b = np.zeros((81, 128), np.float16), np.zeros((128, 81), np.float16)
    a[:, 5] = b[5] = values
    with np.errstate(invalid="ignore"):
        expected = np.outer(values.astype(float), values)
    np.testing.assert_array_equal(on_amx(a, b, out_dtype="float32"), expected)


def test_short_sums_and_invariant_products_keep_whole_elements(level, monkeypatch):
    monkeypatch.setattr(blocked_plan.CpuStep, "can_drop_rows", False)
    monkeypatch.setattr(blocked_plan.CpuStep, "load", lambda step: None)

    def offers_amx(k, **keywords):
        a = np.empty((200, k), np.float16)
        return any("amx" in name for name in anygemm.plan(a, a.copy().T, **keywords).algorithms)

    assert offers_amx(64) and not offers_amx(63) and not offers_amx(500, invariant=True)
