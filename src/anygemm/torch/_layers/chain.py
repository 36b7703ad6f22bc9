"""Linear layers that feed one another, as one node of autograd's graph.

Going back, a layer's activation and bias gradients are the epilogue of the next layer's product.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import chain as joined
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._api.maps import run_map
from ..._api.matmul import matmul
from ..._api.request import A, B
from ..._gradients.factors import factors_of_gradient
from .._flags import autocast_once, precision_for
from .stages import Stage, times_slopes

_ROW_ALIGNMENT = 16  # in bytes; a GPU's tensor cores read other rows only through a copy


class Link(NamedTuple):
    """A layer's form. Its tensors are passed beside it."""

    stage: Stage
    is_transposed: bool  # whether the weight is (N, K), as in nn.Linear


class LayerTensors(NamedTuple):
    """A layer's tensors, or for each of them whether it needs a gradient."""

    weight: Any
    bias: Any
    other: Any  # the stage's


class _Saved(NamedTuple):
    """What the way back reads of a layer, with None for the rest."""

    x: Any
    weight: Any
    bias: Any = None
    other: Any = None
    slope: Any = None
    other_slope: Any = None


def _by_layer(record: Any, flat: Sequence[Any]) -> list[Any]:
    """Autograd takes and returns the layers' records as one flat list."""
    runs = zip(*[iter(flat)] * len(record._fields), strict=True)
    return list(map(tuple.__new__, repeat(record), runs))  # which, unlike `record`, runs no Python


def run_chain(x: Tensor, links: Sequence[Link], layers: Sequence[LayerTensors], invariant: bool) -> Tensor:
    """For plain real tensors, of one type unless autocast is on. Only the last link may be linear."""
    if torch._C._is_any_autocast_enabled():
        if x.dtype is not torch.float64 and torch.is_autocast_enabled(kind := x.device.type):
            dtype = torch.get_autocast_dtype(kind)
            x = autocast_once(x, dtype)
            layers = [
                LayerTensors(autocast_once(weight, dtype), bias, other) for weight, bias, other in layers
            ]
        with torch._C._DisableAutocast():
            return run_chain(x, links, layers, invariant)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in joined((x,), *layers)):
        return _Chain.apply(links, invariant, x, *joined(*layers))
    return _layer_by_layer(x, links, layers, invariant)


def _layer_by_layer(
    x: Tensor, links: Sequence[Link], layers: Sequence[LayerTensors], invariant: bool
) -> Tensor:
    for link, tensors in zip(links, layers, strict=True):
        x = _layer(x, link, link.stage.inference, tensors, invariant)
    return x


