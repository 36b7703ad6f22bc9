"""Quicker ways to a prepared call, for the commonest ones: a, b, perhaps a bias, and one new result.

A tiny product takes a tenth of a microsecond on the CPU, and a launch under four on a GPU, so there the
general key would be much of the cost.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from .._arrays import adapter_for
from .._core.trace import IDENTITY
from .call import Call
from .request import Options

_DEFAULT_OPTIONS = Options(IDENTITY, None, (), "ieee", False)
_MAX_LAYOUTS = 4  # for one pair of shapes, as they are tried in turn


class Shortcuts:
    def __init__(self) -> None:
        # For `matmul(a, b)` on NumPy arrays: by their layouts, the result's allocator and the native entry.
        self.bare: dict[bytes, tuple[Callable[[], Any], Callable[..., object]]] = {}
        # Returns the product if `bare` has the layouts, else None. It is native once there is an entry.
        self.run_bare: Callable[[Any, Any], Any] = lambda a, b: None
        # By shapes and options, functions of (a, b, bias) that return None for arrays of other layouts.
        self.guarded: dict[Hashable, list[Callable[[Any, Any, Any], Any]]] = {}
        self.guarded_types: set[type] = set()

    def clear(self) -> None:
        self.bare.clear()
        self.guarded.clear()

    def remember(self, operands: Sequence[Any], options: Options, call: Call) -> None:
        a, b, c, alpha, beta, bias, *args = operands
        if args or not (c is alpha is beta is None) or call.several or call.has_rank_zero:
            return
        launches = call.program.launches
        if len(launches) != 1 or call.program.allocate_workspace:
            return
        entry = getattr(launches[0], "on_arrays", None)
        if entry and type(a) is type(b) is np.ndarray and bias is None and options == _DEFAULT_OPTIONS:
            from .._runtime import pool

            self.bare[pool.layouts_key(a, b)] = call.allocators[0], entry
            self.run_bare = pool.finder(self.bare)
        arrays = (a, b) if bias is None else (a, b, bias)
        guard = getattr(call.adapter, "guarded_call", None)
        if guard and all(adapter_for(array) is call.adapter for array in arrays):
            attempts = self.guarded.setdefault((a.shape, b.shape, bias is None, options), [])
            attempt = guard(arrays, call.allocators[0], launches[0], call.current_stream)
            if attempt and len(attempts) < _MAX_LAYOUTS:
                attempts.append(attempt)
                self.guarded_types.update((type(a), type(b)))
