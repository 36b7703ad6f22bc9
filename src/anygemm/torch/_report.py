"""Says what `accelerate` made of a model."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from .. import ops
from .._api.epilogue import trace_of
from ._accelerate import FusedMethod, called_modules, candidate_methods, is_patched
from ._fusion import Layer
from ._layers import is_transposed
from ._linear import FLOAT_TYPES, PLAIN_TYPES, SETTINGS, is_parametrised
from ._nodes import Node, apply_layer, call_method, operands_of
from ._program import Program
from ._recording import HOOKS
from ._stages import RESIDUAL

_NAMED = {trace_of(getattr(ops, name), 0): name for name in ("gelu", "gelu_tanh")} | {RESIDUAL: "residual"}


def report(model: nn.Module) -> str:
    """What is fused in a model as it is now, what is not, and why. Repeated blocks share a line."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    names = {module: name or "the model" for name, module in model.named_modules()}
    fused, covered, reasons = list[str](), set[nn.Module](), dict[nn.Module, str]()
    for module, name, program in _programs(model):
        is_installed = isinstance(vars(module).get(name), FusedMethod)
        for chain in program.chains if is_installed else ():
            if covered.isdisjoint(layer.module for layer in chain):
                covered.update(layer.module for layer in chain)
                steps = " -> ".join(_described(layer, names, module) for layer in chain)
                fused.append(f"{names[module]}: {steps}")
        if program.refusal and name == "forward":
            why = f"{type(module).__name__}.forward is left as it is, since {program.refusal}"
            reasons.update(dict.fromkeys(module.children(), why))
        for node in program.nodes:
            if node.target is apply_layer:
                reasons[node.args[0].module] = _what_follows(node, program)

    alone, untouched = [], []
    for module in called_modules(model):
        name = names[module]
        if obstacle := _why_untouched(module):
            untouched.append(f"{name}: {obstacle}")
        elif hasattr(module, SETTINGS) and module not in covered:
            has_hooks = any(vars(module)[hooks] for hooks in HOOKS)
            why = "its hooks must see its result" if has_hooks else reasons.get(module, "nothing follows it")
            alone.append(f"{name}: {why}")
    settings = [getattr(module, SETTINGS) for module in names if hasattr(module, SETTINGS)]
    counts = {
        "linear layers run on anygemm": len(settings),
        "fused with what follows": len(covered),
        "in int8": sum(x.weights == "int8" for x in settings),
        "invariant": sum(x.invariant for x in settings),
    }
    lines = [", ".join(f"{n} {what}" for i, (what, n) in enumerate(counts.items()) if n or i < 2)]
    sections = {"Fused": fused, "Fused with their bias only": alone, "Left to PyTorch": untouched}
    for title, entries in sections.items():
        lines += [f"{title}:", *_merged(entries)] if entries else []
    return "\n".join(lines)


def _programs(model: nn.Module) -> Iterator[tuple[nn.Module, str, Program]]:
    for module in model.modules():
        for name in candidate_methods(module):
            yield module, name, Program(module, name)


def _described(layer: Layer, names: dict[nn.Module, str], owner: nn.Module) -> str:
    known = _NAMED.get(layer.link.stage.recorded)
    steps = [known] if known else [_name(node.target, node) for node in layer.tail]
    has_bias = layer.module.bias is not None
    return " + ".join([names[layer.module].removeprefix(f"{names[owner]}."), *["bias"] * has_bias, *steps])


def _name(target: Any, node: Node) -> str:
    if target is apply_layer:
        return "a linear layer"
    return str(node.args[1]) if target is call_method else getattr(target, "__name__", type(target).__name__)


def _what_follows(call: Node, program: Program) -> str:
    users = [_name(x.target, x) for x in program.nodes if any(used is call for used in operands_of(x))]
    if not users:
        return "its result is returned"
    if users == ["dropout"]:
        return "dropout follows it, which only evaluation or a rate of 0 removes"
    return f"its result goes to {' and '.join(users)}"


def _why_untouched(module: nn.Module) -> str | None:
    if isinstance(module, nn.MultiheadAttention):
        return "it multiplies by its weights itself, those of out_proj included"
    if is_transposed(module) is None:
        return "its forward is not that of a plain linear layer" if isinstance(module, nn.Linear) else None
    if is_patched(module, "forward"):
        return "its forward had been replaced"
    if is_parametrised(module):
        return "its weight is computed by a parametrisation"
    if not hasattr(module, SETTINGS):
        return "accelerate has not been called on it"
    weight = module.weight
    if weight.dtype not in FLOAT_TYPES:
        return f"its weight is {weight.dtype}"
    if type(weight) not in PLAIN_TYPES:
        return (
            f"its weight is a {type(weight).__name__}, for as long as it is not gathered into a plain tensor"
        )
    return None


def _merged(entries: list[str]) -> list[str]:
    """Entries that differ only in the indices of their first name, as one."""
    groups: dict[str, list[str]] = {}
    for entry in entries:
        name, _, text = entry.partition(": ")
        pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
        groups.setdefault(f"{pattern}: {text}", []).append(entry)
    return [f"  {same[0]}" if len(same) == 1 else f"  {key} (x{len(same)})" for key, same in groups.items()]
