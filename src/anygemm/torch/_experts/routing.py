"""Sorts tokens by expert, and sums each token's results again.

Each move is the other's gradient, and both only gather. So there are no atomics, and the bits repeat.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._arrays import torch as adapter
from ..._core.view import VECTOR_BYTES
from ..._engines.cuda import row_sums
from .._calls import passes
from .._calls.handoff import AUTOCAST_TYPES, is_ordinary


class Routing(NamedTuple):
    """The rows that the experts multiply, sorted by expert. A token has a row for each expert it chose."""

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
    return _Spread.apply(x, sources, rows) if is_differentiated else _summed(x, sources[:, None])


def collect(y: Tensor, sources: Tensor, rows: Tensor) -> Tensor:
    """The transpose of `spread`."""
    is_differentiated = y.requires_grad and torch.is_grad_enabled()
    return _Collect.apply(y, sources, rows) if is_differentiated else _summed(y, rows)


def _summed(y: Tensor, rows: Tensor) -> Tensor:
    """`y[rows].sum(1)`."""
    if not torch.compiler.is_compiling() and _suits_our_pass(y, rows):  # a compiler fuses these itself
        sums = y.new_empty(len(rows), y.shape[1])
        passes.run_pass(row_sums.step, y, rows, sums)
        return sums
    gathered = y.index_select(0, rows.flatten())
    if rows.shape[1] == 1:
        return gathered
    # With no type named, autocast would make this sum in float32, by way of a copy.
    return gathered.view(*rows.shape, y.shape[1]).sum(1, dtype=y.dtype)


def _suits_our_pass(y: Tensor, rows: Tensor) -> bool:
    if not (y.is_cuda and y.dtype in AUTOCAST_TYPES and is_ordinary(y) and is_ordinary(rows)):
        return False
    if adapter.dispatch_modes() or torch.jit.is_tracing() or adapter.has_tangent(y):
        return False
    is_dense = y.is_contiguous() and rows.is_contiguous() and y.numel() and rows.numel()
    is_aligned = y.data_ptr() % VECTOR_BYTES == y.shape[1] * y.itemsize % VECTOR_BYTES == 0
    return bool(is_dense and is_aligned and passes.has_passes(y.device))


class _Spread(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(sources, rows)
        return _summed(x, sources[:, None])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return collect(dy, *ctx.saved_tensors), None, None


class _Collect(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, y: Tensor, sources: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(sources, rows)
        return _summed(y, rows)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor, None, None]:
        return spread(dx, *ctx.saved_tensors), None, None
