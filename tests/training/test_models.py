"""Hugging Face models give the same outputs and gradients with and without `accelerate`."""

import copy

import pytest
import torch

from anygemm.torch import accelerate, report

from .support import DEVICES, assert_close, with_gradients

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 301, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
FUSIONS = {
    "bert": "intermediate.dense + bias + gelu -> output.dense + bias + residual (x2)",
    "gpt2": "c_fc + bias + gelu_tanh -> c_proj + bias (x2)",
    "llama": "gate_proj + silu + mul -> down_proj (x2)",
}


def build(name):
    config = transformers.AutoConfig.for_model(
        name, **SIZES, intermediate_size=64, initializer_range=0.2, bos_token_id=0, eos_token_id=0
    )
    family = transformers.AutoModelForMaskedLM if name == "bert" else transformers.AutoModelForCausalLM
    model = family.from_config(config)
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def logits_and_gradients(model, tokens):
    torch.manual_seed(2)
    logits, *gradients = with_gradients(model(tokens).logits, list(model.parameters()))
    return logits, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("name", FUSIONS)
def test_outputs_and_gradients_with_and_without_dropout(name, is_training):
    model, tokens = build(name).double().train(is_training), torch.randint(301, (2, 9))
    ours = accelerate(copy.deepcopy(model))
    assert list(ours.state_dict()) == list(model.state_dict())
    # Llama's norms work in float32, whose rounding a difference in the last bit can tip.
    tolerance = 1e-6 if name == "llama" else None
    assert_close(logits_and_gradients(ours, tokens), logits_and_gradients(model, tokens), tolerance)
    assert is_training or FUSIONS[name] in report(ours)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FUSIONS)
def test_bfloat16_on_the_gpu_is_no_further_from_float64_than_pytorch(name):
    model, tokens = build(name).eval().to("cuda", torch.bfloat16), torch.randint(301, (4, 64), device="cuda")
    ours, eager = (logits_and_gradients(x, tokens) for x in (accelerate(copy.deepcopy(model)), model))
    for mine, theirs, known in zip(ours, eager, logits_and_gradients(model.double(), tokens), strict=True):
        assert (mine - known).abs().max() <= 2.5 * (theirs - known).abs().max()


@pytest.mark.parametrize("device", DEVICES)
def test_training_follows_the_same_loss_curve(device):
    def losses(model):
        torch.manual_seed(3)
        optimizer, curve = torch.optim.SGD(model.parameters(), lr=0.05), []
        for _ in range(8):
            optimizer.zero_grad()
            curve.append(model(tokens, labels=tokens).loss)
            curve[-1].backward()
            optimizer.step()
        return torch.stack(curve).detach()

    model, tokens = build("gpt2").train().to(device), torch.randint(301, (2, 9), device=device)
    ours = losses(accelerate(copy.deepcopy(model)))
    assert ours[-1] < 0.8 * ours[0]
    assert_close(ours, losses(model), 1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_bert_compiles_whole_though_it_inspects_a_replaced_method():
    model = build("bert").double().eval()
    ours, tokens = accelerate(copy.deepcopy(model)), torch.randint(301, (2, 7))
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert_close(compiled(tokens).logits, model(tokens).logits)
