"""`anygemm info`: what this machine offers."""

from __future__ import annotations

import importlib.metadata
import platform
from argparse import Namespace

from .. import __version__, _engines
from .._core.errors import UnsupportedError
from .._engines import DEVICE_KINDS
from .._planner import wisdom
from .._runtime import cache, hip
from .._runtime.cuda import driver, libraries

_PACKAGES = ("numpy", "llvmlite", "ml_dtypes", "torch", "jax", "triton")


def run(options: Namespace) -> int:
    rows = {
        "anygemm": f"{__version__}, on Python {platform.python_version()}",
        "cpu": _cpu(),
    }
    for ordinal in range(driver.device_count()):
        gpu = driver.device(ordinal)
        capability = ".".join(map(str, gpu.capability))
        rows[str(gpu)] = f"{gpu.name}, compute capability {capability}, {gpu.multiprocessors} multiprocessors"
    for ordinal in range(hip.device_count()):
        gpu = hip.device(ordinal)
        rows[str(gpu)] = f"{gpu.name}, {gpu.architecture}, {gpu.multiprocessors} compute units"
    for kind, count in (("cpu", 1), ("cuda", driver.device_count()), ("hip", hip.device_count())):
        names = ", ".join(name for name, drives in DEVICE_KINDS.items() if kind in drives)
        rows[f"{kind} engines"] = names + ("" if count else " (no device)")
    rows |= {package: _version(package) for package in _PACKAGES}
    rows |= libraries.versions()
    rows["cache"] = f"{cache.directory()} ({_cache_state()})"
    winners = sum(map(len, wisdom.loaded().values()))
    rows["tuning"] = f"{wisdom.path()} ({winners} winners)"
    width = max(map(len, rows))
    for name, text in rows.items():
        print(f"{name:<{width}}  {text}")
    return 0


def _cpu() -> str:
    try:
        return str(_engines.load("cpu").describe())  # type: ignore[attr-defined]
    except UnsupportedError as error:
        return str(error)


def _cache_state() -> str:
    try:
        cache.kernel_folder()
    except OSError as error:
        return f"not in use: {error}"
    kernels, size = cache.usage()
    return f"{kernels} kernels, {size / 2**20:.1f} MiB"


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
