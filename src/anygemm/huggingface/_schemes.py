"""The quantisation schemes of other libraries: which tensors a layer has, and how to import them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import formats
from .._api.pack import Packed
from .._core.sizes import ceil_div

Tensors = dict[str, Tensor]
Settings = dict[str, Any]

# They say how to round activations, which we do by our own rule or not at all.
_OF_ACTIVATIONS = ("input_scale", "input_zero_point", "input_global_scale", "activation_scale")
_COMPRESSED_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision",
)  # fmt: skip


class Layer(NamedTuple):
    """One way to store a layer."""

    required: tuple[str, ...]
    optional: tuple[str, ...]
    read: Callable[[Tensors, int, int], Packed]  # also takes K and N


class Scheme(NamedTuple):
    name: str
    layer: Callable[[Collection[str]], Layer]  # takes the names of the layer's tensors


def scheme_of(settings: Settings | None) -> Scheme | None:
    """From a checkpoint's `quantization_config`."""
    if not settings:
        return None
    is_bitsandbytes = "load_in_4bit" in settings or "load_in_8bit" in settings
    method = settings.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "unnamed")
    method = str(getattr(method, "value", method))
    if method not in _SCHEMES:
        raise _unreadable(method)
    return Scheme(method, _SCHEMES[method](settings))


def _unreadable(name: str) -> ValueError:
    return ValueError(
        f"this checkpoint's format is {name}, which anygemm cannot read. It reads floats, GPTQ, AWQ's GEMM "
        "layout, compressed-tensors without sparsity or transforms, FP8 and MXFP4."
    )


def _gptq(settings: Settings) -> Callable[[Collection[str]], Layer]:
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    layout = "marlin" if settings.get("is_marlin_format") else layout
    if layout not in ("gptq", "gptq_v2"):
        raise _unreadable(f"gptq in the {layout} layout")

    def read(tensors: Tensors, k: int, n: int) -> Packed:
        bits = tensors["qweight"].shape[0] * 32 // k if settings.get("dynamic") else settings.get("bits", 4)
        zeros = (
            tensors["qzeros"] if layout == "gptq_v2" else _version_2_zeros(tensors["qzeros"], bits, settings)
        )
        if zeros is None:
            return formats.from_gptq(**tensors, bits=bits, version=1)
        return formats.from_gptq(**tensors | {"qzeros": zeros}, bits=bits, version=2)

    order = ("g_idx",) if settings.get("desc_act") and not settings.get("static_groups") else ()
    return lambda _: Layer(("qweight", "qzeros", "scales", *order), ("g_idx",), read)


def _version_2_zeros(words: Tensor, bits: int, settings: Settings) -> Tensor | None:
    """A version 1 layer's true zero points, or None if each field simply holds its zero point less one."""
    if words.dtype is not torch.int32 or bits not in (2, 4, 8):
        return None
    ones = 0xFFFFFFFF // ((1 << bits) - 1)  # a one in each field
    # A symmetric layer's zero point is the middle code. If it stores that, its version is mislabelled.
    if settings.get("sym") and (words == (ones << bits - 1) - (1 << 32)).all():
        return words
    # GPTQModel subtracts the ones from the whole word, so a zero point of 0 borrows from its neighbour.
    is_gptqmodels = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer"))
    return words + ones if is_gptqmodels else None


def _awq(settings: Settings) -> Callable[[Collection[str]], Layer]:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    layout = "llm-awq" if settings.get("backend") == "llm-awq" else layout
    if layout != "gemm" or settings.get("bits", 4) != 4:
        raise _unreadable(f"awq of {settings.get('bits', 4)} bits in the {layout} layout")
    return lambda _: Layer(("qweight", "qzeros", "scales"), (), lambda x, k, n: formats.from_awq(**x))


def _fp8(settings: Settings) -> Callable[[Collection[str]], Layer]:
    read = partial(_scaled_bytes, [settings.get("weight_block_size")])

    def layer(names: Collection[str]) -> Layer:
        scale = "weight_scale" if "weight_scale" in names else "weight_scale_inv"
        return Layer(("weight", scale), _OF_ACTIVATIONS, read)

    return layer


def _mxfp4(settings: Settings) -> Callable[[Collection[str]], Layer]:
    def read(tensors: Tensors, k: int, n: int) -> Packed:
        return formats.from_mxfp4(tensors["weight_blocks"], tensors["weight_scales"])

    return lambda _: Layer(("weight_blocks", "weight_scales"), (), read)


