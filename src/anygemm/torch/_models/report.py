"""Says what `accelerate` made of a model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from ... import ops
from ..._api.epilogue import trace_of
from .. import _flags
from .._experts.interface import is_taken
from .._fused_loss import method as fused_loss
from .._layers.stages import RESIDUAL
from .._linear import settings_of
from .._quantised.weight import quantised_weights
from .._recording.fused import FusedRecording
from .._recording.fusion import Layer
from .._recording.nodes import Proxy, apply_layer, call_method, is_a_half, operands_of
from .._recording.recorder import HOOKS
from .._recording.replacement import installed
from . import survey
from .methods import GLOBAL_HOOKS, MAX_FORMS, BlockMethod, candidate_methods

_NAMED = {trace_of(getattr(ops, name), 0): name for name in ("gelu", "gelu_tanh")} | {RESIDUAL: "residual"}
_SMALL_CALLS = (
    "Each call goes to PyTorch's own layers if its products are too small to repay anygemm's Python, "
    "or if they are not fused and would run on cuBLAS anyway."
)


def report(model: nn.Module) -> str:
    """Where each product of a model runs as the model is now, what is fused, and why the rest is not.

    Repeated blocks share a line.
    """
    survey.check_model(model)
    names = survey.names_in(model)
    untouched = {x.module: x.reason for x in survey.untouched(model) if not is_taken(x.module)}
    layers = {x: settings for x in names if (settings := settings_of(x)) and x not in untouched}
    if _flags.cpu_may_round_float32():
        why = "PyTorch may multiply its float32 as bfloat16, by set_float32_matmul_precision"
        rounded = [x for x in layers if x.weight.is_cpu and x.weight.itemsize == 4]
        untouched.update({x: why for x in rounded if not layers[x].has_options})

    fused, covered, reasons = list[str](), set[nn.Module](), dict[nn.Module, str]()
    for module, name, program in _programs(model):
        reasons.update(_why_not_fused(module, name, program, names))
        obstacle = _why_not_run(module, name)
        for chain in program.chains:
            members = [layer.module for layer in chain]
            if obstacle or not untouched.keys().isdisjoint(members):
                reasons.update(dict.fromkeys(members, obstacle or "a layer beside it is left to PyTorch"))
            elif covered.isdisjoint(members):
                covered.update(members)
                steps = " -> ".join(_described(layer, names, module) for layer in chain)
                fused.append(f"{names[module]}{f'.{name}()' * (name != 'forward')}: {steps}")

    alone = []
    for layer, settings in layers.items():
        if layer in covered or layer in untouched:
            continue
        has_hooks = any(vars(layer)[hooks] for hooks in HOOKS)
        why = "its hooks must see its result" if has_hooks else reasons.get(layer, "nothing follows it")
        if settings.has_options or _flags.was_timed(layer.weight.device):
            alone.append(f"{names[layer]}: {why}")
        else:
            untouched[layer] = f"it is not fused ({why}), and anygemm was never timed on its hardware"

    ours = [settings for layer, settings in layers.items() if layer not in untouched]
    counts = {
        "linear layers run on anygemm": len(ours),
        "fused with what follows": len(covered),
        "in int8": sum(x.weights == "int8" for x in ours),
        "invariant": sum(x.invariant for x in ours),
    }
    in_floats = survey.output_layers(model) if counts["in int8"] else ()
    sections = {
        "Fused": fused,
        "Loss": [f"{name}: {text}" for x, name in names.items() if (text := fused_loss.described(x))],
        "Fused with their bias only": alone,
        "Quantised": [
            f"{names[x]}: {name} in {weight.packed.format}"
            for x in names
            for name, weight in quantised_weights(x).items()
        ],
        "Experts": [
            f"{name}: two grouped products, in calls where those are the faster"
            for x, name in names.items()
            if is_taken(x) and not quantised_weights(x)
        ],
        "Kept in floats": [
            f"{names[x]}: rounding an output layer ruins some language models"
            for x, settings in layers.items()
            if x in in_floats and not settings.weights
        ],
        "Left to PyTorch": [f"{name}: {untouched[x]}" for x, name in names.items() if x in untouched],
    }
    lines = [", ".join(f"{n} {what}" for i, (what, n) in enumerate(counts.items()) if n or i < 2)]
    for title, entries in sections.items():
        lines += [f"{title}:", *survey.merged(entries)] if entries else []
    if any(not x.has_options for x in ours):
        lines.append(_SMALL_CALLS)
    return "\n".join(lines)


def _programs(model: nn.Module) -> Iterator[tuple[nn.Module, str, FusedRecording]]:
    for module in model.modules():
        for name in candidate_methods(module):
            yield module, name, FusedRecording(module, name)


def _why_not_run(module: nn.Module, name: str) -> str | None:
    """Why a method's recording is not used, if it is not."""
    method, where = installed(module, name), f"{type(module).__name__}.{name}"
    if not isinstance(method, BlockMethod):
        return f"{where} was patched or had nothing to fuse when accelerate was called; call that again"
    if method.has_given_up:
        return f"a setting of {where} has taken more than {MAX_FORMS} values; hold it in a tensor"
    return "a global hook must see every module's result" if any(GLOBAL_HOOKS) else None


def _why_not_fused(
    module: nn.Module, name: str, program: FusedRecording, names: dict[nn.Module, str]
) -> dict[nn.Module, str]:
    where, reasons = f"{type(module).__name__}.{name}", dict[nn.Module, str]()
    if program.refusal and name == "forward":
        reasons = dict.fromkeys(module.children(), f"{where} is left as it is, since {program.refusal}")
    elif program.blinded_by is not None:
        culprit = names.get(program.blinded_by, "a module")
        why = f"{where} fuses nothing after {culprit}, whose hooks or code could change the model"
        reasons = dict.fromkeys(module.children(), why)
    calls = (node for node in program.nodes if node.target is apply_layer)
    return reasons | {call.args[0].module: _what_follows(call, program) for call in calls}


def _described(layer: Layer, names: dict[nn.Module, str], owner: nn.Module) -> str:
    known = _NAMED.get(layer.link.stage.recorded)
    steps = [known] if known else [_name(x.target, x) for x in layer.tail if not is_a_half(x)]
    has_bias = layer.module.bias is not None
    return " + ".join([names[layer.module].removeprefix(f"{names[owner]}."), *["bias"] * has_bias, *steps])


def _name(target: Any, node: Proxy) -> str:
    if target is apply_layer:
        return "a linear layer"
    return str(node.args[1]) if target is call_method else getattr(target, "__name__", type(target).__name__)


def _what_follows(call: Proxy, program: FusedRecording) -> str:
    users = [_name(x.target, x) for x in program.nodes if any(used is call for used in operands_of(x))]
    if not users:
        return "its result is returned"
    if users == ["dropout"]:
        return "dropout follows it, which only evaluation or a rate of 0 removes"
    return f"its result goes to {' and '.join(users)}"
