"""Our hook into `from_pretrained`. It hides the weights that we read ourselves, so they are never loaded."""

from __future__ import annotations

import re
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..torch._models.survey import output_layers
from ..torch._quantised.slots import Slot, detach_from_transformers, slots_of
from ._checkpoint import Checkpoint, entries_in, listed
from ._schemes import Scheme
from ._sources import EXPERTS_LAYERS, Source, refuse_surplus_experts, source_of

_METHOD = "anygemm"


@register_quantization_config(_METHOD)
class Request(QuantizationConfigMixin):  # type: ignore[misc]
    """What `load` asks of its quantizer. It is never saved, as each stored weight describes itself."""

    def __init__(self, format: str | None, scheme: Scheme | None) -> None:
        self.quant_method, self.format, self.scheme = _METHOD, format, scheme

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD, "format": self.format}


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any, **_: Any) -> None:
        self._model, self._entries = model, entries_in(checkpoint_files or ())
        if (scheme := self.quantization_config.scheme) and not self._entries:
            raise ValueError(f"a {scheme.name} checkpoint must be in safetensors files")

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """Finds each weight in the checkpoint. No earlier hook is told how transformers renames tensors."""
        model, request, slots = self._model, self.quantization_config, slots_of(self._model)
        keys = {slot.key for slot in slots}
        is_ours = any(entry.is_ours and entry.key in keys for entry in self._entries)
        conversions = [] if is_ours else weight_conversions  # ours are saved as the model has them
        self._checkpoint, self._outputs = Checkpoint(self._entries, model, conversions), output_layers(model)
        self._sources: list[tuple[Slot, Source]] = []
        for slot in slots:
            format = None if is_ours or slot.module in self._outputs else request.format
            if source := source_of(slot, self._checkpoint, request.scheme, format):
                refuse_surplus_experts(slot, source, self._checkpoint)
                self._sources.append((slot, source))
        self.found_quantised = any(source.is_quantised for _, source in self._sources)
        self._refuse_unread_codes()
        self._hide([slot for slot, _ in self._sources])
        return conversions

    def _refuse_unread_codes(self) -> None:
        """Refuses quantised tensors that we do not read, as transformers would ignore their scales."""
        floats = {key for key, x in self._model.named_parameters() if x.is_floating_point()}
        floats -= {slot.key for slot, _ in self._sources}
        unread = [
            entry.key
            for path, entries in self._checkpoint.by_path.items()
            for name, entry in entries.items()
            if not entry.is_float and f"{path}.{name}" in floats
        ]
        if unread:
            raise ValueError(f"the checkpoint has {listed(unread)} quantised, where anygemm needs floats")

    def _hide(self, slots: list[Slot]) -> None:
        model = self._model
        self._ignored_before = model._keys_to_ignore_on_load_unexpected
        ignored = set(self._ignored_before or ())
        if slots:
            detach_from_transformers(model, slots)
        for slot in slots:
            weight = slot.weight.detach()  # on the meta device, where initialising it costs nothing
            delattr(slot.module, slot.name)
            setattr(slot.module, slot.name, weight)
            ignored.add(_keys_of(slot, model.base_model_prefix))
        model._keys_to_ignore_on_load_unexpected = ignored

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        return model

    def leave(self, model: Any) -> None:
        """Removes the quantizer's marks, so that transformers will move, cast and compile the model."""
        for name in ("hf_quantizer", "is_quantized", "quantization_method"):
            vars(model).pop(name, None)
        vars(model.config).pop("quantization_config", None)
        model._keys_to_ignore_on_load_unexpected = self._ignored_before

    def read_weights(self, model: Any) -> None:
        if not self._sources:
            return
        places = set(getattr(model, "hf_device_map", {}).values())
        if len(places) > 1 or "disk" in places:
            raise ValueError(f"load puts a quantised model on one device, but device_map names {places}")
        detach_from_transformers(model, [slot for slot, _ in self._sources])
        device = model.device
        for slot, source in logging.tqdm(self._sources, desc="Loading quantised weights"):
            try:
                with self._checkpoint.reading(), torch.no_grad():
                    packed, precision = source.read(device)
                if packed.shape != (shape := tuple(slot.as_factor(slot.weight).shape)):
                    raise ValueError(f"it has (K, N) of {packed.shape}, but the model's has {shape}")
            except ValueError as error:
                raise ValueError(f"{slot.key} cannot be loaded: {error}") from None
            slot.fill(slot.holder(packed, "ieee" if slot.module in self._outputs else precision))


def _keys_of(slot: Slot, base: str) -> str:
    """A pattern for the keys that `source_of` has accounted for, as transformers reports them."""
    path = rf"^({base}\.)?{re.escape(slot.path.removeprefix(f'{base}.'))}\."
    if slot.name == "weight":
        return path + r"\w+$"
    layers = "|".join(name for names in EXPERTS_LAYERS[slot.name] for name in names)
    return path + rf"({slot.name}(?!_bias)\w*|\d+\.({layers})\.\w+)$"
