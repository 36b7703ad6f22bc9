"""The facts that a recording relied on, and a quick check that they still hold."""

from __future__ import annotations

import types
from collections.abc import Callable
from functools import partial
from operator import call, is_
from typing import Any

from torch import nn

ABSENT = object()


class Guards:
    """Records the attributes, hooks and code that a recording read, so that changes can be detected."""

    def __init__(self) -> None:
        self.entries: dict[tuple[int, str], tuple[Any, str, Any]] = {}  # mapping[key] is value
        self._empty: dict[int, Any] = {}
        self._not_empty: dict[int, Any] = {}
        self._orders: dict[int, tuple[dict[str, Any], list[str]]] = {}
        self._classes: dict[nn.Module, type] = {}
        self._codes: dict[types.FunctionType, types.CodeType] = {}  # which a notebook's reload swaps

    def read(self, mapping: Any, key: str, owner: object = None) -> Any:
        value = mapping.get(key, ABSENT)
        self.entries[id(owner or mapping), key] = mapping, key, value
        return value

    def read_class(self, module: nn.Module, name: str) -> Any:
        """An attribute of the module's class, which may be patched later."""
        self._classes[module] = type(module)
        for kind in type(module).__mro__[:-1]:  # object cannot be patched
            if (value := self.read(vars(kind), name, kind)) is not ABSENT:
                return value
        return ABSENT

    def read_code(self, function: types.FunctionType) -> types.CodeType:
        self._codes[function] = function.__code__
        return function.__code__

    def is_empty(self, hooks: Any) -> bool:
        (self._not_empty if hooks else self._empty)[id(hooks)] = hooks
        return not hooks

    def children(self, module: nn.Module) -> dict[str, Any]:
        children = self.read(vars(module), "_modules")
        self._orders[id(children)] = children, list(children)
        return {name: self.read(children, name) for name in children}

    def checker(self) -> Callable[[], bool]:
        """Says whether all that was read so far still holds. Its loops are `map`s, which run no Python."""
        entries = self.entries.values()
        readers = [partial(mapping.get, key, ABSENT) for mapping, key, _ in entries]
        readers += [partial(type, module) for module in self._classes]
        readers += [partial(getattr, function, "__code__") for function in self._codes]
        found = [*(value for _, _, value in entries), *self._classes.values(), *self._codes.values()]
        parents = [children for children, _ in self._orders.values()]
        orders = [order for _, order in self._orders.values()]
        empty, not_empty = list(self._empty.values()), list(self._not_empty.values())
        return lambda: (
            all(map(is_, map(call, readers), found))
            and list(map(list, parents)) == orders
            and not any(empty)
            and all(not_empty)
        )
