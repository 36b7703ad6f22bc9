"""Looks at PyTorch without importing it, in a way that `torch.compile` can trace."""

from __future__ import annotations

import sys
from typing import Any


class _Modules:
    """Each imported module is an attribute.

    `torch.compile` walks the whole of any dict that it meets, and fails if `sys.modules` grows meanwhile.
    It reads attributes one at a time.
    """

    torch: Any = None


_modules = _Modules()
_modules.__dict__ = sys.modules


def loaded_torch() -> Any:
    """PyTorch, or None if the program has not imported it."""
    return _modules.torch


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller."""
    try:
        return _modules.torch is not None and _modules.torch.compiler.is_dynamo_compiling()
    except AttributeError:  # an old PyTorch must not stop a call on other arrays
        return False
