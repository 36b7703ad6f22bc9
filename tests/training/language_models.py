"""Tiny models of transformers, and float twins of quantised ones."""

import copy

import pytest
import torch

from anygemm.torch._quantised.slots import slots_of

transformers = pytest.importorskip("transformers")

MIXTURES = ["mixtral", "qwen3_moe", "olmoe", "gpt_oss"]
WORDS = 96


def tiny(kind, **settings):
    sizes = {"vocab_size": WORDS, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0, "initializer_range": 0.1}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 32}
    if kind in MIXTURES:
        count = "num_local_experts" if kind in ("mixtral", "gpt_oss") else "num_experts"
        sizes |= {count: 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model.eval()


def tokens(device="cpu"):
    return torch.randint(1, WORDS, (2, 5), generator=torch.Generator().manual_seed(2)).to(device)


def logits(model):
    with torch.no_grad():
        return model(tokens(model.device)).logits


def twin(plain, quantised):
    """A copy of the plain model that has the quantised one's values."""
    result = copy.deepcopy(plain)
    for slot in slots_of(result):
        weight = getattr(quantised.get_submodule(slot.path), slot.name)
        if hasattr(weight, "packed"):
            values = slot.as_factor(torch.from_numpy(weight.packed.unpack())).to(slot.weight)
            setattr(slot.module, slot.name, torch.nn.Parameter(values.contiguous()))
    return result


def formats_in(model):
    return {x.packed.format for x in model.modules() if hasattr(x, "packed")}
