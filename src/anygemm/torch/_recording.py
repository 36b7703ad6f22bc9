"""Records a method of a module as a list of calls, with the facts under which that list is the method.

The method runs on stand-ins for its module, its arguments and its globals, and with no builtins. So it
can do nothing but call PyTorch, and can branch only on values that become guards. Any other method fails.
"""

from __future__ import annotations

import dis
import inspect
import math
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn import functional

from ._nodes import Held, Node, Unrecordable, apply_layer, read_tensor
from ._replacement import replaces

_NAMESPACES = (torch, nn, functional)
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype)
_STATE_CHANGES = {"STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME", "PUSH_EXC_INFO"}
_UNSEEN_TESTS = {"IS_OP", "MATCH_SEQUENCE", "MATCH_MAPPING"}  # a stand-in is not asked, so cannot refuse
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
ABSENT = object()


class Recording:
    """`is_layer` names the modules that stay one call, whatever they do inside."""

    def __init__(self, is_layer: Callable[[nn.Module], bool], assume_eval: bool = False) -> None:
        self.is_layer, self.assume_eval = is_layer, assume_eval
        self.nodes: list[Node] = []
        self.guards: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}  # mapping[key] is value
        self.sizes: dict[int, tuple[Any, int]] = {}  # len(container) == size
        self.classes: dict[int, tuple[Any, type]] = {}
        self.codes: dict[types.FunctionType, types.CodeType] = {}  # which a notebook's reload swaps
        self.unseen: set[nn.Module] = set()  # the modules that have run by now, doing who knows what
        self._tests_for_none = False

    def add(self, target: Any, /, *args: Any, **keywords: Any) -> Node:
        self.nodes.append(Node(self, target, _checked(args), {k: _checked(v) for k, v in keywords.items()}))
        return self.nodes[-1]

    def record(self, module: nn.Module, name: str) -> tuple[list[Node], Any]:
        """The method's required arguments, taken to be tensors, and what it returns."""
        function = self.read_class(module, name)
        sandboxed = self._sandboxed(function)
        count = function.__code__.co_argcount - 1 - len(function.__defaults__ or ())
        inputs = [Node(self, None, (), {}) for _ in range(count)]
        try:
            returned = _checked(sandboxed(_Module(self, module), *inputs))
        except Unrecordable:
            raise
        except NameError as error:
            raise Unrecordable(f"it uses {error.name}") from None
        except Exception as error:
            raise Unrecordable(f"it does more than call PyTorch ({type(error).__name__})") from None
        if self._tests_for_none and self.unseen:
            raise Unrecordable("it tests for None, which a child may have returned")
        return inputs, returned

    def read(self, mapping: Any, key: str) -> Any:
        value = mapping.get(key, ABSENT)
        self.guards[id(mapping), key] = mapping, key, value
        return value

    def read_class(self, module: nn.Module, name: str) -> Any:
        """An attribute of the module's class, which may be patched later."""
        for kind in type(module).__mro__:
            if (value := self.read(vars(kind), name)) is not ABSENT:
                return value
        return ABSENT

    def is_bare(self, module: nn.Module) -> bool:
        """Whether calling the module is calling its class's forward, and nothing else."""
        self.classes[id(module)] = module, type(module)
        own = vars(module)
        self.sizes.update({id(own[name]): (own[name], len(own[name])) for name in HOOKS})
        forward = self.read(own, "forward")
        return (
            not any(own[name] for name in HOOKS)
            and type(module).__call__ is nn.Module.__call__
            and self.read(own, "_compiled_call_impl") in (ABSENT, None)
            and (forward is ABSENT or replaces(forward, module, "forward"))
        )

    def call(self, module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if self.is_bare(module):
            if self.is_layer(module) and len(args) == 1 and not keywords and isinstance(args[0], Node):
                return self.add(apply_layer, Held(module), args[0])
            start, tests_for_none = len(self.nodes), self._tests_for_none
            if not module._parameters and not module._buffers:
                forward = self.read_class(module, "forward")
                try:
                    return self._sandboxed(forward)(_Module(self, module), *args, **keywords)
                except Exception:  # it is then left to run as it is
                    del self.nodes[start:]
                    self._tests_for_none = tests_for_none
        self.unseen.update(module.modules())
        return self.add(module, *args, **keywords)

    def stand_in(self, value: Any, name: str) -> Any:
        if _is_constant(value) or value is math:
            return value
        if isinstance(value, nn.Module):
            return _Module(self, value)
        if any(value is namespace for namespace in _NAMESPACES):
            return _Namespace(self, value)
        function = getattr(value, "func", value)  # of a functools.partial
        if any(getattr(space, getattr(function, "__name__", ""), None) is function for space in _NAMESPACES):
            bound, preset = getattr(value, "args", ()), getattr(value, "keywords", {})
            if inspect.isroutine(function):
                return lambda *args, **keywords: self._apply(function, (*bound, *args), preset | keywords)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(self._sandboxed(value.__func__), _Module(self, value.__self__))
        raise Unrecordable(f"it uses {name}")

    def _apply(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if function is functional.dropout:
            bound = inspect.signature(function).bind(*args, **keywords)
            bound.apply_defaults()
            x, p, training, _ = bound.arguments.values()
            if training is False or (isinstance(p, int | float) and p == 0):
                return x
        return self.add(function, *args, **keywords)

    def _sandboxed(self, function: Any) -> Any:
        if not isinstance(function, types.FunctionType) or function.__closure__:
            raise Unrecordable("it is wrapped by a decorator, or calls super()")
        self.codes[function] = function.__code__
        instructions = list(_instructions(function.__code__))
        if any(x.opname in _STATE_CHANGES for x in instructions):
            raise Unrecordable("it imports, assigns a global, or has a try or with block")
        if any(x.opname in _UNSEEN_TESTS for x in instructions):
            raise Unrecordable("it compares identities, or matches a pattern")
        self._tests_for_none |= any(x.opname.endswith("_NONE") for x in instructions)
        names = {x.argval for x in instructions if x.opname == "LOAD_GLOBAL"} & function.__globals__.keys()
        scope = {name: self.stand_in(self.read(function.__globals__, name), name) for name in names}
        if not _is_constant((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())):
            raise Unrecordable("it has a default argument that is not a constant")
        copy = types.FunctionType(
            function.__code__, scope | {"__builtins__": {}}, None, function.__defaults__
        )
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy


class _Namespace:
    def __init__(self, recording: Recording, namespace: types.ModuleType) -> None:
        self._parts = recording, namespace

    def __getattr__(self, name: str) -> Any:
        recording, namespace = self._parts
        value = getattr(namespace, name)
        recording.read(vars(namespace), name)
        return recording.stand_in(value, f"{namespace.__name__}.{name}")


class _Module:
    def __init__(self, recording: Recording, module: nn.Module) -> None:
        object.__setattr__(self, "parts", (recording, module))

    def __getattribute__(self, name: str) -> Any:
        recording, module = object.__getattribute__(self, "parts")
        if name == "__class__":
            return _Module
        recording.classes[id(module)] = module, type(module)
        value = recording.read(vars(module), name)
        if name == "training" and recording.assume_eval:
            return False
        if value is ABSENT or replaces(value, module, name):
            if name in module._modules:
                value = recording.read(module._modules, name)
            elif isinstance(value := recording.read_class(module, name), types.FunctionType):
                value = types.MethodType(value, module)
            elif value is not ABSENT:
                raise Unrecordable(f"it uses the class's attribute {name}")
            for tensors in (module._parameters, module._buffers):
                if name in tensors:
                    value = recording.read(tensors, name)
        if isinstance(value, torch.Tensor):
            return recording.add(read_tensor, Held(module), name)
        if module in recording.unseen and not isinstance(value, nn.Module):
            raise Unrecordable(f"it reads {name} of a child that may just have changed it")
        return recording.stand_in(value, f"self.{name}")

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unrecordable("it changes, compares or tests a module")

    __setattr__ = __delattr__ = __bool__ = __eq__ = __repr__ = _refuse

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        recording, module = object.__getattribute__(self, "parts")
        return recording.call(module, args, keywords)

    def __iter__(self) -> Iterator[Any]:
        recording, module = object.__getattribute__(self, "parts")
        if type(module).__iter__ not in (nn.Sequential.__iter__, nn.ModuleList.__iter__):
            raise Unrecordable(f"it loops over a {type(module).__name__}")
        children = recording.read(vars(module), "_modules")
        recording.sizes[id(children)] = children, len(children)
        return iter([recording.stand_in(recording.read(children, name), name) for name in children])

    def __getitem__(self, index: int) -> Any:
        return list(iter(self))[operator.index(index)]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Those of its lambdas and comprehensions too."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else isinstance(value, _CONSTANTS)


def _checked(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_checked, value))
    if isinstance(value, slice) and _is_constant((value.start, value.stop, value.step)):
        return value
    if isinstance(value, Node | Held) or _is_constant(value) or value is ...:
        return value
    raise Unrecordable(f"it passes on or returns a {type(value).__name__.lstrip('_').lower()}")
