"""The facts that a recording relied on, and a quick check that they still hold."""

from __future__ import annotations

import types
from collections.abc import Callable, Collection
from operator import attrgetter, call, getitem, is_
from typing import Any

from torch import nn

ABSENT = object()
_code_of = attrgetter("__code__")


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
        """Says whether all that was read so far still holds.

        It runs with cold caches, so it reads flat lists, in loops that run no Python.
        """
        absent: dict[int, tuple[Any, list[str]]] = {}
        for (owner, _), (mapping, key, value) in self.entries.items():
            if value is ABSENT:
                absent.setdefault(owner, (mapping.keys().isdisjoint, []))[1].append(key)
        lacks, absent_keys = _columns(absent.values(), 2)
        mappings, keys, values = _columns([x for x in self.entries.values() if x[2] is not ABSENT], 3)
        modules, classes = _columns(self._classes.items(), 2)
        functions, codes = _columns(self._codes.items(), 2)
        parents, orders = _columns(self._orders.values(), 2)
        empty, not_empty = list(self._empty.values()), list(self._not_empty.values())

        def still_holds() -> bool:
            try:
                return (
                    all(map(is_, map(getitem, mappings, keys), values))
                    and all(map(call, lacks, absent_keys))
                    and all(map(is_, map(type, modules), classes))
                    and all(map(is_, map(_code_of, functions), codes))
                    and list(map(list, parents)) == orders
                    and not any(empty)
                    and all(not_empty)
                )
            except KeyError:
                return False

        return still_holds


def _columns(rows: Collection[tuple[Any, ...]], count: int) -> list[list[Any]]:
    return [[row[column] for row in rows] for column in range(count)]
