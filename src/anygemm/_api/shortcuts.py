"""Native code that finds and runs the prepared calls on NumPy arrays and tensors.

A tiny product takes a tenth of a microsecond on the CPU, and a launch under four on a GPU, so there the
general key would be most of the cost. A call gets a shortcut once it has been repeated.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._core.eviction import make_room
from .._planner.ranges import bottom_of, top_of
from .._runtime import forking
from .call import Call
from .pack import Packed
from .request import USUAL, Options

if TYPE_CHECKING:
    from .._runtime.shortcuts import Attempt

_MAX_KEYS = 4096
_MAX_LAYOUTS, _MAX_RANGES = 8, 40  # under one key, as they are tried in turn


class Shortcuts:
    """`find(tag, *operands)` gives a result, or None for operands that it does not know.

    A call's tag is its options, and `out` follows its operands. A bare one is `find(None, a, b, out)`.
    """

    def __init__(self, usual_options: Options = USUAL) -> None:
        self._usual_options = usual_options
        self.attempts: dict[Hashable, tuple[Attempt, ...]] = {}  # the newest first
        self.find: Callable[..., Any] = _nothing

    def load(self) -> None:
        """Compile the native code. A first call does so, since a repeated one should not wait."""
        if self.find is _nothing:
            self.find = _native().finder(self.attempts)

    def add(
        self, tag: Hashable, operands: Sequence[Any], attempt: Attempt, for_any_rows: bool = False
    ) -> None:
        if (key := _native().key(tag, operands, for_any_rows)) is not None:
            self.load()
            make_room(self.attempts, _MAX_KEYS)
            limit = _MAX_RANGES if for_any_rows else _MAX_LAYOUTS
            self.attempts[key] = (attempt, *self.attempts.get(key, ()))[:limit]

    def form(self, operands: Sequence[Any], out: Any, options: Options) -> tuple[Hashable, tuple[Any, ...]]:
        """The tag and operands by which a call is found."""
        a, b, *rest = operands
        if options == self._usual_options and all(x is None for x in rest):
            return None, (a, b, out)
        return options, (*operands, out)

    def remember(self, operands: Sequence[Any], out: Any, options: Options, call: Call) -> None:
        tag, given = self.form(operands, out, options)
        if attempt := call.attempt(given, has_out=out is not None):
            self.add(tag, given, attempt)

    def remember_range(self, operands: Sequence[Any], options: Options, call: Call) -> None:
        """Add one shortcut for the call's whole range of M, as Python would outlast a tiny NumPy product."""
        a, b, *rest = operands
        if type(a) is not np.ndarray or not call.resize or options.is_grouped or options.epilogue.several:
            return
        result, *_ = call.translation.results
        if a.ndim != 2 or len(result.shape) != 2 or any(getattr(x, "ndim", 0) > 1 for x in rest):
            return
        top = top_of(len(a), is_cpu=True)
        is_mirrored = call.has_one_address and a.strides[::-1] == getattr(b, "strides", None)
        if is_mirrored and bottom_of(top) <= b.shape[-1] <= top:  # one M of the range is symmetric
            return
        tag, given = self.form(operands, None, options)
        if (checks := call.checks(given)) and not (steps := call.steps(False)).has_workspace:
            rows = _native().Rows(bottom_of(top), top, result.shape[1], result.dtype.numpy, call.resize)
            self.add(tag, given, _native().repeat(checks, steps, rows), for_any_rows=True)

    def clear(self) -> None:
        self.attempts.clear()


@forking.once
def _native() -> Any:
    """The native module, loaded on first use: it would slow `import anygemm` by a fifth."""
    from .._runtime import shortcuts

    shortcuts.read_packed_by(Packed, "_words")
    return shortcuts


def _nothing(*arguments: Any) -> None:
    return None
