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

# From PyTorch 2.9. Reading one through `torch.backends` would take as long as a launch.
_HAS_FLAGS_BY_BACKEND = hasattr(torch.backends, "fp32_precision")


def float32_precision(is_cuda: bool) -> Precision:
    if not is_cuda:
        return "ieee"
    if _HAS_FLAGS_BY_BACKEND:
        allows_tf32 = torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"
    else:
        allows_tf32 = torch.backends.cuda.matmul.allow_tf32
    return "tf32" if allows_tf32 else "ieee"


def precision_for(x: Tensor) -> Precision:
    return float32_precision(x.is_cuda) if x.dtype is torch.float32 else "ieee"


def cpu_may_round_float32() -> bool:
    """Whether PyTorch may multiply float32 as bfloat16, which we do not."""
    return _HAS_FLAGS_BY_BACKEND and bool(torch._C._get_fp32_precision_getter("mkldnn", "matmul") == "bf16")


def may_round_float32(is_cuda: bool) -> bool:
    return float32_precision(True) == "tf32" if is_cuda else cpu_may_round_float32()


def is_training() -> bool:
    """Whether gradients are on, or this is the first pass of a reentrant checkpoint, which is repeated so."""
    return bool(
        torch.is_grad_enabled() or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    )


def situation(x: Tensor) -> Hashable:
    """The size and the flags on which the route of a layer with this input depends."""
    dtype, is_cpu = x.dtype, x.is_cpu
    return (
        x.numel(),
        dtype,
        torch.get_num_threads() if is_cpu else ~x.get_device(),
        torch.is_grad_enabled() or is_training(),
        dtype is torch.float32 and (cpu_may_round_float32() if is_cpu else float32_precision(True)),
        torch._C._is_any_autocast_enabled() and torch.get_autocast_dtype("cpu" if is_cpu else "cuda"),
    )


@functools.cache
def was_timed(device: torch.device) -> bool:
    """Whether this hardware has been benchmarked. Elsewhere an unfused product is left to PyTorch."""
    if device.type == "cuda":
        return gpus.was_timed(adapter.our_device(device, "a layer"))
    return platform.machine() == "x86_64"


class _Cast(NamedTuple):
    weight: Tensor  # held, so that no other tensor gets its id
    version: int
    result: Tensor


class _Casts(dict[Hashable, _Cast]):
    """A dict that can be referred to weakly."""


_region = threading.local()


def autocast_once(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The weight in autocast's type. As in PyTorch, a trained weight is cast once in an autocast block."""
    if weight.dtype is dtype:
        return weight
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
