"""The plain maps that the rewrites are made of: copies and fills."""

from __future__ import annotations

from ..._core import dtypes
from ..._core.graph import Graph, Node, constant, passthrough
from ..._core.problem import Device, Output, Problem
from ..._core.view import View

_RAW = {dtype.bits: dtype for dtype in (dtypes.UINT8, dtypes.UINT16, dtypes.UINT32, dtypes.UINT64)}


def map_of(device: Device, graph: Graph, operands: list[View], targets: list[View]) -> Problem:
    return Problem(device, targets[0].shape, None, graph, tuple(operands), tuple(map(Output, targets)))


def copy(device: Device, source: View, target: View) -> Problem:
    """The map that converts one view into another of the same shape."""
    sources, targets = source.components, target.components
    working = target.dtype.real
    if source.dtype is target.dtype:
        # As bits, so that nothing is converted: a store to float8 would saturate an infinity.
        working = _RAW[working.bits]
        sources, targets = ([view._replace(dtype=working) for view in views] for views in (sources, targets))
    elif working.kind == "float" and working.bits < 32:
        working = dtypes.FLOAT32
    graph = passthrough("operand", [working] * len(sources))
    if len(targets) > len(sources):
        graph = Graph((*graph.nodes, constant(0, working)), (0, 1))
    return map_of(device, graph, sources, targets)


def fill(device: Device, view: View, value: Node) -> Problem:
    """The map that fills a view with a constant. Broadcast axes are written once."""
    target = view.with_axes([(size if stride else 1, stride) for size, stride in view.axes])
    return map_of(device, Graph((value,), (0,)), [], [target])


def zero_fill(device: Device, view: View) -> Problem:
    """The map that fills a view with zeros, which have the same bits in every type."""
    raw = _RAW[view.dtype.bits]
    return fill(device, view._replace(dtype=raw), constant(0, raw))
