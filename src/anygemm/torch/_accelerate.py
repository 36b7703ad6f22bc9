"""Puts anygemm into a model, in place."""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules import module as global_hooks

from .._core.trace import Trace
from ._int8 import make_watchable
from ._layers import is_transposed
from ._linear import SETTINGS, Linear, Settings, is_parametrised, run_layer
from ._program import Program
from ._recording import HOOKS
from ._replacement import Replacement

Model = TypeVar("Model", bound=nn.Module)

_GLOBAL_HOOKS = [getattr(global_hooks, f"_global{name}") for name in HOOKS]
_MAX_PROGRAMS = 2  # one for training and one for evaluation
_MAX_FORMS = 8  # each has kernels of its own, so a setting that keeps changing would compile on every call


def accelerate(model: Model, *, weights: str | None = None, invariant: bool = False) -> Model:
    """Run a model's linear layers on anygemm, with the activations, gates and residuals around them fused.

    The model is changed in place and returned. It keeps its parameters, their names, and its hooks.

    Args:
        weights: "int8" quantises weights by output channel and activations by row, for inference.
        invariant: make the layers' bits for a row independent of the other rows.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if weights not in (None, "int8"):
        raise ValueError(f'weights must be None or "int8", not {weights!r}')
    if not isinstance(invariant, bool):
        raise TypeError(f"invariant must be True or False, not {invariant!r}")
    for module in called_modules(model):
        transposed = is_transposed(module)
        if transposed is None or is_patched(module, "forward") or is_parametrised(module):
            continue
        setattr(module, SETTINGS, Settings(weights, invariant))
        if weights:
            make_watchable(module.weight)
        if type(module) is nn.Linear:
            module.__class__ = Linear
        elif not isinstance(module, Linear):
            module.forward = LayerForward(module, "forward", transposed)
    for module in model.modules():
        if weights or invariant:
            _leave_fast_path(module)
        for name in candidate_methods(module):
            if not is_patched(module, name) and Program(module, name, assume_eval=True).chains:
                setattr(module, name, FusedMethod(module, name))
    return model


def _leave_fast_path(module: nn.Module) -> None:
    """In inference PyTorch's encoder multiplies by the weights itself, which would ignore the options."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False


def called_modules(model: nn.Module) -> list[nn.Module]:
    """All but the layers that only hold weights for their parent, and those that TorchScript runs."""
    holders = {x.out_proj for x in model.modules() if type(x) is nn.MultiheadAttention}
    return [x for x in model.modules() if x not in holders and not isinstance(x, torch.jit.ScriptModule)]


def is_patched(module: nn.Module, name: str) -> bool:
    """Whether someone else has replaced a method on this instance."""
    return name in vars(module) and not isinstance(vars(module)[name], Replacement)


def candidate_methods(module: nn.Module) -> Iterator[str]:
    """`forward`, and the methods that name a child, of a module with one of our layers in it."""
    if not any(hasattr(x, SETTINGS) for x in module.modules() if x is not module):
        return
    for name in dir(type(module)):
        function = inspect.getattr_static(type(module), name)
        if not isinstance(function, types.FunctionType) or function is getattr(nn.Module, name, None):
            continue
        names_a_child = not module._modules.keys().isdisjoint(function.__code__.co_names)
        if name == "forward" or (names_a_child and not name.startswith("__")):
            yield name


class LayerForward(Replacement):
    def __init__(self, module: nn.Module, name: str, transposed: bool) -> None:
        super().__init__(module, name)
        self.transposed = transposed

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        module = self.stands_for[0]
        if (
            len(args) == 1
            and not keywords
            and (result := run_layer(module, args[0], self.transposed)) is not None
        ):
            return result
        return type(module).forward(module, *args, **keywords)


class FusedMethod(Replacement):
    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__(module, name)
        self.programs: list[Program] = []
        self.forms: set[tuple[Trace, ...]] = set()  # the epilogues of each program so far

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedMethod, self.stands_for

    def program(self) -> Program | None:
        """The method as it is now: recorded again once a hook, a child or a setting has changed."""
        if len(self.forms) > _MAX_FORMS:
            return None
        for program in self.programs:
            if program.still_holds():
                return program
        program = Program(*self.stands_for)
        self.programs = [program, *self.programs][:_MAX_PROGRAMS]
        self.forms.add(tuple(layer.link.stage.recorded for chain in program.chains for layer in chain))
        return program if len(self.forms) <= _MAX_FORMS else None

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        module, name = self.stands_for
        is_plain_call = not (torch.compiler.is_compiling() or keywords or any(_GLOBAL_HOOKS))
        if is_plain_call and (program := self.program()) and program.chains:
            takes_these = len(args) == len(program.inputs) and all(isinstance(x, torch.Tensor) for x in args)
            if takes_these:
                return program.run(args)
        return getattr(type(module), name)(module, *args, **keywords)
