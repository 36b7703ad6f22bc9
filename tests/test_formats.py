"""Files that releases wrote, which every later one must read. Never make these samples again."""

import copy
import json
import pickle
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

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


def test_quantised_matrices_in_a_pickle_and_as_arrays():
    matrices = pickle.loads((SAMPLES / "packed-2.pickle").read_bytes())
    assert [packed.format for packed in matrices.values()] == ["super", "table", "float8", "ordered", None]
    with np.load(SAMPLES / "arrays-1.npz") as stored:
        for name, packed in matrices.items():
            arrays = {key.split(".")[1]: stored[key] for key in stored if key.startswith(f"{name}.")}
            for found in (packed, anygemm.formats.from_arrays(arrays)):
                np.testing.assert_array_equal(found.unpack(), stored[name])
            assert {key: x.tobytes() for key, x in packed.to_arrays().items()} == {
                key: x.tobytes() for key, x in arrays.items()
            }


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


def test_a_type_that_a_group_does_not_count_is_not_drawn():
    record = json.loads((SAMPLES / "bench-1.json").read_text())
    record["devices"]["cpu"]["groups"]["call"]["exempt_types"] = ["float32"]
    (groups,) = results.of_record(record).values()
    assert not groups["call"].points and groups["shapes-float32"].points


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


DAMAGE = [None, True, -1, 0, 7, 10**400, float("nan"), "x", [], {}]
# What the sample still reads with, by the key that is damaged. Keys that are not here take any value.
SOUND_DAMAGE = {
    "dtype": [],
    **{key: [7] for key in ("m", "n", "k", "batch")},
    **{key: [True, 7] for key in ("target", "seconds")},
    **{key: [None, True, 7] for key in ("ratio", "share_of_peak")},
    "format": [True],
    "devices": [{}],
    "cases": [[], {}],
}


def is_sound(key, value, is_in_a_case):
    if key == "groups":
        return value in (0, 7) if is_in_a_case else value == {}
    return key not in SOUND_DAMAGE or any(repr(value) == repr(sound) for sound in SOUND_DAMAGE[key])


@pytest.mark.parametrize("value", DAMAGE, ids=lambda value: f"{value!r:.8}")
def test_damaged_results_are_refused_exactly_when_they_are_unsound(value):
    record = json.loads((SAMPLES / "bench-1.json").read_text())
    group = record["devices"]["cpu"]["groups"]["call"]
    case, untouched = group["cases"]
    for holder in (record, record["devices"]["cpu"], group, case):
        for key in holder:
            with mock.patch.dict(holder, {key: value}):
                content = json.dumps(record).encode()
            if not is_sound(key, value, holder is case):
                with pytest.raises(ValueError, match=r"format|bench --json"):
                    results.parse(content)
                continue
            machines = results.parse(content)
            points = [point for groups in machines.values() for x in groups.values() for point in x.points]
            assert all(point.case.moved_bytes / point.seconds > 0 for point in points)
            is_emptied = key in ("devices", "groups", "cases") and holder is not case
            assert (untouched["seconds"] in [point.seconds for point in points]) != is_emptied, key
