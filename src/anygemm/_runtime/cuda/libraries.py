"""NVIDIA's libraries, found by cuda-pathfinder so that a framework's own copy is shared."""

from __future__ import annotations

import ctypes

from ..._core.errors import UnsupportedError
from .. import forking

_ADVICE = 'run `pip install ".[cuda]"` in the anygemm checkout'


@forking.once  # pathfinder would hand a second thread the library before what it depends on
def load(name: str) -> ctypes.CDLL:
    try:
        from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib
    except ImportError:
        raise UnsupportedError(f"GPU arrays need cuda-pathfinder and NVIDIA's {name}: {_ADVICE}") from None
    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)
    except (DynamicLibNotFoundError, OSError) as error:
        raise UnsupportedError(f"NVIDIA's {name} library was not found: {_ADVICE}") from error
