"""An output layer that FSDP2 gathers by itself, as it does under transformers' Trainer.

Its weight is whole only while the layer is called. So the loss is computed inside that call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._recording.recorder import HOOKS


def is_sharded(head: nn.Module) -> bool:
    """Whether `fully_shard` was applied to the layer. It checks a method, as FSDP is slow to import."""
    return hasattr(type(head), "unshard")


@torch._disable_dynamo  # type: ignore[untyped-decorator]
def has_only_fsdps_hooks(head: nn.Module) -> bool:
    hooks = [hook for name in HOOKS for hook in getattr(head, name).values()]
    return all(str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp.") for hook in hooks)


@torch._disable_dynamo  # type: ignore[untyped-decorator]
def call_gathered(head: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> Any:
    """Calls the layer, hooks and all, with another forward."""
    vars(head)["forward"] = forward
    try:
        return head(x)
    finally:
        del vars(head)["forward"]
