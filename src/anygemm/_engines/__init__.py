"""The engines, each imported when it is first asked about a problem."""

from __future__ import annotations

from importlib import import_module
from typing import cast

from .._core.protocols import Engine

# Each engine and the kinds of device that it drives. On equal estimates the earlier one wins.
DEVICE_KINDS = {
    "cpu": ("cpu",),
    "hopper": ("cuda",),
    "triton": ("cuda", "hip"),
    "cuda": ("cuda",),
    "cublaslt": ("cuda",),
    "reference": ("cpu",),
}


def load(name: str) -> Engine:
    return cast(Engine, import_module(f"{__name__}.{name}"))
