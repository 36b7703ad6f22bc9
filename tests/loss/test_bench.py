"""The benchmark's `loss` groups, and the peak memory that a group can show."""

import json
import sys

import pytest

from anygemm._cli import terminal
from anygemm._cli.bench import loss, measure, results, timing
from anygemm._cli.bench.groups import GROUPS, Group
from anygemm._cli.bench.outcome import Settings
from anygemm._cli.bench.report import Report
from anygemm._cli.case import Case

SMALL = Case(40, 301, 32, "float32", method="loss")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_loss_is_raced_checked_and_saved(dtype, capsys):
    case, group, settings = SMALL._replace(dtype=dtype), GROUPS["cpu"]["loss"], Settings("cpu", rounds=1)
    outcome = measure.measure(case, group, settings)
    assert outcome.fault is None and outcome.peer == "torch" and outcome.ratio > 0
    outcome.peak_bytes, outcome.peer_peak_bytes = 3 << 30, {"torch": 5 << 20}
    report = Report(terminal.console())
    report.start_device(settings, "a machine")
    report.start_group("loss", group)
    report.add_case("loss", case, outcome)
    report.finish_group("loss")
    printed = capsys.readouterr().out
    assert "3.00 GiB" in printed and "5.00 MiB" in printed
    assert results.parse(json.dumps(report.record).encode())["a machine"]["loss"].points[0].case == case


def test_wrong_gradients_are_a_fault(monkeypatch):
    def without_one_class(x, weight, target):
        return loss._plain(x, weight.index_put((target[:1],), weight.detach()[target[:1]]), target)

    monkeypatch.setattr(loss, "linear_cross_entropy", without_one_class)
    assert "out of bounds" in loss.measure(SMALL, Settings("cpu", rounds=1)).fault


def test_a_hopeless_peer_is_timed_once_on_a_gpu(monkeypatch):
    calls = [0.0]
    monkeypatch.setattr(timing, "_mark", lambda: sum(calls))
    monkeypatch.setattr(timing, "_elapsed", lambda start, end: end - start)
    entries = [timing.Entry(calls.append, [(seconds,)]) for seconds in (1 / 32, 1 / 8, 1.0)]
    assert timing.race_by_events(entries, timing.Pace(4, 9.0, 0.0)) == [[1 / 32] * 4, [1 / 8] * 4, [1.0]]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_any_group_can_show_peak_memory():
    group = Group(1.0, 1.0, (), host_time=True, shows_memory=True)
    outcome = measure.measure(Case(1024, 2048, 4, "float32"), group, Settings("cpu", rounds=1))
    if outcome.peak_bytes is None:
        pytest.skip("this system keeps no record of resident memory")
    assert all(6 << 20 < x < 40 << 20 for x in (outcome.peak_bytes, outcome.peer_peak_bytes[outcome.peer]))
