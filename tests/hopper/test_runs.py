"""Reductions of rows whose state lasts over a run of tiles, with every tile and cluster."""

import math
import re

import numpy as np
import pytest
from conformance.backends import CUDA

from anygemm import ops, plan
from anygemm._engines.hopper.heuristics import ranking
from anygemm._runtime.cuda import nvrtc

from .offline import H100, kernel, problem


def everything(z):
    return (*ops.topk(z, 7), ops.argmin(z, -1), ops.logsumexp(z, -1), ops.max(z, -1))


def ranked(z, k, largest):
    """Indices by NumPy's rules: NaN first, and ties by position."""
    return np.lexsort((np.nan_to_num(-z if largest else z, nan=0, posinf=1e30, neginf=-1e30), ~np.isnan(z)))[
        ..., :k
    ]


def whole_numbers(m, n, k, dtype):
    """Small ones, so that many results tie."""
    generator = np.random.default_rng(0)
    a, b = generator.integers(-2, 3, (m, k)), generator.integers(-2, 3, (n, k))
    return CUDA.array(a, dtype), CUDA.array(b, dtype).T, a.astype(np.float64) @ b.T.astype(np.float64)


@pytest.mark.parametrize("epilogue", [everything, lambda z: ops.argmax(z, -2)])
def test_a_huge_product_is_one_kernel_with_its_sums_in_registers(epilogue):
    pytest.importorskip("cuda.pathfinder")
    built = kernel(problem(20_000, 20_000, 64, epilogue=epilogue))
    (step,) = (step for step in built.steps if "wgmma" in step.description)
    assert not built.unfused and built.workspace_bytes < 32 << 20
    log = nvrtc.compile_with_log(step.named_source, H100.capability)[1]
    assert "serialized" not in log and int(re.search(r"(\d+) bytes spill stores", log)[1]) <= 64, log


@pytest.mark.parametrize(
    "epilogue", [lambda z: ops.topk(z, 33), lambda z: (ops.argmax(z, -1), ops.argmax(z, -2))]
)
def test_other_rankings_take_a_second_pass(epilogue):
    assert "ranks only" in kernel(problem(500, 600, 64, epilogue=epilogue)).unfused[0]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tile", ["pingpong,tile=128x128", "pingpong,tile=128x160", "cooperative,tile=128x128"]
)
def test_every_cluster(monkeypatch, tile):
    monkeypatch.setattr(ranking, "shortlist", lambda work: ranking.ranked(work, math.inf))
    m, n = 1100, 5003
    a, b, z = whole_numbers(m, n, 72, "float16")
    c = np.zeros((m, n), np.float32)
    c[0], c[1, [4000, 77]], c[2, -1], c[3, :-3], c[4] = -np.inf, np.nan, np.inf, -np.inf, np.arange(n) * 100
    z, c = z + c, CUDA.array(c)
    best, worst = ranked(z, 7, True), ranked(z, 1, False)[:, 0]
    with np.errstate(invalid="ignore"):
        total = np.logaddexp.reduce(z, -1)
    names = [name for name in plan(a, b, c=c, epilogue=everything).algorithms if tile in name]
    assert len(names) >= 4
    for name in names:
        found = plan(a, b, c=c, epilogue=everything, algorithm=name)(a, b, c=c)
        values, indices, least, logsumexp, largest = map(CUDA.to_numpy, found)
        np.testing.assert_array_equal(indices, best, name)
        np.testing.assert_array_equal(values, np.take_along_axis(z, best, -1), name)
        np.testing.assert_array_equal(least, worst, name)
        np.testing.assert_array_equal(largest, z.max(-1), name)
        np.testing.assert_allclose(logsumexp, total, rtol=1e-6, err_msg=name)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("k", "largest", "dtype"), [(32, False, "int8"), (2, False, "bfloat16"), (40, True, "int8")]
)
def test_long_rows(k, largest, dtype):
    a, b, z = whole_numbers(300, 40_001, 32, dtype)
    planned = plan(a, b, epilogue=lambda z: ops.topk(z, k, largest=largest), engine="hopper")
    values, indices = map(CUDA.to_numpy, planned(a, b))
    np.testing.assert_array_equal(indices, ranked(z, k, largest))
    np.testing.assert_array_equal(values.astype(np.float64), np.take_along_axis(z, indices, -1))


@pytest.mark.gpu
def test_down_the_columns():
    a, b, z = whole_numbers(9001, 2000, 32, "float16")
    planned = plan(a, b, epilogue=lambda z: (ops.argmax(z, -2), ops.logsumexp(z, -2)), engine="hopper")
    indices, totals = map(CUDA.to_numpy, planned(a, b))
    np.testing.assert_array_equal(indices, z.argmax(0))
    np.testing.assert_allclose(totals, np.logaddexp.reduce(z, 0), rtol=1e-6)
