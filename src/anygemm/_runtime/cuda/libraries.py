"""NVIDIA's libraries, found by cuda-pathfinder so that a framework's own copy is shared."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from pathlib import Path

from ..._core.errors import UnsupportedError
from .. import forking
from . import driver

_WHEEL_FOLDERS = {"nvrtc": "cuda_nvrtc", "cublasLt": "cublas"}  # under nvidia/, in the wheels for CUDA 12
_FIRST_DRIVERS = {13: 580}  # by CUDA's major version


@forking.once  # pathfinder would hand a second thread the library before what it depends on
def load(name: str) -> ctypes.CDLL:
    """A copy of "nvrtc" or "cublasLt" that suits the driver. With no driver, NVRTC can still compile."""
    newest = driver.newest_toolkit() if driver.device_count() else None
    extra = "cuda12" if newest == 12 else "cuda"
    advice = f'run `pip install ".[{extra}]"` in the anygemm checkout'
    library = _first_found(name, advice)
    major = version(name, library)[0]
    if major < driver.OLDEST_TOOLKIT:
        raise driver.VersionError(f"NVIDIA's {name} library is from CUDA {major}, which is too old: {advice}")
    if newest is None or major <= newest:
        return library
    if older := cuda12_copy(name):
        return older
    release = f" to release {_FIRST_DRIVERS[major]} or later" if major in _FIRST_DRIVERS else ""
    raise driver.VersionError(
        f"NVIDIA's {name} library is from CUDA {major}, but the driver runs only CUDA {newest}: "
        f"{advice}, or update the driver{release}"
    )


def cuda12_copy(name: str) -> ctypes.CDLL | None:
    """CUDA 12's library, from a wheel or the system. Pathfinder cannot be asked for a version."""
    file = f"lib{name}.so.12"
    wheels = (Path(folder, "nvidia", _WHEEL_FOLDERS[name], "lib", file) for folder in sys.path)
    for path in (*map(str, wheels), file):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(path)
    return None


def version(name: str, library: ctypes.CDLL) -> tuple[int, ...]:
    if name == "cublasLt":
        number = library.cublasLtGetVersion()
        return number // 10000, number % 10000 // 100, number % 100
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def versions() -> dict[str, str]:
    """The version of each GPU library, or "not found", or why it cannot be used."""
    found = {}
    for title, name in (("CUDA driver", None), ("NVRTC", "nvrtc"), ("cuBLASLt", "cublasLt")):
        try:
            found[title] = ".".join(map(str, version(name, load(name)) if name else driver.version()))
        except UnsupportedError as error:
            found[title] = str(error) if isinstance(error, driver.VersionError) else "not found"
    return found


def _first_found(name: str, advice: str) -> ctypes.CDLL:
    try:
        from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib
    except ImportError:
        raise UnsupportedError(f"GPU arrays need cuda-pathfinder and NVIDIA's {name}: {advice}") from None
    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)
    except (DynamicLibNotFoundError, OSError) as error:
        raise UnsupportedError(f"NVIDIA's {name} library was not found: {advice}") from error
