"""Loads the replaced methods of a model that was pickled in format 1, under the names that it holds."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn

from .methods import BlockMethod, LayerMethod


def FusedMethod(module: nn.Module, name: str) -> Any:
    return BlockMethod(module, name).install()


class LayerForward:
    """Pickle makes this object before it says for which module, so it stays, and acts as the bound method."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._method = LayerMethod(state["stands_for"][0], state["transposed"]).install()
        self.__self__, self.__func__ = self._method.__self__, self._method.__func__
        self.__signature__ = inspect.signature(self._method)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._method(*args, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, "forward")
