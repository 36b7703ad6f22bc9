"""Linear layers on the integer units: weights scaled by output channel, and activations by row."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..._api.epilogue import epilogue
from ..._api.maps import run_map
from ..._api.matmul import matmul
from ..._api.pack import Packed, pack_scaled
from ..._core.panels import LEAST_STEP, MOST_LEVEL
from ..._core.trace import Epilogue, replay
from .._calls.handoff import autocast
from . import watching
from .chain import Link
from .stages import Stage


class Quantised(NamedTuple):
    b: Tensor  # (K, N), in int8
    scales: Tensor
    sums: Tensor  # of each column of b
    stream: Any = None  # on a GPU, where a kept copy was made
    is_made: Any = None  # the event that follows its making


@epilogue
def _scaled_down(z: Any, middle: Any, per_step: Any) -> Any:
    return (z - middle) * per_step


def _levels(x: Tensor, middle: Tensor | float, step: Tensor, out: Tensor | None = None) -> Tensor:
    return run_map(x, _scaled_down, (middle, step.reciprocal()), out=out, out_dtype="int8")


def _quantise_rows(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row as `levels * step + middle`. Activations are lopsided, so centring them gains a bit."""
    high, low = x.amax(-1, keepdim=True).float(), x.amin(-1, keepdim=True).float()
    middle = low.lerp(high, 0.5)
    step = high.sub_(middle).div_(MOST_LEVEL).clamp_(min=LEAST_STEP)
    return _levels(x, middle, step), step, middle


@functools.lru_cache(maxsize=256)
def _scaled_up(stage: Stage, has_bias: bool) -> Epilogue:
    def function(z: Any, step: Any, middle: Any, scales: Any, sums: Any, *rest: Any) -> Any:
        z = (z * step + middle * sums) * scales
        return replay(stage.recorded, [z + rest[0] if has_bias else z, *rest[has_bias:]])

    return Epilogue(function)


def _quantise_weight(rows: Tensor) -> Quantised:
    """Quantises a weight by row, with no float temporary of its size, which the allocator might keep."""
    peaks = torch.maximum(rows.amax(-1, keepdim=True), rows.amin(-1, keepdim=True).neg_())
    steps = (peaks.float() / MOST_LEVEL).clamp_(min=LEAST_STEP)
    # glibc often cannot reuse one of PyTorch's aligned blocks for the next of its size, as it can NumPy's.
    room = torch.from_numpy(np.empty(rows.shape, np.int8)) if rows.is_cpu else None
    levels = _levels(rows, 0.0, steps, room)
    sums = matmul(levels, levels.new_ones(levels.shape[1]), out_dtype="float32")
    return Quantised(levels.t(), steps[:, 0], sums)


def _to_keep(rows: Tensor) -> Quantised | Packed:
    copy = _quantise_weight(rows)
    if not rows.is_cuda:
        return pack_scaled(*(x.numpy() for x in (copy.b, copy.scales, copy.sums))) if rows.numel() else copy
    stream = torch.cuda.current_stream(rows.device)
    return copy._replace(stream=stream, is_made=stream.record_event())


def _quantised(layer: nn.Module, is_transposed: bool) -> Quantised | Packed:
    """The layer's weight as it is now, in int8."""
    rows = layer.weight if is_transposed else layer.weight.t()
    # A graph outlives any copy, and must see later writes to the weight, so it quantises for itself.
    is_captured = rows.is_cuda and torch.cuda.is_current_stream_capturing()
    copy = None if is_captured else watching.derived(layer, rows, _to_keep)
    if copy is None:
        return _quantise_weight(rows)
    if isinstance(copy, Packed) or not rows.is_cuda:
        return copy
    if (stream := torch.cuda.current_stream(rows.device)) != copy.stream:
        stream.wait_event(copy.is_made)
        for tensor in (copy.b, copy.scales, copy.sums):
            tensor.record_stream(stream)
    return copy


class _NoGradient(torch.autograd.Function):  # type: ignore[misc]
    """Allows a forward pass with gradients on, and raises an error if a backward pass follows."""

    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *sources: Tensor) -> Tensor:
        return results.pop()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> None:
        raise RuntimeError('weights="int8" is for inference; call accelerate(model) again to train the model')


def run_quantised(
    x: Tensor, layer: nn.Module, link: Link, invariant: bool, weight: Tensor, bias: Any, other: Any
) -> Tensor:
    dtype = x.dtype
    if torch._C._is_any_autocast_enabled():
        dtype = autocast([x.new_empty(0)], x.device.type)[0].dtype
    elif not torch.is_grad_enabled():
        return _product(x, _quantised(layer, link.is_transposed), link.stage, dtype, invariant, bias, other)
    with torch.no_grad(), torch._C._DisableAutocast():
        y = _product(x, _quantised(layer, link.is_transposed), link.stage, dtype, invariant, bias, other)
    extras = [tensor for tensor in (bias, other) if tensor is not None]
    return _NoGradient.apply([y], x, weight, *extras) if torch.is_grad_enabled() else y


def _product(
    x: Tensor, copy: Quantised | Packed, stage: Stage, dtype: Any, invariant: bool, bias: Any, other: Any
) -> Tensor:
    args: tuple[Any, ...] = () if other is None else (other,)
    if isinstance(copy, Packed):  # the CPU engine rounds the rows itself
        b, function = copy, stage.inference
    else:
        x, step, middle = _quantise_rows(x)
        args = (step, middle, copy.scales, copy.sums, *([] if bias is None else [bias]), *args)
        b, function, bias = copy.b, _scaled_up(stage, bias is not None), None
    return matmul(x, b, bias=bias, epilogue=function, args=args, out_dtype=dtype, invariant=invariant)
