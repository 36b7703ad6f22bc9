"""Recognises linear layers by what their forward does."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from .._layers.intercepts import interception
from .._linear import LINEAR_FORWARD
from .nodes import Proxy, Unrecordable, read_attribute
from .recorder import Recording

_WIDTH = object()  # stands for a layer's own output width


class _Transposed(nn.Module):  # type: ignore[misc]
    def forward(self, x: Any) -> Any:
        return functional.linear(x, self.weight, self.bias)


class _Flattening(nn.Module):  # type: ignore[misc]
    def forward(self, x: Any) -> Any:
        shape = x.size()[:-1] + (self.width,)  # noqa: RUF005
        return torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight).view(shape)


def is_transposed(module: nn.Module) -> bool | None:
    """True for a linear layer whose weight is (N, K), False for one with (K, N), and None for any other."""
    if type(module).forward is nn.Linear.forward or type(module).forward is LINEAR_FORWARD:
        return True
    weight = module._parameters.get("weight")
    if weight is None or weight.ndim != 2 or "bias" not in module._parameters or module._modules:
        return None
    form = _form(module)
    templates = _templates(module.bias is not None, interception())
    return next((transposed for transposed, known in templates if form and form == known), None)


@functools.cache
def _templates(has_bias: bool, intercepted_by: str | None) -> list[tuple[bool, Any]]:
    """The recorded forms of linear layers. `intercepted_by` keeps a patched PyTorch's apart in the cache."""
    found = []
    for transposed, module in ((True, _Transposed()), (False, _Flattening())):
        module.width, module.weight = 2, nn.Parameter(torch.zeros(2, 2))
        module.register_parameter("bias", nn.Parameter(torch.zeros(2)) if has_bias else None)
        found.append((transposed, _form(module)))
    return found


def _form(module: nn.Module) -> Any:
    """The forward as one expression, if that accounts for all that it does."""
    recording = Recording(lambda recording, module: False)
    try:
        inputs, result = recording.record(module, "forward")
    except (Unrecordable, AttributeError):
        return None
    seen = set()

    def spelled(value: Any) -> Any:
        if isinstance(value, Proxy):
            seen.add(id(value))
            args = value.args[1:] if value.target is read_attribute else value.args
            keywords = {name: spelled(x) for name, x in value.keywords.items()}
            return value.target, [spelled(x) for x in args], keywords
        if type(value) is tuple and len(value) == 1 and type(value[0]) is int:
            return _WIDTH if value[0] == module.weight.shape[1] else value
        return [spelled(x) for x in value] if isinstance(value, tuple | list) else value

    form = spelled(result)
    # A forward that reads any other setting, such as `training`, may be a linear layer only for now.
    settings = [x for mapping, _, x in recording.guards.entries.values() if mapping is vars(module)]
    is_fixed = all(type(x) not in (bool, float, str, type(None)) for x in settings)
    return form if len(inputs) == 1 and is_fixed and all(id(x) in seen for x in recording.nodes) else None
