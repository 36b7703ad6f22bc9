"""Looks at PyTorch without importing it, in a way that `torch.compile` can trace."""

from __future__ import annotations

import sys
from typing import Any


class _Modules:
    """Each imported module is an attribute.

    `torch.compile` walks the whole of any dict that it meets, and fails if `sys.modules` grows meanwhile.
    It reads attributes one at a time.
    """


_modules = _Modules()
_modules.__dict__ = sys.modules


def loaded_torch() -> Any:
    """PyTorch, or None if the program has not imported it."""
    return getattr(_modules, "torch", None)


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller. An old PyTorch has no function that tells."""
    compiler = getattr(getattr(_modules, "torch", None), "compiler", None)
    return getattr(compiler, "is_dynamo_compiling", bool)()
