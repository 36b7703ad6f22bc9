"""`anygemm info`: what this machine offers."""

from __future__ import annotations

import importlib.metadata
import platform
from argparse import Namespace

from .. import __version__
from .._engines import DEVICE_KINDS
from .._planner import wisdom
from .._runtime import cache
from .._runtime.cuda import driver

_PACKAGES = ("numpy", "llvmlite", "ml_dtypes", "torch")


def run(options: Namespace) -> int:
    from .._engines import cpu

    rows = {
        "anygemm": f"{__version__}, on Python {platform.python_version()}",
        "cpu": cpu.describe(),
    }
    for ordinal in range(driver.device_count()):
        gpu = driver.device(ordinal)
        capability = ".".join(map(str, gpu.capability))
        rows[str(gpu)] = f"{gpu.name}, compute capability {capability}, {gpu.multiprocessors} multiprocessors"
    for kind in dict.fromkeys(DEVICE_KINDS.values()):
        names = ", ".join(name for name, drives in DEVICE_KINDS.items() if drives == kind)
        rows[f"{kind} engines"] = names + (
            " (no device)" if kind == "cuda" and not driver.device_count() else ""
        )
    rows |= {package: _version(package) for package in _PACKAGES}
    rows |= driver.versions()
    kernels, size = cache.usage()
    rows["cache"] = f"{cache.directory()} ({kernels} kernels, {size / 2**20:.1f} MiB)"
    winners = sum(map(len, wisdom.loaded().values()))
    rows["tuning"] = f"{wisdom.path()} ({winners} winners)"
    width = max(map(len, rows))
    for name, text in rows.items():
        print(f"{name:<{width}}  {text}")
    return 0


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
