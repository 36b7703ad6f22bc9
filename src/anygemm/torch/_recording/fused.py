"""A recorded method with its chains fused, ready to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.trace import IDENTITY
from .._layers.chain import Link
from .._layers.stages import stage
from .._linear import SETTINGS, computing_type, is_parametrised, run_layers, settings_of
from .fusion import Chain, Layer, find_chains
from .nodes import Proxy, Unrecordable, nodes_in, operands_of, substituted
from .recognition import is_transposed
from .recorder import Recording

Values = dict[int, Any]


def _is_ours(recording: Recording, module: nn.Module) -> bool:
    recording.guards.read(vars(module), SETTINGS)
    return bool(settings_of(module)) and not is_parametrised(module) and is_transposed(module) is not None


class FusedRecording:
    """`refusal` says why a method could not be recorded; it then has no chains."""

    def __init__(self, module: nn.Module, name: str, assume_eval: bool = False) -> None:
        recording = Recording(_is_ours, assume_eval)
        self.refusal: str | None = None
        try:
            self.inputs, self.returned = recording.record(module, name)
            self.nodes = recording.nodes
        except Unrecordable as error:
            self.inputs, self.returned, self.nodes, self.refusal = [], None, [], str(error)
        self.chains = find_chains(self.nodes, self.returned)
        self.blinded_by = recording.blinded_by
        self.still_holds = recording.guards.hold
        self._steps = self._schedule()

    def run(self, args: Sequence[Tensor]) -> Any:
        values = dict(zip(map(id, self.inputs), args, strict=True))
        for run, step, dead in self._steps:
            run(step, values)
            for key in dead:
                del values[key]
        return substituted(self.returned, lambda node: values[id(node)])

    def _schedule(self) -> list[tuple[Callable[[Any, Values], None], Any, list[int]]]:
        """The steps in order, each with the values that nothing reads after it."""
        ends = {id(chain[-1].end): chain for chain in self.chains}
        fused = {id(node) for chain in self.chains for layer in chain for node in (layer.call, *layer.tail)}
        live = {id(node) for node in nodes_in(self.returned)}
        steps: list[tuple[Callable[[Any, Values], None], Any, list[int]]] = []
        for node in reversed(self.nodes):
            if chain := ends.get(id(node)):
                read = [chain[0].call.args[1], *(layer.other for layer in chain if layer.other is not None)]
            elif id(node) in fused:
                continue
            else:
                read = operands_of(node)
            dead = list({id(x) for x in read} - live)
            live.update(dead)
            steps.append((_run_chain, chain, dead) if chain else (_run_call, node, dead))
        return steps[::-1]


def _run_call(node: Proxy, values: Values) -> None:
    def value(operand: Proxy) -> Any:
        return values[id(operand)]

    keywords = {name: substituted(x, value) for name, x in node.keywords.items()}
    values[id(node)] = node.target(*substituted(node.args, value), **keywords)


def _run_chain(chain: Chain, values: Values) -> None:
    """Fuses as far as the tensors allow: where one would broadcast or promote, PyTorch does that step."""
    x = values[id(chain[0].call.args[1])]
    dtype = computing_type(x, [layer.module for layer in chain])
    pending: list[tuple[nn.Module, Link, Tensor | None]] = []
    for layer in chain:
        other = None if layer.other is None else values[id(layer.other)]
        if dtype and (layer.other is None or _fits(other, x, layer, dtype)):
            pending.append((layer.module, layer.link, other))
            continue
        if dtype:
            x = run_layers(x, [*pending, (layer.module, layer.link._replace(stage=stage(IDENTITY)), None)])
        else:
            x = layer.module.forward(x)
        local = values | {id(layer.call): x}
        for node in layer.tail:
            _run_call(node, local)
        x, pending = local[id(layer.end)], []
        dtype = None
    values[id(chain[-1].end)] = run_layers(x, pending) if pending else x


def _fits(other: Any, x: Tensor, layer: Layer, dtype: torch.dtype) -> bool:
    width = layer.module.weight.shape[0 if layer.link.is_transposed else 1]
    return type(other) is Tensor and other.dtype is dtype and other.shape == (*x.shape[:-1], width)
