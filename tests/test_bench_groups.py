"""The benchmark's groups that have methods of their own: `fresh`, `autograd` and `sweep`."""

from collections import Counter

import pytest

import anygemm
from anygemm._cli import operands, terminal
from anygemm._cli.bench import autograd, contenders, fresh, measure, sweep, timing
from anygemm._cli.bench.check import PEER_RELATIVE_ERROR, Reference
from anygemm._cli.bench.groups import GROUPS
from anygemm._cli.bench.outcome import Outcome, Settings
from anygemm._cli.bench.report import Report
from anygemm._cli.case import Case
from anygemm._core import dtypes

# "cpu:0" takes the GPU's way through the code, on CPU tensors.
DEVICES = ["cpu", "cpu:0", pytest.param("cuda", marks=pytest.mark.gpu)]
FRESH = Case(20, 24, 32, "float32", method="fresh")


def own_cases(device, group):
    return GROUPS["cpu" if device == "cpu" else "cuda"][group].cases


@pytest.mark.parametrize("device", DEVICES)
def test_fresh_races_and_checks_each_of_its_cases(device):
    pytest.importorskip("torch")
    for case in own_cases(device, "fresh"):
        outcome = fresh.measure(case._replace(m=20, n=24, k=32, groups=min(case.groups, 3)), Settings(device))
        assert outcome.fault is None and outcome.ratio > 0 and outcome.first_of_range_seconds > 0
        assert (outcome.peer == "numpy loop") == bool(case.groups)


def test_fresh_gives_everybody_the_same_warm_up_and_then_only_new_sizes(monkeypatch):
    met, timed = {}, {}

    def record(layer, contender, row_counts):
        if layer.case.k == FRESH.k:
            met.setdefault(contender.name, set()).update(timed.get(contender.name, ()))
            timed[contender.name] = row_counts
        return 1.0

    monkeypatch.setattr(fresh._Layer, "seconds_a_call", record)
    fresh.measure(FRESH, Settings("cpu", rounds=1))
    assert len(met) > 1 and len(timed["anygemm"]) == 8
    for name in met:
        assert (met[name], timed[name]) == (met["anygemm"], timed["anygemm"])
        assert not met[name] & set(timed[name])


def test_fresh_sees_a_result_that_is_wrong_at_one_size(monkeypatch):
    monkeypatch.setattr(contenders, "matmul", lambda a, b: a @ b + (len(a) == 11))
    assert fresh.measure(FRESH, Settings("cpu")).fault.startswith("at M = 11, ")


@pytest.mark.parametrize("device", DEVICES)
def test_autograd_passes_right_gradients_and_fails_wrong_ones(device, monkeypatch):
    pytest.importorskip("torch")
    (case,) = own_cases(device, "autograd")
    outcome = autograd.measure(case, Settings(device, rounds=1))
    assert outcome.fault is None and outcome.peer == "torch.mm"

    def with_half_the_gradient(a, b):
        return anygemm.matmul(a, (b + b.detach()) / 2)

    monkeypatch.setattr(autograd, "matmul", with_half_the_gradient)
    assert "out of bounds" in autograd.measure(case, Settings(device, rounds=1)).fault


@pytest.mark.parametrize("device", GROUPS)
def test_a_seed_fixes_a_sweep_of_every_kind_of_problem(device):
    cases = sweep.draw(device, 0)
    assert cases == sweep.draw(device, 0) != sweep.draw(device, 1) and len(set(cases)) == 300
    assert {case.dtype for case in cases} == set(dtypes.BY_NAME)
    assert len(Counter((case.layout, case.batch > 1) for case in cases)) == 8
    for sizes in zip(*((case.m, case.n, case.k) for case in cases), strict=True):
        assert min(sizes) == 1 and max(sizes) > 8000


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", dtypes.BY_NAME)
def test_every_type_of_the_sweep_has_a_peer(dtype, device):
    pytest.importorskip("torch")
    case = Case(5, 3, 70, dtype, "tn", batch=2)
    (given,) = operands.operand_sets(case, device)
    peers = contenders.peers(case, device, compiled=False, widening=True)
    peer = peers[0 if device == "cpu" else -1]
    verdict = Reference(case, given).judge(peer.function(*peer.prepare(*given)))
    assert verdict.relative_error < PEER_RELATIVE_ERROR


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_case_of_the_sweep_is_measured(device):
    case = Case(5, 3, 70, "int16", "tn", batch=2)
    outcome = measure.measure(case, GROUPS[device]["sweep"], Settings(device, rounds=1))
    assert outcome.fault is None and outcome.ratio > 0 and not outcome.notes


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_quantised_case_is_checked_and_has_its_peer(device):
    group = GROUPS[device]["int4-exact" if device == "cpu" else "formats"]
    pytest.importorskip(group.needs or "torch")
    case, few_sets = group.cases[-1]._replace(n=300, k=64), timing.SWEEP._replace(most_host_sets=2)
    outcome = measure.measure(case, group._replace(pace=few_sets), Settings(device, rounds=1))
    assert (
        outcome.fault is None and outcome.peer in ("ONNX Runtime", "anygemm bfloat16") and not outcome.notes
    )


@pytest.mark.parametrize(("losses", "is_met"), [(2, True), (3, False)])
def test_the_floor_of_the_sweep_spares_two_cases_in_a_hundred_and_bool(losses, is_met):
    ratios = {Case(m + 1, 8, 8, "float32"): 0.5 if m < losses else 1.3 for m in range(100)}
    ratios[Case(8, 8, 8, "bool")] = 1e-9
    report = Report(terminal.console())
    report.start_device(Settings("cpu"), "a processor")
    report.start_group("sweep", GROUPS["cpu"]["sweep"]._replace(cases=tuple(ratios)))
    for case, ratio in ratios.items():
        report.add_case("sweep", case, Outcome(None, "x", 1.0, "peer", ratio, {"peer": ratio}))
    report.finish_group("sweep")
    group = report.record["devices"]["cpu"]["groups"]["sweep"]
    assert (group["met"], group["lowest"]) == (is_met, 0.5)
