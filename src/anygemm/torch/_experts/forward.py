"""The forward pass of one of transformers' expert modules, with float or quantised weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..._api.epilogue import epilogue
from ..._api.grouped import grouped_matmul
from ..._api.maps import run_map
from .._quantised.weight import QuantisedWeight
from .gates import gate_of
from .routing import collect, routed, spread


@epilogue
def _weighted(z: Any, share: Any) -> Any:
    return z * share


def weight_names(module: nn.Module) -> tuple[str, ...]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def run_experts(module: nn.Module, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """`x` is (tokens, width). `chosen` and `shares` give each token's experts and their routing weights."""
    if len(x) != len(chosen) or chosen.shape != shares.shape:
        shapes = ", ".join(str(tuple(each.shape)) for each in (x, chosen, shares))
        raise ValueError(f"each token needs a row of experts and one of weights, but the shapes are {shapes}")
    up, down = weight_names(module)
    count = getattr(module, down).shape[0]
    routing = routed(chosen, count)
    rows = spread(x, routing.tokens, routing.rows)
    shares = spread(shares.reshape(-1, 1), routing.choices, routing.rows.view(-1, 1))

    has_norm, gate = getattr(module, "has_post_expert_norm", False), gate_of(module)
    # Where the rest is linear, the shares scale the hidden rows. The second product then saves nothing.
    shares_come_first = gate is not None and not (module.has_bias or has_norm)
    if gate is not None:
        args = (*gate.settings, shares) if shares_come_first else gate.settings
        hidden = _product(module, up, rows, routing.ends, gate.function, args)
    else:
        sums = _product(module, up, rows, routing.ends)
        hidden = module._apply_gate(sums) if module.has_gate else module.act_fn(sums)

    if shares_come_first:
        y = _product(module, down, hidden, routing.ends)
    elif has_norm:
        y = _product(module, down, hidden, routing.ends)
        y = module._apply_post_expert_norm(y, routing.experts.clamp(max=count - 1).long()) * shares
    else:
        y = _product(module, down, hidden, routing.ends, _weighted, (shares,))
    return collect(y, routing.tokens, routing.rows).to(x.dtype)


def _product(
    module: nn.Module, name: str, rows: Tensor, ends: Tensor, function: Any = None, args: tuple[Any, ...] = ()
) -> Tensor:
    weight, bias = getattr(module, name), getattr(module, name + "_bias") if module.has_bias else None
    if isinstance(weight, QuantisedWeight):
        b, precision, would_copy = weight.packed, weight.precision, False
    else:
        b, precision = weight if module.is_transposed else weight.mT, "ieee"
        # Tensor cores cannot read every second column, where those are neighbours in memory.
        would_copy = name == "gate_up_proj" and module.is_transposed and not module.is_concatenated
    if function is not None and is_better_apart(rows, weight, bias, args, would_copy):
        return run_map(grouped_matmul(rows, b, ends, bias=bias, precision=precision), function, args)
    return grouped_matmul(rows, b, ends, bias=bias, epilogue=function, args=args, precision=precision)


def is_better_apart(rows: Tensor, weight: Any, bias: Any, args: tuple[Any, ...], would_copy: bool) -> bool:
    """Whether an epilogue is quicker as a pass of its own.

    A GPU runs the gradient of a grouped epilogue in many slow steps, and that of a plain pass in few.
    """
    is_trained = any(isinstance(x, Tensor) and x.requires_grad for x in (rows, weight, bias, *args))
    return bool(rows.is_cuda and (would_copy or (is_trained and torch.is_grad_enabled())))
