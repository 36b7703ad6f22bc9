"""A product with quantised weights is the product with their values, in every form of call."""

import itertools

import numpy as np
import pytest
from conformance.backends import NUMPY
from conformance.scenario import COLUMNS

import anygemm
from anygemm import linear, matmul, ops
from anygemm._engines.cpu import isa
from anygemm._planner.rewrites import bands
from anygemm._planner.schedule import Schedule
from anygemm._planner.select import Choice
from anygemm._runtime import llvm

from .support import KINDS, assert_within, check, draw, error_bound, problem_of, quantised

every_kind = pytest.mark.parametrize("kind", KINDS)


@every_kind
def test_the_identity_gives_the_weights(kind):
    b, values = quantised(kind, 300, 37)
    np.testing.assert_array_equal(b.unpack(), values)
    found = matmul(NUMPY.array(np.eye(len(values)), "float32"), b)
    np.testing.assert_array_equal(found, values)


@every_kind
@pytest.mark.parametrize(("m", "dtype"), [(1, "bfloat16"), (7, "float32"), (70, "float16")])
def test_rows_few_and_many(kind, m, dtype):
    check(kind, m, 45, 333, dtype)


@every_kind
def test_the_reference_engine_and_float64(kind):
    check(kind, 3, 5, 40, "float64")
    check(kind, 3, 5, 40, engine="reference")


@pytest.mark.parametrize("name", ["avx512", "neon"])
def test_the_kernel_compiles_for_other_processors(monkeypatch, name):
    (row,) = (row for row in isa.TABLE if row.name == name)
    monkeypatch.setattr(isa, "host", lambda: row)
    (step,) = Schedule(problem_of("table" if name == "avx512" else "super", 2, 64, 256), Choice()).steps
    assert {"avx512": "vperm", "neon": "fmla"}[name] in llvm.assembly(step.spec.write(), row.machine)


@pytest.mark.parametrize("kind", ["symmetric", "ordered", "by row", "float8"])
def test_every_small_size(kind):
    for m, n, k in itertools.product([0, 1, 5], [0, 1, 3], [0, 1, 17, 64, 65]):
        check(kind, m, n, k)


@pytest.mark.parametrize("m", [3, 80])
@pytest.mark.parametrize("kind", ["zeros", "ordered"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_gate_with_a_bias_and_a_reduction(kind, m, interleaved):
    def gated(z):
        gate, up = ops.split(z, interleaved=interleaved)
        return ops.relu(gate) + up, ops.sum(z, axis=-1)

    b, values = quantised(kind, 200, 48)
    (a, known), (bias, addends) = draw("float32", 2, m, 200), draw("float32", 48)
    z, bound = known @ values + addends, error_bound(known, values, "float32")
    halves = (lambda x: (x[..., ::2], x[..., 1::2])) if interleaved else lambda x: np.split(x, 2, -1)
    found, totals = linear(a, b, bias, epilogue=gated)
    assert_within(found, np.maximum(halves(z)[0], 0) + halves(z)[1], sum(halves(bound)))
    assert_within(totals, z.sum(-1), bound.sum(-1))


@pytest.mark.parametrize("kind", ["super", "ordered"])
def test_batches_vectors_strides_and_summed_axes(kind):
    b, values = quantised(kind, 256, 9, (3,))
    for shape in [(256,), (2, 256), (3, 2, 256), (2, 1, 70, 256)]:
        a, known = draw("float32", *shape)
        expected, bound = known @ values, error_bound(known, values, "float32")
        assert_within(matmul(a, b), expected, bound)
        assert_within(matmul(a, b, sum_batch=0), expected.sum(0), bound.sum(0))
    by_columns = NUMPY.array(known[0, 0, :5], "float32", COLUMNS)
    assert_within(matmul(by_columns, b), expected[0, :, :5], bound[0, :, :5])


@pytest.mark.parametrize("kind", ["table", "ordered"])
@pytest.mark.parametrize("ends", [[2, 2, 80, 85], [40, 500], [-3, 9, 4, *range(10, 87, 2)]], ids=len)
def test_experts(kind, ends):
    b, values = quantised(kind, 96, 40, (len(ends),))
    a, known = draw("bfloat16", 90, 96)
    limits = np.maximum.accumulate([0, *ends]).clip(0, 90)
    expected, bound = np.zeros((90, 40)), np.zeros((90, 40))
    for matrix, (begin, end) in zip(values, itertools.pairwise(limits), strict=True):
        expected[begin:end] = known[begin:end] @ matrix
        bound[begin:end] = error_bound(known[begin:end], matrix, "bfloat16")
    found = anygemm.grouped_matmul(a, b, NUMPY.array(np.array(ends), "int32"))
    assert_within(found, expected, bound)


@pytest.mark.parametrize("kind", ["zeros", "ordered"])
def test_groups_of_k(kind):
    (b, values), (a, known) = quantised(kind, 200, 9), draw("float32", 3, 200)
    expected = np.stack([known[:, :50] @ values[:50], known[:, 50:] @ values[50:]])
    assert_within(anygemm.grouped_matmul(a, b, [50, 200]), expected, error_bound(known, values, "float32"))


@pytest.mark.parametrize("kind", ["super", "ordered", "odd blocks"])
def test_weights_are_decoded_a_band_at_a_time(monkeypatch, kind):
    monkeypatch.setattr(bands, "_CPU_BYTES", 40_000)
    assert "bands" in check(kind, 70, 150, 256).explain()


def test_workspace_does_not_grow_with_the_weights():
    problem = problem_of("symmetric", 100, 8192, 4096)
    assert Schedule(problem, Choice()).workspace_bytes <= 16 << 20


def test_a_row_keeps_its_bits_when_invariant():
    b, (a, _) = quantised("zeros", 256, 40)[0], draw("bfloat16", 100, 256)
    few, many = (matmul(x, b, invariant=True) for x in (a[:2], a))
    assert few.tobytes() == many[:2].tobytes()


@pytest.mark.parametrize("m", [3, 70])
def test_nan_reaches_its_own_row_alone(m):
    b, (a, _) = quantised("symmetric", 70, 9)[0], draw("float32", m, 70)
    a[1, -1] = np.nan
    assert (np.isnan(matmul(a, b)) == (np.arange(m) == 1)[:, None]).all()


def test_threads_and_new_sizes_give_the_same_bits():
    b, (a, _) = quantised("zeros", 2048, 1500)[0], draw("float32", 12, 2048)
    before, results = anygemm.get_num_threads(), []
    for threads in (1, 3):
        anygemm.set_num_threads(threads)
        results.append([matmul(a[:m], b).tobytes() for m in (12, 9, 11, 1)])
    anygemm.set_num_threads(before)
    assert results[0] == results[1]


def test_tuning_has_nothing_to_race():
    assert check("zeros", 2, 8, 256, tune=True).algorithms == ("cpu:quantised",)


@pytest.mark.parametrize("dtype", ["int8", "int32", "complex64", "float8_e4m3fn"])
def test_a_must_be_a_wide_real_float(dtype):
    with pytest.raises(TypeError, match=f"beside a quantised b, .* not {dtype}"):
        matmul(NUMPY.array(np.ones((2, 32)), dtype), quantised("symmetric", 32, 4)[0], out_dtype="float32")
