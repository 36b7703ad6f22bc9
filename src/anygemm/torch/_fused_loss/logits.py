"""Logits that are not computed yet. They note how they are scaled and capped."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class DeferredLogits:
    """`head(x) / divisor`, or with a cap, `cap * tanh(head(x) / divisor)`.

    Any step that leaves this form gives the real tensor, by the steps that the model took.
    """

    def __init__(
        self,
        head: nn.Module,
        x: Tensor,
        divisor: float = 1.0,
        cap: float | None = None,
        steps: tuple[tuple[str, tuple[Any, ...]], ...] = (),
    ) -> None:
        self.head, self.x, self.divisor, self.cap = head, x, divisor, cap
        self.steps = steps  # the tensor's methods, with their arguments

    def computed(self) -> Tensor:
        return self.replayed(self.head(self.x))

    def replayed(self, logits: Tensor) -> Tensor:
        """Applies the recorded scales, cap and casts to real logits."""
        for name, args in self.steps:
            logits = getattr(logits, name)(*args)
        return logits

    def _after(self, divisor: float, cap: float | None, name: str, *args: Any) -> DeferredLogits:
        return DeferredLogits(self.head, self.x, divisor, cap, (*self.steps, (name, args)))

    def __mul__(self, factor: Any) -> Any:
        if not _is_a_scale(factor):
            return self.computed() * computed(factor)
        if self.cap is None:
            return self._after(self.divisor / factor, None, "mul", factor)
        return self._after(self.divisor, self.cap * factor, "mul", factor)

    def __rmul__(self, factor: Any) -> Any:
        return self.__mul__(factor)

    def __truediv__(self, divisor: Any) -> Any:
        if not _is_a_scale(divisor):
            return self.computed() / computed(divisor)
        if self.cap is None:
            return self._after(self.divisor * divisor, None, "div", divisor)
        return self._after(self.divisor, self.cap / divisor, "div", divisor)

    # Python falls back on the plain operators by itself, but the compiler of PyTorch 2.11 does not.
    def __imul__(self, factor: Any) -> Any:
        return self.__mul__(factor)

    def __itruediv__(self, divisor: Any) -> Any:
        return self.__truediv__(divisor)

    def tanh(self) -> Any:
        return self._after(self.divisor, 1.0, "tanh") if self.cap is None else self.computed().tanh()

    def contiguous(self) -> DeferredLogits:
        return self

    def to(self, *args: Any, **keywords: Any) -> Any:
        if not keywords and len(args) == 1 and args[0] is torch.float32:
            return self.float()
        return self.computed().to(*args, **keywords)

    def float(self) -> DeferredLogits:
        return self._after(self.divisor, self.cap, "float")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        if (function is torch.tanh or function is functional.tanh) and not keywords:
            return args[0].tanh()
        return function(*[computed(x) for x in args], **(keywords or {}))


def computed(value: Any) -> Any:
    return value.computed() if isinstance(value, DeferredLogits) else value


def _is_a_scale(value: Any) -> bool:
    return isinstance(value, (int, float)) and 0 < value < math.inf
