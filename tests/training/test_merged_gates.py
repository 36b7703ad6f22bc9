"""Blocks whose gate and up layers are one layer, as in Phi-3 and ModernBERT."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from anygemm.torch import accelerate, report
from anygemm.torch._layers import chain


class Block(nn.Module):
    def __init__(self, width=128, inner=64):
        super().__init__()
        self.up, self.down = nn.Linear(32, width), nn.Linear(inner, 32)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, dim=-1)
        return self.down(up * functional.silu(gate))


class Leaking(Block):
    def forward(self, x):
        gate, up = self.up(x).chunk(2, dim=-1)
        return self.down(up * functional.silu(gate)) + self.down(gate)


class ByRows(Block):
    def forward(self, x):
        gate, up = self.up(x).chunk(2, 0)
        return up * functional.silu(gate)


class Aliased(Block):
    def forward(self, x):
        halves = self.up(x).chunk(2, -1)
        return self.down(functional.relu(halves[0], inplace=True) * halves[1] + halves[0])


class OneHalf(Block):
    def forward(self, x):
        gate, _ = self.up(x).chunk(2, -1)
        return self.down(functional.silu(gate))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inference_is_fused_and_training_is_right(device, monkeypatch):
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 0.03)
    plain, x = Block().to(device, dtype), torch.randn(2, 8, 32).to(device, dtype)
    ours, described, splits = accelerate(copy.deepcopy(plain)), chain._layer, []
    monkeypatch.setattr(
        chain, "_layer", lambda link, *rest: splits.append(link.stage.splits) or described(link, *rest)
    )
    with torch.no_grad():
        torch.testing.assert_close(ours(x), plain(x), rtol=tolerance, atol=tolerance)
    assert splits == [True, False]
    if device == "cpu":
        found, expected = (torch.autograd.grad(each(x).sum(), each.parameters()) for each in (ours, plain))
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("options", "tolerance"), [({"invariant": True}, 1e-5), ({"weights": "int8"}, 0.03)])
def test_options(options, tolerance):
    plain, x = Block(), torch.randn(4, 32)
    with torch.no_grad():
        torch.testing.assert_close(
            accelerate(copy.deepcopy(plain), **options)(x), plain(x), rtol=0, atol=tolerance
        )


@pytest.mark.parametrize("make", [Leaking, ByRows, Aliased, OneHalf, lambda: Block(3, 2)])
def test_other_uses_of_the_halves_are_right(make):
    plain, x = make(), torch.randn(4, 32)
    with torch.no_grad():
        torch.testing.assert_close(accelerate(copy.deepcopy(plain))(x), plain(x))


@pytest.mark.parametrize(("kind", "line"), [("phi3", "gate_up_proj + chunk"), ("modernbert", "Wi + chunk")])
def test_transformers_models(kind, line):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, pad_token_id=0, **sizes)
    plain, tokens = transformers.AutoModel.from_config(config).eval(), torch.randint(50, (2, 8))
    ours = accelerate(copy.deepcopy(plain))
    assert line in report(ours)
    with torch.no_grad():
        torch.testing.assert_close(ours(tokens).last_hidden_state, plain(tokens).last_hidden_state)
