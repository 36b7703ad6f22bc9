"""Training steps of language models with `loss=True`, and the peers that race them."""

from __future__ import annotations

import copy
import functools
from typing import Any

from ..._core.sizes import ceil_div
from .workloads import Work, _built, _tokens

_ROOM_FOR_LOGITS = 2 << 30  # in bytes, as ours takes


def gpt2(device: str, dtype: str, batch: int, length: int, **sizes: Any) -> Work:
    """GPT-2, which races compiled peers though ours is not compiled."""
    import transformers

    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    model = _built(
        device, dtype, "GPT2LMHeadModel", transformers.GPT2Config(use_cache=False, **rates, **sizes)
    )
    model.loss_type = "ForCausalLM"  # the default, but the warning that says so would break a graph
    return _training(model, batch, length, _fused(model), _compiled_peers(model, "transformer.h"))


def llama(device: str, dtype: str, batch: int, length: int, sizes: dict[str, Any]) -> Work:
    model = _llama(device, dtype, sizes)
    return _training(model, batch, length, _fused(model), {})


def llama_compiled(device: str, dtype: str, batch: int, length: int, sizes: dict[str, Any]) -> Work:
    """Llama, with ours compiled layer by layer."""
    model = _llama(device, dtype, sizes)
    ours = _by_layer(_fused(model), "model.layers")
    return _training(model, batch, length, ours, _compiled_peers(model, "model.layers"))


def llama_with_liger(device: str, dtype: str, batch: int, length: int, sizes: dict[str, Any]) -> Work:
    """Ours has Liger's RMSNorm and RoPE. The peers have its SwiGLU and its loss too."""
    from ...torch import accelerate

    model = _llama(device, dtype, sizes)
    ours = accelerate(_with_liger(model, swiglu=False, fused_linear_cross_entropy=False), loss=True)
    peers = {name: _with_liger(model) for name in ("Liger", "Liger, 2 GiB")}
    words, width = model.lm_head.weight.shape
    bands = ceil_div(batch * length * words * model.dtype.itemsize, _ROOM_FOR_LOGITS)
    roomy = peers["Liger, 2 GiB"]
    roomy.forward = functools.partial(roomy.forward, chunk_mem_const=ceil_div(words, width * bands))
    return _training(model, batch, length, ours, peers)


def _llama(device: str, dtype: str, sizes: dict[str, Any]) -> Any:
    import transformers

    return _built(device, dtype, "LlamaForCausalLM", transformers.LlamaConfig(use_cache=False, **sizes))


def _training(model: Any, batch: int, length: int, ours: Any, others: dict[str, Any]) -> Work:
    def backward(model: Any, tokens: Any) -> Any:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        return loss.detach()

    def step(model: Any, tokens: Any) -> None:
        backward(model, tokens)
        model.zero_grad()  # last, so that a step's peak memory counts its gradients

    def check(model: Any, tokens: Any) -> tuple[Any, ...]:
        return backward(model, tokens), *(parameter.grad for parameter in model.parameters())

    inputs = (_tokens(model, batch, length),)
    return Work(model, step, [inputs] * 2, lambda: inputs, check, ours=ours, others=others)


def _fused(model: Any) -> Any:
    from ...torch import accelerate

    return accelerate(copy.deepcopy(model), loss=True)


def _compiled_peers(model: Any, layers: str) -> dict[str, Any]:
    import torch

    torch.compiler.reset()  # earlier models count towards the limit on recompiling
    by_layer = _by_layer(copy.deepcopy(model), layers)
    by_layer.loss_function = torch.compile(by_layer.loss_function)
    whole = torch.compile(copy.deepcopy(model))
    return {"torch.compile": whole, "torch.compile by layer": by_layer}


def _by_layer(model: Any, layers: str) -> Any:
    for layer in model.get_submodule(layers):
        layer.compile()
    return model


def _with_liger(model: Any, **parts: bool) -> Any:
    """A patched copy. Liger also patches transformers' module, which the other contenders share."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    model, shared = copy.deepcopy(model), vars(modeling_llama)
    plain = dict(shared)
    try:
        apply_liger_kernel_to_llama(model=model, **parts)
        patched = dict(shared)
    finally:
        shared.update(plain)
    model.model.register_forward_pre_hook(lambda *_: shared.update(patched))
    model.model.register_forward_hook(lambda *_: shared.update(plain), always_call=True)
    return model
