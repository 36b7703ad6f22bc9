"""Puts our experts behind transformers' `ExpertsInterface`. Pickled models name this file."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from .. import _flags
from .._calls.handoff import PLAIN_TYPES
from .._layers.routes import FLOAT_TYPES
from .._quantised.weight import QuantisedWeight, quantised_weights
from .forward import run_experts, weight_names

_NAME = "anygemm"
_PICKLE_VERSION = 1
_STOCK = (None, "auto", "eager", "grouped_mm", "batched_mm")  # any other is a kernel that the user chose
# The operations that a forward pass must have to hide our Python: on a GPU, and for each thread of a CPU.
LEAST_ON_A_GPU, LEAST_TO_TRAIN, LEAST_TO_INFER = 2 * 10**11, 2 * 10**7, 10**6
_NEVER = 1 << 62


class ExpertsConfig:
    """One module's view of its model's configuration, which names our implementation.

    The configuration itself may be shared with other models, and `generate` changes it as it runs.
    """

    def __init__(self, shared: Any, version: int = _PICKLE_VERSION) -> None:
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

        if version != _PICKLE_VERSION:
            raise ValueError(f"these experts have format {version!r}, which needs a newer anygemm")
        ALL_EXPERTS_FUNCTIONS.register(_NAME, experts_forward)
        self.shared, self.implementations, self._experts_implementation = shared, ALL_EXPERTS_FUNCTIONS, _NAME

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # such as `__deepcopy__`
            raise AttributeError(name)
        return getattr(self.shared, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return ExpertsConfig, (self.shared, _PICKLE_VERSION)


def is_experts(module: nn.Module) -> bool:
    """Whether its forward looks its implementation up in transformers' table for float experts."""
    if not ("has_gate" in vars(module) and inspect.isfunction(forward := type(module).forward)):
        return False
    table = inspect.getclosurevars(forward).nonlocals.get("experts_interface")
    return type(table).__name__ == "ExpertsInterface"


def is_taken(module: nn.Module) -> bool:
    return isinstance(vars(module).get("config"), ExpertsConfig)


def take(module: nn.Module) -> None:
    if is_experts(module) and not is_taken(module):
        module.config = ExpertsConfig(module.config)


def give_back(module: nn.Module) -> None:
    """Returns float experts to transformers. Quantised ones stay, as nothing else can run them."""
    if is_taken(module) and not quantised_weights(module):
        module.config = module.config.shared


def experts_forward(module: nn.Module, *args: Tensor, **keywords: Tensor) -> Tensor:
    """Runs the experts on anygemm if they are quantised or large enough, and otherwise on transformers."""
    theirs = type(module).forward.__wrapped__
    if keywords:
        args = inspect.signature(theirs).bind(module, *args, **keywords).args[1:]
    weights = [getattr(module, name) for name in weight_names(module)]
    if any(isinstance(each, QuantisedWeight) for each in weights):
        return run_experts(module, *args)
    name = module.config.shared._experts_implementation
    if name in _STOCK and _can_take(args[0], weights) and can_win(args[0], args[1], weights):
        return run_experts(module, *args)
    return module.config.implementations.get_interface(name, theirs)(module, *args)


def _can_take(x: Tensor, weights: list[Tensor]) -> bool:
    if torch.compiler._is_exporting_flag or torch._C._are_functorch_transforms_active():
        return False
    if torch.jit.is_tracing() or not (x.is_cuda or x.is_cpu) or torch.is_autocast_enabled(x.device.type):
        return False
    is_plain = all(type(each) in PLAIN_TYPES and each.dtype is x.dtype for each in (x, *weights))
    return is_plain and x.ndim == 2 and x.dtype in FLOAT_TYPES


def can_win(x: Tensor, chosen: Tensor, weights: list[Tensor]) -> bool:
    """Whether the call is large enough. Only sizes and types count, so a checkpoint recomputes it alike."""
    operations = 2 * chosen.numel() * sum(each.shape[1] * each.shape[2] for each in weights)
    return bool(operations >= _least_operations(x.device, x.dtype))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _least_operations(device: torch.device, dtype: torch.dtype) -> int:
    if not _flags.was_timed(device):
        return _NEVER
    if device.type == "cuda":
        return LEAST_ON_A_GPU if dtype.itemsize == 2 else _NEVER
    if dtype is torch.float32 and _flags.cpu_may_round_float32():
        return _NEVER
    return int(torch.get_num_threads()) * (LEAST_TO_TRAIN if _flags.is_training() else LEAST_TO_INFER)
