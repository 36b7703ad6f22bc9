"""transformers' loss for causal language models, on logits that are not computed."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._loss.function import linear_cross_entropy
from .._calls.handoff import PLAIN_TYPES
from . import sharding
from .head import can_fuse
from .logits import DeferredLogits, computed

_MODULE = "transformers.loss.loss_utils"
# A release that takes more, such as a smoothing, computes something that is not written here.
_PARAMETERS = {
    "ForCausalLMLoss": "logits labels vocab_size num_items_in_batch ignore_index shift_labels kwargs",
    "fixed_cross_entropy": "source target num_items_in_batch ignore_index kwargs",
}


class KnownLoss:
    """The functions that make up the loss, if they are as transformers and PyTorch released them."""

    def __init__(self) -> None:
        self.module: Any = sys.modules.get(_MODULE)
        self.outer, self.inner = (self._released(name) for name in _PARAMETERS)
        is_pytorchs = getattr(functional.cross_entropy, "__globals__", None) is vars(functional)
        self.cross_entropy = functional.cross_entropy if is_pytorchs else None

    def _released(self, name: str) -> Any:
        function = getattr(self.module, name, None)
        if not inspect.isfunction(function) or function.__globals__ is not vars(self.module):
            return None
        return function if " ".join(inspect.signature(function).parameters) == _PARAMETERS[name] else None

    def matches(self, loss_function: Any) -> bool:
        return (
            self.outer is not None
            and loss_function is self.outer
            and self.module.fixed_cross_entropy is self.inner
            and functional.cross_entropy is self.cross_entropy
        )


def causal_loss(
    plain: Any,
    /,
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **keywords: Any,
) -> Tensor:
    """The fused loss. An unusual call goes to transformers' function, `plain`, with computed logits."""
    target = labels if shift_labels is None else shift_labels
    rest = labels, vocab_size, num_items_in_batch, ignore_index, shift_labels
    if not (isinstance(logits, DeferredLogits) and _fits(logits, target, vocab_size)):
        return plain(computed(logits), *rest, **keywords)
    if shift_labels is None:  # shifting the labels, and not the hidden states, copies next to nothing
        target = functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    head = logits.head
    if not sharding.is_sharded(head):
        return _fused(logits, logits.x, target, num_items_in_batch, ignore_index)

    def gathered(x: Tensor) -> Tensor:
        if can_fuse(head, x):
            return _fused(logits, x, target, num_items_in_batch, ignore_index)
        return plain(logits.replayed(type(head).forward(head, x)), *rest, **keywords)

    # FSDP may change the result's type, and its hook must not be on a loss that the model adds to in place.
    return sharding.call_gathered(head, gathered, logits.x).to(torch.float32, copy=True)


def _fused(logits: DeferredLogits, x: Tensor, target: Tensor, count: Any, ignore_index: int) -> Tensor:
    head, cap = logits.head, logits.cap
    loss = linear_cross_entropy(
        x,
        head.weight,
        target.reshape(x.shape[:-1]).to(x.device),
        head.bias,
        reduction="mean" if count is None else "sum",
        ignore_index=ignore_index,
        temperature=logits.divisor if cap is None else logits.divisor / cap,
        softcap=cap,
    ).float()
    if count is None:
        return loss
    return loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


def _fits(logits: DeferredLogits, target: Any, vocab_size: int) -> bool:
    return bool(
        type(target) in PLAIN_TYPES
        and target.dtype is torch.int64
        and target.numel() * logits.x.shape[-1] == logits.x.numel()
        and vocab_size == logits.head.weight.shape[0]
    )
