"""Files that releases wrote, which every later one must read. Never make these samples again."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anygemm
from anygemm._cli import operands, shapes
from anygemm._cli.bench import results
from anygemm._cli.case import Case
from anygemm._planner import wisdom

SAMPLES = Path(__file__).with_name("samples")
CASES = [Case(16, 256, 128, "float32", "nt"), Case(64, 64, 32, "bfloat16", "tn", batch=8)]


def test_a_shape_file():
    assert shapes.read(SAMPLES / "shapes.csv", ["float32"]) == CASES


def test_a_tuning_file_gives_each_problem_its_winner(tmp_path, monkeypatch):
    monkeypatch.setattr(wisdom, "path", lambda: Path(shutil.copy(SAMPLES / "tuning-1.json", tmp_path)))
    monkeypatch.setattr(wisdom, "machine", lambda device: "cpu: znver3, avx2 kernels; anygemm 0.1.0")
    plans = [anygemm.plan(*operands.empty_operands(case, "cpu"), engine="reference") for case in CASES]
    assert [wisdom.lookup(plan._problem, None) for plan in plans] == [
        ("cpu:blocked,unit=plain,b=packed,kc=4096,transposed", (16, 256), 2.5120142838984195e-05),
        ("cpu:blocked,unit=plain,b=packed,kc=512", (8, 64, 64), 6.729891667115832e-05),
    ]
    assert wisdom.serialised(wisdom.loaded()) == (SAMPLES / "tuning-1.json").read_bytes()


def test_packed_matrices():
    matrices = pickle.loads((SAMPLES / "packed-1.pickle").read_bytes())
    assert [packed.dtype for packed in matrices.values()] == ["float32", "bfloat16", "int8", "complex128"]
    for name, packed in matrices.items():
        product = anygemm.matmul(np.eye(3).astype(name), packed)
        assert product.tolist() == (np.arange(15).reshape(3, 5) - 7).tolist()


@pytest.mark.parametrize("version", [1, 2])
def test_an_accelerated_model(version, monkeypatch):
    torch = pytest.importorskip("torch")
    stored = (SAMPLES / f"accelerated-{version}.pickle").read_bytes()
    model = pickle.loads(stored)
    for one in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), model):
        assert "0 + bias + relu -> 2 + bias" in anygemm.torch.report(one)
        assert one[2]._anygemm_settings.invariant
        assert one(torch.tensor([[1.0, 2.0]])).tolist() == [[7.0]]
        assert b"anygemm" not in pickle.dumps(anygemm.torch.restore(one))
    monkeypatch.setattr(anygemm.torch._linear, "FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match="needs a newer anygemm"):
        pickle.loads(stored)


def test_saved_results():
    ((machine, groups),) = results.read([SAMPLES / "bench-1.json"]).items()
    assert machine.startswith("znver3 with avx2 kernels, 1 thread")
    assert {
        name: (x.target, x.host_time, [point.case for point in x.points]) for name, x in groups.items()
    } == {
        "call": (1.0, True, [Case(size, size, size, "float32", "nn") for size in (4, 16)]),
        "shapes-float32": (1.05, False, CASES[:1]),
        "shapes-bfloat16": (1.05, False, CASES[1:]),
    }
    assert groups["shapes-bfloat16"].points[0][1:] == pytest.approx((4.7991e-05, 2.71836, 0.49718), rel=1e-4)


@given(st.data(), st.sampled_from([None, True, -1, 0, 10**400, float("nan"), "x", [], {}]))
def test_damaged_results_give_sound_points_or_a_value_error(data, value):
    record = json.loads((SAMPLES / "bench-1.json").read_text())
    group = record["devices"]["cpu"]["groups"]["call"]
    holder = data.draw(st.sampled_from([record, record["devices"]["cpu"], group, *group["cases"]]))
    holder[data.draw(st.sampled_from(list(holder)))] = value
    try:
        machines = results.parse(json.dumps(record).encode())
    except ValueError:
        return
    points = [point for groups in machines.values() for x in groups.values() for point in x.points]
    assert all(point.case.moved_bytes / point.seconds > 0 for point in points)
