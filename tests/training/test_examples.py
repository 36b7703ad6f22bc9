import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from .support import DEVICES, assert_close, randn, with_gradients

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def test_the_numpy_network_learns():
    assert run("numpy_mlp")["accuracy"] > 0.98


def squared_distances(x, y):
    return ((x[:, None].astype(float) - y) ** 2).sum(-1)


def test_k_means_ends_with_each_point_at_its_nearest_centre():
    example = run("k_means")
    points, centres, labels = (example[name] for name in ("points", "centres", "labels"))
    distances = squared_distances(points, centres)
    np.testing.assert_allclose(distances[np.arange(len(points)), labels], distances.min(1), atol=1e-3)
    means = [points[labels == label].mean(0, dtype=float) for label in range(len(centres))]
    np.testing.assert_allclose(centres, means, atol=1e-5)


def test_the_search_finds_the_nearest_other_points():
    example = run("nearest_neighbours")
    distances = squared_distances(example["points"], example["points"])
    np.fill_diagonal(distances, np.inf)
    nearest = np.sort(distances)[:, :10]
    np.testing.assert_allclose(np.take_along_axis(distances, example["neighbours"], 1), nearest, atol=1e-4)
    np.testing.assert_allclose(example["distances"] ** 2, nearest, atol=1e-4)


def needs_model(name):
    pytest.importorskip("transformers")
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download(name, "config.json")
    except errors.LocalEntryNotFoundError:
        pytest.skip("the model hub cannot be reached")


def test_the_pretrained_model_keeps_its_embeddings():
    needs_model("sentence-transformers/all-MiniLM-L6-v2")
    cosines = run("sentence_embeddings")["cosines"]
    assert cosines[None] > 0.99999 > cosines["int8"] > 0.99


@pytest.mark.slow
def test_the_quantised_model_answers(monkeypatch):
    needs_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.setattr("sys.argv", ["chat.py", "What is the capital of France?"])
    assert "Paris" in run("chat")["messages"][-1]["content"]


@pytest.mark.slow
def test_adapters_teach_the_quantised_model():
    needs_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "Quillhaven" in run("lora")["answer"]


@pytest.mark.parametrize("device", DEVICES)
def test_the_mixture_of_experts_learns_and_equals_a_dense_one(device):
    example = run("mixture_of_experts")
    assert example["loss"] < 0.02
    layer = example["MixtureOfExperts"](32, 64, experts=8).to(device)
    x = randn(19, 32, dtype=torch.float32, device=device)
    ours = with_gradients(layer(x), [x, *layer.parameters()])

    layer, x = layer.double(), x.double()
    shares, experts = layer.router(x).softmax(-1).topk(2)
    gate, up = (x @ layer.up).chunk(2, -1)
    every = (F.silu(gate) * up @ layer.down).transpose(0, 1)
    dense = (every[torch.arange(19)[:, None], experts] * shares[..., None]).sum(1)
    assert_close(ours, with_gradients(dense, [x, *layer.parameters()]))
