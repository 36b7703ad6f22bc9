"""Calls that layers and backward passes repeat, with their views and options made only the first time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ..._api.call import Call
from ..._api.matmul import default_dispatcher
from ..._api.request import Options

Describer = Callable[..., tuple[Sequence[Any], Options]]

shortcuts = default_dispatcher.shortcuts


def run_prepared(describe: Describer, settings: tuple[Hashable, ...], *tensors: Any) -> Any:
    """Run the call whose operands and options are `describe(*settings, *tensors)`.

    Any of the tensors may be None. Where the operands are views of the tensors, in their
    order, a later call with the same layouts needs only the addresses.
    """
    if is_dynamo_compiling():  # as a backward pass is by compiled autograd
        return _outside_the_graph(describe, settings, *tensors)
    if (result := shortcuts.find((describe, settings), *tensors)) is not None:
        return result
    result, call = run_described(*describe(*settings, *tensors), tensors)
    if attempt := call and call.attempt(tensors):
        shortcuts.add((describe, settings), tensors, attempt)
    return result


def run_described(
    operands: Sequence[Any], options: Options, tensors: Sequence[Any]
) -> tuple[Any, Call | None]:
    """The result, and the call that gives it again from the addresses of such tensors, if one does."""
    result = default_dispatcher.run(operands, None, options)
    call = default_dispatcher.prepared(operands, options)
    return result, call if call and _addresses(operands) == _addresses(tensors) else None


_outside_the_graph = torch._disable_dynamo(run_prepared)


def _addresses(tensors: Sequence[Any]) -> list[int]:
    return [x.data_ptr() for x in tensors if x is not None]


def direct_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, without the Python in front of it that serves `torch.func`."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply
