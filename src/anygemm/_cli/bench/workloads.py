"""The work of each whole model. Weights are random and made on the device, so nothing is downloaded."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Inputs = tuple[Any, ...]


class Work(NamedTuple):
    """`step(model, *inputs)` is what is timed."""

    model: Any
    step: Callable[..., Any]
    warm_up: Sequence[Inputs]
    timed: Callable[[], Inputs]  # gives the inputs of the next timed step
    check: Callable[..., tuple[Any, ...]] | None = None  # gives the tensors to compare, if `step` does not
    ours: Any = None  # what races `model`, if that is not its accelerated copy
    others: dict[str, Any] | None = None  # more peers, by name; peak memory is then measured too


def _repeated(model: Any, step: Callable[..., Any], *inputs: Any) -> Work:
    return Work(model, step, [inputs] * 2, lambda: inputs)


def _built(device: str, dtype: str, name: str, config: Any) -> Any:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    with torch.device(device):
        return getattr(transformers, name)(config).to(getattr(torch, dtype))


def _tokens(model: Any, *shape: int) -> Any:
    import torch

    return torch.randint(model.config.vocab_size, shape, device=model.device)


def block(device: str, dtype: str, tokens: int, width: int) -> Work:
    import torch

    def step(model: Any, x: Any, dy: Any) -> tuple[Any, ...]:
        y = model(x)
        return y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], dy)

    options = {"device": device, "dtype": getattr(torch, dtype)}
    up, down = torch.nn.Linear(width, 4 * width, **options), torch.nn.Linear(4 * width, width, **options)
    inputs = [
        (torch.randn(tokens, width, **options).requires_grad_(), torch.randn(tokens, width, **options))
        for _ in range(2)
    ]
    return Work(torch.nn.Sequential(up, torch.nn.GELU(), down), step, inputs, lambda: inputs[0])


def gpt2_training(device: str, dtype: str, batch: int, length: int, **sizes: Any) -> Work:
    import transformers

    def step(model: Any, tokens: Any) -> tuple[Any, ...]:
        model.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        return loss.detach(), *(parameter.grad for parameter in model.parameters())

    config = transformers.GPT2Config(
        resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False, **sizes
    )
    model = _built(device, dtype, "GPT2LMHeadModel", config).train()
    return _repeated(model, step, _tokens(model, batch, length))


def bert_inference(device: str, dtype: str, batch: int, length: int, **sizes: Any) -> Work:
    import torch
    import transformers

    def step(model: Any, tokens: Any) -> tuple[Any, ...]:
        with torch.inference_mode():
            return (model(tokens).last_hidden_state,)

    model = _built(device, dtype, "BertModel", transformers.BertConfig(**sizes)).eval()
    return _repeated(model, step, _tokens(model, batch, length))


def bert_fine_tuning(device: str, dtype: str, batch: int, length: int, **sizes: Any) -> Work:
    import torch
    import transformers

    optimisers: dict[Any, Any] = {}

    def step(model: Any, tokens: Any, labels: Any) -> Any:
        if model not in optimisers:
            # A rate of zero does all the work of a step, and keeps the contenders' weights equal.
            optimisers[model] = torch.optim.AdamW(model.parameters(), lr=0.0)
        optimisers[model].zero_grad()
        loss = model(tokens, labels=labels).loss
        loss.backward()
        optimisers[model].step()
        return loss.detach()

    def check(model: Any, *inputs: Any) -> tuple[Any, ...]:
        # The gradients are compared as one, since some, such as the keys' biases, are only rounding noise.
        return step(model, *inputs), torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    config = transformers.BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes)
    model = _built(device, dtype, "BertForSequenceClassification", config).train()
    labels = torch.zeros(batch, dtype=torch.int64, device=device)
    return _repeated(model, step, _tokens(model, batch, length), labels)._replace(check=check)


def experts(device: str, dtype: str, tokens: int, sizes: dict[str, Any], backward: bool) -> Work:
    """One layer of them, in transformers' `grouped_mm`, with random routing."""
    import torch

    def step(layer: Any, x: Any, chosen: Any, shares: Any, dy: Any) -> tuple[Any, ...]:
        with torch.set_grad_enabled(backward):
            y = layer(x, chosen, shares)
        return y.detach(), *(torch.autograd.grad(y, [x, shares, *layer.parameters()], dy) if backward else ())

    model = _mixture(device, dtype, sizes | {"num_hidden_layers": 1})
    config, options = model.config, {"device": device, "dtype": getattr(torch, dtype)}
    x, dy = (torch.randn(tokens, config.hidden_size, **options) for _ in range(2))
    scores, chosen = torch.randn(tokens, config.num_experts, device=device).topk(config.num_experts_per_tok)
    shares = scores.softmax(-1).to(x.dtype).requires_grad_()
    return _repeated(model.model.layers[0].mlp.experts, step, x.requires_grad_(), chosen, shares, dy)


def mixture_training(device: str, dtype: str, batch: int, length: int, sizes: dict[str, Any]) -> Work:
    import torch

    def step(model: Any, tokens: Any) -> Any:
        model.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        return loss.detach()

    def check(model: Any, tokens: Any) -> tuple[Any, ...]:
        # A rounding can send a token to another expert, so the gradients are compared by their norms.
        loss = step(model, tokens)
        return loss, torch.stack([x.grad.norm(dtype=torch.float32) for x in model.parameters()])

    model = _mixture(device, dtype, sizes).train()
    return _repeated(model, step, _tokens(model, batch, length))._replace(check=check)


def _mixture(device: str, dtype: str, sizes: dict[str, Any]) -> Any:
    import transformers

    config = transformers.Qwen3MoeConfig(use_cache=False, experts_implementation="grouped_mm", **sizes)
    return _built(device, dtype, "Qwen3MoeForCausalLM", config)


def llama(device: str, dtype: str, sizes: dict[str, Any]) -> Any:
    import transformers

    return _built(device, dtype, "LlamaForCausalLM", transformers.LlamaConfig(**sizes)).eval()


def llama_prompts(device: str, dtype: str, length: int, sizes: dict[str, Any]) -> Work:
    """Prompts of up to `length` tokens, after a warm-up on every 16th length."""
    import torch

    def step(model: Any, tokens: Any) -> tuple[Any, ...]:
        with torch.inference_mode():
            return (model(tokens, logits_to_keep=1).logits,)

    # The contenders share PyTorch's caches, so they must not share a length: each round has two neighbours.
    shorter = [count for count in range(17, length - 1, 2) if (count + 1) % 16]
    random.Random(0).shuffle(shorter)
    lengths = (count + more for count in shorter for more in (0, 1))

    def timed() -> Inputs:
        if (count := next(lengths, None)) is None:
            raise ValueError(f"there are new lengths for only {len(shorter) - 1} rounds")
        return (_tokens(model, 1, count),)

    model = llama(device, dtype, sizes)
    return Work(model, step, [(_tokens(model, 1, count),) for count in range(length, 0, -16)], timed)


def llama_generation(device: str, dtype: str, length: int, new_tokens: int, sizes: dict[str, Any]) -> Work:
    import torch

    def step(model: Any, tokens: Any) -> Any:
        counts = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        mask = torch.ones_like(tokens)
        return model.generate(tokens, attention_mask=mask, do_sample=False, pad_token_id=0, **counts)

    def check(model: Any, tokens: Any) -> tuple[Any, ...]:
        # With random weights a rounding can change the likeliest token, so both decode the same one.
        with torch.no_grad():
            prompt = model(tokens, use_cache=True, logits_to_keep=1)
            return prompt.logits, model(tokens[:, :1], past_key_values=prompt.past_key_values).logits

    model = llama(device, dtype, sizes)
    inputs = (_tokens(model, 1, length),)
    return Work(model, step, [inputs], lambda: inputs, check)
