"""The two kinds of method that `accelerate` replaces: a linear layer's forward, and a block's."""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as global_hooks

from ..._core.trace import Trace
from .._calls.handoff import PLAIN_TYPES
from .._layers.intercepts import interception
from .._linear import FORMAT_VERSION, load_settings, run_layer, settings_of, warn_of_lost_options
from .._recording.fused import FusedRecording
from .._recording.recognition import is_transposed
from .._recording.recorder import HOOKS
from .._recording.replacement import Replacement

GLOBAL_HOOKS = [getattr(global_hooks, f"_global{name}") for name in HOOKS]
MAX_FORMS = 8  # each has kernels of its own, so a setting that keeps changing would compile on every call
_MAX_PROGRAMS = 2  # one for training and one for evaluation
_PLAIN_TYPES = frozenset(PLAIN_TYPES)


class LayerMethod(Replacement):
    """The forward of a linear layer whose class is not `nn.Linear`, such as GPT-2's `Conv1D`."""

    def __init__(self, module: nn.Module, transposed: bool | None) -> None:
        super().__init__(module, "forward")
        self.transposed = transposed  # None while the class's forward is not that of a linear layer
        self.forward = type(module).forward
        self.checked_code: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return load_method, (FORMAT_VERSION, self.module, self.name, bool(self.transposed))

    def run(self, module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        forward = type(module).forward
        if (
            not torch.compiler.is_compiling()
            and getattr(forward, "__code__", forward) is not self.checked_code
        ):
            self._check(forward)
        if forward is self.forward and self.transposed is not None and len(args) + len(keywords) == 1:
            result = run_layer(module, (*args, *keywords.values())[0], self.transposed, self._decline)
            if result is not None:
                return result
        elif (settings := settings_of(module)) and settings.has_options:
            warn_of_lost_options(f"{type(module).__name__}.forward is patched, or was given more arguments")
        return forward(module, *args, **keywords)

    def _decline(self, module: nn.Module, x: Tensor) -> None:
        self.declined.add(x, module.training)

    def _check(self, forward: Any) -> None:
        if interception() is None:  # it cannot be recorded otherwise
            self.transposed, self.forward = is_transposed(self.module), forward
            self.checked_code = getattr(forward, "__code__", forward)


class BlockMethod(Replacement):
    """Runs a recording of the method, with its chains of layers fused."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__(module, name)
        self.programs: list[FusedRecording] = []
        self.forms: set[tuple[Trace, ...]] = set()  # the epilogues of each program so far

    def __reduce__(self) -> tuple[Any, ...]:
        return load_method, (FORMAT_VERSION, self.module, self.name, None)

    @property
    def has_given_up(self) -> bool:
        return len(self.forms) > MAX_FORMS

    def program(self) -> FusedRecording | None:
        """The method as it is now: recorded again once a hook, a child or a setting has changed."""
        if self.has_given_up:
            return None
        for program in self.programs:
            if program.still_holds():
                return program
        program = FusedRecording(self.module, self.name)
        self.programs = [program, *self.programs][:_MAX_PROGRAMS]
        self.forms.add(tuple(layer.link.stage.recorded for chain in program.chains for layer in chain))
        return None if self.has_given_up else program

    def run(self, module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if args and not (keywords or is_dynamo_compiling()) and _PLAIN_TYPES.issuperset(map(type, args)):
            # Where a chain's rows are not the input's, one shape tells nothing of another.
            exact = module.training, *[x.is_nested or x.shape for x in args]
            program = not self.declined.covers(args[0], exact) and self._may_fuse(module) and self.program()
            if program and program.chains and len(args) == len(program.inputs):
                result, declined_rows = program.run(args)
                if declined_rows:
                    is_by_rows = program.follows_first_input and declined_rows == {args[0].shape[:-1]}
                    self.declined.add(args[0], module.training if is_by_rows else exact)
                return result
        return getattr(type(module), self.name)(module, *args, **keywords)

    def _may_fuse(self, module: nn.Module) -> bool:
        is_watched = torch.compiler.is_compiling() or any(GLOBAL_HOOKS) or interception()
        return module is self.module and not is_watched


def load_method(version: int, module: nn.Module, name: str, transposed: bool | None) -> Replacement:
    """Pickled models name this function. The module has none of its attributes yet."""
    load_settings(version)
    replacement = BlockMethod(module, name) if transposed is None else LayerMethod(module, transposed)
    replacement.install()
    return replacement


load_method.__module__ = "anygemm.torch._accelerate"  # the name that cannot move


def candidate_methods(module: nn.Module) -> Iterator[str]:
    """`forward`, and the methods that name a child, of a module with one of our layers in it."""
    if not any(settings_of(x) for x in module.modules() if x is not module):
        return
    for name in dir(type(module)):
        function = inspect.getattr_static(type(module), name)
        if not isinstance(function, types.FunctionType) or function is getattr(nn.Module, name, None):
            continue
        names_a_child = not module._modules.keys().isdisjoint(function.__code__.co_names)
        if name == "forward" or (names_a_child and not name.startswith("__")):
            yield name
