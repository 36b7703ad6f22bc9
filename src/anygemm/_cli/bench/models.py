"""Whole models, before and after `anygemm.torch.accelerate`. The measuring happens in a worker process."""

from __future__ import annotations

import copy
import gc
import importlib.util
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from . import memory, quantised_workloads, timing, training_workloads, workloads
from .outcome import Settings
from .workloads import Work


class Model(NamedTuple):
    label: str
    target: float
    tolerance: float  # of a result's error, relative to its norm, against the unchanged model
    work: Callable[[str], Work]  # takes the device
    package: str = "transformers"  # that it needs; several are set apart by spaces
    rounds: int = 15  # on a shared processor, one step can take a third longer than the next
    steps_a_round: int = 1
    memory_target: float | None = None  # the most that our peak memory may be, as a share of the peer's
    weights: str | None = None  # for `accelerate`
    in_graphs: bool = False  # and against torch.compile too; the others are timed by the clock
    peer: str = "eager"  # the name of the unchanged model
    without_vnni: float | None = None  # the target there, if it is another


class Result(NamedTuple):
    seconds: float
    peer_seconds: dict[str, float]
    peer: str  # the fastest
    ratio: float
    relative_error: float
    peak_bytes: int | None = None  # of one step, without the weights
    peer_peak_bytes: dict[str, int] | None = None


def _llama(width: int, inner: int, layers: int, heads: int, key_heads: int, words: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": words,
    }


