"""Linear layers that feed one another, as one node of autograd's graph.

Going back, a layer's activation and bias gradients are the epilogue of the next layer's product.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._api.epilogue import trace_of
from ..._api.maps import run_map
from ..._api.request import USUAL, A, B, Options, operands_of
from ..._core import dtypes
from ..._core.problem import Precision
from ..._core.trace import IDENTITY
from ..._gradients.factors import factors_of_gradient
from .._calls.prepared import direct_apply, run_described, run_prepared
from .._flags import autocast_once, precision_for
from .stages import Stage, times_slopes

_ROW_ALIGNMENT = 16  # in bytes; a GPU's tensor cores read other rows only through a copy


class Link(NamedTuple):
    """A layer's form. Its tensors are passed beside it."""

    stage: Stage
    is_transposed: bool  # whether the weight is (N, K), as in nn.Linear


# Autograd takes and returns flat lists, so a chain's tensors are one: each layer's weight, bias, and the
# other tensor of its stage, with None for one that is absent.
PER_LAYER = 3
_SAVED_PER_LAYER = 6  # its input, those three, and the slopes; with None for what the way back does not read

_Described = tuple[Sequence[Any], Options]


class _Needs(NamedTuple):
    """Which gradients are wanted of a layer."""

    x: bool
    weight: bool
    bias: bool
    other: bool


@functools.lru_cache(maxsize=256)
def _needs_by_layer(needs_input_grad: tuple[bool, ...]) -> list[_Needs]:
    starts = range(3, len(needs_input_grad), PER_LAYER)
    return [_Needs(any(needs_input_grad[:i]), *needs_input_grad[i : i + PER_LAYER]) for i in starts]


def run_chain(x: Tensor, links: Sequence[Link], tensors: Sequence[Any], invariant: bool) -> Tensor:
    """Runs a chain on plain real tensors, of one type unless autocast is on.

    Every layer but the last must end in a nonlinear stage.
    """
    if torch._C._is_any_autocast_enabled():
        if x.dtype is not torch.float64 and torch.is_autocast_enabled(kind := "cpu" if x.is_cpu else "cuda"):
            dtype, tensors = torch.get_autocast_dtype(kind), list(tensors)
            x = autocast_once(x, dtype)
            tensors[::PER_LAYER] = [autocast_once(weight, dtype) for weight in tensors[::PER_LAYER]]
        with torch._C._DisableAutocast():
            return run_chain(x, links, tensors, invariant)
    if torch.is_grad_enabled() and torch._C._any_requires_grad(x, *tensors):
        return _apply_chain(links, invariant, x, *tensors)
    return _layer_by_layer(x, links, tensors, invariant)


def first_inference(
    x: Tensor, link: Link, tensors: Sequence[Any]
) -> tuple[Tensor, Callable[..., Any] | None]:
    """A layer's result, and a function that repeats it for a caller who has checked layouts and flags."""
    given = (x, *tensors)
    result, call = run_described(*_layer(link, False, precision_for(x), False, *given), given)
    return result, call.attempt(given, is_guarded=False) if call else None


def _layer_by_layer(x: Tensor, links: Sequence[Link], tensors: Sequence[Any], invariant: bool) -> Tensor:
    precision, start = precision_for(x), 0
    for link in links:
        x = run_prepared(_layer, (link, False, precision, invariant), x, *tensors[start : start + PER_LAYER])
        start += PER_LAYER
    return x


def _layer(
    link: Link, is_training: bool, precision: Precision, invariant: bool, x: Tensor, *tensors: Any
) -> _Described:
    (weight, bias, other), stage = tensors, link.stage
    args = () if other is None else (other,)
    may_overflow = is_training and x.dtype is torch.float16 and not stage.has_tame_slopes
    types = (None, *["float32"] * (1 + len(args))) if may_overflow else None
    recorded = trace_of(stage.training if is_training else stage.inference, len(args))
    operands = x, weight.t() if link.is_transposed else weight, None, None, None, bias, *args
    return operands, Options(recorded, types, (), precision, invariant)


def _weight_gradient(is_transposed: bool, precision: Precision, first: Tensor, second: Tensor) -> _Described:
    """The call that gives a weight's gradient. It takes x and dz in the order of the product."""
    x, dz = (second, first) if is_transposed else (first, second)
    factors = factors_of_gradient(B, _rows(x), _rows(dz), Tensor.t, is_transposed)
    return operands_of(*factors), USUAL._replace(precision=precision)


def _input_gradient(
    is_transposed: bool, precision: Precision, invariant: bool, shape: torch.Size, dz: Tensor, weight: Tensor
) -> _Described:
    dz = dz.reshape(*shape[:-1], dz.shape[-1])
    factors = factors_of_gradient(A, weight, dz, Tensor.t, other_is_turned=is_transposed)
    return operands_of(*factors), Options(IDENTITY, None, (), precision, invariant)


def _earlier_gradients(
    is_transposed: bool, precision: Precision, invariant: bool, stage: Stage, bias_type: Any, *tensors: Any
) -> _Described:
    """The dz of the layer before, and then the gradients of its other tensor and its bias, if wanted."""
    dz, weight, *slopes = [x for x in tensors if x is not None]
    factors = factors_of_gradient(A, weight, _rows(dz), Tensor.t, other_is_turned=is_transposed)
    recorded = trace_of(times_slopes(stage.has_relu, bias_type is not None), len(slopes))
    types = (None,) * len(slopes) + ((dtypes.parse(bias_type, "bias").name,) if bias_type else ())
    operands = operands_of(*factors, args=[_rows(slope) for slope in slopes])
    return operands, Options(recorded, types, (), precision, invariant)


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.flatten(0, -2) if x.ndim > 2 else x[None]


