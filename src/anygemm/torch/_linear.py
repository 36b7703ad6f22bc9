"""The linear layer, and the way from a module to the chain that runs it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from .._api.matmul import matmul
from .._core.trace import IDENTITY
from ._calls.handoff import PLAIN_TYPES
from ._layers.chain import PER_LAYER, Link, first_inference, run_chain
from ._layers.declined import DeclinedSizes
from ._layers.int8 import run_quantised
from ._layers.intercepts import interception
from ._layers.routes import (
    DECLINED,
    FLOAT_TYPES,
    Route,
    has_a_layers_shapes,
    is_vector_or_absent,
    route_for,
)
from ._layers.stages import stage

SETTINGS = "_anygemm_settings"  # the attribute of a layer that runs on anygemm
DECLINED_SIZES = "_anygemm_declined"  # that of a `Linear` which has left a call to PyTorch
FORMAT_VERSION = 2  # of a pickled model

_BARE_LINKS = {transposed: (Link(stage(IDENTITY), transposed),) for transposed in (False, True)}


class LayerSettings(NamedTuple):
    weights: str | None = None
    invariant: bool = False

    @property
    def has_options(self) -> bool:
        """Whether the results differ from PyTorch's. If so, anygemm runs it even where it is slower."""
        return self.weights is not None or self.invariant

    def __reduce__(self) -> tuple[Any, ...]:
        return load_settings, (FORMAT_VERSION, *self)


def load_settings(version: int, *fields: Any) -> LayerSettings:
    """Pickled models name this function, so it cannot be moved or renamed."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"this accelerated model has format {version!r}, which needs a newer anygemm")
    return LayerSettings(*fields)


NO_OPTIONS = LayerSettings()


class Linear(nn.Linear):  # type: ignore[misc]
    """A drop-in for `torch.nn.Linear` whose products, forward and backward, run on anygemm."""

    _anygemm_settings = LayerSettings()
    _anygemm_declined = None  # as a missing attribute is slow to read

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript skips this block, but must be able to parse it
            # A call that is known to be PyTorch's saves about as much on attributes as it spends here.
            if not is_dynamo_compiling():
                sizes = getattr(self, DECLINED_SIZES, None)
                if sizes is not None and sizes.covers(input, nn.Linear.forward):  # which may since be patched
                    weight, bias = weight_and_bias(self)
                    return functional.linear(input, weight, bias)
            result = run_layer(self, input, True, _decline)
            if result is not None:
                return result
            return nn.Linear.forward(self, input)  # which may be patched
        return functional.linear(input, self.weight, self.bias)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != DECLINED_SIZES}


def _decline(layer: nn.Module, x: Tensor) -> None:
    vars(layer).setdefault(DECLINED_SIZES, DeclinedSizes()).add(x, nn.Linear.forward)


Linear.__module__ = "anygemm.torch"  # pickles name the class, so they use the name that cannot move
LINEAR_FORWARD = Linear.forward


def settings_of(module: nn.Module) -> LayerSettings | None:
    """None for a module that is not a layer of ours."""
    return module.__dict__.get(SETTINGS, getattr(type(module), SETTINGS, None))  # type: ignore[no-any-return]


def weight_and_bias(module: nn.Module) -> tuple[Any, Any]:
    """Reads the two parameters directly, since `Module.__getattr__` takes a microsecond for each."""
    own = module.__dict__
    parameters = own["_parameters"]
    if type(module) is Linear and "weight" in parameters and "bias" in parameters:  # noqa: SIM102
        if "weight" not in own and "bias" not in own:
            return parameters["weight"], parameters["bias"]
    return module.weight, module.bias


def run_layer(
    module: nn.Module, x: Any, is_transposed: bool, decline: Callable[[nn.Module, Tensor], None]
) -> Tensor | None:
    """Runs one layer, or returns None to leave it to PyTorch. If x's size is why, it calls `decline`."""
    settings = getattr(module, SETTINGS, None)
    # In PyTorch 2.11, is_exporting() is true while compiling too.
    if settings is None or torch.compiler._is_exporting_flag:
        return None
    obstacle, has_options = interception(), settings != NO_OPTIONS
    if is_dynamo_compiling():
        if settings.weights:
            return _layer_outside_the_graph(module, x, is_transposed, decline)
        return None if obstacle else _compiled_layer(module, x, is_transposed, settings.invariant)
    if obstacle is None and not is_parametrised(module):
        weight, bias = weight_and_bias(module)
        tensors = weight, bias, None
        route = route_for(x, _BARE_LINKS[is_transposed], tensors, has_options)
        if route.links:
            return run_route(x, route, (module,), tensors, has_options)
        if route is DECLINED:
            decline(module, x)
    if has_options and not getattr(x, "is_meta", False):
        warn_of_lost_options(obstacle or "it takes only plain float tensors, outside transforms and modes")
    return None


