"""The engines, each imported when it is first asked about a problem."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any, cast

from .._core.errors import UnsupportedError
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
    if name == "cpu" and sys.platform == "win32":
        raise UnsupportedError("the CPU engine needs POSIX threads, which Windows lacks: run it under WSL")
    return cast(Engine, import_module(f"{__name__}.{name}"))


def for_single_steps(device_kind: str) -> Any:
    """The engine that supplies a device's helper kernels: gathers, index vectors and merges of rankings."""
    has_own_engine = bool(DEVICE_KINDS.get(device_kind))  # named after it, as "cpu" and "cuda" are
    return load(device_kind if has_own_engine else "triton")