def _compressed_tensors(settings: Settings) -> Callable[[Collection[str]], Layer]:
    groups = list((settings.get("config_groups") or {}).values())
    for layout in (settings.get("format"), *(group["format"] for group in groups if group.get("format"))):
        if layout not in _COMPRESSED_FORMATS:
            raise _unreadable(f"compressed-tensors in the {layout} layout")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _unreadable(f"compressed-tensors with {sparsity} sparsity")
    if settings.get("transform_config"):
        raise _unreadable("compressed-tensors with transforms")
    kinds = [group["weights"] for group in groups if group.get("weights")]
    integers = [kind for kind in kinds if kind.get("type", "int") == "int"]
    # Where the layers differ, only their tensors tell which have these.
    zeros = ("weight_zero_point",) * all(not kind.get("symmetric", True) for kind in kinds)
    order = ("weight_g_idx",) * all(kind.get("actorder") in ("group", True) for kind in kinds)
    is_nvfp4 = all(kind.get("strategy") == "tensor_group" for kind in kinds)
    optional = ("weight_zero_point", *_OF_ACTIVATIONS)

    def layer(names: Collection[str]) -> Layer:
        if not {"weight_packed", "weight_shape"} & set(names) and "weight" in names:
            blocks = [kind.get("block_structure") for kind in kinds]
            return Layer(("weight", "weight_scale", *zeros), optional, partial(_scaled_bytes, blocks))
        required = "weight_packed", "weight_scale"
        if "weight_shape" in names or len(integers) == len(kinds):
            read = partial(_packed_integers, {kind["num_bits"] for kind in integers})
            return Layer((*required, "weight_shape", *zeros, *order), (*optional, "weight_g_idx"), read)
        if is_nvfp4 or "weight_global_scale" in names:
            return Layer((*required, "weight_global_scale"), _OF_ACTIVATIONS, _nvfp4)
        return Layer(required, _OF_ACTIVATIONS, lambda x, k, n: formats.from_mxfp4(*map(x.get, required)))

    return layer


def _packed_integers(widths: set[int], tensors: Tensors, k: int, n: int) -> Packed:
    packed, scale = tensors["weight_packed"], tensors["weight_scale"]
    fitting = [bits for bits in widths if (ceil_div(k * bits, 32),) == packed.shape[-1:]]
    if len(fitting) != 1:
        raise ValueError(f"weight_packed of shape {tuple(packed.shape)} is not {k} codes of {widths} bits")
    scale = scale.reshape(1, 1).expand(n, 1) if scale.numel() == 1 else scale
    rest = tensors["weight_shape"], tensors.get("weight_zero_point"), tensors.get("weight_g_idx")
    return formats.from_compressed_tensors(packed, scale, *rest, bits=fitting[0])


def _nvfp4(tensors: Tensors, k: int, n: int) -> Packed:
    multiplier = 1 / tensors["weight_global_scale"].float()
    return formats.from_nvfp4(tensors["weight_packed"], tensors["weight_scale"], multiplier)


def _scaled_bytes(blocks: list[Any], tensors: Tensors, k: int, n: int) -> Packed:
    """float8 or int8, with a scale for the matrix, each row, each run of a row or each of these `blocks`."""
    codes, scale = tensors["weight"], tensors.get("weight_scale", tensors.get("weight_scale_inv"))
    assert scale is not None
    if codes.dtype not in (torch.float8_e4m3fn, torch.int8):
        raise ValueError(f"weight is {codes.dtype}, but only float8_e4m3fn and int8 are read")
    scale = torch.exp2(scale.float() - 127) if scale.dtype is torch.uint8 else scale.float()
    scale = scale.reshape(-1, 1) if scale.ndim < 2 else scale
    runs = [(1, k // scale.shape[-1])] if scale.shape[-1] and k % scale.shape[-1] == 0 else []
    for height, width in [*filter(None, blocks), (n, k), *runs]:
        if scale.shape[-2:] == (ceil_div(n, height), ceil_div(k, width)):
            break
    else:
        raise ValueError(f"its scales have shape {tuple(scale.shape)}, which fits no blocks of {(n, k)}")

    def by_row(x: Tensor) -> Tensor:
        return x.float().reshape(scale.shape).repeat_interleave(height, -2)[..., :n, :]

    zeros = by_row(tensors["weight_zero_point"]) if "weight_zero_point" in tensors else None
    return formats.from_codes(codes, by_row(scale), bits=8, block_size=width, zeros=zeros)


_SCHEMES = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
}