_layer_outside_the_graph = torch._disable_dynamo(run_layer)


def warn_of_lost_options(reason: str) -> None:
    message = f"a layer ran as PyTorch's own, without accelerate's weights or invariant option: {reason}"
    warnings.warn(message, stacklevel=2)


def _compiled_layer(module: nn.Module, x: Any, is_transposed: bool, invariant: bool) -> Tensor | None:
    from ._calls.compiling import layer_precision

    if type(x) not in PLAIN_TYPES or x.dtype not in FLOAT_TYPES or is_parametrised(module):
        return None
    weight, bias = module.weight, module.bias
    if type(weight) not in PLAIN_TYPES or not has_a_layers_shapes(x, weight, bias):
        return None
    precision = layer_precision(x.device, x.dtype, invariant)
    if precision is None:
        return None
    b = weight.t() if is_transposed else weight
    # A fresh string, since the compiler fails when `matmul` asks for the type of a constant result.
    return matmul(x, b, bias=bias, precision="tf32" if precision == "tf32" else "ieee", invariant=invariant)


def is_parametrised(module: nn.Module) -> bool:
    """Whether the weight is parametrised. Each read then computes it anew, and may change the module."""
    return "parametrizations" in module._modules


def run_route(
    x: Tensor, route: Route, modules: Sequence[nn.Module], tensors: Sequence[Any], has_options: bool
) -> Tensor:
    """Runs the layers in `route.links`. The caller runs any that follow."""
    if route.repeat and (result := route.repeat(x, *tensors)) is not None:
        return result
    links = route.links
    if route.is_one_call and not route.repeat:
        result, route.repeat = first_inference(x, links[0], tensors)
        route.is_one_call = route.repeat is not None
        return result
    if route.fused < len(links):
        tensors = [*tensors[: len(links) * PER_LAYER - 1], None]
    if not route.has_vector_biases:
        tensors = list(tensors)
        tensors[1::PER_LAYER] = map(_by_column, links, tensors[::PER_LAYER], tensors[1::PER_LAYER])
    if not has_options:
        return run_chain(x, links, tensors, False)
    settings = [getattr(module, SETTINGS) for module in modules[: len(links)]]
    if not any(own.weights for own in settings):
        return run_chain(x, links, tensors, any(own.invariant for own in settings))
    for index, (link, own) in enumerate(zip(links, settings, strict=True)):
        of_layer = tensors[index * PER_LAYER : (index + 1) * PER_LAYER]
        if own.weights:
            x = run_quantised(x, modules[index], link, own.invariant, *of_layer)
        else:
            x = run_chain(x, (link,), of_layer, own.invariant)
    return x


def _by_column(link: Link, weight: Tensor, bias: Any) -> Tensor | None:
    """Expands a bias to a vector of the layer's width, the shape of the gradient that a chain returns."""
    if is_vector_or_absent(bias):
        return bias
    return bias.reshape(-1).expand(weight.shape[0 if link.is_transposed else 1])
