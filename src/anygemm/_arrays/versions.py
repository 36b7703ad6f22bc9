"""The oldest release of each framework that anygemm works with."""

from __future__ import annotations

import re
from types import ModuleType

from .._core.errors import UnsupportedError

OLDEST = {"torch": (2, 8), "jax": (0, 10)}


def require_supported(framework: ModuleType) -> None:
    name, found = framework.__name__, str(framework.__version__)
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < OLDEST[name]:
        oldest = ".".join(map(str, OLDEST[name]))
        raise UnsupportedError(
            f"anygemm needs {name} {oldest} or later, but this is {found}: "
            f'run pip install --upgrade "{name}>={oldest}", or pass NumPy arrays'
        )
