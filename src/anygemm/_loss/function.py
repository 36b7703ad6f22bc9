"""The public function, which hands a call to the framework that must see it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from .._api.upper_layers import loss_taker
from .._arrays import adapter_for, to_array
from .._core.imported import loaded_torch
from . import value
from .call import (
    Call,
    Settings,
    check_shapes,
    check_targets,
    check_types,
    checked_settings,
    converted_operands,
)


def linear_cross_entropy(
    x: Any,
    weight: Any,
    target: Any,
    bias: Any = None,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    class_weight: Any = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Any:
    """PyTorch's `cross_entropy` of the logits `linear(x, weight, bias) / temperature`, in bounded memory.

    The result is float32, or float64 for float64. PyTorch and JAX get the gradients of `x`, `weight`
    and `bias`.

    Args:
        x: (..., K).
        weight: (N, K), or `pack(weight.T)`, which may be quantised.
        target: (...), integers. One that is no class is a ValueError on the CPU, and a loss of NaN on a GPU.
        reduction: "mean" divides the sum by the number of counted tokens, or by their classes' weights.
        ignore_index: a target whose tokens are not counted.
        class_weight: (N,), which PyTorch calls `weight`.
        softcap: replaces each logit by `softcap * tanh(logit / softcap)`.
        z_loss: adds `z_loss * logsumexp(logits) ** 2` to each counted token's loss.
    """
    given = Settings(reduction, ignore_index, label_smoothing, temperature, softcap, z_loss)
    settings, operands = checked_settings(given), (x, weight, target, bias, class_weight)
    if x is None or weight is None or target is None:
        raise TypeError("x, weight and target must be arrays, not None")
    if framework := _framework_of(operands):
        return loss_taker(framework)(operands, settings)
    opened = converted_operands(operands, lambda array, name: to_array(array, name)[0])
    check_shapes(opened)
    call = Call._make([*opened, settings, None])
    check_types(call)
    check_targets(call)
    return value.finished(reduction, *value.loss_and_count(call))


def _framework_of(operands: Sequence[Any]) -> str | None:
    if isinstance(operands[0], getattr(loaded_torch(), "Tensor", ())):
        return "torch"
    for position, operand in enumerate(operands):
        adapter: Any = adapter_for(operand)
        if hasattr(adapter, "claims") and adapter.claims(operand, position == 0):
            return str(adapter.FRAMEWORK)
    return None
