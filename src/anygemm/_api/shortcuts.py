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
_MAX_LAYOUTS = 6  # under one key, as they are tried in turn


class Shortcuts:
    def __init__(self, usual_options: Options = USUAL) -> None:
        self._usual_options = usual_options
        # For two NumPy arrays and the usual options: by their layouts, the allocator and the native entry.
        self._bare: dict[bytes, tuple[Callable[[], Any], Callable[..., object]]] = {}
        self.run_bare: Callable[[Any, Any], Any] = lambda a, b: None  # native, once there is an entry
        # For tensors: functions of (a, b, bias) that check the layouts. Counts are a cheaper key than shapes.
        self.guarded: dict[Hashable, list[Callable[[Any, Any, Any], Any]]] = {}
        self.guarded_types: set[type] = set()

    def run(self, a: Any, b: Any, bias: Any) -> Any:
        """The product under the usual options."""
        if type(a) is type(b) is np.ndarray and bias is None:
            return self.run_bare(a, b)
        return self.run_guarded(a, b, bias, self._usual_options)

    def run_guarded(self, a: Any, b: Any, bias: Any, options: tuple[Any, ...]) -> Any:
        if type(a) not in self.guarded_types or type(b) not in self.guarded_types:
            return None
        for attempt in self.guarded.get((a.numel(), b.numel(), bias is None, options), ()):
            if (result := attempt(a, b, bias)) is not None:
                return result
        return None

    def clear(self) -> None:
        self._bare.clear()
        self.guarded.clear()

    def remember(self, operands: Sequence[Any], options: Options, call: Call) -> None:
        a, b, c, alpha, beta, bias, *args = operands
        if args or not (c is alpha is beta is None) or call.several or call.has_rank_zero:
            return
        if len(call.program.launches) != 1 or call.program.allocate_workspace:
            return
        (launch,), (allocate,) = call.program.launches, call.allocators
        entry = getattr(launch, "on_arrays", None)
        if entry and type(a) is type(b) is np.ndarray and bias is None and options == self._usual_options:
            from .._runtime import pool

            make_room(self._bare, _MAX_KEYS)
            self._bare[pool.layouts_key(a, b)] = allocate, entry
            self.run_bare = pool.finder(self._bare)
        arrays = (a, b) if bias is None else (a, b, bias)
        guard = getattr(call.adapter, "guarded_call", None)
        if guard and all(adapter_for(array) is call.adapter for array in arrays):
            make_room(self.guarded, _MAX_KEYS)
            attempts = self.guarded.setdefault((a.numel(), b.numel(), bias is None, options), [])
            if len(attempts) < _MAX_LAYOUTS and (
                attempt := guard(arrays, allocate, launch, call.current_stream)
            ):
                attempts.append(attempt)
                self.guarded_types.update((type(a), type(b)))
