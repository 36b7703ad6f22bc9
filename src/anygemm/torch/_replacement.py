"""What `accelerate` puts in an instance's attributes, in front of a method of its class."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn


class Replacement:
    """The class's method stays the definition.

    Pickled models name the subclasses, so they cannot be moved or renamed.
    """

    def __init__(self, module: nn.Module, name: str) -> None:
        self.stands_for = module, name

    @property
    def __wrapped__(self) -> Any:
        module, name = self.stands_for
        return getattr(type(module), name)

    @property
    def __signature__(self) -> inspect.Signature:
        """That of the bound method. Binding it would break a compiled graph in PyTorch 2.11."""
        whole = inspect.signature(self.__wrapped__)
        return whole.replace(parameters=list(whole.parameters.values())[1:])

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__", "__self__", "__func__"):
            return getattr(self.__wrapped__.__get__(self.stands_for[0]), name)
        raise AttributeError(f"accelerate has replaced this method: it has no {name}, and cannot be scripted")


def replaces(value: Any, module: nn.Module, name: str) -> bool:
    """By its class, since `functools.wraps` copies a replacement's attributes to someone else's wrapper."""
    return isinstance(value, Replacement) and value.stands_for == (module, name)
