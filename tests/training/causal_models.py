"""Tiny causal language models, and the comparison of their losses. A stored pickle names `Toy`."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from anygemm.torch import accelerate

transformers = pytest.importorskip("transformers")

from transformers.loss.loss_utils import ForCausalLMLoss  # noqa: E402
from transformers.modeling_outputs import CausalLMOutput  # noqa: E402

WORDS = 101
SETTINGS = {
    "llama": {},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gemma2": {"final_logit_softcapping": 1.5},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0},
    "qwen3": {},
    "phi3": {},
    "phi": {},  # its output layer has a bias
    "mixtral": {"num_local_experts": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def tiny(kind="llama"):
    sizes = {"vocab_size": WORDS, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "initializer_range": 0.2}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes, **SETTINGS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    if model.lm_head.bias is not None:
        model.lm_head.bias.data.normal_()
    return model.train()


def pair(plain):
    return plain, accelerate(copy.deepcopy(plain), loss=True)


def batch(device="cpu", length=8, seed=1):
    tokens = torch.randint(1, WORDS, (2, length), generator=torch.Generator().manual_seed(seed)).to(device)
    labels = tokens.clone()
    labels[0, :3] = -100
    return {"input_ids": tokens, "labels": labels}


def gradients(model):
    found = [x.grad for x in model.parameters() if x.grad is not None]
    return torch.cat(
        [(x.full_tensor() if hasattr(x, "full_tensor") else x).flatten() for x in found]
    ).double()


def assert_same_step(plain, ours, inputs=None, is_fused=True, tolerance=1e-5):
    outputs = []
    for model in (plain, ours):
        model.zero_grad()
        outputs.append(model(**(inputs or batch())))
        (outputs[-1].loss * 3).backward()
    expected, found = outputs
    assert (found.logits is None) == is_fused
    assert list(found) == [name for name in expected if name != "logits" or not is_fused]
    torch.testing.assert_close(found.loss, expected.loss, rtol=tolerance, atol=0)
    assert (gradients(ours) - gradients(plain)).norm() <= tolerance * gradients(plain).norm()


class Toy(nn.Module):
    """It has a language model's structure, and none of transformers' classes."""

    loss_function = staticmethod(ForCausalLMLoss)

    def __init__(self, before=1.0, after=2.0):
        super().__init__()
        self.config, self.before, self.after = SimpleNamespace(vocab_size=WORDS), before, after
        self.table, self.out = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS)

    def forward(self, input_ids, labels=None):
        scores = self.before * self.out(self.table(input_ids)).float()
        scores = torch.tanh(scores) * self.after
        scores /= 0.7
        loss = self.loss_function(scores, labels, self.config.vocab_size)
        return CausalLMOutput(loss=loss, logits=scores)
