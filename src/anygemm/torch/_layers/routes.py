"""Chooses how layers run for the tensors at hand, once for each set of layouts and of PyTorch's flags."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..._arrays import torch as adapter
from ..._core.trace import IDENTITY
from .. import _flags
from .._calls.handoff import AUTOCAST_TYPES, PLAIN_TYPES, is_ordinary
from .._calls.prepared import shortcuts
from . import costs
from .chain import PER_LAYER, Link
from .stages import stage

FLOAT_TYPES = (*AUTOCAST_TYPES, torch.float64)


@dataclass(slots=True)
class Route:
    """The first layers of a chain are ours, and PyTorch does the rest."""

    links: tuple[Link, ...] = ()
    fused: int = 0  # how many of those take in what follows them, which all but the last do
    has_vector_biases: bool = True
    is_one_call: bool = False  # it is inference by one layer, on the tensors as they are
    repeat: Callable[..., Any] | None = None  # that call, once it has been made


UNSERVED = Route()  # for tensors, or a mode of PyTorch, that we cannot serve or would not serve faster
DECLINED = Route()  # for a size that PyTorch serves faster, whatever the layouts and flags


def route_for(
    x: Any,
    links: tuple[Link, ...],
    tensors: Sequence[Any],
    has_options: bool,
    has_tails: tuple[bool, ...] = (),
) -> Route:
    """Chooses the route of a chain of layers, and caches it.

    `tensors` is as `run_chain` takes it, and `has_tails` says which layers would fuse what follows them.
    With options the results differ from PyTorch's, so speed does not decide.
    """
    if type(x) not in PLAIN_TYPES or type(tensors[0]) not in PLAIN_TYPES or torch._C._is_tracing():
        return UNSERVED
    tag = links, has_options, has_tails, _flags.situation(x)
    if (known := shortcuts.find(tag, x, *tensors)) is not None:
        return known  # type: ignore[no-any-return]
    dtype = _computing_type(x, tensors)
    may_lose = dtype is torch.float32 and x.is_cpu and _flags.cpu_may_round_float32()
    if dtype is None or (may_lose and not has_options):
        return UNSERVED
    if has_options:
        route = _as_far_as_it_fits(x, dtype, links, tensors, may_split=False)  # int8 panels have no halves
    else:
        route = _by_the_rule(x, dtype, links, tensors, has_tails)
    if all(tensor is None or is_ordinary(tensor) for tensor in tensors):
        shortcuts.add(tag, (x, *tensors), adapter.guarded((x, *tensors), lambda *_: route))
    return route


def _by_the_rule(
    x: Tensor, dtype: Any, links: tuple[Link, ...], tensors: Sequence[Any], has_tails: tuple[bool, ...]
) -> Route:
    weights, was_timed = tensors[::PER_LAYER], _flags.was_timed(x.device)
    if not x.numel():
        return UNSERVED
    if links[0].stage.splits and _flags.is_training():
        has_tails = ()  # as nothing will be fused
    if not ((any(has_tails) or was_timed) and costs.can_win(x, links, weights, any(has_tails))):
        return DECLINED
    route = _as_far_as_it_fits(x, dtype, links, tensors, may_split=not _flags.is_training())
    if not any(has_tails[: route.fused]):
        # Each new length of the tensor that a slice came from would take a new plan.
        is_usual = was_timed and x.is_contiguous()
        if not is_usual or costs.gains_nothing(x, dtype, route.links, weights[: len(route.links)]):
            return UNSERVED
    if route.fused == len(links) == 1 and route.has_vector_biases:
        route.is_one_call = not (_flags.is_training() or torch._C._is_any_autocast_enabled())
    return route


def _as_far_as_it_fits(
    x: Tensor, dtype: Any, links: tuple[Link, ...], tensors: Sequence[Any], may_split: bool
) -> Route:
    """Ends the chain at the first gate or residual that would broadcast or promote, for PyTorch to run."""
    has_vector_biases = all(map(is_vector_or_absent, tensors[1::PER_LAYER]))
    for index, link in enumerate(links):
        weight, _, other = tensors[index * PER_LAYER : (index + 1) * PER_LAYER]
        shape = (*x.shape[:-1], weight.shape[0 if link.is_transposed else 1])
        fits = type(other) is Tensor and is_ordinary(other) and other.dtype is dtype and other.shape == shape
        cannot_split = link.stage.splits and (shape[-1] % 2 or not may_split)
        if (link.stage.has_other and not fits) or cannot_split:
            return Route((*links[:index], link._replace(stage=stage(IDENTITY))), index, has_vector_biases)
    return Route(links, len(links), has_vector_biases)


def is_vector_or_absent(bias: Tensor | None) -> bool:
    return bias is None or (bias.ndim == 1 and bias.numel() > 1)


def _computing_type(x: Tensor, tensors: Sequence[Any]) -> torch.dtype | None:
    """The type of the layers' results, if we can serve them."""
    if not is_ordinary(x) or not (x.is_cpu or x.is_cuda) or not x.ndim or _is_transforming():
        return None
    dtype = x.dtype
    allowed: tuple[torch.dtype, ...] = (dtype,)
    if dtype in AUTOCAST_TYPES and torch.is_autocast_enabled(kind := "cpu" if x.is_cpu else "cuda"):
        dtype, allowed = torch.get_autocast_dtype(kind), AUTOCAST_TYPES
    for weight, bias in zip(tensors[::PER_LAYER], tensors[1::PER_LAYER], strict=True):
        if not (is_ordinary(weight) and weight.dtype in allowed):
            return None
        if bias is not None and not (is_ordinary(bias) and bias.dtype in allowed):
            return None
        if not has_a_layers_shapes(x, weight, bias):
            return None
    return dtype if dtype in FLOAT_TYPES else None


def has_a_layers_shapes(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the weight is a matrix and the bias varies only by column. PyTorch allows more than that."""
    if bias is None or bias.ndim < 2:
        return bool(weight.ndim == 2)
    return bool(weight.ndim == 2 and bias.ndim <= x.ndim and bias.numel() == bias.shape[-1])


def _is_transforming() -> bool:
    return bool(
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or adapter.dispatch_modes()
    )
