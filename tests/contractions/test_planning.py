"""Which arrays a contraction copies, how much workspace that takes, and the benchmark's group."""

import numpy as np
import pytest
from hopper.offline import H100

from anygemm import einsum, get_num_threads, set_num_threads
from anygemm._api.request import USUAL, Request, translate
from anygemm._arrays import Layout
from anygemm._cli.bench import contract as bench
from anygemm._cli.bench import measure, timing
from anygemm._cli.bench.groups import GROUPS
from anygemm._cli.bench.outcome import Settings
from anygemm._cli.case import Case
from anygemm._cli.operands import operand_sets
from anygemm._core import dtypes
from anygemm._core.problem import CPU
from anygemm._core.view import dense_strides
from anygemm._engines.cpu import isa
from anygemm._planner.rewrites import contract
from anygemm._planner.schedule import Schedule
from anygemm._planner.select import Choice

from .support import TCCG, WITH_ITSELF, drawn_pair, exact, operands_for


def planned(subscripts, sizes, device, dtype=dtypes.FLOAT32, has_one_address=False):
    a, b, result = subscripts.replace("->", ",").split(",")
    indices = [*result, *(index for index in a if index not in result), None, None]

    def layout(own):
        strides = dict(zip(own, dense_strides([sizes[index] for index in own], dtype.size), strict=True))
        shape = tuple(sizes[index] if index in strides else 1 for index in indices)
        return Layout(dtype, shape, tuple(strides.get(index, 0) for index in indices), 16, device)

    options = USUAL._replace(sum_batch=tuple(range(len(result), len(indices) - 2)))
    request = Request(
        {"a": layout(a), "b": layout(b)}, (), options, False, 16, has_one_address=has_one_address
    )
    return Schedule(translate(request).problem, Choice())


@pytest.mark.parametrize("device", [CPU, H100], ids=str)
def test_arrays_are_copied_only_where_their_axes_demand_it(device):
    sizes = dict.fromkeys("abcde", 64)
    merged = planned("cdab,ecd->eab", sizes, device)
    assert not merged.copies and merged.selection.problem.shape == (64, 4096)
    assert not planned("abcd,aecd->acbe", sizes, device).copies
    assert len(planned("adb,cd->cba", sizes | {"c": 16}, device).copies) == 1
    assert planned("ab,b->ba", sizes, device).selection.problem.product is None


@pytest.mark.parametrize(("device", "limit"), [(CPU, 16 << 20), (H100, 320 << 20)], ids=["cpu", "h100"])
def test_workspace_does_not_grow_with_an_outer_index(device, limit):
    sizes = {"a": 48, "b": 16, "c": 24, "d": 4000, "e": 48, "f": 32}
    assert 0 < planned("dabfe,fc->edcba", sizes, device).workspace_bytes <= limit


def test_the_library_gets_no_long_batch_of_small_matrices_where_a_copy_avoids_it():
    sizes = {"a": 48, "b": 16, "c": 24, "d": 16, "e": 48, "f": 32}
    assert planned("dabfe,fc->edcba", sizes, H100, dtypes.BFLOAT16).selection.problem.shape == (768, 24, 768)
    shape = planned(
        "dfae,cebf->dcba", dict.fromkeys("abcdef", 40), H100, dtypes.BFLOAT16
    ).selection.problem.shape
    assert shape == (1600, 1600)


@pytest.mark.parametrize("device", [CPU, H100], ids=str)
@pytest.mark.parametrize("subscripts", WITH_ITSELF)
def test_an_array_contracted_with_itself_is_a_symmetric_product(subscripts, device):
    indices = subscripts.partition("->")[0].replace(",", "")
    sizes = dict(zip(indices, WITH_ITSELF[subscripts] * 2, strict=True))
    for has_one_address in (False, True):
        schedule = planned(subscripts, sizes, device, has_one_address=has_one_address)
        assert schedule.selection.problem.is_symmetric == has_one_address


def test_every_drawn_contraction_is_planned_for_a_gpu():
    for seed in range(12):
        subscripts, sizes = drawn_pair(seed, 1e9)
        assert 0 < len(planned(subscripts, sizes, H100, dtypes.BFLOAT16).steps) < 40


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_bands_with_a_remainder_on_several_threads(dtype, monkeypatch):
    monkeypatch.setattr(contract, "_CPU_BAND_BYTES", 1 << 20)
    subscripts, sizes = "dabfe,fc->edcba", {"a": 21, "b": 19, "c": 9, "d": 23, "e": 18, "f": 10}
    assert "bands" in planned(subscripts, sizes, CPU, dtypes.BY_NAME[dtype]).steps[0].description
    operands, threads = operands_for(np.random.default_rng(0), subscripts, sizes, dtype), get_num_threads()
    set_num_threads(3)
    try:
        np.testing.assert_array_equal(einsum(subscripts, *operands), exact(subscripts, *operands))
    finally:
        set_num_threads(threads)


@pytest.mark.parametrize("chosen", isa.runnable(), ids=str)
def test_permutations_on_each_instruction_set(chosen, monkeypatch):
    monkeypatch.setattr(isa, "host", lambda: chosen)
    shape = (19, 3 + isa.runnable().index(chosen), 37)  # a new shape is planned anew
    for dtype in ("int16", "float32", "complex128"):
        values = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
        for subscripts in ("abc->cba", "abc->bac"):
            np.testing.assert_array_equal(einsum(subscripts, values), np.einsum(subscripts, values))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_group_is_raced_and_every_peer_agrees(device):
    pytest.importorskip("torch")
    group = GROUPS[device]["contract"]._replace(pace=timing.SWEEP._replace(most_host_sets=2))
    assert [case.subscripts for case in group.cases] == TCCG
    for case in group.cases:
        largest = max(case.m * case.k, case.k * case.n, case.m * case.n) * dtypes.BY_NAME[case.dtype].size
        assert 10e6 <= largest <= 80e6
    case = Case.contraction("aebd,ce->dcba", (8, 9, 10, 11, 16), group.cases[0].dtype)
    outcome = measure.measure(case, group, Settings(device, rounds=1))
    assert outcome.fault is None and outcome.ratio > 0 and not outcome.notes


def test_the_check_sees_a_wrong_order_and_a_result_that_is_not_contiguous():
    case = Case.contraction("aebd,ce->dcba", (6,) * 5, "float32")
    (operands,) = operand_sets(case, "cpu")
    reference, mine = bench.Reference(case, operands), bench.ours(case)
    result = mine.function(*mine.prepare(*operands))
    assert reference.judge(result).fault is None
    assert "out of bounds" in reference.judge(result.swapaxes(0, 2).copy()).fault
    assert "not C-contiguous" in reference.judge(np.asfortranarray(result)).fault
