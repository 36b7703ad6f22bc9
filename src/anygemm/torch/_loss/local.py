"""Calls the loss's operator on one rank's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._api.pack import Packed
from ..._loss.call import Settings
from .._calls.packed_inputs import graph_input
from .._operator.packed import flattened
from . import operators


def loss_and_count(
    operands: Sequence[Any], settings: Settings, shard: Sequence[int] = (), groups: str = ""
) -> tuple[Tensor, Tensor]:
    x, weight, target, bias, class_weight = operands
    text = ""
    if isinstance(weight, Packed):
        weight, text = graph_input(weight) if torch.compiler.is_dynamo_compiling() else flattened(weight)
    for name, other in (
        ("weight", weight),
        ("target", target),
        ("bias", bias),
        ("class_weight", class_weight),
    ):
        if other is not None and other.device != x.device:
            raise ValueError(
                f"x is on {x.device} and {name} on {other.device}; nothing moves between devices"
            )
    needs = [
        torch.is_grad_enabled() and each is not None and each.requires_grad for each in (x, weight, bias)
    ]
    rows, targets = x.reshape(target.numel(), x.shape[-1]), target.reshape(target.numel())
    tensors = rows, weight, targets, bias, class_weight
    loss, count = operators.loss_and_count(
        *tensors, text, *settings, list(shard), groups, operators.VERSION, needs
    )
    return loss.view(target.shape) if settings.reduction == "none" else loss, count


def finished(reduction: str, loss: Tensor, count: Tensor) -> Tensor:
    """As `value.finished`, in steps that the compiler can read and fuse."""
    if reduction != "mean":
        return loss
    is_empty = count == 0
    return (loss / count.masked_fill(is_empty, 1)).masked_fill(is_empty, torch.nan)
