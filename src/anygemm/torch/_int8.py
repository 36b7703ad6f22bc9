"""Linear layers on the integer units: weights scaled by output channel, and activations by row."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._api.epilogue import epilogue
from .._api.matmul import matmul
from .._api.pack import pack
from .._core.trace import Epilogue, replay
from ._chain import Link
from ._handoff import autocast
from ._shapes import empty_factors
from ._stages import Stage

_LIMIT = 127.0
_TINY = 1e-30  # the step of a row whose elements are all equal


class Quantised(NamedTuple):
    b: Any  # (K, N), in int8
    scales: Tensor
    sums: Tensor  # of each column of b
    fingerprint: Tensor | None


_copies: weakref.WeakKeyDictionary[Any, dict[Hashable, Quantised]] = weakref.WeakKeyDictionary()


@epilogue
def _scaled_down(z: Any, middle: Any, per_step: Any) -> Any:
    return (z - middle) * per_step


def _levels(x: Tensor, middle: Tensor | float, step: Tensor) -> Tensor:
    nothing = empty_factors(x, x.shape)
    return matmul(*nothing, c=x, epilogue=_scaled_down, args=(middle, step.reciprocal()), out_dtype="int8")


def _quantise_rows(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row as `levels * step + middle`. Activations are lopsided, so centring them gains a bit."""
    high, low = x.amax(-1, keepdim=True).float(), x.amin(-1, keepdim=True).float()
    middle = low.lerp(high, 0.5)
    step = high.sub_(middle).div_(_LIMIT).clamp_(min=_TINY)
    return _levels(x, middle, step), step, middle


@functools.lru_cache(maxsize=256)
def _scaled_up(stage: Stage, has_bias: bool) -> Epilogue:
    def function(z: Any, step: Any, middle: Any, scales: Any, sums: Any, *rest: Any) -> Any:
        z = (z * step + middle * sums) * scales
        return replay(stage.recorded, [z + rest[0] if has_bias else z, *rest[has_bias:]])

    return Epilogue(function)


def make_watchable(weight: Tensor) -> None:
    """Moves a weight that is mapped from a file, as a loaded model's are, into PyTorch's own memory."""
    if type(weight) is nn.Parameter and weight.is_cpu and weight.layout is torch.strided:
        storage = weight.untyped_storage()
        if not (storage.resizable() or storage.is_shared()):
            weight.data = weight.data.clone()


def _quantised(weight: Tensor, is_transposed: bool) -> Quantised:
    """The int8 copy of a weight as it is now.

    Version counters miss writes through `.data`. So the storage is marked copy-on-write, a mark that any
    access for writing removes. Memory that PyTorch shares or does not own is read on each call instead.
    """
    storage, rows = weight.untyped_storage(), weight if is_transposed else weight.t()
    can_watch = storage.resizable() and (weight.is_cuda or not storage.is_shared()) and not weight.is_pinned()
    fingerprint = None if can_watch else _fingerprint(rows)
    copies = _copies.setdefault(storage, {})
    if can_watch and not torch._C._is_cow_tensor(weight):
        copies.clear()
    key = (rows.storage_offset(), rows.shape, rows.stride(), rows.dtype, can_watch)
    known = copies.get(key)
    if known is None or (fingerprint is not None and not torch.equal(fingerprint, known.fingerprint)):
        steps = (rows.abs().amax(-1, keepdim=True).float() / _LIMIT).clamp_(min=_TINY)
        levels = _levels(rows, 0.0, steps)
        b = levels.t() if levels.is_cuda else pack(levels.t())
        known = copies[key] = Quantised(b, steps[:, 0], levels.sum(-1).float(), fingerprint)
        if can_watch:
            torch._lazy_clone(weight)  # dropped at once, so the next write takes the memory back uncopied
    return known


def _fingerprint(rows: Tensor) -> Tensor:
    return matmul(rows, _probe(rows.shape[1], rows.dtype, rows.device), out_dtype="float32")


@functools.lru_cache(maxsize=64)
def _probe(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.rand(size, generator=generator, device="cpu") + 1).to(device, dtype)


class _NoGradient(torch.autograd.Function):  # type: ignore[misc]
    """Lets a forward pass run with gradients on, but not a backward pass go wrong unnoticed."""

    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *sources: Tensor) -> Tensor:
        return results.pop()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> None:
        raise RuntimeError('weights="int8" is for inference; call accelerate(model) again to train the model')


@torch._disable_dynamo  # type: ignore[untyped-decorator]
def run_quantised(x: Tensor, module: nn.Module, link: Link, other: Tensor | None, invariant: bool) -> Tensor:
    weight, dtype = module.weight, autocast([x.new_empty(0)], x.device.type)[0].dtype
    extras = [tensor for tensor in (module.bias, other) if tensor is not None]
    with torch.no_grad(), torch._C._DisableAutocast():
        b, scales, sums, _ = _quantised(weight, link.is_transposed)
        levels, step, middle = _quantise_rows(x)
        function, args = (
            _scaled_up(link.stage, module.bias is not None),
            (step, middle, scales, sums, *extras),
        )
        y = matmul(levels, b, epilogue=function, args=args, out_dtype=dtype, invariant=invariant)
    return _NoGradient.apply([y], x, weight, *extras) if torch.is_grad_enabled() else y
