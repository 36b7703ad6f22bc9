"""What a Plan and a Packed promise."""

import copy
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import anygemm
from anygemm import _engines, ops
from anygemm._core.protocols import Algorithm, Fuses

from .backends import every_backend, every_device
from .harness import every_algorithm
from .scenario import COLUMNS, Layout
from .test_shapes import main_dtype, whole_numbers

A, B, BIAS = whole_numbers(136, 64), whole_numbers(64, 72, seed=1), whole_numbers(72)


@every_device
def test_a_plan_takes_other_rows_batches_strides_and_alignments(backend):
    dtype = main_dtype(backend)
    b = backend.array(B, dtype, COLUMNS)
    calls = [
        ((1, 64), Layout()),
        ((300, 64), Layout(offset=1)),
        ((2, 3, 9, 64), Layout(pad=3)),
        ((0, 64), Layout()),
    ]
    for plan in every_algorithm(backend.array(A, dtype), b, most=4):
        for shape, layout in calls:
            a = whole_numbers(*shape)
            result = backend.to_numpy(plan(backend.array(a, dtype, layout), b))
            np.testing.assert_array_equal(result.astype(np.float32), a @ B, f"{plan.algorithm} {shape}")


def test_omitted_numbers_keep_their_planned_values():
    plan = anygemm.plan(A, B, alpha=2.0, bias=BIAS, epilogue=lambda z, x: z + x, args=(5.0,))
    np.testing.assert_array_equal(plan(A, B, bias=BIAS), 2 * A @ B + BIAS + 5)
    np.testing.assert_array_equal(plan(A, B, bias=BIAS, alpha=3.0, args=(1.0,)), 3 * A @ B + BIAS + 1)
    np.testing.assert_array_equal(plan(A, B, bias=BIAS), 2 * A @ B + BIAS + 5)


def test_a_plan_made_with_a_beta_of_zero_reads_c_for_another():
    c = whole_numbers(136, 72)
    plan = anygemm.plan(A, B, c=c, beta=0.0)
    np.testing.assert_array_equal(plan(A, B, c=c, beta=2.0), A @ B + 2 * c)
    np.testing.assert_array_equal(plan(A, B, c=c * np.nan), A @ B)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bias": None}, "bias"),
        ({"c": A @ B}, "c is"),
        ({"a": A.astype(np.float64)}, "float64.*float32"),
        ({"bias": BIAS.astype(np.float16)}, "bias.*float16"),
        ({"b": B[:, :8], "bias": BIAS[:8]}, "N is 8.*72"),
        ({"a": A[:, :8], "b": B[:8]}, "K is 8.*64"),
        ({"args": (BIAS,)}, "args"),
        ({"out": np.empty((136, 72))}, "out is float64.*float32"),
    ],
)
def test_a_plan_refuses_another_problem(changes, message):
    plan = anygemm.plan(A, B, bias=BIAS)
    keywords = {"a": A, "b": B, "bias": BIAS} | changes
    with pytest.raises(ValueError, match=message):
        plan(keywords.pop("a"), keywords.pop("b"), **keywords)


def test_a_new_number_cannot_change_the_type_of_a_plans_result():
    a, b = A.astype(np.int8), B.astype(np.int8)
    exact, scaled = anygemm.plan(a, b, alpha=2), anygemm.plan(a, b, alpha=0.5)
    bare, logical = anygemm.plan(a, b), anygemm.plan(a > 0, b > 0)
    for plan, name in ((exact, "alpha"), (bare, "alpha"), (bare, "bias")):
        with pytest.raises(ValueError, match=f"{name} has the type float"):
            plan(a, b, **{name: 0.5})
    with pytest.raises(ValueError, match="alpha has the type int"):
        logical(a > 0, b > 0, alpha=2)
    np.testing.assert_array_equal(exact(a, b, alpha=3), (3 * A @ B).astype(np.int32), strict=True)
    np.testing.assert_array_equal(scaled(a, b, alpha=2**40), 2**40 * A @ B, strict=True)
    np.testing.assert_array_equal(anygemm.plan(A, B, alpha=2)(A, B, alpha=0.5), 0.5 * A @ B, strict=True)


def test_nor_can_a_new_argument_that_never_meets_the_sums():
    flagged = anygemm.plan(A, B, epilogue=lambda z, s: (z > 1) * s, args=(True,))
    with pytest.raises(ValueError, match=r"args\[0\] has the type float"):
        flagged(A, B, args=(2.5,))
    indices = np.arange(B.shape[1])
    indexed = anygemm.plan(A, B, epilogue=lambda z, i, s: (z, i * s), args=(indices, 2))
    with pytest.raises(ValueError, match=r"args\[1\] has the type float"):
        indexed(A, B, args=(indices, 2.5))
    scaled = anygemm.plan(A, B, epilogue=lambda z, s: z * s, args=(2,))
    np.testing.assert_array_equal(scaled(A, B, args=(2.5,)), 2.5 * A @ B, strict=True)


@pytest.mark.parametrize("rows", [0, 5])
def test_a_plan_takes_the_names_that_it_reports_and_no_others(rows):
    plan = anygemm.plan(A[:rows], B)
    named = anygemm.plan(A[:rows], B, engine=plan.engine, algorithm=plan.algorithm)
    assert named.algorithm == plan.algorithm
    np.testing.assert_array_equal(named(A, B), A @ B)
    for choice in ({"engine": "nonsense"}, {"engine": ""}, {"algorithm": "nonsense:fast"}):
        with pytest.raises(ValueError, match="names no engine"):
            anygemm.plan(A[:rows], B, **choice)
    with pytest.raises(TypeError, match="tune must be True or False"):
        anygemm.plan(A[:rows], B, tune="no")