_LLAMA_1B = _llama(2048, 8192, 16, 32, 8, 128256) | {"tie_word_embeddings": True}
_LLAMA_8B_IN_8_LAYERS = _llama(4096, 14336, 8, 32, 8, 128256)
_SMOLLM2 = _llama(576, 1536, 30, 9, 3, 49152) | {"tie_word_embeddings": True}
_LLAMA_1B_IN_4_LAYERS = _llama(2048, 8192, 4, 32, 8, 32000)
_QWEN3_MOE = _llama(2048, 6144, 2, 32, 4, 32000) | {
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
_EXPERTS = partial(workloads.experts, dtype="bfloat16", tokens=8192, sizes=_QWEN3_MOE)
_LLAMA_CPP = partial(quantised_workloads.against_llama_cpp, sizes=_LLAMA_1B_IN_4_LAYERS)
_AGAINST_LLAMA_CPP: dict[str, Any] = {
    "package": "transformers gguf llama_cpp",
    "peer": "llama.cpp",
    "rounds": 7,
}
_BLOCK = partial(workloads.block, dtype="bfloat16", tokens=8192, width=1024)
_LLAMA_TRAINING: dict[str, Any] = {"dtype": "bfloat16", "batch": 4, "length": 2048, "sizes": _LLAMA_1B}
_BLOCK_LABEL = "1024-4096-1024 GELU block, forward and backward, 8192 tokens"
_CPU_BERT = partial(workloads.bert_inference, dtype="float32", batch=8, length=128)

MODELS = {
    "cuda": {
        "gpt2": Model(
            "GPT-2 small training step, bfloat16, 8x1024 tokens",
            1.45,
            0.05,
            partial(workloads.gpt2_training, dtype="bfloat16", batch=8, length=1024),
        ),
        "gpt2-loss": Model(
            "GPT-2 small training step with loss=True, bfloat16, 8x1024 tokens",
            1.0,
            0.05,
            partial(training_workloads.gpt2, dtype="bfloat16", batch=8, length=1024),
        ),
        "llama-loss": Model(
            "Llama-3.2-1B's shape, a training step with loss=True, bfloat16, 4x2048 tokens",
            1.10,
            0.1,
            partial(training_workloads.llama, **_LLAMA_TRAINING),
            memory_target=0.65,
        ),
        "llama-liger": Model(
            "Llama-3.2-1B's shape, a training step with loss=True and Liger's RMSNorm and RoPE",
            1.10,
            0.1,
            partial(training_workloads.llama_with_liger, **_LLAMA_TRAINING),
            "transformers liger_kernel",
        ),
        "llama-compiled": Model(
            "Llama-3.2-1B's shape, a training step with loss=True, compiled by layer",
            1.0,
            0.1,
            partial(training_workloads.llama_compiled, **_LLAMA_TRAINING),
        ),
        "block": Model(
            f"{_BLOCK_LABEL}, in CUDA graphs", 1.10, 0.02, _BLOCK, "torch", timing.FULL.rounds, in_graphs=True
        ),
        "block-clock": Model(_BLOCK_LABEL, 1.0, 0.02, _BLOCK, "torch", 31, steps_a_round=10),
        **{
            f"bert-{batch}": Model(
                f"BERT-base inference, bfloat16, {batch}x128 tokens",
                0.98,
                0.05,
                partial(workloads.bert_inference, dtype="bfloat16", batch=batch, length=128),
                rounds=61,
            )
            for batch in (1, 64)
        },
        "bert-tuning": Model(
            "BERT-base fine-tuning step, bfloat16, 16x128 tokens",
            0.98,
            0.05,
            partial(workloads.bert_fine_tuning, dtype="bfloat16", batch=16, length=128),
            rounds=31,
        ),
        "llama-prompts": Model(
            "Llama-3.2-1B's shape, bfloat16, a prompt of a new length each time",
            1.0,
            0.1,
            partial(workloads.llama_prompts, dtype="bfloat16", length=512, sizes=_LLAMA_1B),
            rounds=31,
        ),
        "llama-generate": Model(
            "8 layers of Llama-3-8B's shape, bfloat16, generating 48 tokens after 64",
            1.0,
            0.1,
            partial(
                workloads.llama_generation,
                dtype="bfloat16",
                length=64,
                new_tokens=48,
                sizes=_LLAMA_8B_IN_8_LAYERS,
            ),
            rounds=7,
        ),
        "experts": Model(
            "128 experts of 768, top 8, width 2048, bfloat16, 8192 tokens",
            2.5,
            0.02,
            partial(_EXPERTS, backward=False),
            steps_a_round=5,
            peer="grouped_mm",
        ),
        "experts-backward": Model(
            "128 experts of 768, top 8, width 2048, bfloat16, 8192 tokens, with backward",
            2.0,
            0.02,
            partial(_EXPERTS, backward=True),
            steps_a_round=5,
            peer="grouped_mm",
        ),
        "qwen3-moe": Model(
            "two Qwen3-MoE layers' training step, bfloat16, 4x2048 tokens",
            1.25,
            0.05,
            partial(workloads.mixture_training, dtype="bfloat16", batch=4, length=2048, sizes=_QWEN3_MOE),
        ),
        "llama-int4": Model(
            "16 layers of Llama-3-8B's shape, int4, a compiled decoding step",
            2.0,
            0.1,
            partial(quantised_workloads.compiled_decoding, sizes=_llama(4096, 14336, 16, 32, 8, 128256)),
            steps_a_round=quantised_workloads.STEPS,
            peer="bfloat16",
        ),
    },
    "cpu": {
        "bert": Model("BERT-base inference, float32, 8x128 tokens", 1.05, 1e-4, _CPU_BERT),
        "bert-int8": Model(
            'BERT-base inference, weights="int8", 8x128 tokens',
            2.0,
            0.1,
            _CPU_BERT,
            weights="int8",
            without_vnni=1.0,
        ),
        "smollm2": Model(
            "SmolLM2-135M's shape, float32, decoding 16 tokens",
            0.98,
            1e-4,
            partial(workloads.llama_generation, dtype="float32", length=1, new_tokens=16, sizes=_SMOLLM2),
        ),
        "int4-decode": Model(
            "4 layers of Llama-3.2-1B's width, int4, decoding 16 tokens",
            1.2,
            0.1,
            partial(_LLAMA_CPP, length=1, new_tokens=15),
            without_vnni=1.0,
            **_AGAINST_LLAMA_CPP,
        ),
        "int4-prompt": Model(
            "4 layers of Llama-3.2-1B's width, int4, a prompt of 256 tokens",
            2.0,
            0.1,
            partial(_LLAMA_CPP, length=256, new_tokens=0),
            without_vnni=1.2,
            **_AGAINST_LLAMA_CPP,
        ),
    },
}


def target(model: Model) -> float:
    return model.target if model.without_vnni is None or has_vnni() else model.without_vnni


def has_vnni() -> bool:
    from ..._engines.cpu import isa

    return "vnni" in isa.host().units


def missing_package(model: Model) -> str | None:
    return next(
        (name for name in ("torch", *model.package.split()) if not importlib.util.find_spec(name)), None
    )


def measure(model: Model, settings: Settings) -> Result:
    import torch

    gc.collect()  # the last model's weights
    torch.manual_seed(0)
    race = _race_in_graphs if model.in_graphs else _race_by_clock
    ours, theirs = race(model, settings)
    pairs = zip(ours.result, theirs[model.peer].result, strict=True)
    errors = [float((mine.double() - known.double()).norm() / known.double().norm()) for mine, known in pairs]
    seconds = {peer: statistics.median(timed.seconds) for peer, timed in theirs.items()}
    ratio, peer = min((timing.paired_ratio(x.seconds, ours.seconds), peer) for peer, x in theirs.items())
    worst = float(torch.tensor(errors).max())  # NaN if any is
    peaks = {peer: timed.peak_bytes for peer, timed in theirs.items() if timed.peak_bytes is not None}
    return Result(
        statistics.median(ours.seconds), seconds, peer, ratio, worst, ours.peak_bytes, peaks or None
    )


def _accelerated(model: Model, work: Work) -> Any:
    from ...torch import accelerate

    if work.ours is not None:
        return work.ours
    return accelerate(copy.deepcopy(work.model), weights=model.weights)


def _race_in_graphs(model: Model, settings: Settings) -> tuple[timing.Timed, dict[str, timing.Timed]]:
    import torch

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        work = model.work(settings.device)
        modules = _accelerated(model, work), work.model, torch.compile(copy.deepcopy(work.model))
        entries = [timing.Entry(work.step, [(module, *x) for x in work.warm_up]) for module in modules]
        pace = timing.FULL.with_rounds(settings.rounds or model.rounds)
        ours, eager, compiled = timing.race_in_graphs(entries, pace)
    return ours, {"eager": eager, "torch.compile": compiled}


def _race_by_clock(model: Model, settings: Settings) -> tuple[timing.Timed, dict[str, timing.Timed]]:
    """As an eager program runs, so that the host's time counts as well as the device's."""
    work = model.work(settings.device)
    drain = timing.drain_of(settings.device) or (lambda: None)
    others = work.others or {}
    times: dict[Any, list[float]] = {x: [] for x in (_accelerated(model, work), work.model, *others.values())}
    for module in times:
        for inputs in work.warm_up:
            work.step(module, *inputs)
    for _ in range(settings.rounds or model.rounds):
        for module in random.sample(list(times), len(times)):
            inputs = work.timed()
            drain()
            start = time.perf_counter()
            for _ in range(model.steps_a_round):
                work.step(module, *inputs)
            drain()
            times[module].append((time.perf_counter() - start) / model.steps_a_round)
    inputs, check = work.timed(), work.check or work.step
    found = []
    for module, seconds in times.items():
        step = timing.Entry(work.step, [(module, *inputs)])
        peak = None if work.others is None else memory.peak_bytes(step, settings.device)
        found.append(timing.Timed(seconds, check(module, *inputs), peak_bytes=peak))
    return found[0], dict(zip([model.peer, *others], found[1:], strict=True))
