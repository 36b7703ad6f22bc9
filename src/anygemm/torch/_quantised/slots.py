"""Finds the weights of a model that can be quantised, and puts quantised ones in their place."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._api.pack import Packed
from ..._api.quantize import quantize
from ..._core.problem import Precision
from ..._runtime.heap import return_freed_memory
from .._accelerate import restore
from .._calls.handoff import PLAIN_TYPES
from .._experts import interface
from .._experts.forward import weight_names
from .._layers.routes import FLOAT_TYPES
from .._models import survey
from .._recording.recognition import is_transposed
from .._recording.replacement import is_patched
from .linear import QuantisedLinear
from .weight import QuantisedWeight, replace_weight


class Slot(NamedTuple):
    """The place of a weight in a model. It holds no reference to the floats, so replacing them frees them."""

    path: str  # of the module
    module: nn.Module
    name: str
    is_transposed: bool  # stored with K last

    @property
    def key(self) -> str:
        return f"{self.path}.{self.name}" if self.path else self.name

    @property
    def weight(self) -> Any:
        return getattr(self.module, self.name)

    def as_factor(self, weight: Tensor) -> Tensor:
        return weight.mT if self.is_transposed else weight

    def rounded(self, weight: Tensor, format: str, block_size: int | None = None) -> Packed:
        return quantize(self.as_factor(weight.detach()), format, block_size=block_size)

    def holder(self, packed: Packed, precision: Precision | None) -> QuantisedWeight:
        return QuantisedWeight(packed, precision, self.weight.shape, self.weight.dtype)

    def fill(self, weight: QuantisedWeight) -> None:
        module = self.module
        if interface.is_experts(module):
            interface.take(module)
        else:
            restore(module)
            module.__class__ = QuantisedLinear
            module.in_features, module.out_features = weight.packed.shape
        replace_weight(module, self.name, weight)
        if weight.device.type == "cpu":
            return_freed_memory()


def slots_of(model: nn.Module) -> list[Slot]:
    called, read_directly = set(survey.called_modules(model)), survey.layers_read_by_parents(model)
    return [
        slot
        for path, module in model.named_modules()
        if module in called and module not in read_directly and not is_patched(module, "forward")
        for slot in _own_slots(path, module)
    ]


def _own_slots(path: str, module: nn.Module) -> Iterator[Slot]:
    if interface.is_experts(module):
        names, transposed = weight_names(module), not module.is_transposed
    elif (is_linear := is_transposed(module)) is not None:
        names, transposed = ("weight",), is_linear
    else:
        return
    weights = dict(module.named_parameters(recurse=False))
    for name in names:
        if type(weight := weights.get(name)) in PLAIN_TYPES and _is_dense_float(weight):
            yield Slot(path, module, name, transposed)


def _is_dense_float(weight: Any) -> bool:
    return weight.dtype in FLOAT_TYPES and not weight.is_sparse and weight.numel() > 0


def detach_from_transformers(model: nn.Module, slots: list[Slot]) -> None:
    """Stops transformers from tying these weights again, rearranging them as it saves, or reading them.

    The ties are removed from the model itself, since `config.tie_word_embeddings` may be shared.
    """
    keys = {slot.key for slot in slots}
    for path, module in model.named_modules():
        if not hasattr(module, "all_tied_weights_keys"):
            continue
        start = f"{path}." if path else ""
        ties = module.all_tied_weights_keys
        kept = {copy: source for copy, source in ties.items() if not {start + copy, start + source} & keys}
        if kept != ties:
            module.all_tied_weights_keys, module._tied_weights_keys = kept, dict(kept)
        module._weight_conversions = []
        module.config._is_quantized = True  # Jamba and its kin then call a layer instead of using its weight