def _aligned(dz: Tensor) -> Tensor:
    """Pads unaligned rows once, since each of the two gradient products would otherwise copy them."""
    width = dz.shape[-1]
    if width * dz.element_size() % _ROW_ALIGNMENT == 0 or min(dz.numel() // width, width) < 256:
        return dz
    padded = dz.new_empty(dz.numel() // width, width + -width % 64)[:, :width]
    return run_map(_rows(dz), out=padded)


class _Chain(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, links: Sequence[Link], invariant: bool, x: Tensor, *tensors: Any) -> Tensor:
        needs, precision = _needs_by_layer(ctx.needs_input_grad), precision_for(x)
        saved: list[Any] = []
        bias_types: list[Any] = []  # of the gradients that are wanted
        ctx.form = links, invariant, needs, bias_types, (x.shape, tensors[0].shape)
        for index, link in enumerate(links):
            need, (weight, bias, other) = needs[index], tensors[index * PER_LAYER : (index + 1) * PER_LAYER]
            results = run_prepared(_layer, (link, True, precision, invariant), x, weight, bias, other)
            bias_types.append(bias.dtype if need.bias else None)
            if link.stage.is_linear:
                saved += x if need.weight else None, weight if need.x or index else None, *[None] * 4
                x = results
            else:
                # Second derivatives recompute a nonlinear layer from the chain's first input.
                saved += x if need.weight or not index else None, weight, bias, other
                # The further axis lets a checkpoint notice if it gets z, from a pass that did not fuse.
                saved += results[1].unsqueeze(0), None if other is None else results[2]
                x = results[0]
        ctx.save_for_backward(*saved)
        return x

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if not (torch.is_grad_enabled() or torch._C._is_any_autocast_enabled()):
            return None, None, *_fused(ctx, dy)
        with torch._C._DisableAutocast():
            return None, None, *(_recomputed if torch.is_grad_enabled() else _fused)(ctx, dy)


_apply_chain = direct_apply(_Chain)


def _fused(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    links, invariant, needs, bias_types, (shape, _) = ctx.form
    saved, precision, is_cuda = ctx.saved_tensors, precision_for(dy), dy.is_cuda
    if is_cuda and 0 in dy.stride():  # as from `sum`. Tensor cores would each need their own copy of it.
        dy = dy.contiguous()
    stage, (slope, other_slope) = links[-1].stage, saved[-2:]
    dother = None if not needs[-1].other else dy if stage.is_linear else _times(dy, other_slope, stage)
    dz = dy if stage.is_linear else _times(dy, slope, stage)
    if dz.ndim < 2 or not dz.is_contiguous():  # once, as it may take a copy
        dz = _rows(dz)
    dbias = dz.sum(tuple(range(dz.ndim - 1)), dtype=bias_types[-1]) if needs[-1].bias else None
    found: list[Tensor | None] = []  # from the last layer that is done to the end
    for index in range(len(links) - 1, -1, -1):
        need, is_transposed, start = needs[index], links[index].is_transposed, index * _SAVED_PER_LAYER
        x, weight, dweight = saved[start], saved[start + 1], None
        if need.weight:
            dz = _aligned(dz) if is_cuda and need.x else dz
            factors = (dz, x) if is_transposed else (x, dz)
            dweight = run_prepared(_weight_gradient, (is_transposed, precision), *factors)
        found[:0] = dweight, dbias, dother
        if not need.x:
            return [None, *[None] * (index * PER_LAYER), *found]
        if index:
            need, (slope, other_slope) = needs[index - 1], saved[start - 2 : start]
            settings = is_transposed, precision, invariant, links[index - 1].stage, bias_types[index - 1]
            other_slope = other_slope if need.other else None
            dz, *rest = run_prepared(_earlier_gradients, settings, dz, weight, slope, other_slope)
            dother = rest[0].view(*shape[:-1], dz.shape[1]) if need.other else None
            dbias = rest[-1] if need.bias else None
    return [run_prepared(_input_gradient, (is_transposed, precision, invariant, shape), dz, weight), *found]


def _times(dy: Tensor, slope: Tensor, stage: Stage) -> Tensor:
    if not stage.has_relu and slope.dtype is dy.dtype:
        return dy * slope
    epilogue = times_slopes(stage.has_relu, False)
    return run_map(dy, epilogue, (slope[0] if slope.ndim > dy.ndim else slope,))[0]


def _recomputed(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    """The gradients with a graph, for second derivatives. It runs the layers again."""
    links, invariant, _, _, first_shapes = ctx.form
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
    starts = range(1, len(saved), _SAVED_PER_LAYER)
    inputs = [saved[0], *(x for start in starts for x in saved[start : start + PER_LAYER])]
    for position, shape in enumerate(first_shapes):
        if inputs[position] is None:  # no gradient that is wanted depends on its values
            inputs[position] = dy.new_zeros(shape, requires_grad=needs[position])
    if links[-1].stage.is_linear:  # its addends were not kept, as only their shapes matter
        shapes = dy.shape[-1:], dy.shape
        inputs[-2:] = [dy.new_zeros(shape, requires_grad=True) for shape in shapes]
        inputs[-1] = None if links[-1].stage.inference is None else inputs[-1]
    # Views keep apart the gradients of a tensor that is passed twice, or that another input came from.
    inputs = [None if x is None else x.view_as(x) for x in inputs]
    y = _layer_by_layer(inputs[0], links, inputs[1:], invariant)
    wanted = [x for x, need in zip(inputs, needs, strict=True) if need]
    found = iter(torch.autograd.grad(y, wanted, dy, create_graph=True))
    return [next(found) if need else None for need in needs]
