"""One plan serves a range of M: right for each, with the same bits in any order, and planned once."""

import bisect

import numpy as np
import pytest
from conformance.backends import CUDA, NUMPY

import anygemm
from anygemm import ops
from anygemm._api import dispatch
from anygemm._api.matmul import default_dispatcher, forget_prepared_calls
from anygemm._engines.cublaslt import step as cublaslt_step
from anygemm._engines.cublaslt.step import rows_to_ask_about
from anygemm._planner import ranges, schedule

BACKENDS = [NUMPY, pytest.param(CUDA, marks=pytest.mark.gpu)]


@pytest.fixture
def plans(monkeypatch):
    """The M of each problem that is planned."""

    def noting(problem, choice, select=schedule.select):
        planned.append(problem.m)
        return select(problem, choice)

    planned = []
    monkeypatch.setattr(schedule, "select", noting)
    forget_prepared_calls()
    return planned


def whole_numbers(*shape):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float64)


@anygemm.epilogue
def two_results(z, other, by_row):
    return ops.relu(z) * by_row + other, z


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize("layout", ["nn", "nt"])
@pytest.mark.parametrize(
    ("a_type", "b_type", "n", "k"),
    [
        *(("bfloat16", "bfloat16", *size) for size in ((264, 136), (1024, 2048), (8, 8), (3, 520))),
        ("bfloat16", "int8", 256, 512),
        ("float32", "float32", 72, 40),
        ("int8", "int8", 80, 64),
    ],
)
def test_every_m_is_right_and_writes_only_its_rows(backend, layout, a_type, b_type, n, k):
    values = whole_numbers(300, k), whole_numbers(k, n), whole_numbers(300, n), whole_numbers(300, 1)
    a, other, by_row = (backend.array(values[i], x) for i, x in ((0, a_type), (2, "float32"), (3, "float32")))
    b = backend.array(values[1], b_type) if layout == "nn" else backend.array(values[1].T.copy(), b_type).T
    z = values[0] @ values[1]
    for m in (*range(2, 50), 65, 97, 127, 129, 130, 191, 193, 257, 299):
        plain = anygemm.matmul(a[:m], b, out_dtype="float32")
        np.testing.assert_array_equal(backend.to_numpy(plain), z[:m], err_msg=str(m))
        out = backend.array(np.full((300, n), 7.0), "float32")
        args, types = (other[:m], by_row[:m]), ("float32",) * 2
        _, second = anygemm.matmul(
            a[:m], b, epilogue=two_results, args=args, out=(out[:m], None), out_dtype=types
        )
        expected = np.maximum(z, 0) * values[3] + values[2]
        expected[m:] = 7
        np.testing.assert_array_equal(backend.to_numpy(out), expected, err_msg=str(m))
        np.testing.assert_array_equal(backend.to_numpy(second), z[:m], err_msg=str(m))


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_bits_do_not_depend_on_the_order_or_the_way_of_calling(backend):
    random, dtype = np.random.default_rng(0), "bfloat16" if backend.is_gpu else "float32"
    a, b = (backend.array(random.standard_normal(shape), dtype) for shape in ((200, 3000), (3000, 136)))
    sizes, found = [5, 17, 20, 24, 33, 130, 150, 192], []
    for order in (sizes, sizes[::-1]):
        forget_prepared_calls()
        found.append({m: backend.to_numpy(anygemm.matmul(a[:m], b, out_dtype="float32")) for m in order})
    for m in sizes:
        planned = anygemm.plan(a[:m], b, out_dtype="float32")(a[:m], b)
        assert found[0][m].tobytes() == found[1][m].tobytes() == backend.to_numpy(planned).tobytes()


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_a_range_is_planned_once_for_any_leading_axes(backend, plans):
    dtype = "bfloat16" if backend.is_gpu else "float32"
    values = whole_numbers(192, 64), whole_numbers(64, 128), whole_numbers(128)
    a, b, bias = (backend.array(x, dtype) for x in values)
    for batch, length in ((1, 130), (2, 70), (3, 64), (131, 1), (10, 19)):
        rows = batch * length
        found = anygemm.matmul(a[:rows].reshape(batch, length, 64), b, bias=bias, epilogue=ops.relu)
        expected = np.maximum(values[0][:rows] @ values[1] + values[2], 0).reshape(batch, length, 128)
        np.testing.assert_array_equal(backend.to_numpy(found), expected)
    assert plans == [192]


def test_what_only_looks_like_a_sibling_is_not_taken_for_one():
    a, b = whole_numbers(4, 50, 8), whole_numbers(8, 8)
    for batch, length in ((3, 44), (4, 35), (4, 36)):
        x = a[:batch, :length]  # whose batch does not follow on from its rows
        for c in (whole_numbers(batch, length, 8), whole_numbers(length, 8), whole_numbers(batch, 1, 8)):
            for left in (x.copy(), x):
                np.testing.assert_array_equal(anygemm.matmul(left, b, c=c), x @ b + c)
    with pytest.raises(ValueError, match="does not broadcast"):
        anygemm.matmul(a[:4, :35].copy(), b, c=whole_numbers(35, 4, 8))
    with pytest.raises(ValueError, match="out has shape"):
        for out_shape in ((4, 36, 8), (36, 4, 8)):
            anygemm.matmul(a[:4, :36].copy(), b, out=np.empty(out_shape))


