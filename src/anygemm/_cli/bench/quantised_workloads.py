"""Llamas in 4 bits, against bfloat16 on a GPU and against llama.cpp on a CPU."""

from __future__ import annotations

import copy
import inspect
import tempfile
from pathlib import Path
from typing import Any

from .workloads import Inputs, Work, llama

STEPS = 32  # that are queued in a round, so that the GPU need not wait for the host
_PROMPT = 64


def _exact_in_4_bits(device: str, dtype: str, sizes: dict[str, Any]) -> Any:
    """Rounding loses nothing of its weights, so the contenders can be held to the same results."""

    model = llama(device, dtype, sizes).requires_grad_(False)
    for weight in model.model.parameters():
        if weight.ndim == 2:
            weight.random_(-7, 8)
            weight[:, ::32], weight[:, 1::32] = -8, 7  # each block spans all the codes
            weight.mul_(2**-8)
    return model


def _cache_keyword(model: Any) -> str:
    """transformers has renamed it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class _Decoder:
    """A model with a static cache, as `generate` compiles it."""

    def __init__(self, model: Any, backend: str) -> None:
        import torch
        import transformers

        self.model = model
        self.cache = transformers.StaticCache(model.config, max_cache_len=_PROMPT + 2 * STEPS)
        mode = "reduce-overhead" if backend == "inductor" else None
        self.compiled = torch.compile(model, fullgraph=True, dynamic=False, backend=backend, mode=mode)


def compiled_decoding(device: str, sizes: dict[str, Any], backend: str = "inductor") -> Work:
    import torch

    from ...torch import quantize

    def step(decoder: _Decoder, token: Any, position: Any) -> Any:
        with torch.no_grad():
            torch.compiler.cudagraph_mark_step_begin()
            return decoder.compiled(token, position_ids=position, **{keyword: decoder.cache}).logits

    def restarted() -> Inputs:
        for decoder in decoders:
            decoder.cache.reset()
            with torch.no_grad():
                decoder.model(prompt, logits_to_keep=1, **{keyword: decoder.cache})
        return inputs

    plain = _exact_in_4_bits(device, "bfloat16", sizes)
    keyword = _cache_keyword(plain)
    decoders = [_Decoder(x, backend) for x in (plain, quantize(copy.deepcopy(plain), "int4"))]
    prompt = torch.randint(plain.config.vocab_size, (1, _PROMPT), device=device)
    inputs = prompt[:, :1].clone(), torch.full((1, 1), _PROMPT, device=device)
    # The next replay of a CUDA graph overwrites its result, so the check copies that.
    return Work(decoders[0], step, [restarted()] * 4, restarted, lambda *x: (step(*x).clone(),), decoders[1])


def against_llama_cpp(device: str, length: int, new_tokens: int, sizes: dict[str, Any]) -> Work:
    """Each contender reads `length` tokens at once and `new_tokens` one by one, and gives the last logits."""
    import numpy as np
    import torch

    from ...torch import quantize
    from .llama_cpp_peer import LlamaCpp

    def ours(pieces: list[list[int]]) -> Any:
        cache = None
        with torch.inference_mode():
            for piece in pieces:
                result = model(torch.tensor([piece]), logits_to_keep=1, **{keyword: cache})
                cache = result[keyword]
        return result.logits[0, 0]

    model = _exact_in_4_bits(device, "float32", sizes)
    keyword = _cache_keyword(model)
    with tempfile.TemporaryDirectory() as folder:
        peer = LlamaCpp(model, Path(folder), torch.get_num_threads())
    quantize(model, "int4", block_size=32)
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=length + new_tokens).tolist()
    inputs = ([tokens[:length], *([token] for token in tokens[length:])],)
    return Work(peer, lambda run, pieces: (run(pieces),), [inputs] * 2, lambda: inputs, ours=ours)
