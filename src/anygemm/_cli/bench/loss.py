"""The `loss` groups: the mean cross-entropy of M tokens over N classes, with both factors' gradients."""

from __future__ import annotations

import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any

from ... import linear_cross_entropy
from ..._core import dtypes
from ..._core.sizes import ceil_div
from ..._loss.gradients import GPU_BYTES
from ..case import Case
from ..terminal import duration
from . import memory, timing
from .check import PEER_RELATIVE_ERROR, Verdict
from .outcome import Outcome, Settings

Loss = Callable[[Any, Any, Any], Any]  # of x, weight and target

_IGNORED = -100
_CHECKED_AT_ONCE = {"cpu": 1 << 23, "cuda": 1 << 28}  # logits
_PACE = timing.Pace(9, 3.0, 0.0)


def measure(case: Case, settings: Settings) -> Outcome:
    device, outcome = settings.device, Outcome(algorithm="linear_cross_entropy")
    operands = _operands(case, device)
    exact = _exact(*operands)
    entries = {"anygemm": _entry(linear_cross_entropy, operands)}
    outcome.fault, outcome.relative_error = _judge(case, entries["anygemm"].function(*operands), exact)
    errors = {}
    for name, make in _peers(case, device, outcome.notes).items():
        try:
            entry = _entry(make(), operands)
            errors[name] = _judge(case, entry.function(*operands), exact).relative_error
            entries[name] = entry
        except Exception as failure:  # each peer's compiler has errors of its own
            outcome.notes.append(f"{name} cannot run this: {failure!r:.200}")
    del exact

    pace = _PACE.with_rounds(settings.rounds)
    if device == "cuda":
        ours, *others = timing.race_by_events(list(entries.values()), pace)
    else:
        ours, *others = (
            x.seconds for x in timing.race_on_host(list(entries.values()), settings.threads, pace)
        )
    times = dict(zip(errors, others, strict=True))
    for name, error in errors.items():
        if not error <= PEER_RELATIVE_ERROR:
            taken = duration(min(times.pop(name)))
            outcome.notes.append(f"{name} is left out: its relative error is {error:.2g}; it took {taken}")
    outcome.set_times(ours, times)
    outcome.set_peaks({name: memory.peak_bytes(entries[name], device) for name in ("anygemm", *times)})
    return outcome


def _operands(case: Case, device: str) -> tuple[Any, Any, Any]:
    import torch

    torch.manual_seed(0)
    options = {"dtype": getattr(torch, case.dtype), "device": device}
    x, weight = torch.randn(case.m, case.k, **options), torch.randn(case.n, case.k, **options) * case.k**-0.5
    target = torch.randint(case.n, (case.m,), device=device)
    target[7::512] = _IGNORED
    return x.requires_grad_(), weight.requires_grad_(), target


def _entry(loss: Loss, operands: tuple[Any, Any, Any]) -> timing.Entry:
    import torch

    def step(x: Any, weight: Any, target: Any) -> tuple[Any, ...]:
        result = loss(x, weight, target)
        return result.detach(), *torch.autograd.grad(result, [x, weight])

    return timing.Entry(step, [operands])


def _plain(x: Any, weight: Any, target: Any) -> Any:
    """The loss as transformers computes it."""
    from torch.nn import functional

    return functional.cross_entropy(functional.linear(x, weight).float(), target)


def _peers(case: Case, device: str, notes: list[str]) -> dict[str, Callable[[], Loss]]:
    """For each peer, a function that builds it and may fail."""
    import torch

    peers: dict[str, Callable[[], Loss]] = {}
    bands = ceil_div(case.m * case.n * dtypes.BY_NAME[case.dtype].size, GPU_BYTES)
    if bands == 1:  # beyond that, PyTorch would need tens of gigabytes
        peers["torch"] = lambda: _plain
    if device != "cuda":
        return peers
    if bands == 1:
        peers["torch.compile"] = lambda: torch.compile(_plain, fullgraph=True, dynamic=False)
    optional: dict[str, dict[str, Callable[[], Loss]]] = {
        "liger_kernel": {
            "Liger": _liger,
            # With as much room for logits as we take.
            "Liger, 2 GiB": functools.partial(_liger, chunk_mem_const=ceil_div(case.n, case.k * bands)),
        },
        "cut_cross_entropy": {"cut-cross-entropy": _cut_cross_entropy},
    }
    for package, makers in optional.items():
        if importlib.util.find_spec(package):
            peers |= makers
        else:
            notes.append(f"a peer is missing (pip install {package.replace('_', '-')})")
    return peers


def _liger(**options: Any) -> Loss:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return functools.partial(liger_fused_linear_cross_entropy, **options)


def _cut_cross_entropy() -> Loss:
    """Cut-cross-entropy without its filter, which drops the small terms of the gradients."""
    import cut_cross_entropy

    return functools.partial(cut_cross_entropy.linear_cross_entropy, filter_eps=None)


def _exact(x: Any, weight: Any, target: Any) -> tuple[Any, Any, Any]:
    """The loss and the gradients in float64, from a band of logits at a time."""
    import torch

    x, weight, is_counted = x.detach(), weight.detach().double(), target != _IGNORED
    shares = (is_counted.double() / is_counted.sum())[:, None]
    loss, dx, dweight = weight.new_zeros(()), weight.new_empty(x.shape), torch.zeros_like(weight)
    height = max(_CHECKED_AT_ONCE[x.device.type] // len(weight), 1)
    for first in range(0, len(x), height):
        band = slice(first, first + height)
        rows, columns = x[band].double(), target[band].clamp(min=0)[:, None]
        logarithms = (rows @ weight.T).log_softmax(1)
        loss -= (logarithms.gather(1, columns) * shares[band]).sum()
        slopes = logarithms.exp_().mul_(shares[band]).scatter_add_(1, columns, -shares[band])
        dx[band] = slopes @ weight
        dweight.addmm_(slopes.T, rows)
    return loss, dx, dweight


def _judge(case: Case, results: tuple[Any, ...], exact: tuple[Any, ...]) -> Verdict:
    """A gradient's element is held to its own row's largest, as the rows of rare classes are small."""
    wrong, errors = 0, []
    for mine, known in zip(results, exact, strict=True):
        difference = (mine.double() - known).abs()
        if known.ndim:
            allowed = max(4 * dtypes.BY_NAME[case.dtype].eps, 1e-4) * known.abs().amax(1, keepdim=True)
        else:
            allowed = 1e-4 * known.abs()
        wrong += int((~(difference <= allowed)).sum())  # written so that NaN is wrong
        errors.append(float((difference.norm() / known.norm()).nan_to_num(math.inf)))
    fault = f"{wrong} elements of the loss and the gradients are out of bounds" if wrong else None
    return Verdict(fault, max(errors))
