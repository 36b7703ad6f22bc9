"""The plans of reductions for devices that are not here: their workspace, and that their kernels compile."""

import re

import numpy as np
import pytest
from conformance.test_reducers import topk, whole
from hopper.offline import H100
from triton_engine.offline import DEVICES

import anygemm
from anygemm import _engines, ops
from anygemm._api.epilogue import trace_of
from anygemm._api.matmul import forget_prepared_calls
from anygemm._api.request import USUAL, Request, translate
from anygemm._arrays import Layout
from anygemm._core import dtypes
from anygemm._core.graph import constant
from anygemm._core.problem import CPU, Output
from anygemm._core.protocols import Algorithm, Needs
from anygemm._core.view import dense_strides
from anygemm._engines import reference
from anygemm._planner.rewrites import bands, maps
from anygemm._planner.rewrites.counting import OnTheHost
from anygemm._planner.schedule import Schedule
from anygemm._planner.select import Choice
from anygemm._runtime.cuda import fields, nvrtc


def causal(z):
    row, column = ops.indices(z)
    return ops.logsumexp(ops.where(column <= row, ops.sin(z), -np.inf), -1)


# Each with the bytes for a row that are in proportion to its results.
REDUCTIONS = {
    "min": (lambda z: ops.min(z, -1), 16),
    "logsumexp": (lambda z: ops.logsumexp(z, -1), 16),
    "causal": (causal, 24),
    "picked": (lambda z: ops.sum(ops.where(ops.indices(z)[1] == 7, z, 0), -1), 24),
    "argmax": (lambda z: ops.argmax(z * z, -1), 24),
    "argmin of columns": (lambda z: ops.argmin(z, -2), 24),
    "topk": (lambda z: ops.topk(z, 100), 1608),
}


def schedule(device, m, n, dtype, epilogue, engine=None):
    dtype = dtypes.BY_NAME[dtype]
    a, b = (Layout(dtype, (size, 64), dense_strides((size, 64), dtype.size), 16, device) for size in (m, n))
    options = USUAL._replace(epilogue=trace_of(epilogue, 0))
    problem = translate(Request({"a": a, "b": b.transposed()}, (), options, False, 16)).problem
    return Schedule(problem, Choice(engine))


@pytest.mark.parametrize("device", [CPU, H100, DEVICES["sm_80"]], ids=["cpu", "H100", "A100"])
@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "float32", "float64"])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_workspace_does_not_grow_with_the_product(name, dtype, device):
    epilogue, row_bytes = REDUCTIONS[name]
    planned = schedule(device, 200_000, 200_000, dtype, epilogue)
    assert planned.workspace_bytes <= ((16 if device == CPU else 64) << 20) + 200_000 * row_bytes


@pytest.mark.parametrize("name", ["min", "picked"])
def test_hopper_fuses_min_and_indices(name):
    assert not schedule(H100, 4096, 4096, "bfloat16", REDUCTIONS[name][0], "hopper").unfused


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "float64"])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_kernels_compile_for_nvidia(name, dtype):
    pytest.importorskip("cuda.pathfinder")
    for step in schedule(
        H100, 64, 20_000, dtype, REDUCTIONS[name][0], "cuda" if dtype == "float64" else "hopper"
    ).steps:
        source, (_, size) = step.named_source, fields.layout(step.fields)
        is_new = re.search("ranking|counting", source.text)
        if is_new:
            source = source._replace(text=source.text + f"static_assert(sizeof(Parameters) == {size});")
        if is_new or dtype == "bfloat16":
            _, log = nvrtc.compile_with_log(source, H100.capability)
            assert "warning" not in log
            assert not is_new or re.findall(r"(\d+) bytes stack frame", log) == ["0"], log


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "float16") for name in REDUCTIONS), ("topk", "int8"), ("argmax", "float64")]
)
def test_kernels_compile_for_amd(name, dtype):
    pytest.importorskip("triton")
    from anygemm._engines.triton import compiler

    for step in schedule(DEVICES["gfx942"], 64, 300, dtype, REDUCTIONS[name][0]).steps:
        if "product" not in step.description:
            assert "s_endpgm" in compiler.compiled(step.source, step.target).asm["amdgcn"]


def test_an_engine_that_fuses_rankings_hands_over_candidates(monkeypatch):
    """This one offers every column, and then three empty places that hold the best of values."""

    def build(problem, algorithm, planner, build=reference.build):
        if not problem.product:
            return build(problem, algorithm, planner)
        (output,), (m, n) = problem.outputs, problem.shape
        values, positions = (
            planner.scratch(dtype, (m, 1, n + 3)) for dtype in (dtypes.FLOAT32, dtypes.INT32)
        )
        for view, mark in ((values, np.inf), (positions, -1)):
            planner.solve(maps.fill(CPU, view, constant(mark, view.dtype)))
        real_values, real_positions = (view.at(1, 0).sliced(-1, 0, n) for view in (values, positions))
        build(problem._replace(outputs=(Output(real_values),)), algorithm, planner)
        for row in range(m):
            planner.emit(OnTheHost(real_positions.at(0, row)))
        return planner.merge_candidates(problem, output, values, positions)

    def algorithms(problem):
        return [Algorithm("reference:numpy", 1, needs=Needs(partial_bytes=problem.n * bool(problem.product)))]

    a, b = whole(20, 8), whole(8, 300)
    monkeypatch.setattr(reference, "FUSES", reference.FUSES._replace(reducers=("topk",)))
    monkeypatch.setattr(reference, "build", build)
    monkeypatch.setattr(reference, "merging_step", _engines.load("cpu").merging_step)
    monkeypatch.setattr(reference, "algorithms", algorithms)
    monkeypatch.setattr(bands, "_CPU_BYTES", 100)
    plan = anygemm.plan(a, b, epilogue=lambda z: ops.topk(z, 7), engine="reference")
    assert "bands" in plan.explain() and "epilogue: fused" in plan.explain()
    np.testing.assert_array_equal(plan(a, b), topk(a @ b, 7))
    forget_prepared_calls()


def test_tuning_leaves_rankings_and_indices_right():
    a, b = whole(40, 16), whole(16, 200)
    plan = anygemm.plan(a, b, epilogue=lambda z: ops.topk(z - ops.indices(z)[1], 128), tune=True)
    np.testing.assert_array_equal(plan(a, b), topk(a @ b - np.arange(200), 128))
