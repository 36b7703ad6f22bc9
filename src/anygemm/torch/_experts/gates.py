"""The gates of transformers' experts, as epilogues. Each also scales its row by a routing weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from ... import ops
from ..._api.epilogue import epilogue


class Gate(NamedTuple):
    function: Callable[..., Any]  # of the sums, the settings and perhaps the routing weight
    settings: tuple[float, ...] = ()


def _gated_by(activation: Callable[[Any], Any]) -> Gate:
    @epilogue
    def gated(z: Any, share: Any = None) -> Any:
        gate, up = ops.split(z)
        return activation(gate) * up if share is None else activation(gate) * up * share

    return Gate(gated)


@epilogue
def _clamped_swiglu(z: Any, alpha: Any, limit: Any, share: Any = None) -> Any:
    gate, up = ops.split(z, interleaved=True)
    # The limits come first, so that a value at its limit keeps its gradient, as in `torch.clamp`.
    gate, up = ops.minimum(limit, gate), ops.minimum(limit, ops.maximum(-limit, up))
    hidden = (up + 1) * gate * ops.sigmoid(gate * alpha)
    return hidden if share is None else hidden * share


_SWIGLU = _gated_by(ops.silu)
_BY_ACTIVATION = {
    "SiLU": _SWIGLU,
    "SiLUActivation": _SWIGLU,
    "GELUActivation": _gated_by(ops.gelu),
    "GELUTanh": _gated_by(ops.gelu_tanh),
    "ReLU": _gated_by(ops.relu),
}


def gate_of(module: nn.Module) -> Gate | None:
    """The module's gate as an epilogue, or None if it is unknown, patched or watched by a hook."""
    if not module.has_gate or "_apply_gate" in module.__dict__:
        return None
    name = type(module)._apply_gate.__code__.co_qualname  # a patch may copy any other name
    if name == "GptOssExperts._apply_gate":
        return Gate(_clamped_swiglu, (float(module.alpha), float(module.limit)))
    if name != "_default_apply_gate" or not isinstance(activation := module.act_fn, nn.Module):
        return None
    is_watched = activation._forward_hooks or activation._forward_pre_hooks or activation._backward_hooks
    return None if is_watched else _BY_ACTIVATION.get(type(activation).__name__)
