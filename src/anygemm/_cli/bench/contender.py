"""One entrant of a race."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ..operands import Operands


def unchanged(*operands: Any) -> Operands:
    return operands


class Contender(NamedTuple):
    """`function(*prepare(*operands))` computes the case. Only `function` is timed."""

    name: str
    function: Callable[..., Any]
    prepare: Callable[..., Operands] = unchanged
