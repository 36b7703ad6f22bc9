"""What the planner does round an engine: bands of bounded workspace, and factors with a prologue."""

import itertools

import numpy as np
import pytest
from conformance.backends import CUDA, NUMPY
from hopper import offline
from load.support import every_engine
from numpy.lib.stride_tricks import as_strided

import anygemm
from anygemm import ops
from anygemm._api.matmul import forget_prepared_calls
from anygemm._core import dtypes
from anygemm._core.graph import GraphBuilder, Node, passthrough
from anygemm._core.problem import CPU, Factor, Output, Problem, Product
from anygemm._core.view import View
from anygemm._planner.rewrites import bands
from anygemm._planner.schedule import Schedule
from anygemm._planner.select import Choice

MIB = 1 << 20


@pytest.fixture
def small_bands(monkeypatch):
    for name, value in {"_CPU_BYTES": 3000, "_GPU_BYTES": 3000, "_SQUARE": 32}.items():
        monkeypatch.setattr(bands, name, value)
    yield
    forget_prepared_calls()


def whole_numbers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float64)


def has_bands(plan):
    return "bands" in plan.explain()


def gated(z, other):
    gate, up = ops.split(z)
    return gate * up, ops.sum(gate * up, axis=-2), ops.max(z + other, axis=-1)


def quarters(z, other):
    (first, second), (third, fourth) = map(ops.split, ops.split(z))
    return (first * second - third + fourth,)


EPILOGUES = {
    "every axis": (
        lambda z, x: (
            ops.sum(z, axis=-1),
            ops.max(z - 99, axis=-2),
            ops.sum(z * x),
            ops.max(z, axis=0),
            z + x,
        ),
        lambda z, x: (z.sum(-1), (z - 99).max(-2), (z * x).sum(), z.max(0), z + x),
    ),
    "gated": (gated, lambda z, x: (y := np.multiply(*np.split(z, 2, -1)), y.sum(-2), (z + x).max(-1))),
    "quarters": (
        lambda z, x: (*quarters(z, x), ops.sum(z, axis=-1)),
        lambda z, x: ((q := np.split(z, 4, -1))[0] * q[1] - q[2] + q[3], z.sum(-1)),
    ),
}


@every_engine
@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize(("batch", "m", "n"), [((), 289, 160), ((9,), 33, 96)])
def test_bands_give_the_whole_problems_results(small_bands, backend, engine, name, batch, m, n):
    if engine == "hopper" and name == "quarters":
        pytest.skip("it takes two parts at most")
    epilogue, reference = EPILOGUES[name]
    values = whole_numbers(*batch, m, 24), whole_numbers(*batch, 24, n), whole_numbers(m, n)
    a, b, other = (backend.array(x, "bfloat16" if backend.is_gpu else "float32") for x in values)
    expected = reference(values[0] @ values[1], values[2])
    # An output of float32 could hold the sums, and then they would need no bands.
    types = ("float32",) * (len(expected) - 1) + ("float16" if name == "every axis" else "float32",)
    plan = anygemm.plan(a, b, epilogue=epilogue, args=(other,), out_dtype=types, engine=engine)
    assert has_bands(plan) or (engine, name) == ("cpu", "quarters")  # which is fused, with small records
    for found, known in zip(plan(a, b, args=(other,)), expected, strict=True):
        np.testing.assert_array_equal(backend.to_numpy(found), known)


@pytest.mark.parametrize("dtype", ["int8", "int64", "bool", "complex64", "float64"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_bands_of_every_kind_of_sum(small_bands, dtype, is_packed):
    a, b = whole_numbers(130, 7).astype(dtype), whole_numbers(7, 70).astype(dtype)
    a = a * (1 + 2j) if dtype == "complex64" else a
    z = a.astype(np.int64) @ b if dtype == "int8" else a @ b
    right = anygemm.pack(b) if is_packed else b
    plan = anygemm.plan(a, right, epilogue=lambda z: (ops.sum(z, axis=0), ops.sum(z)))
    assert has_bands(plan)
    for found, known in zip(plan(a, right), (z.sum(0), z.sum()), strict=True):
        np.testing.assert_array_equal(found, known)


@pytest.mark.parametrize("backend", [NUMPY, pytest.param(CUDA, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("ends", [[0, 50, 51, 120], [70, 20, 500, 3], [-5, -(2**63), 10, 10]], ids=str)
def test_bands_of_groups(small_bands, backend, ends):
    def epilogue(z):
        return ops.max(z - 99, axis=0), ops.sum(z, axis=1), z

    values = whole_numbers(131, 8), whole_numbers(4, 8, 72)
    a, b = (backend.array(x, "float32") for x in values)
    limits = np.clip(np.maximum.accumulate([0, *ends]), 0, 131)
    z = np.zeros((131, 72))
    for group, (begin, end) in enumerate(itertools.pairwise(limits)):
        z[begin:end] = values[0][begin:end] @ values[1][group]
    found = anygemm.grouped_matmul(a, b, backend.array(np.array(ends), "int64"), epilogue=epilogue)
    for mine, known in zip(found, ((z[: limits[-1]] - 99).max(0), z.sum(1), z), strict=True):
        np.testing.assert_array_equal(backend.to_numpy(mine), known)


def test_an_invariant_rows_sum_has_the_same_bits_in_bands(small_bands):
    random = np.random.default_rng(0)
    a, b = random.standard_normal((100, 40), "f"), random.standard_normal((40, 600), "f")
    keywords = {"epilogue": lambda z: ops.sum(z, axis=-1), "invariant": True}
    assert has_bands(anygemm.plan(a, b, **keywords))
    assert anygemm.matmul(a, b, **keywords)[70] == anygemm.matmul(a[70:71], b, **keywords)[0]


@pytest.mark.parametrize("axis", [-1, -2, None])
@pytest.mark.parametrize("groups", [0, 8])
def test_a_huge_product_is_reduced_in_little_workspace(axis, groups):
    size, results = 200_000, 200_000 * 12  # the running state is in proportion to the result

    def reduced(z):
        return ops.sum(z, axis=axis)

    problem = offline.problem(size, size, 64, epilogue=reduced, groups=groups)
    schedules = [
        offline.kernel(problem, engine) for engine in ("hopper", "cuda", *["cublaslt"] * (not groups))
    ]
    assert max(x.workspace_bytes for x in schedules) <= 64 * MIB + results
    assert Schedule(problem._replace(device=CPU), Choice()).workspace_bytes <= 16 * MIB + results
    a = as_strided(np.empty(1, np.float32), (size, 64), (256, 4))  # a plan reads nothing
    assert anygemm.plan(a, a.T, epilogue=reduced).workspace_bytes <= 16 * MIB + results


def view_of(slot, array):
    view = View(slot, dtypes.parse(array.dtype, "array"), array.shape, array.strides, 0, 4)
    return view.with_axes(view.axes)


@pytest.mark.parametrize("in_bands", [False, True])
@pytest.mark.parametrize("side", [0, 1])
def test_a_prologue_is_applied_to_its_factor(request, side, in_bands):
    """One factor is float32 times a scale for each batch and line, and rounded to int8."""
    if in_bands:
        request.getfixturevalue("small_bands")
    factors = [whole_numbers(90, 48).astype(np.int8), whole_numbers(48, 100).astype(np.int8)]
    factors[side] = factors[side].astype(np.float32)
    scales = whole_numbers(*[(2, 90, 1), (2, 1, 100)][side]).astype(np.float32) * 20.25
    out = np.zeros((2, 90, 100), np.int32)
    arrays = [*factors, scales, out]
    views = [view_of(slot, x) for slot, x in enumerate(arrays)]
    plain = [Factor(view.broadcast((2, *view.shape))) for view in views[:2]]
    builder = GraphBuilder()
    scaled = builder.apply("mul", *(builder.add(Node("operand", dtypes.FLOAT32, value=i)) for i in range(2)))
    view = plain[side].view
    plain[side] = Factor(view, None, (views[2].broadcast(view.shape),), builder.finish([scaled]), dtypes.INT8)
    graph, product = passthrough("acc", [dtypes.INT32]), Product(tuple(plain), dtypes.INT32)
    schedule = Schedule(Problem(CPU, out.shape, product, graph, (), (Output(views[3]),)), Choice())
    assert any(isinstance(step, bands.Loop) for step in schedule.steps) == in_bands
    workspace = np.empty(schedule.workspace_bytes + 256, np.uint8)
    for launch in schedule.load():
        launch([*(x.ctypes.data for x in arrays), workspace.ctypes.data + 255 & -256], (), 0)
    factors[side] = np.clip(np.rint(factors[side] * scales), -128, 127)
    np.testing.assert_array_equal(out, np.matmul(*factors, dtype=np.float64))
