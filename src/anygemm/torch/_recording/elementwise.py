"""The recorded PyTorch calls that an epilogue can make in their place."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ... import ops
from .nodes import Proxy, call_method, is_a_half, is_halving

_GELUS = {"none": ops.gelu, "tanh": ops.gelu_tanh}
_IN_PLACE = {operator.iadd: operator.add, operator.isub: operator.sub, operator.imul: operator.mul}
_BY_NAME: dict[str, Callable[..., Any]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "pow": lambda x, exponent: x**exponent,
    "neg": lambda x: -x,
    "square": lambda x: x * x,
    **{name: getattr(ops, name) for name in ("relu", "tanh", "sigmoid", "erf", "exp")},
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, name): function for name, function in _BY_NAME.items()},
    **{
        x: x for x in (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow, operator.neg)
    },
    **_IN_PLACE,
    functional.tanh: ops.tanh,
    functional.sigmoid: ops.sigmoid,
    functional.gelu: lambda x, approximate="none": _GELUS[approximate](x),
    functional.relu: lambda x, inplace=False: ops.relu(x),
    functional.silu: lambda x, inplace=False: ops.silu(x),
    functional.elu: lambda x, alpha=1.0, inplace=False: ops.elu(x, alpha),
    functional.leaky_relu: lambda x, negative_slope=0.01, inplace=False: ops.leaky_relu(x, negative_slope),
}
_IN_PLACE_ARGUMENT = {functional.relu: 1, functional.silu: 1, functional.elu: 2, functional.leaky_relu: 2}


def is_elementwise(node: Proxy) -> bool:
    if is_halving(node) or is_a_half(node):
        return True
    if node.target is call_method:
        return node.args[1] in _BY_NAME and not node.keywords
    is_known = not isinstance(node.target, torch.nn.Module) and node.target in _FUNCTIONS
    return is_known and "out" not in node.keywords


def changes_its_operand(node: Proxy) -> bool:
    """Whether an elementwise call overwrites its first operand."""
    position = _IN_PLACE_ARGUMENT.get(node.target, math.inf)
    flag = node.args[int(position)] if position < len(node.args) else node.keywords.get("inplace", False)
    return node.target in _IN_PLACE or flag is not False


def replayed(node: Proxy, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The call on traced values. It raises TypeError, or KeyError, for options that an epilogue lacks."""
    if is_halving(node):
        return ops.split(args[0])
    if is_a_half(node):
        return args[0][args[1]]
    if node.target is call_method:
        return _BY_NAME[args[1]](args[0], *args[2:])
    return _FUNCTIONS[node.target](*args, **keywords)
