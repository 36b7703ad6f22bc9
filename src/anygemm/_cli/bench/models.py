"""Whole models, before and after `anygemm.torch.accelerate`. The measuring happens in a worker process."""

from __future__ import annotations

import copy
import importlib.util
import platform
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from . import timing
from .measure import Settings


class Model(NamedTuple):
    label: str
    target: float
    tolerance: float  # of a result's error, relative to its norm, against the unchanged model
    package: str  # that it needs


class Result(NamedTuple):
    seconds: float
    peer_seconds: dict[str, float]
    peer: str  # the fastest
    ratio: float
    relative_error: float


MODELS = {
    "cuda": {
        "gpt2": Model("GPT-2 small training step, bfloat16, 8x1024 tokens", 1.45, 0.05, "transformers"),
        "block": Model("1024-4096-1024 GELU block, forward and backward, 8192 tokens", 1.10, 0.02, "torch"),
    },
    "cpu": {
        "bert": Model("BERT-base inference, float32, 8x128 tokens", 1.5, 1e-4, "transformers"),
        "bert-int8": Model('the same with weights="int8"', 3.0, 0.1, "transformers"),
    },
}
_STEPS = 15  # on a shared processor, one step can take a third longer than the next
_TARGETS_ON_INTEL = {"bert": 1.05}  # PyTorch's float32 product is slow only on other processors


def target(name: str, device: str) -> float:
    known, facts = MODELS[device][name].target, Path("/proc/cpuinfo")
    is_intel = "GenuineIntel" in (facts.read_text() if facts.exists() else platform.processor())
    return _TARGETS_ON_INTEL.get(name, known) if is_intel else known


def missing_package(model: Model) -> str | None:
    return next((name for name in ("torch", model.package) if not importlib.util.find_spec(name)), None)


def measure(name: str, settings: Settings) -> Result:
    import torch

    torch.manual_seed(0)
    if settings.device == "cuda":
        peers, timed = (_block if name == "block" else _gpt2)(settings)
    else:
        peers, timed = _bert(settings, "int8" if name == "bert-int8" else None)
    ours, *theirs = timed
    pairs = zip(ours.result, theirs[0].result, strict=True)
    errors = [float((mine.double() - known.double()).norm() / known.double().norm()) for mine, known in pairs]
    seconds = {peer: statistics.median(x.seconds) for peer, x in zip(peers, theirs, strict=True)}
    ratio, peer = min((timing.paired_ratio(x, ours), peer) for peer, x in zip(peers, theirs, strict=True))
    worst = float(torch.tensor(errors).max())  # NaN if any is
    return Result(statistics.median(ours.seconds), seconds, peer, ratio, worst)


def _accelerated(model: Any, weights: str | None = None) -> Any:
    from ...torch import accelerate

    return accelerate(copy.deepcopy(model), weights=weights)


def _entries(
    step: Callable[..., Any], models: list[Any], inputs: list[tuple[Any, ...]]
) -> list[timing.Entry]:
    return [timing.Entry(step, [(model, *one) for one in inputs]) for model in models]


def _block(settings: Settings) -> tuple[list[str], list[timing.Timed]]:
    import torch

    def step(model: Any, x: Any, dy: Any) -> tuple[Any, ...]:
        y = model(x)
        return y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], dy)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        layers = torch.nn.Linear(1024, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 1024)
        model = torch.nn.Sequential(*layers).to("cuda", torch.bfloat16)
        pairs = [torch.randn(2, 8192, 1024, device="cuda", dtype=torch.bfloat16) for _ in range(2)]
        inputs = [(x.requires_grad_(), dy) for x, dy in (map(torch.clone, pair) for pair in pairs)]
        models = [_accelerated(model), model, torch.compile(copy.deepcopy(model))]
        return ["eager", "torch.compile"], timing.race_in_graphs(
            _entries(step, models, inputs), timing.FULL.with_rounds(settings.rounds)
        )


def _gpt2(settings: Settings) -> tuple[list[str], list[timing.Timed]]:
    """By the clock, as an eager training loop runs, so that the host's time counts too."""
    import torch
    import transformers

    def step(model: Any, tokens: Any) -> tuple[Any, ...]:
        model.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.cuda.synchronize()
        return loss.detach(), *(parameter.grad for parameter in model.parameters())

    transformers.logging.set_verbosity_error()
    config = transformers.GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(config).to(torch.bfloat16).train()
        inputs = [(torch.randint(config.vocab_size, (8, 1024)),) for _ in range(2)]
    entries = _entries(step, [_accelerated(model), model], inputs)
    return ["eager"], _race(entries, settings.rounds or _STEPS)


def _bert(settings: Settings, weights: str | None) -> tuple[list[str], list[timing.Timed]]:
    import torch
    import transformers

    def step(model: Any, tokens: Any) -> tuple[Any, ...]:
        with torch.inference_mode():
            return (model(tokens).last_hidden_state,)

    model = transformers.BertModel(transformers.BertConfig()).eval()
    inputs = [(torch.randint(model.config.vocab_size, (8, 128)),) for _ in range(2)]
    entries = _entries(step, [_accelerated(model, weights), model], inputs)
    return ["eager"], _race(entries, settings.rounds or _STEPS)


def _race(entries: list[timing.Entry], rounds: int) -> list[timing.Timed]:
    """Single steps in shuffled order, after one that compiles. A step is long enough to warm itself."""
    results = [entry.function(*entry.arguments[-1]) for entry in entries]
    times: list[list[float]] = [[] for _ in entries]
    for turn in range(rounds):
        for index in random.sample(range(len(entries)), len(entries)):
            function, arguments = entries[index]
            start = time.perf_counter()
            results[index] = function(*arguments[turn % len(arguments)])
            times[index].append(time.perf_counter() - start)
    return [timing.Timed(seconds, result) for seconds, result in zip(times, results, strict=True)]
