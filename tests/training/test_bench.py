"""The benchmark's report on whole models. The models themselves are too large to time in a test."""

import importlib.util
import json

import pytest

from anygemm._cli.bench import measure, models, worker
from anygemm._cli.main import main


def run_bench(monkeypatch, tmp_path, error):
    def answer(self, function, *arguments, timeout):
        if function is measure.describe_machine:
            return "a processor"
        return models.Result(1.0, {"eager": 2.0}, "eager", 2.0, error)

    monkeypatch.setattr(worker.Worker, "call", answer)
    path = tmp_path / "record.json"
    status = main(["bench", "--device", "cpu", "--group", "models", "--json", str(path)])
    return status, json.loads(path.read_text())["devices"]["cpu"]["models"]


def test_each_model_is_held_to_its_own_target_and_tolerance(monkeypatch, tmp_path):
    pytest.importorskip("transformers")
    status, entries = run_bench(monkeypatch, tmp_path, 1e-6)
    assert status == 0 and [entry["met"] for entry in entries] == [True, False]
    status, entries = run_bench(monkeypatch, tmp_path, 1e-2)
    assert status == 1 and ["fault" in entry for entry in entries] == [True, False]


def test_models_are_skipped_without_transformers(monkeypatch, tmp_path, capsys):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: name != "transformers" and find(name, *rest)
    )
    assert run_bench(monkeypatch, tmp_path, 0.0) == (0, [])
    assert "pip install transformers" in capsys.readouterr().out
