"""Reductions along rows that are fused into a product, across blocks and stretches."""

import numpy as np
import pytest
from conformance.test_reducers import topk

import anygemm
from anygemm import ops
from anygemm._engines.cpu import isa
from anygemm._planner.rewrites import bands

from .support import draw, exact_product, guarded, on_a_grid

LEVELS = [row.name for row in isa.TABLE]


def everything(z, bias):
    y = z + bias
    ranked = ops.argmax(y, -1), ops.argmin(y, -1), *ops.topk(y, 5)
    return ops.sum(y, -1), y, ops.max(y, -1), ops.min(y), *ranked, ops.logsumexp(y / 8, -1)


def logsumexp(y):
    shift = np.nan_to_num(y.max(-1), posinf=0, neginf=0)
    with np.errstate(all="ignore"):
        return shift + np.log(np.exp(y - shift[..., None]).sum(-1))


def check(a, b, z, bias=None, every_algorithm=False, **keywords):
    """`z` is the exact product, of numbers so few that ties abound."""
    bias = guarded(np.zeros((1, z.shape[-1]), z.dtype) if bias is None else bias)
    y = (z + bias).astype(np.float64)
    with np.errstate(invalid="ignore"):
        expected = y.sum(-1), y, y.max(-1), y.min(), y.argmax(-1), y.argmin(-1), *topk(y, 5)
    keywords |= {"epilogue": everything, "args": (bias,)}
    plans = [anygemm.plan(a, b, **keywords)]
    if every_algorithm:
        plans = [anygemm.plan(a, b, algorithm=name, **keywords) for name in plans[0].algorithms]
    assert any("epilogue: fused" in plan.explain() for plan in plans)
    for plan in plans:
        *exact, rounded = plan(a, b, args=(bias,))
        for ours, theirs in zip(exact, expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, err_msg=plan.algorithm)
        np.testing.assert_allclose(rounded, logsumexp(y / 8), 4 * np.finfo(rounded.dtype).eps)


def small(shape, name):
    return draw(shape, "float32").astype(draw((1,), name).dtype)


@pytest.mark.parametrize("level", LEVELS, indirect=True)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_every_instruction_set(level, dtype):
    a, b = small((67, 40), dtype), small((40, 1203), dtype)
    check(guarded(a), guarded(b, "F"), exact_product(a, b))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize(
    ("batch", "m", "n", "k"), [((), 70, 5, 33), ((), 3, 70_001, 24), ((2, 3), 9, 2500, 900)]
)
def test_every_algorithm(batch, m, n, k, dtype):
    a, b = small((*batch, m, k), dtype), small((*batch, k, n), dtype)
    check(guarded(a), guarded(b, "F"), exact_product(a, b), every_algorithm=True)


@pytest.mark.parametrize("m", [2, 20, 90])
def test_packed_weights(m):
    a, b = small((m, 48), "float32"), small((48, 9000), "float32")
    check(a, anygemm.pack(b), a @ b, every_algorithm=True)


@pytest.mark.parametrize(("m", "precision"), [(2, "ieee"), (70, "ieee"), (2, "int8"), (70, "int8")])
def test_quantised_weights(m, precision):
    codes = np.random.default_rng(0).integers(0, 16, (3000, 128), np.uint8)
    ones = np.ones((3000, 4), np.float32)
    b = anygemm.formats.from_codes(codes, ones, bits=4, block_size=32, zeros=8 * ones)
    a = np.sign(on_a_grid(m, 128)) * 127
    check(a, b, a @ b.unpack(), precision=precision)


def test_nan_and_infinities_in_any_block():
    a, b = small((80, 20), "float32"), small((20, 30_000), "float32")
    bias, random = np.zeros((80, 30_000), np.float32), np.random.default_rng(0)
    for row in range(60):
        bias[row, random.integers(0, 30_000, 1 + row % 7)] = (np.nan, np.inf, -np.inf)[row % 3]
    bias[60], bias[61], bias[62], bias[63, :-2], bias[64, 3:] = np.nan, np.inf, -np.inf, -np.inf, -np.inf
    bias[65], bias[66] = np.arange(30_000) // 64, -(np.arange(30_000) // 64)
    check(a, b, a @ b, bias)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(("k", "n"), [(2, 2), (16, 17), (17, 5000), (128, 128), (100, 70_000)])
def test_any_number_of_places(k, n, largest):
    a, b = draw((70, 20), "int8"), draw((20, n), "int8")
    plan = anygemm.plan(a, b, epilogue=lambda z: ops.topk(z, k, largest=largest))
    assert "epilogue: fused" in plan.explain()
    z = exact_product(a, b)
    order = np.argsort(-z if largest else z, kind="stable")[:, :k]
    np.testing.assert_array_equal(plan(a, b), (np.take_along_axis(z, order, -1), order))


def test_records_that_outgrow_the_workspace_go_in_bands(monkeypatch):
    monkeypatch.setattr(bands, "_CPU_BYTES", 20_000)
    a, b = small((601, 20), "float32"), small((20, 1700), "float32")
    check(a, b, a @ b)


@pytest.mark.parametrize(("m", "n"), [(3000, 700), (300, 9000), (5, 100_000)])
def test_bits_do_not_depend_on_threads(m, n, threads):
    random = np.random.default_rng(0)
    a, b, bias = (random.standard_normal(shape, np.float32) for shape in ((m, 40), (n, 40), (n,)))
    results = []
    for count in (1, 2, 7):
        threads(count)
        results.append([x.tobytes() for x in anygemm.matmul(a, b.T, epilogue=everything, args=(bias,))])
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("reduce", [ops.sum, ops.logsumexp, lambda z, _: ops.topk(z, 3)[0]])
def test_an_invariant_row_does_not_depend_on_m(reduce):
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((rows, 40), np.float32) for rows in (600, 5000))
    rows = [
        anygemm.matmul(a[:m], b.T, epilogue=lambda z: reduce(z, -1), invariant=True)[0] for m in (1, 30, 600)
    ]
    assert rows[0].tobytes() == rows[1].tobytes() == rows[2].tobytes()
