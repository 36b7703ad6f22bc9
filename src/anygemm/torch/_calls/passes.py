"""Runs a CUDA kernel that is neither a product nor a map on PyTorch's current stream."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..._arrays import torch as adapter
from ..._core import dtypes
from ..._core.protocols import Launch
from ..._core.view import View
from .. import _flags


def has_passes(device: torch.device) -> bool:
    """Whether to use these kernels on the device. They are known to be faster only on benchmarked cards."""
    return device.type == "cuda" and _flags.was_timed(device)


def run_pass(step: Callable[..., Any], *tensors: Tensor, settings: tuple[Hashable, ...] = ()) -> None:
    """`step(device, *views, *settings)` makes the step. The tensors must suit it, and not be empty."""
    forms = tuple([(x.dtype, x.shape, x.stride()) for x in tensors])
    launch, stream = _loaded(step, tensors[0].device, forms, settings)
    launch([*(x.data_ptr() for x in tensors), 0], (), stream())


@functools.lru_cache(maxsize=1024)
def _loaded(
    step: Callable[..., Any], device: torch.device, forms: tuple[Any, ...], settings: tuple[Hashable, ...]
) -> tuple[Launch, Callable[[], int]]:
    ours = adapter.our_device(device, "a tensor")
    views = [
        View(slot, dtypes.parse(dtype, "a tensor"), tuple(shape), tuple(x * dtype.itemsize for x in strides))
        for slot, (dtype, shape, strides) in enumerate(forms)
    ]
    return step(ours, *views, *settings).load(), adapter.stream_getter(ours)
