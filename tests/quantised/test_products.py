"""A product with quantised weights is the product with their values, on every engine and in every form."""

import itertools
import operator

import numpy as np
import pytest
from conformance.backends import CUDA, NUMPY
from conformance.scenario import COLUMNS
from hopper.offline import H100
from load.support import every_engine

import anygemm
from anygemm import linear, matmul, ops
from anygemm._api.matmul import forget_prepared_calls
from anygemm._engines.cpu import isa
from anygemm._planner.rewrites import bands
from anygemm._planner.schedule import Schedule
from anygemm._planner.select import Choice
from anygemm._runtime import llvm
from anygemm._runtime.cuda import nvrtc

from .support import KINDS, assert_within, check, draw, error_bound, problem_of, quantised

every_device = pytest.mark.parametrize("backend", [NUMPY, pytest.param(CUDA, marks=pytest.mark.gpu)])
every_kind = pytest.mark.parametrize("kind", KINDS)


@every_device
@every_kind
def test_the_identity_gives_the_weights(backend, kind):
    b, values = quantised(backend, kind, 300, 37)
    np.testing.assert_array_equal(b.unpack(), values)
    found = backend.to_numpy(matmul(backend.array(np.eye(len(values)), "float32"), b))
    assert_within(
        found, values, 2.0**-22 * abs(values).max()
    )  # a GPU fuses the multiplication and the addition


@every_device
@every_kind
@pytest.mark.parametrize(("m", "dtype"), [(1, "bfloat16"), (7, "float32"), (70, "float16")])
def test_rows_few_and_many(backend, kind, m, dtype):
    check(backend, kind, m, 45, 333, dtype)


@every_engine
@pytest.mark.parametrize("kind", ["table", "ordered"])
def test_every_engine(backend, engine, kind):
    assert check(backend, kind, 100, 72, 256, "bfloat16", engine=engine).engine == engine


@every_kind
def test_the_reference_engine_and_float64(kind):
    check(NUMPY, kind, 3, 5, 40, "float64")
    check(NUMPY, kind, 3, 5, 40, engine="reference")


@pytest.mark.parametrize("name", ["avx512", "neon"])
def test_the_kernel_compiles_for_other_processors(monkeypatch, name):
    (row,) = (row for row in isa.TABLE if row.name == name)
    monkeypatch.setattr(isa, "host", lambda: row)
    (step,) = Schedule(problem_of("table" if name == "avx512" else "super", 2, 64, 256), Choice()).steps
    assert {"avx512": "vperm", "neon": "fmla"}[name] in llvm.assembly(step.spec.write(), row.machine)


@pytest.mark.parametrize("kind", ["super", "table", "ordered"])
@pytest.mark.parametrize(("m", "capability"), [(100, (7, 5)), (20, (8, 0)), (1, (9, 0))])
def test_a_gpu_decodes_with_kernels_that_compile(kind, m, capability):
    problem = problem_of(kind, m, 64, 256, "bfloat16", device=H100._replace(capability=capability))
    schedule = Schedule(problem, Choice("cuda"))
    assert (schedule.selection.algorithm.name == "cuda:quantised") == (m <= 32)
    assert ("gather" in schedule.steps[0].description) == (kind == "ordered")
    assert all(nvrtc.compile(step.named_source, capability) for step in schedule.steps)


@pytest.mark.gpu
@every_kind
@pytest.mark.parametrize(("m", "n", "k", "dtype"), [(3, 37, 2320, "float16"), (27, 130, 80, "bfloat16")])
def test_a_gpu_decodes_few_rows_in_registers(kind, m, n, k, dtype):
    plan = check(CUDA, kind, m, n, k, dtype, engine="cuda")
    assert (plan.algorithm == "cuda:quantised") == (kind != "odd blocks")


@pytest.mark.gpu
def test_a_gpu_decodes_in_registers_with_a_gate_a_batch_and_a_strided_input():
    b, values = quantised(CUDA, "zeros", 1280, 80, (2,))
    a, known = draw(CUDA, "bfloat16", 2, 11, 1281)
    a, known = a[..., 1:], known[..., 1:]
    plan = anygemm.plan(
        a, b, epilogue=lambda z: operator.sub(*ops.split(z)), out_dtype="float32", engine="cuda"
    )
    assert plan.algorithm == "cuda:quantised"
    expected, bounds = (np.split(x, 2, -1) for x in (known @ values, error_bound(known, values, "bfloat16")))
    assert_within(CUDA.to_numpy(plan(a, b)), np.subtract(*expected), sum(bounds))


@pytest.mark.parametrize("kind", ["symmetric", "ordered", "by row", "float8"])
def test_every_small_size(kind):
    for m, n, k in itertools.product([0, 1, 5], [0, 1, 3], [0, 1, 17, 64, 65]):
        check(NUMPY, kind, m, n, k)


