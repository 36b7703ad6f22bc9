"""The calls of a recorded method. A node stands in for a tensor, and records what is done to it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

import torch


class Recorder(Protocol):
    def add(self, target: Any, /, *args: Any, **keywords: Any) -> Proxy: ...


class Unrecordable(Exception):
    """Its message says what the method does that cannot be recorded."""


class _Unknown:
    """A value that is not known while recording, so nothing may depend on it."""

    __slots__ = ()

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unrecordable("it branches on, compares, unpacks or changes the result of a call")

    def __iter__(self) -> Iterator[Proxy]:
        self._refuse()

    # A lookup in a set, or a comparison of its text, would be a branch too.
    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = __setattr__ = _refuse


class Proxy(_Unknown):
    """The result of `target(*args, **keywords)`; an argument of the method has no target."""

    __slots__ = ("args", "keywords", "recording", "target")

    def __init__(
        self, recording: Recorder, target: Any, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        for name, value in zip(self.__slots__, (args, keywords, recording, target), strict=True):
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in ("shape", "dtype", "device", "T"):
            return self.recording.add(getattr, self, name)
        if not callable(getattr(torch.Tensor, name, None)):
            raise Unrecordable(f"it reads a tensor's {name}")
        return _Method(self, name)

    def __iter__(self) -> Iterator[Proxy]:
        if not is_halving(self):  # of any other result, the length is not known
            self._refuse()
        return iter([self.recording.add(operator.getitem, self, index) for index in range(2)])

    def __call__(self, *args: Any, **keywords: Any) -> Proxy:
        recording: Recorder = self.recording
        return recording.add(operator.call, self, *args, **keywords)


class _Method(_Unknown):
    """An attribute of a node, assumed to be a tensor's method. Any use but calling it is refused."""

    def __init__(self, owner: Proxy, name: str) -> None:
        vars(self).update(owner=owner, name=name)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        owner, name = vars(self).values()
        return owner.recording.add(call_method, owner, name, *args, **keywords)


def call_method(value: Any, name: str, /, *args: Any, **keywords: Any) -> Any:
    return getattr(value, name)(*args, **keywords)


def _add_operator(name: str, function: Callable[..., Any], swapped: bool = False) -> None:
    def method(self: Proxy, *others: Any) -> Proxy:
        recording: Recorder = self.recording
        return recording.add(function, *((*others, self) if swapped else (self, *others)))

    setattr(Proxy, f"__{name}__", method)


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    _add_operator(_name, getattr(operator, _name))
    _add_operator(f"i{_name}", getattr(operator, f"i{_name}"))
    _add_operator(f"r{_name}", getattr(operator, _name), swapped=True)
for _name in ("neg", "getitem"):
    _add_operator(_name, getattr(operator, _name))


class Held:
    """A module, of PyTorch's kind or Python's, as an argument of a recorded call."""

    def __init__(self, module: Any) -> None:
        self.module = module


def apply_layer(held: Held, x: Any) -> Any:
    return held.module.forward(x)


def is_halving(node: Proxy) -> bool:
    """Whether it is `chunk(2, dim=-1)` of a layer's result, as after a merged gate and up layer."""
    if node.target is not call_method or node.args[1] != "chunk" or node.args[0].target is not apply_layer:
        return False
    given = dict(zip(("chunks", "dim"), node.args[2:], strict=False)) | node.keywords
    is_in_two = all(type(x) is int for x in given.values()) and given == {"chunks": 2, "dim": -1}
    return is_in_two and min(node.args[0].args[0].module.weight.shape) > 1


def is_a_half(node: Proxy) -> bool:
    if node.target is not operator.getitem or type(node.args[1]) is not int:
        return False
    return node.args[1] in (0, 1) and is_halving(node.args[0])


def read_attribute(held: Held, name: str) -> Any:
    return getattr(held.module, name)


def substituted(value: Any, replace: Callable[[Proxy], Any]) -> Any:
    if type(value) is Proxy:
        return replace(value)
    if type(value) in (tuple, list):
        return type(value)([substituted(item, replace) for item in value])
    return value


def nodes_in(*values: Any) -> list[Proxy]:
    found: list[Proxy] = []
    substituted(values, found.append)
    return found


def operands_of(node: Proxy) -> list[Proxy]:
    return nodes_in(*node.args, *node.keywords.values())
