"""The linear layer, and the choice of how layers run for the tensors at hand."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional

from .._api.matmul import matmul
from .._core.trace import IDENTITY
from . import _flags
from ._calls.handoff import AUTOCAST_TYPES
from ._layers.chain import LayerTensors, Link, run_chain
from ._layers.int8 import run_quantised
from ._layers.intercepts import interception
from ._layers.stages import stage

SETTINGS = "_anygemm_settings"  # the attribute of a layer that runs on anygemm
FORMAT_VERSION = 2  # of a pickled model

PLAIN_TYPES = (Tensor, nn.Parameter)
FLOAT_TYPES = (*AUTOCAST_TYPES, torch.float64)
_BARE_LINKS = {transposed: Link(stage(IDENTITY), transposed) for transposed in (False, True)}


class LayerSettings(NamedTuple):
    weights: str | None = None
    invariant: bool = False

    @property
    def has_options(self) -> bool:
        """If so the results differ from PyTorch's, so the layer is ours whichever is faster."""
        return self.weights is not None or self.invariant

    def __reduce__(self) -> tuple[Any, ...]:
        return load_settings, (FORMAT_VERSION, *self)


def load_settings(version: int, *fields: Any) -> LayerSettings:
    """Pickled models name this function, so it cannot be moved or renamed."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"this accelerated model has format {version!r}, which needs a newer anygemm")
    return LayerSettings(*fields)


class Linear(nn.Linear):  # type: ignore[misc]
    """A drop-in for `torch.nn.Linear` whose products, forward and backward, run on anygemm."""

    _anygemm_settings = LayerSettings()

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript skips this block, but must be able to parse it
            result = run_layer(self, input, True)
            if result is not None:
                return result
            return nn.Linear.forward(self, input)  # which may be patched
        return functional.linear(input, self.weight, self.bias)


Linear.__module__ = "anygemm.torch"  # pickles name the class, so they use the name that cannot move
LINEAR_FORWARD = Linear.forward


def settings_of(module: nn.Module) -> LayerSettings | None:
    """None for a module that is not a layer of ours."""
    return module.__dict__.get(SETTINGS, getattr(type(module), SETTINGS, None))  # type: ignore[no-any-return]


def run_layer(module: nn.Module, x: Any, is_transposed: bool) -> Tensor | None:
    """None where the layer must be left to PyTorch."""
    settings = getattr(module, SETTINGS, None)
    # In PyTorch 2.11, is_exporting() is true while compiling too.
    if settings is None or torch.compiler._is_exporting_flag:
        return None
    obstacle = interception()
    if torch.compiler.is_dynamo_compiling() and settings.weights is None:
        return None if obstacle else _compiled_layer(module, x, is_transposed, settings.invariant)
    if obstacle is None and computing_type(x, [module]):
        if settings.has_options or _flags.was_timed(x.device):
            return run_layers(x, [(module, _BARE_LINKS[is_transposed], None)])
    elif settings.has_options and not getattr(x, "is_meta", False):
        warn_of_lost_options(obstacle or "it takes only plain float tensors, outside transforms and modes")
    return None


def warn_of_lost_options(reason: str) -> None:
    message = f"a layer ran as PyTorch's own, without accelerate's weights or invariant option: {reason}"
    warnings.warn(message, stacklevel=2)


def _compiled_layer(module: nn.Module, x: Any, is_transposed: bool, invariant: bool) -> Tensor | None:
    from ._calls.compiling import layer_precision

    if type(x) not in PLAIN_TYPES or x.dtype not in FLOAT_TYPES or is_parametrised(module):
        return None
    weight, bias = module.weight, module.bias
    if type(weight) not in PLAIN_TYPES or not _has_a_layers_shapes(x, weight, bias):
        return None
    precision = layer_precision(x.device, x.dtype, invariant)
    if precision is None:
        return None
    b = weight.t() if is_transposed else weight
    return matmul(x, b, bias=bias, precision=precision, invariant=invariant)


def computing_type(x: Any, modules: Sequence[nn.Module]) -> torch.dtype | None:
    """The type of the layers' results; None for tensors, or a mode of PyTorch, that we cannot serve."""
    if not _is_plain(x) or not (x.is_cpu or x.is_cuda) or x.is_nested or not x.ndim or _is_transforming():
        return None
    dtype = x.dtype
    allowed: tuple[torch.dtype, ...] = (dtype,)
    if dtype in AUTOCAST_TYPES and torch.is_autocast_enabled(kind := "cpu" if x.is_cpu else "cuda"):
        dtype, allowed = torch.get_autocast_dtype(kind), AUTOCAST_TYPES
    may_lose = dtype is torch.float32 and x.is_cpu and _flags.cpu_may_round_float32()
    for module in modules:
        if is_parametrised(module) or (may_lose and not getattr(module, SETTINGS).has_options):
            return None
        weight, bias = module.weight, module.bias
        if not (_is_plain(weight) and weight.dtype in allowed):
            return None
        if bias is not None and not (_is_plain(bias) and bias.dtype in allowed):
            return None
        if not _has_a_layers_shapes(x, weight, bias):
            return None
    return dtype if dtype in FLOAT_TYPES else None


def _has_a_layers_shapes(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """PyTorch also takes a vector for a weight, and a bias that varies by row or adds axes."""
    if bias is None or bias.ndim < 2:
        return bool(weight.ndim == 2)
    return bool(weight.ndim == 2 and bias.ndim <= x.ndim and bias.numel() == bias.shape[-1])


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


def _bias_by_column(module: nn.Module, link: Link) -> Tensor | None:
    """As a vector of the layer's width, which is the shape of the gradient that a chain returns."""
    bias = module.bias
    if bias is None or (bias.ndim == 1 and bias.numel() > 1):
        return bias
    return bias.reshape(-1).expand(module.weight.shape[0 if link.is_transposed else 1])


def run_layers(x: Tensor, layers: Sequence[tuple[nn.Module, Link, Tensor | None]]) -> Tensor:
    """For layers that have a `computing_type`, each with the other tensor of its stage."""
    settings = [getattr(module, SETTINGS) for module, _, _ in layers]
    if any(x.weights for x in settings):
        for (module, link, other), own in zip(layers, settings, strict=True):
            if own.weights:
                x = run_quantised(x, module, link, _bias_by_column(module, link), other, own.invariant)
            else:
                x = run_layers(x, [(module, link, other)])
        return x
    tensors = [
        LayerTensors(module.weight, _bias_by_column(module, link), other) for module, link, other in layers
    ]
    return run_chain(x, [link for _, link, _ in layers], tensors, any(x.invariant for x in settings))