@every_device
@pytest.mark.parametrize("m", [3, 80])
@pytest.mark.parametrize("kind", ["zeros", "ordered"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_gate_with_a_bias_and_a_reduction(backend, kind, m, interleaved):
    def gated(z):
        gate, up = ops.split(z, interleaved=interleaved)
        return ops.relu(gate) + up, ops.sum(z, axis=-1)

    b, values = quantised(backend, kind, 200, 48)
    (a, known), (bias, addends) = draw(backend, "float32", 2, m, 200), draw(backend, "float32", 48)
    z, bound = known @ values + addends, error_bound(known, values, "float32")
    halves = (lambda x: (x[..., ::2], x[..., 1::2])) if interleaved else lambda x: np.split(x, 2, -1)
    found, totals = map(backend.to_numpy, linear(a, b, bias, epilogue=gated))
    assert_within(found, np.maximum(halves(z)[0], 0) + halves(z)[1], sum(halves(bound)))
    assert_within(totals, z.sum(-1), bound.sum(-1))


@every_device
@pytest.mark.parametrize("kind", ["super", "ordered"])
def test_batches_vectors_strides_and_summed_axes(backend, kind):
    b, values = quantised(backend, kind, 256, 9, (3,))
    for shape in [(256,), (2, 256), (3, 2, 256), (2, 1, 70, 256)]:
        a, known = draw(backend, "float32", *shape)
        expected, bound = known @ values, error_bound(known, values, "float32")
        assert_within(backend.to_numpy(matmul(a, b)), expected, bound)
        assert_within(backend.to_numpy(matmul(a, b, sum_batch=0)), expected.sum(0), bound.sum(0))
    by_columns = backend.array(known[0, 0, :5], "float32", COLUMNS)
    assert_within(backend.to_numpy(matmul(by_columns, b)), expected[0, :, :5], bound[0, :, :5])


@every_device
@pytest.mark.parametrize("kind", ["table", "ordered"])
@pytest.mark.parametrize("ends", [[2, 2, 80, 85], [40, 500], [-3, 9, 4, *range(10, 87, 2)]], ids=len)
def test_experts(backend, kind, ends):
    b, values = quantised(backend, kind, 96, 40, (len(ends),))
    a, known = draw(backend, "bfloat16", 90, 96)
    limits = np.maximum.accumulate([0, *ends]).clip(0, 90)
    expected, bound = np.zeros((90, 40)), np.zeros((90, 40))
    for matrix, (begin, end) in zip(values, itertools.pairwise(limits), strict=True):
        expected[begin:end] = known[begin:end] @ matrix
        bound[begin:end] = error_bound(known[begin:end], matrix, "bfloat16")
    found = anygemm.grouped_matmul(a, b, backend.array(np.array(ends), "int32"))
    assert_within(backend.to_numpy(found), expected, bound)


@pytest.mark.parametrize("kind", ["zeros", "ordered"])
def test_groups_of_k(kind):
    (b, values), (a, known) = quantised(NUMPY, kind, 200, 9), draw(NUMPY, "float32", 3, 200)
    expected = np.stack([known[:, :50] @ values[:50], known[:, 50:] @ values[50:]])
    assert_within(anygemm.grouped_matmul(a, b, [50, 200]), expected, error_bound(known, values, "float32"))


@every_device
@pytest.mark.parametrize("kind", ["super", "ordered", "odd blocks"])
def test_weights_are_decoded_a_band_at_a_time(monkeypatch, backend, kind):
    monkeypatch.setattr(bands, "_CPU_BYTES", 40_000)
    monkeypatch.setattr(bands, "_GPU_BYTES", 40_000)
    dtype = "float64" if backend is NUMPY else "float32"  # which no kernel multiplies by codes
    assert "bands" in check(backend, kind, 70, 150, 256, dtype).explain()
    forget_prepared_calls()


def test_workspace_does_not_grow_with_the_weights():
    problem = problem_of("symmetric", 100, 8192, 4096)
    assert Schedule(problem, Choice()).workspace_bytes <= 16 << 20
    problem = problem_of("symmetric", 100, 8192, 4096, device=H100)
    assert Schedule(problem, Choice()).workspace_bytes <= 64 << 20


@every_device
def test_a_row_keeps_its_bits_when_invariant(backend):
    b, (a, _) = quantised(backend, "zeros", 256, 40)[0], draw(backend, "bfloat16", 100, 256)
    few, many = (backend.to_numpy(matmul(x, b, invariant=True)) for x in (a[:2], a))
    assert few.tobytes() == many[:2].tobytes()


@pytest.mark.parametrize("m", [3, 70])
def test_nan_reaches_its_own_row_alone(m):
    b, (a, _) = quantised(NUMPY, "symmetric", 70, 9)[0], draw(NUMPY, "float32", m, 70)
    a[1, -1] = np.nan
    assert (np.isnan(matmul(a, b)) == (np.arange(m) == 1)[:, None]).all()


def test_threads_and_new_sizes_give_the_same_bits():
    b, (a, _) = quantised(NUMPY, "zeros", 2048, 1500)[0], draw(NUMPY, "float32", 12, 2048)
    before, results = anygemm.get_num_threads(), []
    for threads in (1, 3):
        anygemm.set_num_threads(threads)
        results.append([matmul(a[:m], b).tobytes() for m in (12, 9, 11, 1)])
    anygemm.set_num_threads(before)
    assert results[0] == results[1]


def test_tuning_has_nothing_to_race():
    assert check(NUMPY, "zeros", 2, 8, 256, tune=True).algorithms == ("cpu:quantised",)


@pytest.mark.parametrize("dtype", ["int8", "int32", "complex64", "float8_e4m3fn"])
def test_a_must_be_a_wide_real_float(dtype):
    with pytest.raises(TypeError, match=f"beside a quantised b, .* not {dtype}"):
        matmul(
            NUMPY.array(np.ones((2, 32)), dtype), quantised(NUMPY, "symmetric", 32, 4)[0], out_dtype="float32"
        )
