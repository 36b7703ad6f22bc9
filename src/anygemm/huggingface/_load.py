"""`from_pretrained` builds the model and loads its floats. The quantised weights are then read one by one."""

from __future__ import annotations

import copy
import os
import warnings
from typing import Any

import transformers

from ..torch._quantised.quantize import check_format, quantize
from ._checkpoint import listed
from ._quantizer import Quantizer, Request
from ._schemes import scheme_of

# The keywords that say where a checkpoint is, which the configuration and the model both need.
_WHERE = (
    "cache_dir", "code_revision", "force_download", "local_files_only", "proxies", "revision", "subfolder",
    "token", "trust_remote_code",
)  # fmt: skip
_TYPES = ("dtype", "torch_dtype")


def load(name_or_folder: str | os.PathLike[str], format: str | None = None, **keywords: Any) -> Any:
    """A causal language model from the Hub or a folder, whose floats are never all in memory.

    A GPTQ, AWQ, compressed-tensors, FP8 or MXFP4 checkpoint stays as it was quantised, and so does one that
    `save_pretrained` wrote from a model of ours. A missing or surplus tensor is a ValueError.

    Args:
        format: what to quantise a float checkpoint to, as `anygemm.torch.quantize` would.
        keywords: for `AutoModelForCausalLM.from_pretrained`.
    """
    if format is not None:
        check_format(format)
    for name in ("quantization_config", "gguf_file"):
        if keywords.get(name) is not None:
            raise ValueError(f"load does not take {name}: it reads safetensors, and quantises them itself")
    wants_info = keywords.pop("output_loading_info", False)
    config, keywords = _configuration(name_or_folder, keywords)
    scheme = scheme_of(_take_quantization_config(config))
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        name_or_folder,
        config=config,
        quantization_config=Request(format, scheme),
        output_loading_info=True,
        **keywords,
    )
    quantizer: Quantizer = model.hf_quantizer
    quantizer.leave(model)
    _check_tensors(info["missing_keys"], () if wants_info else info["unexpected_keys"], name_or_folder)
    quantizer.read_weights(model)
    if format is not None and quantizer.found_quantised:
        warnings.warn(f"{name_or_folder} is quantised already, so {format=} is not applied", stacklevel=2)
    elif format is not None:
        quantize(model, format)  # the output layer, and whatever transformers had to convert
    return (model, info) if wants_info else model


def _configuration(name: str | os.PathLike[str], keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's configuration, and the keywords that it did not use up."""
    given = keywords.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given), keywords
    types = {key: keywords.pop(key) for key in _TYPES if key in keywords}
    where = {key: keywords[key] for key in _WHERE if key in keywords}
    config, rest = transformers.AutoConfig.from_pretrained(
        given or name, return_unused_kwargs=True, **keywords
    )
    return config, rest | where | types


def _take_quantization_config(config: Any) -> dict[str, Any] | None:
    """Removes and returns the quantisation settings, so that transformers loads no other library for them."""
    found = [vars(x).pop("quantization_config", None) for x in (config, config.get_text_config(decoder=True))]
    settings = found[0] or found[1]
    return settings if settings is None or isinstance(settings, dict) else dict(settings.to_dict())


def _check_tensors(missing: Any, surplus: Any, name: str | os.PathLike[str]) -> None:
    faults = [f"lacks {listed(missing)}"] if missing else []
    faults += [f"has {listed(surplus)}, for which the model has no place"] if surplus else []
    if faults:
        raise ValueError(f"the checkpoint {name} {', and '.join(faults)}")