def test_a_plan_can_be_copied_with_its_owner_but_not_pickled():
    plan = anygemm.plan(A, B)
    for _ in range(3):  # the later calls take a shortcut
        np.testing.assert_array_equal(copy.deepcopy([plan])[0](A, B), A @ B)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(plan)


def test_planning_writes_nothing_and_keeps_no_array():
    arrays = [A.copy(), B.copy(), np.zeros((136, 72), np.float32)]
    plan = anygemm.plan(arrays[0], arrays[1], c=arrays[2], out=arrays[2])
    assert not arrays[2].any()
    plan(arrays[0], arrays[1], c=arrays[2], out=arrays[2])
    references = list(map(weakref.ref, arrays))
    del arrays
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@every_device
def test_threads_share_a_plan(backend):
    dtype = main_dtype(backend)
    b = backend.array(B, dtype, COLUMNS)
    plan = anygemm.plan(backend.array(A, dtype), b)

    def work(seed):
        values = whole_numbers(130 + seed % 3, 64, seed=seed)
        a = backend.array(values, dtype)
        results = [plan(a, b) for _ in range(20)]
        return all(
            np.array_equal(backend.to_numpy(result).astype(np.float32), values @ B) for result in results
        )

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(16)))


@every_device
def test_a_plan_describes_itself(backend):
    a, b, bias = (backend.array(values, main_dtype(backend)) for values in (A, B, BIAS))
    plan = anygemm.plan(a, b, bias=bias, epilogue=ops.relu)
    assert plan.algorithm == plan.algorithms[0] and plan.algorithm.startswith(f"{plan.engine}:")
    assert len(set(plan.algorithms)) == len(plan.algorithms)
    assert not any(name.startswith("reference") for name in plan.algorithms)
    text = plan.explain()
    for part in (
        plan.algorithm,
        "epilogue:",
        "copies:",
        f"{'cpu' if backend.is_gpu else 'hopper'} declined: ",
    ):
        assert part in text
    named = anygemm.plan(a, b, bias=bias, epilogue=ops.relu, engine=plan.engine)
    assert named.algorithms == tuple(name for name in plan.algorithms if name.startswith(f"{plan.engine}:"))


@every_backend
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_a_packed_matrix_is_a_snapshot_that_pickles(backend, dtype):
    a, b = backend.array(A, dtype), backend.array(B, dtype)
    packed = anygemm.pack(b)
    if backend.takes_out:
        anygemm.matmul(backend.array(B[:, :1] * 0, dtype), backend.array(B[:1], dtype), out=b)
    for matrix in (packed, pickle.loads(pickle.dumps(packed))):
        np.testing.assert_array_equal(backend.to_numpy(anygemm.matmul(a, matrix)).astype(np.float32), A @ B)


@every_backend
@pytest.mark.parametrize("column", [0, 1])
def test_one_column_of_a_packed_matrix_stretched_to_its_width(backend, column):
    def stretched(z):
        return ops.split(ops.join(ops.split(z)[column], z))[0]

    a, b = backend.array(A, "float32"), anygemm.pack(backend.array(B[:, :2], "float32"))
    result = backend.to_numpy(anygemm.matmul(a, b, epilogue=stretched))
    np.testing.assert_array_equal(result, (A @ B)[:, [column, column]])


def test_a_packed_matrix_from_a_later_version_is_refused():
    packed = anygemm.pack(B)
    with pytest.raises(ValueError, match="newer"):
        packed.__setstate__(packed.__getstate__() | {"version": 1000})


def test_pack_takes_matrices_and_stands_only_for_b():
    with pytest.raises(ValueError, match=r"\(2, 2, 3, 4\)"):
        anygemm.pack(np.ones((2, 2, 3, 4)))
    anygemm.matmul(A, B)  # so that the next calls come as far as looking for a call like them
    with pytest.raises(TypeError, match="only b"):
        anygemm.matmul(anygemm.pack(A), B)
    with pytest.raises(TypeError, match="only b"):
        anygemm.matmul(A, B, c=anygemm.pack(A @ B))
    with pytest.raises(ValueError, match="inner sizes"):
        anygemm.matmul(A[:, :8], anygemm.pack(B))


def test_the_next_engine_runs_when_the_first_cannot_load(monkeypatch):
    def refuse():
        raise anygemm.UnsupportedError("the library has no algorithm")

    fickle = SimpleNamespace(
        FUSES=Fuses(),
        algorithms=lambda problem: [Algorithm("fickle:0", 0.0)],
        build=lambda problem, algorithm, schedule: schedule.emit(SimpleNamespace(load=refuse)),
    )
    monkeypatch.setitem(_engines.DEVICE_KINDS, "fickle", "cpu")
    monkeypatch.setitem(sys.modules, "anygemm._engines.fickle", fickle)
    plan = anygemm.plan(A, B)
    np.testing.assert_array_equal(plan(A, B), A @ B)
    assert "fickle declined: the library has no algorithm" in plan.explain()
    for choice in ({"engine": "fickle"}, {"algorithm": "fickle:0"}):
        with pytest.raises(anygemm.UnsupportedError, match="no algorithm"):
            anygemm.plan(A, B, **choice)
