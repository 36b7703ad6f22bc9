"""Finds the driver for a kind of GPU, and knows which GPUs have been timed."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from .._core.problem import Device
from . import forking

if TYPE_CHECKING:  # so that a product on the CPU loads nothing of CUDA's
    from .drivers import Runtime

_MODULES = {"cuda": "cuda.launcher", "hip": "hip"}
HOPPER = (9, 0)
_TIMED_CARDS = ("H100", "H200")  # an H20 is a Hopper too, but multiplies several times more slowly


def runtime(kind: str) -> Runtime:
    return cast("Runtime", forking.imported(f"{__package__}.{_MODULES[kind]}").RUNTIME)


def was_timed(device: Device) -> bool:
    """Whether our cost models were fitted on this kind of GPU. Elsewhere their estimates are guesses."""
    return device.capability == HOPPER and any(card in device.name for card in _TIMED_CARDS)
