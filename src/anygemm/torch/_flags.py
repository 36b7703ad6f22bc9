"""What PyTorch's global settings and the hardware ask of a drop-in layer."""

from __future__ import annotations

import functools
import platform
import threading
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from .._arrays import torch as adapter
from .._core.problem import Precision
from .._runtime import gpus

_HAS_FLAGS_BY_BACKEND = hasattr(torch.backends, "fp32_precision")  # from PyTorch 2.9


def float32_precision(is_cuda: bool) -> Precision:
    if not is_cuda:
        return "ieee"
    flags = torch.backends.cuda.matmul
    allows_tf32 = flags.fp32_precision == "tf32" if _HAS_FLAGS_BY_BACKEND else flags.allow_tf32
    return "tf32" if allows_tf32 else "ieee"


def precision_for(x: Tensor) -> Precision:
    return float32_precision(x.is_cuda) if x.dtype is torch.float32 else "ieee"


def cpu_may_round_float32() -> bool:
    """Whether PyTorch may multiply float32 as bfloat16, which we do not."""
    return _HAS_FLAGS_BY_BACKEND and bool(torch.backends.mkldnn.matmul.fp32_precision == "bf16")


@functools.cache
def was_timed(device: torch.device) -> bool:
    """Elsewhere we do not know that a bare product of ours is as fast as PyTorch's."""
    if device.type == "cuda":
        return gpus.was_timed(adapter.our_device(device, "a layer"))
    return platform.machine() == "x86_64"


class _Cast(NamedTuple):
    weight: Tensor  # held, so that no other tensor gets its id
    version: int
    result: Tensor


class _Casts(dict[Hashable, _Cast]):
    """A plain dict could not be referred to weakly."""


_region = threading.local()


def autocast_once(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The weight in autocast's type. As in PyTorch, a trained weight is cast once in an autocast block."""
    is_trained = weight.requires_grad and weight.is_leaf and not weight.is_inference()
    is_caching = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
    if not (weight.dtype is torch.float32 and is_trained and is_caching):
        return adapter.converted(weight, lambda stored: stored.to(dtype))
    casts = _region.casts() if hasattr(_region, "casts") else None
    if casts is None:
        casts = _casts_of_this_block(weight.device)
    key, version = (id(weight), dtype, torch.is_grad_enabled()), weight._version
    if key not in casts or casts[key].version != version:
        casts[key] = _Cast(weight, version, weight.to(dtype))
    return casts[key].result


def _casts_of_this_block(device: torch.device) -> _Casts:
    """A table that lives exactly as long as PyTorch's own cache, which has no interface to read.

    It hangs on a tensor that only that cache keeps alive, through the graph of the tensor's cast.
    """
    anchor = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)
    nothing = anchor.new_empty(0, 0)
    with torch.enable_grad():
        torch.addmm(anchor, nothing, nothing)
    anchor.casts = casts = _Casts()
    _region.casts = weakref.ref(casts)
    return casts
