"""The linear layer with a quantised weight. Pickled models name this file."""

from __future__ import annotations

from torch import Tensor, nn

from ..._api.matmul import matmul
from .weight import QuantisedWeight


class QuantisedLinear(nn.Linear):  # type: ignore[misc]
    """What a linear layer becomes. It is an `nn.Linear`, since LoRA libraries look for those."""

    weight: QuantisedWeight

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        return matmul(input, weight.packed, bias=self.bias, precision=weight.precision)