@pytest.mark.parametrize("batch", [1, 2])
def test_a_summed_batch_axis_is_not_counted_among_the_rows(batch):
    forget_prepared_calls()
    for m in (130, 140):
        # With its rows all one, b can be repeated along K, so that the summed axis merges away.
        a, b = whole_numbers(m, batch, 8).swapaxes(0, 1), np.broadcast_to(whole_numbers(8), (8, 8))
        np.testing.assert_array_equal(anygemm.matmul(a, b, sum_batch=0), (a @ b).sum(0), strict=True)


def test_a_tensor_that_cannot_be_read_has_no_siblings():
    torch = pytest.importorskip("torch")
    a, b = (torch.from_numpy(whole_numbers(*shape)) for shape in ((3, 5, 8), (8, 8)))
    assert torch.equal(anygemm.matmul(a[0], b), a[0] @ b)
    assert torch.equal(torch.func.vmap(lambda x: anygemm.matmul(x, b))(a), a @ b)
    with pytest.raises(TypeError, match="sparse_coo"):
        anygemm.matmul(b.to_sparse(), b)


def test_an_out_that_overlaps_is_noticed_at_each_m():
    b = whole_numbers(8, 8)
    for m in (130, 190, 140):
        memory = whole_numbers(400, 8)
        expected = memory[:m] @ b
        np.testing.assert_array_equal(anygemm.matmul(memory[:m], b, out=memory[135 : 135 + m]), expected)


def test_groups_of_new_sizes_are_not_planned(plans):
    a, b = whole_numbers(400, 16), whole_numbers(2, 16, 24)
    for first, second in ((130, 191), (150, 170), (129, 133)):
        del plans[:]
        found = anygemm.grouped_matmul(a, b, np.array([first, first + second]))
        np.testing.assert_array_equal(found[:first], a[:first] @ b[0])
        np.testing.assert_array_equal(found[first:][:second], a[first:][:second] @ b[1])
        assert not found[first + second :].any()
    assert plans == [400 - 129 - 133]  # only the zeros after the last group


def test_a_full_cache_drops_its_oldest_calls(monkeypatch, plans):
    monkeypatch.setattr(dispatch, "MAX_CALLS", 16)
    for n in range(1, 41):
        anygemm.matmul(np.ones((1, 2)), np.ones((2, n)), alpha=2.0)
        assert len(default_dispatcher.calls) <= 16
    del plans[:]
    for n in range(30, 41):
        anygemm.matmul(np.ones((1, 2)), np.ones((2, n)), alpha=2.0)
    assert plans == []


@pytest.mark.parametrize("count", [1, 3, 16])
@pytest.mark.parametrize("layout", ["nn", "nt"])
def test_bare_arrays_of_every_m_on_any_number_of_threads(count, layout, plans):
    a, b = whole_numbers(800, 300), whole_numbers(300, 200)
    b, before = b if layout == "nn" else b.T.copy().T, anygemm.get_num_threads()
    anygemm.set_num_threads(count)
    try:
        for m in (*range(0, 40), 513, 768, 600, 767, 514, 600):
            np.testing.assert_array_equal(anygemm.matmul(a[:m], b), a[:m] @ b)
            np.testing.assert_array_equal(anygemm.matmul(a[:m][None], b), (a[:m] @ b)[None])
    finally:
        anygemm.set_num_threads(before)
    assert plans.count(768) == 2


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_the_last_row_of_any_prompt_is_planned_once(backend, plans):
    b = whole_numbers(64, 32)
    for length in (5, 9, 1, 70):
        a = whole_numbers(1, length, 64)
        found = anygemm.matmul(backend.array(a, "float32")[:, -1:], backend.array(b, "float32"))
        np.testing.assert_array_equal(backend.to_numpy(found), a[:, -1:] @ b)
    assert plans == [1]


@pytest.mark.gpu
@pytest.mark.parametrize("is_checked", [False, True])
@pytest.mark.parametrize(
    ("dtype", "n", "k"), [("bfloat16", 4096, 4096), ("float16", 72, 9000), ("float32", 1001, 333)]
)
def test_cublaslt_runs_every_m_with_the_choice_for_its_span(monkeypatch, dtype, n, k, is_checked):
    import torch

    monkeypatch.setattr(cublaslt_step, "was_timed", lambda device: not is_checked)
    a, b = (CUDA.array(whole_numbers(*shape), dtype) for shape in ((700, k), (n, k)))
    planned, expected = anygemm.plan(a, b.T, engine="cublaslt"), (a.double() @ b.T.double()).to(a.dtype)
    assert [m for m in range(2, 700) if not torch.equal(planned(a[:m], b.T), expected[:m])] == []


def test_each_m_gets_the_choice_of_cublaslt_for_itself_from_few_questions():
    def choice_for(rows):
        asked.add(rows)
        return bisect.bisect([50, 130, 701, 1499], rows), rows % 64 == 0

    asked, sizes = set(), range(17, 2049)
    stand_ins = [rows_to_ask_about(m, choice_for) for m in sizes]
    assert len(asked | set(stand_ins)) < len(sizes) / 6
    assert all(m <= rows <= ranges.top_of(m, False) for m, rows in zip(sizes, stand_ins, strict=True))
    assert list(map(choice_for, stand_ins)) == list(map(choice_for, sizes))
