"""Puts anygemm into a model, in place, and takes it out again."""

from __future__ import annotations

import warnings
from typing import TypeVar

from torch import nn

from ._experts import interface as experts
from ._fused_loss import method as fused_loss
from ._layers import watching
from ._layers.declined import forget_declined_sizes
from ._linear import DECLINED_SIZES, SETTINGS, LayerSettings, Linear, is_parametrised
from ._models import survey
from ._models.methods import BlockMethod, LayerMethod, candidate_methods, load_method
from ._models.version_1 import FusedMethod, LayerForward
from ._recording.fused import FusedRecording
from ._recording.recognition import is_transposed
from ._recording.replacement import is_patched, remove_replacements

# Pickled models look for the last three here.
__all__ = ["FusedMethod", "LayerForward", "accelerate", "load_method", "restore"]

Model = TypeVar("Model", bound=nn.Module)

_ORIGINALS = "_anygemm_originals"  # a module's attributes as they were, where that cannot be told later
# With these values, PyTorch's encoder calls its layers in inference, and does not multiply by itself.
_FAST_PATH_SWITCHES = {
    nn.TransformerEncoderLayer: ("activation_relu_or_gelu", 0),
    nn.TransformerEncoder: ("use_nested_tensor", False),
}


def accelerate(
    model: Model, *, weights: str | None = None, invariant: bool = False, loss: bool = False
) -> Model:
    """Run a model's linear layers on anygemm, with the activations, gates and residuals around them fused.

    transformers' experts run as grouped products, where they are large enough to gain.
    The model is changed in place and returned. It keeps its parameters, their names, and its hooks.
    An option that cannot be applied to some layer gives a warning.

    Args:
        weights: "int8" quantises weights by output channel and activations by row, for inference.
            A language model's output layer stays in floats.
        invariant: make the layers' bits for a row independent of the other rows.
        loss: fuse a causal language model's output layer with its loss, in training calls that are given
            labels. The logits that such a call returns may be None.
    """
    survey.check_model(model)
    if weights not in (None, "int8"):
        raise ValueError(f'weights must be None or "int8", not {weights!r}')
    if not isinstance(invariant, bool):
        raise TypeError(f"invariant must be True or False, not {invariant!r}")
    if not isinstance(loss, bool):
        raise TypeError(f"loss must be True or False, not {loss!r}")
    settings, in_floats = LayerSettings(weights, invariant), survey.output_layers(model) if weights else set()
    forget_declined_sizes()
    for module in survey.called_modules(model):
        _take_layer(module, settings._replace(weights=None) if module in in_floats else settings)
    for module in model.modules():
        _switch_fast_path(module, is_on=not settings.has_options)
        # Experts change their route with the size of the batch, which `invariant` must not add to a model.
        (experts.give_back if invariant else experts.take)(module)
        if not loss:
            fused_loss.give_back(module)
        for name in candidate_methods(module):
            if not is_patched(module, name) and FusedRecording(module, name, assume_eval=True).chains:
                BlockMethod(module, name).install()
    if loss and (reason := fused_loss.take(model)):
        warnings.warn(f"loss=True leaves this model's loss as it is, since {reason}", stacklevel=2)
    if settings.has_options and (missed := survey.beyond_options(model)):
        option = 'weights="int8"' if weights else "invariant=True"
        warnings.warn("\n".join([f"{option} does not reach all of this model:", *missed]), stacklevel=2)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place, and return the model. Its int8 copies of weights are freed."""
    survey.check_model(model)
    for module in model.modules():
        _switch_fast_path(module, is_on=True)
        experts.give_back(module)
        own = vars(module)
        original_class = own.pop(_ORIGINALS, {}).get("__class__", nn.Linear)
        own.pop(DECLINED_SIZES, None)
        if own.pop(SETTINGS, False) is not False:
            watching.forget(module)
            if type(module) is Linear:
                module.__class__ = original_class
            elif isinstance(module, Linear) and original_class is nn.Linear:
                own[SETTINGS] = None  # FSDP or a parametrisation has since derived a class from ours
        remove_replacements(module)
    return model


def _take_layer(module: nn.Module, settings: LayerSettings) -> None:
    own, transposed = vars(module), is_transposed(module)
    is_free = transposed is not None and not (is_patched(module, "forward") or is_parametrised(module))
    if not is_free and SETTINGS not in own:  # else someone has wrapped our layer, which still takes options
        return
    if isinstance(module, Linear) and SETTINGS not in own:
        own[_ORIGINALS] = {"__class__": type(module)}
    own[SETTINGS] = settings
    if not settings.weights:
        watching.forget(module)
    elif is_free:
        watching.make_watchable(module.weight)
    if is_free and type(module) is nn.Linear:
        module.__class__ = Linear
    elif is_free and not isinstance(module, Linear):
        LayerMethod(module, transposed).install()


def _switch_fast_path(module: nn.Module, is_on: bool) -> None:
    own = vars(module)
    for kind, (name, off) in _FAST_PATH_SWITCHES.items():
        if isinstance(module, kind) and is_on:
            own.update(own.pop(_ORIGINALS, {}))
        elif isinstance(module, kind):
            own.setdefault(_ORIGINALS, {name: own[name]})
            own[name] = off
