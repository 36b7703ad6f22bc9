"""`report` names every product, and calls fused only what runs fused."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from anygemm.torch import accelerate, report

from .test_accelerate import MODELS, WIDTH, Block, Gated, Scaled


def test_it_gives_reasons():
    names = ["Gated", "Scaled", "BranchesOnValues", "unknown activation", "not linear"]
    text = report(accelerate(nn.ModuleDict({name: MODELS[name]() for name in names})))
    assert "Gated: gate + bias + silu + mul -> down + bias + residual" in text
    assert "BranchesOnValues.forward is left as it is, since it" in text
    assert "unknown activation.0: its result goes to softplus" in text
    assert "not linear.0: its forward is not that of a plain linear layer" in text


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_it_names_experts_routers_and_attention(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 8, "moe_intermediate_size": 8}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(name, **sizes, **counts, num_local_experts=8)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with pytest.warns(UserWarning, match="experts"):
        left = report(accelerate(model, invariant=True)).partition("Left to PyTorch:")[2]
    assert ".experts: its experts are stacked in gate_up_proj and" in left
    assert "it multiplies by weight itself" in left
    assert "self_attn: the products that it makes itself" in left
    assert "the model: " not in left and "norm" not in left and "embed_tokens" not in left


def test_the_encoders_fast_path_is_not_called_fused(monkeypatch):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0, batch_first=True)
    model = accelerate(nn.TransformerEncoder(layer, 2))
    assert report(model).startswith("4 linear layers run on anygemm, 4 fused")
    assert report(model.eval()).startswith("0 linear layers run on anygemm, 0 fused")
    assert "layers.*.linear1: in evaluation without gradients" in report(model)
    monkeypatch.setattr(torch.backends.mha, "get_fastpath_enabled", lambda: False)
    assert report(model).startswith("4 linear layers run on anygemm, 4 fused")


class ReadsAWeight(Block):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(2, 2, 1)

    def forward(self, x):
        return self.down(F.linear(self.gate(x), self.up.weight))


def test_products_that_are_no_layers():
    text = report(accelerate(ReadsAWeight()))
    assert text.startswith("2 linear layers")
    assert "up: ReadsAWeight multiplies by its weight without calling it" in text
    assert "convolution: a Conv1d is not a linear layer" in text


def test_what_ends_a_fusion_later_is_told():
    model = accelerate(Scaled().eval())
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert ", 0 fused" in report(model) and "a global hook" in report(model)
    for step in range(10):
        model.scale = 1 + step / 16
        model(torch.ones(WIDTH))
    assert ", 0 fused" in report(model) and "hold it in a tensor" in report(model)
    assert report(accelerate(Gated().to(torch.float8_e5m2))).startswith(
        "0 linear layers run on anygemm, 0 fused"
    )
