"""Linear layers that feed one another, as one node of autograd's graph.

Going back, a layer's activation and bias gradients are the epilogue of the next layer's product.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._api.matmul import matmul
from ._flags import autocast_once, precision_for
from ._shapes import empty_factors
from ._stages import Stage, times_slopes

_ROW_ALIGNMENT = 16  # in bytes; a GPU's tensor cores read other rows only through a copy


class Link(NamedTuple):
    """A layer's form. Its tensors are passed beside it: weight, bias, and the stage's other tensor."""

    stage: Stage
    is_transposed: bool  # whether the weight is (N, K), as in nn.Linear


def run_chain(x: Tensor, links: Sequence[Link], tensors: list[Any], invariant: bool) -> Tensor:
    """For plain real tensors, of one type unless autocast is on. Only the last link may be linear."""
    if torch._C._is_any_autocast_enabled():
        if x.dtype is not torch.float64 and torch.is_autocast_enabled(kind := x.device.type):
            dtype = torch.get_autocast_dtype(kind)
            x, *tensors[::3] = (autocast_once(factor, dtype) for factor in (x, *tensors[::3]))
        with torch._C._DisableAutocast():
            return run_chain(x, links, tensors, invariant)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *tensors)):
        return _Chain.apply(links, invariant, x, *tensors)
    return _layer_by_layer(x, links, tensors, invariant)


def _layer_by_layer(x: Tensor, links: Sequence[Link], tensors: Sequence[Any], invariant: bool) -> Tensor:
    for index, link in enumerate(links):
        x = _layer(x, link, link.stage.inference, tensors[3 * index : 3 * index + 3], invariant)
    return x


def _layer(
    x: Tensor, link: Link, epilogue: Any, tensors: Sequence[Any], invariant: bool, types: Any = None
) -> Any:
    weight, bias, other = tensors
    b, args = weight.t() if link.is_transposed else weight, () if other is None else (other,)
    precision = precision_for(x)
    return matmul(
        x,
        b,
        bias=bias,
        epilogue=epilogue,
        args=args,
        out_dtype=types,
        precision=precision,
        invariant=invariant,
    )


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.flatten(0, -2) if x.ndim > 2 else x[None]


def _aligned(dz: Tensor) -> Tensor:
    """One padded copy for both products, where each would make its own."""
    rows, width = dz.shape
    if not dz.is_cuda or width * dz.element_size() % _ROW_ALIGNMENT == 0 or min(rows, width) < 256:
        return dz
    padded = dz.new_empty(rows, width + -width % 64)[:, :width]
    return matmul(*empty_factors(dz, dz.shape), c=dz, out=padded)


class _Chain(torch.autograd.Function):  # type: ignore[misc]
    """Takes three tensors for each layer, and saves up to six: its input, those three, and its two slopes."""

    @staticmethod
    def forward(ctx: Any, links: Sequence[Link], invariant: bool, x: Tensor, *tensors: Any) -> Tensor:
        saved, (needs_x, *needs) = [], ctx.needs_input_grad[2:]
        ctx.first_shapes = x.shape, tensors[0].shape
        for index, link in enumerate(links):
            weight, bias, other = own = tensors[3 * index : 3 * index + 3]
            may_overflow = x.dtype is torch.float16 and not link.stage.has_tame_slopes
            types = (None, *[torch.float32] * (1 + (other is not None))) if may_overflow else None
            results = _layer(x, link, link.stage.training, own, invariant, types)
            # Second derivatives recompute a nonlinear layer from the chain's first input.
            is_input_read = needs[3 * index] or not (index or link.stage.is_linear)
            saved.append(x if is_input_read else None)
            if link.stage.is_linear:
                saved += [weight if index or needs_x else None, None, None, None, None]
                x = results
            else:
                # The further axis lets a checkpoint notice if it gets z, from a pass that did not fuse.
                saved += [weight, bias, other, results[1][None], None if other is None else results[2]]
                x = results[0]
        ctx.save_for_backward(*saved)
        ctx.links, ctx.invariant = links, invariant
        ctx.bias_types = [None if bias is None else bias.dtype for bias in tensors[1::3]]
        return x

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        with torch._C._DisableAutocast():
            return None, None, *(_recomputed if torch.is_grad_enabled() else _fused)(ctx, dy)


def _fused(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    saved, (needs_x, *needs), invariant = ctx.saved_tensors, ctx.needs_input_grad[2:], ctx.invariant
    multiply = functools.partial(matmul, precision=precision_for(dy))
    gradients: list[Tensor | None] = [None] * len(needs)
    leading = dy.shape[:-1]
    stage, (slope, other_slope) = ctx.links[-1].stage, saved[-2:]
    if needs[-1]:
        gradients[-1] = dy if stage.is_linear else _times(dy, other_slope, stage)
    dz = _rows(dy if stage.is_linear else _times(dy, slope[0], stage))
    if needs[-2]:
        gradients[-2] = dz.sum(0, dtype=ctx.bias_types[-1])
    for index in reversed(range(len(ctx.links))):
        at, is_transposed = 3 * index, ctx.links[index].is_transposed
        x, weight = saved[2 * at : 2 * at + 2]
        goes_on = needs_x or any(needs[:at])
        if needs[at]:
            x, dz = _rows(x), _aligned(dz) if goes_on else dz
            gradients[at] = multiply(dz.t(), x) if is_transposed else multiply(x.t(), dz)
        if not goes_on:
            return [None, *gradients]
        b = weight if is_transposed else weight.t()
        if index == 0:
            break
        slopes = tuple(map(_rows, saved[2 * at - 2 : 2 * at - 1 + needs[at - 1]]))
        types = (None,) * len(slopes) + (ctx.bias_types[index - 1],) * needs[at - 2]
        epilogue = times_slopes(ctx.links[index - 1].stage.has_relu, needs[at - 2])
        dz, *rest = multiply(dz, b, epilogue=epilogue, args=slopes, out_dtype=types, invariant=invariant)
        if needs[at - 1]:
            gradients[at - 1] = rest[0].view(*leading, dz.shape[1])
        if needs[at - 2]:
            gradients[at - 2] = rest[-1]
    return [multiply(dz, b, invariant=invariant).view(*leading, b.shape[1]), *gradients]


def _times(dy: Tensor, slope: Tensor, stage: Stage) -> Tensor:
    if not stage.has_relu and slope.dtype is dy.dtype:
        return dy * slope
    epilogue = times_slopes(stage.has_relu, False)
    return matmul(*empty_factors(dy, dy.shape), c=dy, epilogue=epilogue, args=(slope,))[0]


def _recomputed(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    """For second derivatives, which the stored slopes do not have."""
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
    inputs = [saved[0], *(x for at in range(0, len(saved), 6) for x in saved[at + 1 : at + 4])]
    for position, shape in enumerate(ctx.first_shapes):
        if inputs[position] is None:  # no gradient that is wanted depends on its values
            inputs[position] = dy.new_zeros(shape, requires_grad=needs[position])
    if ctx.links[-1].stage.is_linear:  # its addends were not kept, as only their shapes matter
        shapes = dy.shape[-1:], dy.shape
        inputs[-2:] = [dy.new_zeros(shape, requires_grad=True) for shape in shapes]
        inputs[-1] = None if ctx.links[-1].stage.inference is None else inputs[-1]
    # Views keep apart the gradients of a tensor that is passed twice, or that another input came from.
    inputs = [None if x is None else x.view_as(x) for x in inputs]
    y = _layer_by_layer(inputs[0], ctx.links, inputs[1:], ctx.invariant)
    wanted = [x for x, need in zip(inputs, needs, strict=True) if need]
    found = iter(torch.autograd.grad(y, wanted, dy, create_graph=True))
    return [next(found) if need else None for need in needs]
