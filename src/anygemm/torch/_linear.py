"""The linear layer, and the choice of how layers run for the tensors at hand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional

from .._api.matmul import matmul
from .._core.trace import IDENTITY
from ._chain import Link, run_chain
from ._handoff import AUTOCAST_TYPES
from ._int8 import run_quantised
from ._stages import stage

SETTINGS = "_anygemm_settings"  # the attribute of a layer that runs on anygemm
FORMAT_VERSION = 1  # of a pickled model

PLAIN_TYPES = (Tensor, nn.Parameter)
FLOAT_TYPES = (*AUTOCAST_TYPES, torch.float64)
_BARE_LINKS = {transposed: Link(stage(IDENTITY), transposed) for transposed in (False, True)}


class Settings(NamedTuple):
    weights: str | None = None
    invariant: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return load_settings, (FORMAT_VERSION, *self)


def load_settings(version: int, *fields: Any) -> Settings:
    """Pickled models name this function, so it cannot be moved or renamed."""
    if version != FORMAT_VERSION:
        raise ValueError(f"this accelerated model has format {version!r}, which needs a newer anygemm")
    return Settings(*fields)


class Linear(nn.Linear):  # type: ignore[misc]
    """A drop-in for `torch.nn.Linear` whose products, forward and backward, run on anygemm."""

    _anygemm_settings = Settings()

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript skips this block, but must be able to parse it
            result = run_layer(self, input, True)
            if result is not None:
                return result
        return functional.linear(input, self.weight, self.bias)

    forward.is_linear = True  # type: ignore[attr-defined]


Linear.__module__ = "anygemm.torch"  # pickles name the class, so they use the name that cannot move


def run_layer(module: nn.Module, x: Any, is_transposed: bool) -> Tensor | None:
    """None where the layer must be left to PyTorch."""
    if torch.compiler._is_exporting_flag:  # in PyTorch 2.11, is_exporting() is true while compiling too
        return None
    weights, invariant = getattr(module, SETTINGS)
    if torch.compiler.is_dynamo_compiling() and weights is None and not is_parametrised(module):
        weight = module.weight
        if type(x) not in PLAIN_TYPES or type(weight) not in PLAIN_TYPES or x.dtype not in FLOAT_TYPES:
            return None
        return matmul(x, weight.t() if is_transposed else weight, bias=module.bias, invariant=invariant)
    return (
        run_layers(x, [(module, _BARE_LINKS[is_transposed], None)]) if computing_type(x, [module]) else None
    )


def computing_type(x: Any, modules: Sequence[nn.Module]) -> torch.dtype | None:
    """The type of the layers' results; None for tensors, or a mode of PyTorch, that we cannot serve."""
    if not _is_plain(x) or not (x.is_cpu or x.is_cuda) or x.is_nested or not x.ndim or _is_transforming():
        return None
    dtype = x.dtype
    allowed: tuple[torch.dtype, ...] = (dtype,)
    if dtype in AUTOCAST_TYPES and torch.is_autocast_enabled(kind := "cpu" if x.is_cpu else "cuda"):
        dtype, allowed = torch.get_autocast_dtype(kind), AUTOCAST_TYPES
    for module in modules:
        if is_parametrised(module):
            return None
        weight, bias = module.weight, module.bias
        if not (_is_plain(weight) and weight.dtype in allowed):
            return None
        if bias is not None and not (_is_plain(bias) and bias.dtype in allowed):
            return None
    return dtype if dtype in FLOAT_TYPES else None


def is_parametrised(module: nn.Module) -> bool:
    """Each read of such a module's weight computes it anew, and may change the module's state."""
    return "parametrizations" in module._modules


def _is_plain(x: Any) -> bool:
    return type(x) in PLAIN_TYPES and x.layout is torch.strided


def _is_transforming() -> bool:
    return bool(
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
    )


def run_layers(x: Tensor, layers: Sequence[tuple[nn.Module, Link, Tensor | None]]) -> Tensor:
    """For layers that have a `computing_type`, each with the other tensor of its stage."""
    settings = [getattr(module, SETTINGS) for module, _, _ in layers]
    if any(x.weights for x in settings):
        for layer, own in zip(layers, settings, strict=True):
            x = run_quantised(x, *layer, own.invariant) if own.weights else run_layers(x, [layer])
        return x
    tensors = [tensor for module, _, other in layers for tensor in (module.weight, module.bias, other)]
    return run_chain(x, [link for _, link, _ in layers], tensors, any(x.invariant for x in settings))
