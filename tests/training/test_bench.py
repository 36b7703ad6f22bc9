"""The benchmark of whole models: its report, and each model's work at a tiny size."""

import importlib.util
import json
from functools import partial

import pytest
import torch

from anygemm._cli.bench import measure, models, quantised_workloads, training_workloads, worker, workloads
from anygemm._cli.main import main
from anygemm.torch._fused_loss import head


def run_bench(monkeypatch, tmp_path, error, choice=("--group", "models"), peaks=()):
    def answer(self, function, *arguments, timeout):
        if function is measure.describe_machine:
            return "a processor"
        return models.Result(1.0, {"eager": 0.99}, "eager", 0.99, error, *peaks)

    monkeypatch.setattr(worker.Worker, "call", answer)
    path = tmp_path / "record.json"
    status = main(["bench", "--device", "cpu", *choice, "--json", str(path)])
    return status, json.loads(path.read_text())["devices"]["cpu"]["models"]


def test_each_model_is_held_to_its_own_target_and_tolerance(monkeypatch, tmp_path):
    pytest.importorskip("transformers")
    status, entries = run_bench(monkeypatch, tmp_path, 1e-6)
    assert status == 0 and [entry["met"] for entry in entries[:3]] == [False, False, True]
    status, entries = run_bench(monkeypatch, tmp_path, 1e-2)
    assert status == 1 and ["fault" in entry for entry in entries[:3]] == [True, False, True]


def test_models_are_skipped_without_transformers(monkeypatch, tmp_path, capsys):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: name != "transformers" and find(name, *rest)
    )
    assert run_bench(monkeypatch, tmp_path, 0.0) == (0, [])
    assert "pip install transformers" in capsys.readouterr().out


def test_single_models_can_be_picked(monkeypatch, tmp_path):
    pytest.importorskip("transformers")
    _, (entry,) = run_bench(monkeypatch, tmp_path, 0.0, ["--model", "smollm2"])
    assert entry["label"].startswith("SmolLM2")


TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64}
TINY_LLAMA = {**TINY, "intermediate_size": 64, "num_key_value_heads": 1}
TINY_MIXTURE = {**TINY_LLAMA, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
TINY_SIZES = {
    workloads.block: {"tokens": 16, "width": 32},
    workloads.gpt2_training: {"batch": 2, "length": 8, **TINY},
    workloads.bert_inference: {"batch": 2, "length": 8, "intermediate_size": 64, **TINY},
    workloads.bert_fine_tuning: {"batch": 2, "length": 8, "intermediate_size": 64, **TINY},
    workloads.llama_prompts: {"length": 32, "sizes": TINY_LLAMA},
    workloads.llama_generation: {"new_tokens": 2, "sizes": TINY_LLAMA},
    workloads.experts: {"tokens": 16, "sizes": TINY_MIXTURE},
    workloads.mixture_training: {"batch": 2, "length": 8, "sizes": TINY_MIXTURE},
    quantised_workloads.compiled_decoding: {"sizes": TINY_LLAMA, "backend": "aot_eager"},
    quantised_workloads.against_llama_cpp: {"sizes": TINY_LLAMA | {"hidden_size": 256}},
}
BY_THE_CLOCK = {
    name: model._replace(work=partial(model.work, **TINY_SIZES[model.work.func]))
    for of_device in models.MODELS.values()
    for name, model in of_device.items()
    if not model.in_graphs and model.work.func.__module__ != training_workloads.__name__
}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", BY_THE_CLOCK)
def test_each_model_runs_and_agrees_with_the_unchanged_one(name, device):
    model = BY_THE_CLOCK[name]
    if package := models.missing_package(model):
        pytest.skip(f"needs {package}")
    if model.peer == "llama.cpp" and device != "cpu":
        pytest.skip("llama.cpp is raced on the CPU")
    result = models.measure(model, measure.Settings(device, rounds=2))
    assert result.peer == model.peer and result.relative_error <= model.tolerance


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "device", "peers"),
    [
        ("gpt2-loss", "cpu", 3),
        ("llama-loss", "cpu", 1),
        ("llama-compiled", "cpu", 3),
        pytest.param("llama-liger", "cuda", 3, marks=pytest.mark.gpu),
    ],
)
def test_training_with_a_fused_loss(name, device, peers, monkeypatch):
    model = models.MODELS["cuda"][name]
    if package := models.missing_package(model):
        pytest.skip(f"needs {package}")
    monkeypatch.setattr(head, "LEAST_LOGITS", {device: 0})
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # compiling has tests of its own
    sizes = TINY if name == "gpt2-loss" else {"sizes": TINY_LLAMA}
    tiny = model._replace(work=partial(model.work, batch=2, length=8, **sizes))
    result = models.measure(tiny, measure.Settings(device, rounds=1))
    assert len(result.peer_seconds) == peers and result.relative_error <= model.tolerance
    assert result.peak_bytes is None or list(result.peer_peak_bytes) == list(result.peer_seconds)


@pytest.mark.parametrize(("peak", "met"), [(60, True), (70, False)])
def test_a_model_can_be_held_to_a_share_of_memory(peak, met, monkeypatch, tmp_path, capsys):
    pytest.importorskip("transformers")
    monkeypatch.setitem(
        models.MODELS["cpu"], "smollm2", models.MODELS["cpu"]["smollm2"]._replace(memory_target=0.65)
    )
    _, (entry,) = run_bench(monkeypatch, tmp_path, 0.0, ["--model", "smollm2"], (peak, {"eager": 100}))
    assert entry["met"] is met and f"0.{peak} of eager's" in capsys.readouterr().out


def test_a_model_that_computes_something_else_is_seen(monkeypatch):
    def spoiled(model, work):
        return model.work("cpu").model  # with other random weights

    monkeypatch.setattr(models, "_accelerated", spoiled)
    assert models.measure(BY_THE_CLOCK["block-clock"], measure.Settings("cpu", rounds=1)).relative_error > 0.5


def test_no_prompt_has_the_length_of_an_earlier_one():
    pytest.importorskip("transformers")
    work = workloads.llama_prompts("cpu", "float32", 512, TINY_LLAMA)
    prompts = [*work.warm_up, *(work.timed() for _ in range(400))]
    assert len({tokens.shape[1] for (tokens,) in prompts}) == len(prompts)
