"""What takes a weight's place in a module. Pickled models name this file's class and hook."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from ..._api.pack import Packed
from ..._arrays import torch as adapter
from ..._core.problem import CPU, Precision
from ..._quantised.tensors import Place
from .._operator.packed import flattened
from .stored import from_stored, to_stored

_PREFIX = "quantised_"  # of its name as a child, since LoRA libraries pick modules by the end of their names
_PICKLE_VERSION = 1


def place_of(device: torch.device) -> Place:
    """With memory from PyTorch's allocator, which then counts it and reuses it."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"quantised weights must be on a CPU or a GPU, not on {device}")
    return Place(adapter.our_device(device, "a quantised weight"), adapter)


class QuantisedWeight(nn.Module):  # type: ignore[misc]
    """A `Packed`, whose bytes are this module's buffer.

    Models read their weights' `shape`, `dtype` and `device`, so it has those of the float weight.
    """

    def __init__(self, packed: Packed, precision: Precision | None, shape: torch.Size, dtype: Any) -> None:
        super().__init__()
        self.shape, self.dtype, self.asked_precision = shape, dtype, precision
        self._hold(packed)

    def _hold(self, packed: Packed) -> None:
        self.precision = self._precision_of(packed)
        packed = packed._for_precision(self.precision)
        with torch.inference_mode(False):
            memory = flattened(packed)[0]
        self.register_buffer("memory", memory, persistent=False)
        self.packed, self.device = packed, memory.device

    def _precision_of(self, packed: Packed) -> Precision:
        return self.asked_precision or ("int8" if packed._layout.device == CPU else "ieee")

    def load(self, stored: Any) -> None:
        weights, precision = from_stored(stored)
        packed = Packed(weights, place_of(self.device))
        if packed.shape != self.packed.shape:
            raise ValueError(f"it has (K, N) of {packed.shape}, but the model's has {self.packed.shape}")
        self.asked_precision = precision
        packed = packed._for_precision(self._precision_of(packed))
        if (packed._key, packed._format) == (self.packed._key, self.packed._format):
            self.memory.copy_(flattened(packed)[0])  # in place, so that CUDA graphs see it
            packed, self.packed._plain_copy = self.packed, None
        self._hold(packed)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Each kind of device has its own layout, so the bytes cannot simply be copied."""
        moved = fn(self._empty())
        if moved.device != self.device:
            self._hold(self.packed._copied(place_of(moved.device)))
        self.dtype = moved.dtype
        return self

    def _empty(self) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=self.device)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        owner, _, name = prefix.removesuffix(".").rpartition(_PREFIX)
        destination[owner + name] = to_stored(self.packed, self.asked_precision)

    def __getstate__(self) -> dict[str, Any]:
        stored = to_stored(self.packed, self.asked_precision)
        # The device travels as a tensor's, so that `map_location` reaches it.
        return {"version": _PICKLE_VERSION, "stored": stored, "shape": self.shape, "like": self._empty()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.get("version")) != _PICKLE_VERSION:
            raise ValueError(f"this quantised model has format {version!r}, which needs a newer anygemm")
        (weights, precision), like = from_stored(state["stored"]), state["like"]
        packed = Packed(weights, place_of(like.device))
        QuantisedWeight.__init__(self, packed, precision, state["shape"], like.dtype)

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        name = getattr(function, "__name__", function)
        raise TypeError(f"{name} cannot take a quantised weight; name its layer in quantize's skip")

    def extra_repr(self) -> str:
        return f"{self.packed.format}, {self.packed.nbytes} bytes, precision={self.precision}"


def replace_weight(module: nn.Module, name: str, weight: QuantisedWeight) -> None:
    if not quantised_weights(module):
        module.register_load_state_dict_pre_hook(load_weights)
    delattr(module, name)
    module.add_module(_PREFIX + name, weight.train(module.training))
    vars(module)[name] = weight


def quantised_weights(module: nn.Module) -> dict[str, QuantisedWeight]:
    children = module.named_children()
    return {name.removeprefix(_PREFIX): x for name, x in children if isinstance(x, QuantisedWeight)}


def load_weights(
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: Any,
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """A hook of the weights' owner, as `load_state_dict` shows a child only the keys below its own name."""
    for name, weight in quantised_weights(module).items():
        if (key := prefix + name) not in state:
            missing.append(key)
            continue
        try:
            weight.load(state.pop(key))
        except ValueError as error:
            errors.append(f"{key}: {error}")
