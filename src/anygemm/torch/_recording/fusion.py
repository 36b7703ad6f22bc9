"""Finds, in a recorded method, the chains of linear layers and what each can take into its epilogue."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

from torch import nn

from ..._core.trace import IDENTITY, Trace, trace
from .._layers.chain import Link
from .._layers.stages import stage
from . import elementwise
from .nodes import (
    Proxy,
    apply_layer,
    is_a_half,
    is_halving,
    nodes_in,
    operands_of,
    read_attribute,
    substituted,
)
from .recognition import is_transposed


class Layer(NamedTuple):
    call: Proxy
    tail: list[Proxy]  # the elementwise calls after it, of which only the last is used elsewhere
    other: Proxy | None  # the one tensor that the tail reads beside the layer's result
    link: Link

    @property
    def module(self) -> nn.Module:
        return self.call.args[0].module

    @property
    def end(self) -> Proxy:
        return self.tail[-1] if self.tail else self.call


Chain = list[Layer]


def find_chains(nodes: list[Proxy], returned: Any) -> list[Chain]:
    """The chains that fuse something. Each can run at the place of its last call."""
    graph, chains = _Graph(nodes, returned), list[Chain]()
    for node in nodes:
        if node.target is apply_layer:
            layer = graph.longest_layer(node)
            chain = next((chain for chain in chains if graph.can_extend(chain, layer)), None)
            if chain:
                chain.append(layer)
            elif layer.tail:
                chains.append([layer])
    return chains


class _Graph:
    def __init__(self, nodes: list[Proxy], returned: Any) -> None:
        self.nodes = nodes
        self.place = {id(node): index for index, node in enumerate(nodes)}
        self.users: dict[int, list[int]] = defaultdict(list)  # by place; the end of the list for a result
        for index, used in enumerate([*map(operands_of, nodes), nodes_in(returned)]):
            for operand in used:
                self.users[id(operand)].append(index)
        self.taken: set[int] = set()

    def longest_layer(self, call: Proxy) -> Layer:
        transposed = bool(is_transposed(call.args[0].module))
        best = Layer(call, [], None, Link(stage(IDENTITY), transposed))
        members, other = {self.place[id(call)]: call}, None
        for index in range(self.place[id(call)] + 1, len(self.nodes)):
            node = self.nodes[index]
            if not self._is_pure(node):
                break
            outside = [x for x in operands_of(node) if self.place.get(id(x)) not in members]
            if len(outside) == len(operands_of(node)):
                continue
            # A parameter broadcasts.
            if outside and other is None and outside[0].target is not read_attribute:
                other = outside[0]
            reads_a_third = any(x is not other for x in outside)
            if reads_a_third or index in self.taken or not elementwise.is_elementwise(node):
                break
            members[index] = node
            *inner, _ = members.values()
            if all(user in members for x in inner for user in self.users[id(x)]):
                tail = [*inner[1:], node]
                if any(map(is_halving, tail)) and not self._joins_halves(call, tail, other):
                    continue
                if (recorded := _traced(call, tail, other)) is None:
                    break
                best = Layer(call, tail, other, Link(stage(recorded), transposed))
        self.taken.update(self.place[id(node)] for node in best.tail)
        return best

    def _joins_halves(self, call: Proxy, tail: list[Proxy], other: Proxy | None) -> bool:
        """Whether the tail ends in a function of both halves of the layer's result, and of nothing else."""
        halves = {node.args[1] for node in tail if is_a_half(node)}
        is_all_used = all(self.users[id(node)] for node in tail[:-1]) and not is_a_half(tail[-1])
        return halves == {0, 1} and is_all_used and other is None and len(self.users[id(call)]) == 1

    def can_extend(self, chain: Chain, layer: Layer) -> bool:
        last, index = chain[-1], self.place[id(layer.call)]
        return (
            not last.link.stage.is_linear
            and self.users[id(last.end)] == [index]
            and all(map(self._is_pure, self.nodes[self.place[id(last.end)] : index]))
        )

    def _is_pure(self, node: Proxy) -> bool:
        """Whether a product can be put off until after the call, as it changes nothing that others see."""
        if node.target is apply_layer or node.target is read_attribute:
            return True
        if not elementwise.is_elementwise(node):
            return False
        if not elementwise.changes_its_operand(node):
            return True
        changed = node.args[0] if node.args else None
        if not isinstance(changed, Proxy) or len(self.users[id(changed)]) != 1 or is_a_half(changed):
            return False
        return changed.target is apply_layer or (
            elementwise.is_elementwise(changed) and self._is_pure(changed)
        )


def _traced(call: Proxy, tail: list[Proxy], other: Proxy | None) -> Trace | None:
    def function(z: Any, *others: Any) -> Any:
        values = {id(call): z, id(other): others[0] if others else None}
        for node in tail:
            args = substituted(node.args, lambda x: values[id(x)])
            keywords = {name: substituted(x, lambda x: values[id(x)]) for name, x in node.keywords.items()}
            values[id(node)] = elementwise.replayed(node, args, keywords)
        return values[id(tail[-1])]

    try:
        return trace(function, other is not None)
    except (TypeError, KeyError):
        return None