def _layer(
    x: Tensor, link: Link, epilogue: Any, tensors: LayerTensors, invariant: bool, types: Any = None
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
    return run_map(dz, out=padded)


class _Chain(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, links: Sequence[Link], invariant: bool, x: Tensor, *tensors: Any) -> Tensor:
        saved, layers, (needs_x, *needs) = (
            list[Any](),
            _by_layer(LayerTensors, tensors),
            ctx.needs_input_grad[2:],
        )
        ctx.first_shapes, ctx.needs = (x.shape, layers[0].weight.shape), _by_layer(LayerTensors, needs)
        for link, own, need in zip(links, layers, ctx.needs, strict=True):
            may_overflow = x.dtype is torch.float16 and not link.stage.has_tame_slopes
            types = (None, *[torch.float32] * (1 + (own.other is not None))) if may_overflow else None
            results, is_first = _layer(x, link, link.stage.training, own, invariant, types), not saved
            # Second derivatives recompute a nonlinear layer from the chain's first input.
            kept = x if need.weight or (is_first and not link.stage.is_linear) else None
            if link.stage.is_linear:
                x = results
                saved += _Saved(kept, own.weight if needs_x or not is_first else None)
            else:
                x, slope, *other_slope = results
                # The further axis lets a checkpoint notice if it gets z, from a pass that did not fuse.
                saved += _Saved(kept, own.weight, own.bias, own.other, slope[None], *other_slope)
        ctx.save_for_backward(*saved)
        ctx.links, ctx.invariant, ctx.needs_x = links, invariant, needs_x
        ctx.bias_types = [None if own.bias is None else own.bias.dtype for own in layers]
        return x

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        with torch._C._DisableAutocast():
            return None, None, *(_recomputed if torch.is_grad_enabled() else _fused)(ctx, dy)


def _fused(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    saved, needs, links = _by_layer(_Saved, ctx.saved_tensors), ctx.needs, ctx.links
    multiply = functools.partial(matmul, precision=precision_for(dy))
    found: list[Tensor | None] = []  # from the last layer that is done to the end
    if dy.is_cuda and 0 in dy.stride():  # as from `sum`. Tensor cores would each need their own copy of it.
        dy = dy.contiguous()
    leading, stage, last = dy.shape[:-1], links[-1].stage, saved[-1]
    dother = None if not needs[-1].other else dy if stage.is_linear else _times(dy, last.other_slope, stage)
    dz = _rows(dy if stage.is_linear else _times(dy, last.slope[0], stage))
    dbias = dz.sum(0, dtype=ctx.bias_types[-1]) if needs[-1].bias else None
    for index in reversed(range(len(links))):
        own, is_transposed, dweight = saved[index], links[index].is_transposed, None
        goes_on = ctx.needs_x or any(map(any, needs[:index]))
        if needs[index].weight:
            dz = _aligned(dz) if goes_on else dz
            dweight = multiply(*factors_of_gradient(B, _rows(own.x), dz, Tensor.t, is_transposed))
        found[:0] = dweight, dbias, dother
        if not goes_on:
            return [None, *[None] * (index * len(LayerTensors._fields)), *found]
        factors = factors_of_gradient(A, own.weight, dz, Tensor.t, other_is_turned=is_transposed)
        if index == 0:
            break
        before, need = saved[index - 1], needs[index - 1]
        slopes = (_rows(before.slope), _rows(before.other_slope)) if need.other else (_rows(before.slope),)
        types = (None,) * len(slopes) + (ctx.bias_types[index - 1],) * need.bias
        epilogue = times_slopes(links[index - 1].stage.has_relu, need.bias)
        dz, *rest = multiply(
            *factors, epilogue=epilogue, args=slopes, out_dtype=types, invariant=ctx.invariant
        )
        dother = rest[0].view(*leading, dz.shape[1]) if need.other else None
        dbias = rest[-1] if need.bias else None
    dx: Tensor = multiply(*factors, invariant=ctx.invariant)
    return [dx.view(*leading, dx.shape[1]), *found]


def _times(dy: Tensor, slope: Tensor, stage: Stage) -> Tensor:
    if not stage.has_relu and slope.dtype is dy.dtype:
        return dy * slope
    epilogue = times_slopes(stage.has_relu, False)
    return run_map(dy, epilogue, (slope,))[0]


def _recomputed(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    """For second derivatives, which the stored slopes do not have."""
    saved, needs = _by_layer(_Saved, ctx.saved_tensors), ctx.needs_input_grad[2:]
    inputs = [saved[0].x, *(x for own in saved for x in (own.weight, own.bias, own.other))]
    for position, shape in enumerate(ctx.first_shapes):
        if inputs[position] is None:  # no gradient that is wanted depends on its values
            inputs[position] = dy.new_zeros(shape, requires_grad=needs[position])
    if ctx.links[-1].stage.is_linear:  # its addends were not kept, as only their shapes matter
        shapes = dy.shape[-1:], dy.shape
        inputs[-2:] = [dy.new_zeros(shape, requires_grad=True) for shape in shapes]
        inputs[-1] = None if ctx.links[-1].stage.inference is None else inputs[-1]
    # Views keep apart the gradients of a tensor that is passed twice, or that another input came from.
    inputs = [None if x is None else x.view_as(x) for x in inputs]
    y = _layer_by_layer(inputs[0], ctx.links, _by_layer(LayerTensors, inputs[1:]), ctx.invariant)
    wanted = [x for x, need in zip(inputs, needs, strict=True) if need]
    found = iter(torch.autograd.grad(y, wanted, dy, create_graph=True))
    return [next(found) if need else None for need in needs]
