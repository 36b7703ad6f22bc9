"""The benchmark's `nearest` group."""

import numpy as np
import pytest

from anygemm._cli import operands
from anygemm._cli.bench import measure, nearest, timing
from anygemm._cli.bench.groups import GROUPS
from anygemm._cli.bench.outcome import Settings
from anygemm._cli.case import Case


@pytest.mark.parametrize("neighbours", [1, 10])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_search_is_raced_and_every_peer_agrees(device, neighbours):
    pytest.importorskip("torch")
    group = GROUPS[device]["nearest"]._replace(pace=timing.SWEEP._replace(most_host_sets=2))
    case = group.cases[0]._replace(m=300, n=200, k=32, neighbours=neighbours)
    outcome = measure.measure(case, group, Settings(device, rounds=1))
    assert outcome.fault is None and outcome.ratio > 0 and not outcome.notes


@pytest.mark.parametrize("neighbours", [1, 3])
@pytest.mark.parametrize("device", ["cpu", "cpu:0"])  # the second takes the GPU's way, on CPU tensors
def test_the_check_sees_one_wrong_row_in_any_band(device, neighbours, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(nearest, "_CHECKED_AT_ONCE", {"cpu": (500, 16), "gpu": (500, 16)})
    case = Case(70, 50, 8, "float32", neighbours=neighbours)
    (given,) = operands.operand_sets(case, device)
    reference, (a, b) = nearest.Reference(case, given), (np.asarray(x).astype(float) for x in given)
    order = np.argsort(((a[:, :, None] - b) ** 2).sum(1))

    def fault(indices):
        return reference.judge(indices if device == "cpu" else torch.from_numpy(indices)).fault

    assert fault(order[:, :neighbours]) is None
    for peer in nearest.peers(case, device):
        assert reference.judge(peer.function(*peer.prepare(*given))).fault is None
    for row, index in ((0, order[0, neighbours]), (69, order[69, neighbours - 2]), (30, -1)):
        spoiled = order[:, :neighbours].copy()
        spoiled[row, -1] = index
        assert fault(spoiled)
