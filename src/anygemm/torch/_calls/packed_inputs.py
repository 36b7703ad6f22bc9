"""Makes a packed matrix's memory an input of a compiled graph, which then serves any matrix of its layout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..._api.pack import Packed
from .._operator.packed import Flattened, flattened

_inputs: WeakKeyDictionary[Packed, Flattened] = WeakKeyDictionary()


def graph_input(packed: Packed) -> Flattened:
    """`flattened`, for the compiler to trace."""
    found: Flattened = packed._graph_input  # type: ignore[attr-defined]
    return found


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _kept_input(packed: Packed) -> Flattened:
    if (found := _inputs.get(packed)) is None:
        with torch.inference_mode(False):
            memory, text = flattened(packed)
            found = _inputs[packed] = memory.detach(), text
        # CUDA graphs would copy any other input. With no guard, they record again for a new address.
        torch._dynamo.mark_static_address(found[0], guard=False)
    return found


def _untraced_property(getter: Callable[[Any], Any]) -> property:
    """A property whose getter the compiler calls instead of tracing, because it looks like a built-in."""

    class Lookup(dict[Any, Any]):
        __missing__ = staticmethod(getter)

    return property(Lookup().__getitem__)


# A matrix may be older than PyTorch's import, so its tensor is made when a graph first asks for it.
Packed._graph_input = _untraced_property(_kept_input)  # type: ignore[attr-defined]
