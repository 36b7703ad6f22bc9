"""A recorded method with its chains fused, ready to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from torch import Size, Tensor, nn

from .._layers.routes import DECLINED, route_for
from .._linear import NO_OPTIONS, SETTINGS, is_parametrised, run_route, settings_of, weight_and_bias
from .fusion import Chain, find_chains
from .nodes import Proxy, Unrecordable, nodes_in, operands_of
from .recognition import is_transposed
from .recorder import Recording

Values = dict[int, Any]  # by the id of their nodes
Step = Callable[[Values], Any]
_IS_OF_USE, _DECLINED_ROWS = 0, 1  # among the values, where no node has these ids


def _is_ours(recording: Recording, module: nn.Module) -> bool:
    recording.guards.read(vars(module), SETTINGS)
    recording.guards.read(recording.guards.read(vars(module), "_modules"), "parametrizations")
    return bool(settings_of(module)) and not is_parametrised(module) and is_transposed(module) is not None


class FusedRecording:
    """A recorded method that can run. If recording failed, `refusal` says why and it has no chains."""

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
        self.still_holds = recording.guards.checker()
        sources = [chain[0].call.args[1] for chain in self.chains]
        self.follows_first_input = len(self.inputs) <= 1 or all(x is self.inputs[0] for x in sources)
        self._input_ids = [id(node) for node in self.inputs]
        self._steps, self._result = self._schedule(), _reader(self.returned)

    def run(self, args: Sequence[Tensor]) -> tuple[Any, set[Size] | None]:
        """The method's result and, if the rule declined every chain, the leading axes of their inputs."""
        values: Values = dict(zip(self._input_ids, args))  # noqa: B905 (the caller has counted them)
        for result, step, dead in self._steps:
            values[result] = step(values)
            for key in dead:
                del values[key]
        return self._result(values), None if _IS_OF_USE in values else values[_DECLINED_ROWS]

    def _schedule(self) -> list[tuple[int, Step, list[int]]]:
        """The steps in order, each between its result and the values that nothing reads after it."""
        ends = {id(chain[-1].end): chain for chain in self.chains}
        fused = {id(node) for chain in self.chains for layer in chain for node in (layer.call, *layer.tail)}
        live = {id(node) for node in nodes_in(self.returned)}
        steps = []
        for node in reversed(self.nodes):
            if chain := ends.get(id(node)):
                read = [chain[0].call.args[1], *(layer.other for layer in chain if layer.other is not None)]
            elif id(node) in fused:
                continue
            else:
                read = operands_of(node)
            dead = list({id(x) for x in read} - live)
            live.update(dead)
            steps.append((id(node), _chain_step(chain) if chain else _call_step(node), dead))
        return steps[::-1]


def _reader(value: Any) -> Step:
    """Gives the value with the nodes in it replaced."""
    if type(value) is Proxy:
        return itemgetter(id(value))
    if type(value) is list or (type(value) is tuple and any(type(x) in (Proxy, tuple, list) for x in value)):
        kind, items = type(value), [_reader(item) for item in value]
        return lambda values: kind([item(values) for item in items])
    return lambda values: value


def _call_step(node: Proxy) -> Step:
    target, args = node.target, _reader(node.args)
    keywords = {name: _reader(x) for name, x in node.keywords.items()}
    if not keywords:
        return lambda values: target(*args(values))
    return lambda values: target(*args(values), **{name: read(values) for name, read in keywords.items()})


def _chain_step(chain: Chain) -> Step:
    """The step that runs a chain. It reads the tensors on each call, since the guards cover only settings."""
    modules, links = [layer.module for layer in chain], tuple(layer.link for layer in chain)
    has_options = any(settings_of(module) != NO_OPTIONS for module in modules)
    source = id(chain[0].call.args[1])
    layers = [(layer.module, None if layer.other is None else id(layer.other)) for layer in chain]
    tails = [[(id(node), _call_step(node)) for node in layer.tail] for layer in chain]
    has_tails = tuple(map(bool, tails))

    def run(values: Values) -> Any:
        x = values[source]
        tensors: list[Any] = []
        for module, other in layers:
            tensors += weight_and_bias(module)
            tensors.append(other and values[other])
        route = route_for(x, links, tensors, has_options, has_tails)
        if route is DECLINED:
            values.setdefault(_DECLINED_ROWS, set()).add(x.shape[:-1])
        else:
            values[_IS_OF_USE] = True
        if route.links:
            x = run_route(x, route, modules, tensors, has_options)
        for index in range(route.fused, len(chain)):
            if index >= len(route.links):
                x = modules[index].forward(x)
            local = values | {id(chain[index].call): x}
            for result, step in tails[index]:
                x = local[result] = step(local)
        return x

    return run
