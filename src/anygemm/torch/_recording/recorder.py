"""Records a method of a module as a list of calls, with the facts under which that list is the method.

The method runs on stand-ins for its module, its arguments and its globals, and with no builtins. So it
can do nothing but call PyTorch, and can branch only on values that become guards. Any other method fails.

Guards are checked before the method starts, and a hook or a child that cannot be recorded may change anything
after that. From such a call on the recording is blind: it fuses nothing, and what the method reads is read
when it runs.
"""

from __future__ import annotations

import inspect
import math
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn import functional

from .._layers.intercepts import is_pytorchs
from . import bytecode
from .guards import ABSENT, Guards
from .nodes import Held, Proxy, Unrecordable, apply_layer, read_attribute
from .replacement import replaces

_NAMESPACES = (torch, nn, functional)
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype)
_CALL_PATH = ("__call__", "_call_impl", "__getattr__")
_MAX_STEPS = 50_000  # so that recording ends, whatever the method does
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Recording:
    """Records one method. A module for which `is_layer` is true is recorded as a single call."""

    def __init__(self, is_layer: Callable[[Recording, nn.Module], bool], assume_eval: bool = False) -> None:
        self.is_layer, self.assume_eval = is_layer, assume_eval
        self.nodes: list[Proxy] = []
        self.guards = Guards()
        self.blinded_by: nn.Module | None = None
        self._has_whole_calls = self._tests_for_none = self._reads_globals = False
        self._steps = 0

    def count_step(self) -> None:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise Unrecordable("it is too long, or does not end")

    def add(self, target: Any, /, *args: Any, **keywords: Any) -> Proxy:
        self.count_step()
        self.nodes.append(Proxy(self, target, _checked(args), {k: _checked(v) for k, v in keywords.items()}))
        return self.nodes[-1]

    def record(self, module: nn.Module, name: str) -> tuple[list[Proxy], Any]:
        """The method's required arguments, taken to be tensors, and what it returns."""
        function = self.guards.read_class(module, name)
        sandboxed = self._sandboxed(function)
        count = function.__code__.co_argcount - 1 - len(function.__defaults__ or ())
        inputs = [Proxy(self, None, (), {}) for _ in range(count)]
        try:
            returned = _checked(sandboxed(_Module(self, module), *inputs))
        except Unrecordable:
            raise
        except NameError as error:
            raise Unrecordable(f"it uses {error.name}") from None
        except Exception as error:
            raise Unrecordable(f"it does more than call PyTorch ({type(error).__name__})") from None
        if self._tests_for_none and self._has_whole_calls:
            raise Unrecordable("it tests for None, which a child may have returned")
        if self._reads_globals and self.blinded_by is not None:
            raise Unrecordable("it reads a global, which a hook or a child may change")
        return inputs, returned

    def call(self, module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        is_harmless = False
        if self.blinded_by is None and self._is_bare(module):
            if self.is_layer(self, module) and len(args) == 1 and not keywords and isinstance(args[0], Proxy):
                return self.add(apply_layer, Held(module), args[0])
            start, flags = len(self.nodes), (self._tests_for_none, self._reads_globals)
            try:
                forward = self._sandboxed(self.guards.read_class(module, "forward"))
                result = forward(_Module(self, module), *args, **keywords)
            except Exception:  # it is then left to run as it is
                is_harmless = self._is_stock(module)
            else:
                if not module._parameters and not module._buffers:
                    return result
                is_harmless = self.blinded_by is None and not (self._tests_for_none and self._has_whole_calls)
            del self.nodes[start:]
            self._tests_for_none, self._reads_globals = flags
            self.blinded_by = None
        if not is_harmless and self.blinded_by is None:
            self.blinded_by = module
        self._has_whole_calls = True
        return self.add(module, *args, **keywords)

    def _is_bare(self, module: nn.Module) -> bool:
        """Whether calling the module is calling its class's forward, and nothing else."""
        guards, own = self.guards, vars(module)
        guards.read_class(module, "forward")
        forward = guards.read(own, "forward")
        return (
            all(guards.is_empty(own[name]) for name in HOOKS)
            and all(is_pytorchs(guards.read_class(module, name)) for name in _CALL_PATH)
            and guards.read(own, "_compiled_call_impl") in (ABSENT, None)
            and guards.read(own, "_call_impl") is ABSENT
            and (forward is ABSENT or replaces(forward, module, "forward"))
        )

    def _is_stock(self, module: nn.Module) -> bool:
        """Whether it is PyTorch's own through and through, and so changes no other module."""
        if not self._is_bare(module):
            return False
        if self.is_layer(self, module):
            return True
        functions = [self.guards.read(vars(module), name) for name, x in vars(module).items() if callable(x)]
        children = self.guards.children(module)
        return (
            type(module).__module__.startswith("torch.nn.modules.")
            and is_pytorchs(type(module).forward)
            and all(is_pytorchs(x) or replaces(x, module) for x in functions)
            and all(child is None or self._is_stock(child) for child in children.values())
        )

    def stand_in(self, value: Any, name: str) -> Any:
        if _is_constant(value) or value is math:
            return value
        if isinstance(value, nn.Module):
            return _Module(self, value)
        if any(value is namespace for namespace in _NAMESPACES):
            return _Namespace(self, value)
        function = getattr(value, "func", value)  # of a functools.partial
        is_known = any(getattr(x, getattr(function, "__name__", ""), None) is function for x in _NAMESPACES)
        if is_known and is_pytorchs(function):
            bound, preset = getattr(value, "args", ()), getattr(value, "keywords", {})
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
        summary = bytecode.summary(self.guards.read_code(function))
        if summary.refusal:
            raise Unrecordable(summary.refusal)
        self._tests_for_none |= summary.tests_for_none
        used = {name: self.guards.read(function.__globals__, name) for name in summary.global_names}
        scope = {name: self.stand_in(value, name) for name, value in used.items() if value is not ABSENT}
        self._reads_globals |= not all(isinstance(used[name], types.ModuleType) for name in scope)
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
        if recording.blinded_by is not None and not isinstance(value, types.ModuleType):
            return recording.add(read_attribute, Held(namespace), name)
        recording.guards.read(vars(namespace), name)
        return recording.stand_in(value, f"{namespace.__name__}.{name}")


class _Module:
    def __init__(self, recording: Recording, module: nn.Module) -> None:
        object.__setattr__(self, "parts", (recording, module))

    def __getattribute__(self, name: str) -> Any:
        recording, module = object.__getattribute__(self, "parts")
        if name == "__class__":
            return _Module
        recording.count_step()
        if recording.blinded_by is not None:
            return recording.add(read_attribute, Held(module), name)
        if name == "training" and recording.assume_eval:
            return False
        value = _looked_up(recording.guards, module, name)
        if isinstance(value, torch.Tensor):
            return recording.add(read_attribute, Held(module), name)
        return recording.stand_in(value, f"self.{name}")

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unrecordable("it changes, compares or tests a module")

    __setattr__ = __delattr__ = __bool__ = __eq__ = __repr__ = _refuse

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        recording, module = object.__getattribute__(self, "parts")
        return recording.call(module, args, keywords)

    def __iter__(self) -> Iterator[Any]:
        recording, module = object.__getattribute__(self, "parts")
        # One at a time, as an earlier child's hook may replace a later child.
        return (getattr(self, name) for name in _children_in_order(recording, module, "__iter__"))

    def __getitem__(self, index: int) -> Any:
        recording, module = object.__getattribute__(self, "parts")
        names = _children_in_order(recording, module, "__getitem__")
        position = range(len(names))[operator.index(index)]
        return getattr(self, names[position] if isinstance(module, nn.Sequential) else str(position))


def _looked_up(guards: Guards, module: nn.Module, name: str) -> Any:
    """An attribute, sought where Python and `nn.Module` seek it, and in their order."""
    of_class, own = guards.read_class(module, name), guards.read(vars(module), name)
    if own is not ABSENT and not replaces(own, module, name) and not inspect.isdatadescriptor(of_class):
        return own
    if isinstance(of_class, types.FunctionType):
        return types.MethodType(of_class, module)
    if of_class is not ABSENT:
        raise Unrecordable(f"it uses the class's attribute {name}")
    if not is_pytorchs(guards.read_class(module, "__getattr__")):
        raise Unrecordable(f"it gets {name} from a __getattr__ of its own")
    for members in (module._parameters, module._buffers, module._modules):
        if name in members:
            return guards.read(members, name)
    return ABSENT


def _children_in_order(recording: Recording, module: nn.Module, method: str) -> list[str]:
    is_list = isinstance(module, nn.Sequential | nn.ModuleList)
    if not is_list or not is_pytorchs(recording.guards.read_class(module, method)):
        raise Unrecordable(f"it loops over or indexes a {type(module).__name__}")
    if recording.blinded_by is not None:
        raise Unrecordable(
            f"it goes through a {type(module).__name__} that a hook or a child may have changed"
        )
    return list(recording.guards.children(module))


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else isinstance(value, _CONSTANTS)


def _checked(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_checked, value))
    if isinstance(value, slice) and _is_constant((value.start, value.stop, value.step)):
        return value
    if isinstance(value, Proxy | Held) or _is_constant(value) or value is ...:
        return value
    raise Unrecordable(f"it passes on or returns a {type(value).__name__.lstrip('_').lower()}")
