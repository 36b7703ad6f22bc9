"""The `autograd` group: the host's time for a product, forward and backward, in a chain of small ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from ... import matmul, plan
from ..._core import dtypes
from ..case import Case
from . import timing
from .outcome import Outcome, Settings

CHAIN = 20


def measure(case: Case, settings: Settings) -> Outcome:
    """Each result is the next product's `a`, so N equals K."""
    import torch

    torch.manual_seed(0)
    options = {"dtype": getattr(torch, case.dtype), "device": settings.device}
    x, dy = (torch.randn(case.m, case.k, **options) for _ in range(2))
    weights = [torch.randn(case.k, case.n, **options) * case.k**-0.5 for _ in range(CHAIN)]
    outcome = Outcome(algorithm=plan(x, weights[0]).algorithm)
    leaves = [leaf.requires_grad_() for leaf in (x, *weights)]

    entries = [
        timing.Entry(functools.partial(_step, product), [(dy, *leaves)]) for product in (matmul, torch.mm)
    ]
    for entry in entries:
        entry.function(*entry.arguments[0])  # compiles
    pace, drain = timing.FULL.with_rounds(settings.rounds), timing.drain_of(settings.device)
    ours, theirs = timing.race_on_host(entries, 1 if drain else settings.threads, pace, drain)
    our_seconds, their_seconds = ([seconds / CHAIN for seconds in x.seconds] for x in (ours, theirs))
    outcome.set_times(our_seconds, {"torch.mm": their_seconds})

    exact = _step(torch.mm, dy.double(), *(leaf.detach().double().requires_grad_() for leaf in leaves))
    # Each product of the chain adds an independent error: its rounding, and that of its sums.
    allowed = math.sqrt(2 * CHAIN) * (dtypes.BY_NAME[case.dtype].eps + math.sqrt(case.k) * dtypes.FLOAT32.eps)
    wrong, errors = 0, []
    for mine, known in zip(ours.result, exact, strict=True):
        difference = (mine.double() - known).abs()
        wrong += int((~(difference <= allowed * known.abs().max())).sum())  # written so that NaN is wrong
        errors.append(float(difference.norm() / known.norm()))
    outcome.relative_error = max(errors)
    if wrong:
        outcome.fault = f"{wrong} elements of the result and the gradients are out of bounds"
    return outcome


def _step(product: Callable[[Any, Any], Any], dy: Any, x: Any, *weights: Any) -> tuple[Any, ...]:
    import torch

    y = x
    for weight in weights:
        y = product(y, weight)
    return y.detach(), *torch.autograd.grad(y, [x, *weights], dy)
