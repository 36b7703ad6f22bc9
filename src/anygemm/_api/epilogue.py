"""From whatever was passed as `epilogue` to its trace."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from .._core import limits
from .._core.trace import IDENTITY, Epilogue, Trace, trace

_Operands = ParamSpec("_Operands")
_Returned = TypeVar("_Returned")

_MANY_GRAPHS = 16
_MAX_WATCHED = 1024
_graphs_by_code: dict[Any, set[Trace]] = {}  # only to warn: closures that share code may differ


def epilogue(function: Callable[_Operands, _Returned]) -> Callable[_Operands, _Returned]:
    """Decorate an epilogue so that it is traced once, not on every call.

    Numbers that it captures are fixed at its first use; pass those that change through `args`.
    """
    return function if isinstance(function, Epilogue) else Epilogue(function)


def trace_of(function: Any, arguments: int) -> Trace:
    if type(function) is Epilogue:
        recorded = function._traces.get(arguments)
        if recorded is None:
            recorded = function._traces[arguments] = _checked_trace(function._function, arguments)
        return recorded
    if function is None:
        if arguments:
            raise ValueError("args are passed to the epilogue, but there is no epilogue")
        return IDENTITY
    recorded = _checked_trace(function, arguments)
    _watch(function, recorded)
    return recorded


def _checked_trace(function: Any, arguments: int) -> Trace:
    if not callable(function):
        raise TypeError(f"epilogue must be a function such as anygemm.ops.relu, not {function!r}")
    limits.check(arguments, limits.MAX_ARGUMENTS, "entries in args")
    try:
        return trace(function, arguments)
    except (TypeError, AttributeError) as error:
        if "ops." in str(error) or "`args`" in str(error):  # it says what to do already
            raise
        raise TypeError(
            f"{error}: an epilogue is called with the product and the {arguments} entries of `args`, "
            "and can use only operators and the functions of anygemm.ops on them, such as ops.relu(z)"
        ) from error


def _watch(function: Any, recorded: Trace) -> None:
    code = getattr(function, "__code__", None)
    if code is None:
        return
    seen = _graphs_by_code.get(code)
    if seen is None:
        if len(_graphs_by_code) >= _MAX_WATCHED:
            _graphs_by_code.clear()
        seen = _graphs_by_code[code] = set()
    if len(seen) < _MANY_GRAPHS:
        seen.add(recorded)
        if len(seen) == _MANY_GRAPHS:
            warnings.warn(
                f"the epilogue at {code.co_filename}:{code.co_firstlineno} has made {_MANY_GRAPHS} different "
                "graphs, each compiled anew; if it captures a number that changes, pass that through `args`",
                stacklevel=5,
            )
