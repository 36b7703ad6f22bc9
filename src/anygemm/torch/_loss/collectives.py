"""Reductions across the ranks that share a vocabulary. Groups go by name, which an operator can take."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def _reduced(groups: Sequence[str], x: Tensor, operation: str) -> Tensor:
    functional = torch.ops._c10d_functional
    for name in groups:
        x = functional.wait_tensor(functional.all_reduce(x, operation, name))
    return x


def summed(groups: Sequence[str], x: Tensor) -> Tensor:
    return _reduced(groups, x, "sum")


def logsumexp(groups: Sequence[str], x: Tensor) -> Tensor:
    peak = _reduced(groups, x, "max").nan_to_num(0.0, 0.0, 0.0)
    return summed(groups, (x - peak).exp()).log() + peak
