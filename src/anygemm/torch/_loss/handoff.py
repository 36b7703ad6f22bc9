"""Takes over a loss on tensors. `torch.compile` reads this code, down to the operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._loss import value
from ..._loss.call import Call, Settings, check_shapes, check_types, converted_operands
from .._calls import handoff
from . import local


def run(given: Sequence[Any], settings: Settings) -> Any:
    operands = converted_operands(given, _checked)
    if not torch.compiler.is_dynamo_compiling():
        handoff.refuse_what_cannot_follow([x for x in operands if isinstance(x, torch.Tensor)])
    check_shapes(operands)
    if operands[4] is not None and operands[4].requires_grad and torch.is_grad_enabled():
        raise TypeError("class_weight has no gradient: pass class_weight.detach()")
    operands[:2] = handoff.autocast(operands[:2], operands[0].device.type)
    if any(handoff.is_distributed(x) for x in operands):
        from . import sharding

        return sharding.run(operands, settings)
    if torch._C._are_functorch_transforms_active():  # they follow products and maps, but not the operator
        call = Call._make([*operands, settings, None])
        check_types(call)
        return value.finished(settings.reduction, *value.loss_and_count(call))
    return local.finished(settings.reduction, *local.loss_and_count(operands, settings))


def _checked(operand: Any, name: str) -> Any:
    if isinstance(operand, torch.Tensor):
        return operand
    tensor = handoff.as_tensor(operand, name)
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be an array, not a {type(operand).__name__}")
    return tensor
