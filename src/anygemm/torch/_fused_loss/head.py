"""Decides whether an output layer's product may be left to the loss."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..._core.trace import IDENTITY
from .. import _flags
from .._calls.handoff import AUTOCAST_TYPES, PLAIN_TYPES
from .._layers.chain import Link
from .._layers.intercepts import interception
from .._layers.routes import FLOAT_TYPES, route_for
from .._layers.stages import stage
from .._linear import LINEAR_FORWARD, NO_OPTIONS, SETTINGS, is_parametrised
from .._models.methods import GLOBAL_HOOKS
from .._recording.recorder import HOOKS
from . import sharding
from .logits import DeferredLogits

# With fewer logits, the passes over them that are saved take less time than our Python does. A CPU's
# number is for each thread.
LEAST_LOGITS = {"cpu": 1 << 20, "cuda": 1 << 26}

_BARE_LAYER = (Link(stage(IDENTITY), True),)


def obstacle(head: Any) -> str | None:
    """Why the layer must make its logits, as it is now."""
    if not isinstance(head, nn.Linear) or type(head).forward is not LINEAR_FORWARD or is_parametrised(head):
        return "its output layer is not a plain nn.Linear"
    if "forward" in head.__dict__:
        return "the forward of its output layer has been replaced"
    has_hooks = any(getattr(head, hooks) for hooks in HOOKS)
    if has_hooks and sharding.is_sharded(head):
        has_hooks = not sharding.has_only_fsdps_hooks(head)
    if has_hooks or any(len(hooks) for hooks in GLOBAL_HOOKS):
        return "hooks must see its logits"
    if getattr(head, SETTINGS) != NO_OPTIONS:
        return "the fused loss is not invariant"
    return interception()


class DeferringHead:
    """Stands in for the output layer, and returns `DeferredLogits` if the loss can be fused."""

    def __init__(self, head: nn.Module) -> None:
        self.head, self.weight = head, head.weight

    def __call__(self, x: Any) -> Any:
        head = self.head
        # Of a sharded layer's weight, only the shape is known before it is gathered.
        is_deferred = _is_large(x, self.weight) and (sharding.is_sharded(head) or can_fuse(head, x))
        return DeferredLogits(head, x) if is_deferred else head(x)


def _is_large(x: Any, weight: Any) -> bool:
    if type(x) not in PLAIN_TYPES or x.device.type not in LEAST_LOGITS or x.is_nested or x.ndim < 2:
        return False
    threads = 1 if x.is_cuda or is_dynamo_compiling() else torch.get_num_threads()
    least = max(LEAST_LOGITS[x.device.type] * threads * x.shape[-1], 1)
    return bool(weight.shape[1:] == x.shape[-1:] and x.numel() * weight.shape[0] >= least)


def can_fuse(head: nn.Module, x: Any) -> bool:
    """Whether the loss takes these tensors, and gives what PyTorch would under its settings."""
    weight, bias, kind = head.weight, head.bias, x.device.type
    if type(weight) not in PLAIN_TYPES or torch.compiler._is_exporting_flag:
        return False
    if bias is not None and (type(bias) not in PLAIN_TYPES or bias.shape != weight.shape[:1]):
        return False
    is_cast = torch.is_autocast_enabled(kind) and x.dtype in AUTOCAST_TYPES and weight.dtype in AUTOCAST_TYPES
    if not is_cast and (x.dtype not in FLOAT_TYPES or x.dtype is not weight.dtype):
        return False
    # The loss multiplies float32 in full, so PyTorch is faster wherever it is allowed to round.
    if x.dtype is torch.float32 and not is_cast and _may_round_float32(kind == "cuda"):
        return False
    # A layer with options has a route unless a transform, a mode or its tensors rule one out.
    return is_dynamo_compiling() or bool(route_for(x, _BARE_LAYER, (weight, bias, None), True).links)


def _may_round_float32(is_cuda: bool) -> bool:
    if not is_dynamo_compiling():
        return _flags.may_round_float32(is_cuda)
    from .._calls.compiling import may_round_float32  # which imports the compiler

    return bool(may_round_float32(is_cuda))
