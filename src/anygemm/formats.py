"""Quantised weights from the tensors of a checkpoint, as they are stored and with nothing lost.

The tensors may be of any framework. The result is on their device, and `linear(x, result)` is their layer,
of K inputs and N outputs. A leading axis on the tensors counts experts.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._api.pack import Packed, from_arrays, pack_quantised
from ._api.request import check_devices
from ._quantised import checkpoints
from ._quantised.encodings import from_e8m0
from ._quantised.namespace import on_device_of
from ._quantised.tensors import Place, in_place, on_host, together
from ._quantised.weights import Weights

__all__ = [
    "from_arrays",
    "from_awq",
    "from_codes",
    "from_compressed_tensors",
    "from_fp8_blocks",
    "from_gguf",
    "from_gptq",
    "from_mxfp4",
    "from_nvfp4",
]

_OPTIONAL = ("g_idx", "zero_point", "zeros", "minimums", "table")
_ON_ANY_DEVICE = ("shape", "global_scale")
_READ_ON_HOST = (*_ON_ANY_DEVICE, "g_idx", "table")


def from_gguf(data: Any, type: str | int) -> Packed:
    """A GGUF tensor, from its bytes, which are (N, bytes a row), and its type's name or number.

    The types are Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K to Q6_K, IQ4_NL, IQ4_XS, MXFP4 and NVFP4.
    """
    from ._quantised import gguf  # not at the top, where it would slow `import anygemm`

    return _import(gguf.from_gguf, dict(data=data), type=type)


def from_gptq(
    qweight: Any, qzeros: Any, scales: Any, g_idx: Any = None, *, bits: int = 4, version: int = 1
) -> Packed:
    """A GPTQ layer, with or without act-order.

    `version` is 2 if the checkpoint's format is "gptq_v2". Version 1 stores each zero point less one.
    Without `g_idx`, the block size is the power of two that fits the shapes, or else divides K evenly.
    """
    tensors = dict(qweight=qweight, qzeros=qzeros, scales=scales, g_idx=g_idx)
    return _import(checkpoints.from_gptq, tensors, bits=bits, version=version)


def from_awq(qweight: Any, qzeros: Any, scales: Any) -> Packed:
    """A 4-bit AWQ layer in the GEMM layout, where `qweight` is (K, N / 8)."""
    return _import(checkpoints.from_awq, dict(qweight=qweight, qzeros=qzeros, scales=scales))


def from_compressed_tensors(
    packed: Any, scale: Any, shape: Any, zero_point: Any = None, g_idx: Any = None, *, bits: int = 4
) -> Packed:
    """A "pack-quantized" layer of compressed-tensors, from `weight_packed`, `weight_scale` and so on."""
    tensors = dict(packed=packed, scale=scale, shape=shape, zero_point=zero_point, g_idx=g_idx)
    return _import(checkpoints.from_compressed_tensors, tensors, bits=bits)


def from_mxfp4(blocks: Any, scales: Any) -> Packed:
    """An MXFP4 layer. `blocks` is (N, K / 32, 16) or (N, K / 2) bytes, and `scales` is (N, K / 32) E8M0."""
    return _import(checkpoints.from_mxfp4, dict(blocks=blocks, scales=scales))


def from_nvfp4(codes: Any, scales: Any, global_scale: Any) -> Packed:
    """An NVFP4 layer. `codes` is (N, K / 2) bytes, and `scales` is (N, K / 16) E4M3.

    The weights are multiplied by `global_scale`, which is one number, or one for each expert. Pass ModelOpt's
    `weight_scale_2`, or the reciprocal of compressed-tensors' `weight_global_scale`.
    """
    return _import(checkpoints.from_nvfp4, dict(codes=codes, scales=scales, global_scale=global_scale))


def from_fp8_blocks(weight: Any, scale_inv: Any) -> Packed:
    """An (N, K) E4M3 `weight`, in which each block of 128 by 128 is multiplied by an element of `scale_inv`.

    Square blocks of 64, 32 or 16 are told by the shapes. Bytes in `scale_inv` are read as E8M0.
    """
    return _import(checkpoints.from_fp8_blocks, dict(weight=weight, scale_inv=scale_inv))


def from_codes(
    codes: Any,
    scales: Any,
    *,
    bits: int,
    block_size: int,
    zeros: Any = None,
    minimums: Any = None,
    table: Any = None,
) -> Packed:
    """Any other format, as `scales * (table[codes] - zeros) + minimums`. A term that is None is left out.

    `codes` is (N, K), with one code in each uint8, int8 or E4M3 element. `scales`, `zeros` and `minimums` are
    (N, blocks), and `zeros` may be one number. `table` has a value for each code of at most 4 bits.
    """
    tensors = dict(codes=codes, scales=scales, zeros=zeros, minimums=minimums, table=table)
    return _import(checkpoints.from_codes, tensors, bits=bits, block_size=block_size)


def _import(importer: Callable[..., Weights], tensors: dict[str, Any], **options: Any) -> Packed:
    small, large, places = {}, {}, {}
    for name, tensor in tensors.items():
        if tensor is None and name in _OPTIONAL:
            continue
        array, place = _read(tensor, name)
        if name in _READ_ON_HOST:
            small[name] = array
        else:
            large[name] = array, place
        if name not in _ON_ANY_DEVICE and not isinstance(tensor, int | float | np.generic | list | tuple):
            places[name] = place
    if places:
        check_devices([(name, place.device) for name, place in places.items()])
    arrays = together(large)
    with on_device_of(next(iter(arrays.values()))):
        return pack_quantised(importer(**arrays, **small, **options), next(iter(places.values()), Place()))


def _read(tensor: Any, name: str) -> tuple[NDArray[Any], Place]:
    """As `in_place`, but also takes numbers, and the types that only checkpoints have."""
    if isinstance(tensor, int | float | np.generic):
        tensor = np.asarray(tensor)
    dtype = str(getattr(tensor, "dtype", ""))
    is_e8m0 = dtype.endswith("float8_e8m0fnu")
    if is_e8m0 or dtype.endswith("float4_e2m1fn_x2"):
        tensor = tensor.view(sys.modules["torch"].uint8 if dtype.startswith("torch.") else np.uint8)
    array, place = (on_host if name in _READ_ON_HOST else in_place)(tensor, name)
    return from_e8m0(array) if is_e8m0 else array, place
