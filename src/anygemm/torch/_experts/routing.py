"""Sorts tokens by expert, and sums each token's results again.

Each move is the other's gradient, and both only gather. So there are no atomics, and the bits repeat.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """A row is one token for one of its experts. Rows are in the order of the experts."""

    experts: Tensor  # of each row
    ends: Tensor  # of each expert's rows. Those of an expert that is on another device come after the last.
    choices: Tensor  # of each row, its position among all the tokens' choices
    tokens: Tensor  # of each row
    rows: Tensor  # of each token, (tokens, choices)


def routed(chosen: Tensor, count: int) -> Routing:
    experts, choices = chosen.flatten().int().sort(stable=True)  # a radix sort is quicker on narrow keys
    numbers = torch.arange(count, dtype=torch.int32, device=chosen.device)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    rows = torch.empty_like(choices).scatter_(0, choices, torch.arange(len(choices), device=chosen.device))
    return Routing(experts, ends, choices, choices // chosen.shape[1], rows.view(chosen.shape))


def spread(x: Tensor, sources: Tensor, rows: Tensor) -> Tensor:
    """`x[sources]`, where `rows[i]` lists the rows that read `x[i]`."""
    is_differentiated = x.requires_grad and torch.is_grad_enabled()
    return _Spread.apply(x, sources, rows) if is_differentiated else x.index_select(0, sources)


def collect(y: Tensor, sources: Tensor, rows: Tensor) -> Tensor:
    """The transpose of `spread`."""
    is_differentiated = y.requires_grad and torch.is_grad_enabled()
    return _Collect.apply(y, sources, rows) if is_differentiated else _summed(y, rows)


def _summed(y: Tensor, rows: Tensor) -> Tensor:
    gathered = y.index_select(0, rows.flatten())
    if rows.shape[1] == 1:
        return gathered
    # With no type named, autocast would make this sum in float32, by way of a copy.
    return gathered.view(*rows.shape, y.shape[1]).sum(1, dtype=y.dtype)


class _Spread(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return _summed(dy, *ctx.saved_tensors), None, None


class _Collect(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, y: Tensor, sources: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(sources)
        return _summed(y, rows)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor, None, None]:
        return dx.index_select(0, *ctx.saved_tensors), None, None
