"""The backward pass in bands as one operator, since the compiler would unroll its loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._arrays import torch as adapter
from ..._gradients.rule import SavedCall
from .._operator.product import described, fits_the_operator, library, separated, unflattened

_NAME = "gradients_in_bands"


def is_needed(call: SavedCall) -> bool:
    if (
        torch.is_grad_enabled()
        or torch._C._are_functorch_transforms_active()
        or not fits_the_operator(call.operands)
    ):
        return False
    return any(isinstance(x, Tensor) and adapter.is_abstract(x) for x in call.operands)


def gradients(call: SavedCall, results: Sequence[Any], cotangents: Sequence[Any]) -> list[Tensor | None]:
    tensors, numbers, roles = separated([*call.operands, *results, *cotangents])
    found = iter(
        torch.ops.anygemm.gradients_in_bands(tensors, numbers, described(roles, *call.options), call.needs)
    )
    return [next(found) if is_wanted else None for is_wanted in call.needs]


def define(compute: Callable[..., Sequence[Any]]) -> None:
    """`compute` takes the options, operands, needs, results and cotangents."""

    def run(tensors: list[Tensor], numbers: list[Any], text: str, needs: list[bool]) -> list[Tensor]:
        flat, options = unflattened(tensors, numbers, text)
        operands, rest, count = flat[: len(needs)], flat[len(needs) :], len(options.epilogue.results)
        with torch.no_grad(), torch._C._DisableAutocast():
            found = compute(options, operands, needs, rest[:count], rest[count:])
            return [
                _like(x, each) for x, each, is_wanted in zip(operands, found, needs, strict=True) if is_wanted
            ]

    library.define(f"{_NAME}(Tensor[] tensors, Scalar[] numbers, str call, bool[] needs) -> Tensor[]")
    library.impl(_NAME, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"anygemm::{_NAME}", _empty_gradients, lib=library)


def _like(operand: Tensor, gradient: Tensor | None) -> Tensor:
    """Dense, in the operand's type, and in memory of its own."""
    if gradient is None:
        return operand.new_zeros(operand.shape)
    return operand.new_empty(operand.shape).copy_(gradient if operand.is_complex() else gradient.real)


def _empty_gradients(tensors: list[Tensor], numbers: list[Any], text: str, needs: list[bool]) -> list[Tensor]:
    operands, _ = unflattened(tensors, numbers, text)
    return [x.new_empty(x.shape) for x, is_wanted in zip(operands, needs, strict=False) if is_wanted]
