"""Quantises a model's weights, in place and for good."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from ..._api import quantize as matrices
from ..._core.problem import Precision
from .._models import survey
from .._recording.recognition import is_transposed
from .slots import Slot, detach_from_transformers, slots_of
from .stored import PRECISIONS
from .weight import quantised_weights

Model = TypeVar("Model", bound=nn.Module)


def quantize(
    model: Model,
    format: str,
    *,
    block_size: int | None = None,
    precision: Precision | None = None,
    skip: Iterable[str] = (),
) -> Model:
    """Replace the weights of a model's linear layers and experts with quantised ones, and return the model.

    The floats are freed one by one. Embeddings stay. A language model's output layer gets int8 weights and
    float activations. Any other layer that must stay in floats gives a warning.

    Args:
        format, block_size: as for `anygemm.quantize`.
        precision: "ieee", or "int8" or "fp8" to permit rounding the activations. None means "int8" while
            the model is on a CPU, and "ieee" while it is on a GPU.
        skip: names or glob patterns of modules to leave as they are, with all that is in them.
    """
    survey.check_model(model)
    check_format(format, block_size)
    if precision not in PRECISIONS:
        raise ValueError(f'precision must be None, "ieee", "int8" or "fp8", not {precision!r}')
    skipped = _skipped(model, skip)
    slots = [slot for slot in slots_of(model) if slot.module not in skipped]
    sharing: dict[int, list[Slot]] = {}
    for slot in slots:
        _check_weight(slot)  # all of them first, so that an error leaves the model whole
        sharing.setdefault(id(slot.weight), []).append(slot)
    if missed := _missed(model, skipped | {slot.module for slot in slots}):
        warnings.warn("\n".join(["quantize leaves these in floats:", *missed]), stacklevel=2)
    elif not (slots or skipped or any(map(quantised_weights, model.modules()))):
        warnings.warn("quantize found no linear layers or experts in this model", stacklevel=2)
    outputs = survey.output_layers(model)
    if slots:
        detach_from_transformers(model, slots)
    for tied in sharing.values():
        holders = {}
        for slot in tied:
            if slot.is_transposed not in holders:
                is_output = slot.module in outputs
                packed = slot.rounded(slot.weight, *(("int8", None) if is_output else (format, block_size)))
                holders[slot.is_transposed] = slot.holder(packed, "ieee" if is_output else precision)
            slot.fill(holders[slot.is_transposed])
    return model


def check_format(format: str, block_size: int | None = None) -> None:
    matrices.quantize(np.ones((1, 1), np.float32), format, block_size=block_size)


def _check_weight(slot: Slot) -> None:
    weight = slot.weight.detach()
    if weight.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{slot.key} is on {weight.device}, but must be on a CPU or a GPU")
    if not torch.stack([weight.amin(), weight.amax()]).float().isfinite().all():
        raise ValueError(f"{slot.key} holds NaN or infinity, which cannot be quantised")


def _skipped(model: nn.Module, skip: Iterable[str]) -> set[nn.Module]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    modules, skipped = list(model.named_modules(remove_duplicate=False)), set[nn.Module]()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold names and glob patterns, not {type(pattern).__name__}")
        found = [x for name, x in modules if fnmatchcase(name, pattern)]
        found = found or [x for name, x in modules if fnmatchcase(name, f"*.{pattern}")]
        if not found:
            raise ValueError(f"skip has {pattern!r}, which names no module of this model")
        skipped.update(inner for module in found for inner in module.modules())
    return skipped


def _is_computed(layer: nn.Module) -> bool:
    return "weight" not in layer._parameters and "weight" not in layer._buffers


def _missed(model: nn.Module, handled: set[nn.Module]) -> list[str]:
    """The layers and experts that a user would expect to shrink. Routers are small, and better left exact."""
    names, entries = survey.names_in(model), []
    read_directly = survey.layers_read_by_parents(model)
    for module, reason, _ in survey.untouched(model):
        if module in read_directly:
            reason = "its parent multiplies by its weight without calling it"
        elif is_transposed(module) is not None and _is_computed(module):
            reason = "its weight is computed from other parameters, as in pruning or a parametrisation"
        is_layer = isinstance(module, nn.Linear | nn.MultiheadAttention) or is_transposed(module) is not None
        is_stacked = "expert" in type(module).__name__.lower() and any(
            x.ndim == 3 for x in module.parameters(recurse=False)
        )
        if (is_layer or is_stacked) and module not in handled:
            entries.append(f"{names[module]}: {reason}")
    return survey.merged(entries)
