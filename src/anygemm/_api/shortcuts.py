"""Quicker ways to a prepared call, for the commonest ones: a, b, perhaps a bias, and one new result.

A tiny product takes a tenth of a microsecond on the CPU, and a launch under four on a GPU, so there the
general key would be much of the cost. Each way returns None for operands that it does not know.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from .._arrays import adapter_for
from .._core.eviction import make_room
from .call import Call
from .request import USUAL, Options

_MAX_KEYS = 4096
_MAX_LAYOUTS = 8  # under one key, as they are tried in turn


class Shortcuts:
    def __init__(self, usual_options: Options = USUAL) -> None:
        self._usual_options = usual_options
        # For two NumPy arrays and the usual options: by their layouts, the allocator and the native entry.
        self._bare: dict[bytes, tuple[Callable[[], Any], Callable[..., object]]] = {}
        self.run_bare: Callable[[Any, Any], Any] = lambda a, b: None  # native, once there is an entry
        # For tensors: functions that check the layouts, newest first. Counts are a cheaper key than shapes.
        self.guarded: dict[Hashable, tuple[Callable[..., Any], ...]] = {}
        self.guarded_types: set[type] = set()

    def run(self, a: Any, b: Any, bias: Any) -> Any:
        """The product under the usual options."""
        if bias is not None:
            return self.run_guarded((a, b, None, None, None, bias), self._usual_options)
        if type(a) is type(b) is np.ndarray:
            return self.run_bare(a, b)
        if type(a) in self.guarded_types and type(b) in self.guarded_types:
            for attempt in self.guarded.get((a.numel(), b.numel()), ()):
                if (result := attempt(a, b)) is not None:
                    return result
        return None

    def run_guarded(self, operands: Sequence[Any], options: tuple[Any, ...]) -> Any:
        a, b = operands[0], operands[1]
        if type(a) in self.guarded_types and (b is None or type(b) in self.guarded_types):
            key = a.numel(), b if b is None else b.numel(), len(operands), options
            for attempt in self.guarded.get(key, ()):
                if (result := attempt(*operands)) is not None:
                    return result
        return None

    def add(self, key: Hashable, attempt: Callable[..., Any] | None) -> None:
        if attempt:
            make_room(self.guarded, _MAX_KEYS)
            self.guarded[key] = (attempt, *self.guarded.get(key, ()))[:_MAX_LAYOUTS]

    def add_call(self, operands: Sequence[Any], options: Options, make: Callable[..., Any]) -> None:
        """`make` gives the attempt for the operands, or for `a` and `b` alone if the call is bare."""
        a, b, *rest = operands
        if options == self._usual_options and b is not None and all(x is None for x in rest):
            self.add((a.numel(), b.numel()), make((a, b)))
        else:
            self.add((a.numel(), b if b is None else b.numel(), len(operands), options), make(operands))
        self.guarded_types.update(type(x) for x in (a, b) if x is not None)

    def clear(self) -> None:
        self._bare.clear()
        self.guarded.clear()

    def remember(self, operands: Sequence[Any], options: Options, call: Call) -> None:
        adapter: Any = call.adapter
        arrays = [x for x in operands if x is not None]
        if not all(adapter_for(array) is adapter for array in arrays):
            return
        if hasattr(adapter, "guarded_call"):
            self.add_call(operands, options, call.guarded)
        entry, allocate = getattr(call.only_launch, "on_arrays", None), call.allocators[0]
        if entry and type(operands[0]) is type(operands[1]) is np.ndarray and options == self._usual_options:
            from .._runtime import pool

            make_room(self._bare, _MAX_KEYS)
            self._bare[pool.layouts_key(*arrays)] = allocate, entry
            self.run_bare = pool.finder(self._bare)
