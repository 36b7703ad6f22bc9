"""Picks a port of ports.cuh for each operand and output, and lays out the shared memory that they use."""

from __future__ import annotations

from typing import NamedTuple

from ...._core.dtypes import FLOAT32, DType
from ...._core.problem import Output, Problem
from ...._core.reducers import LOGSUMEXP, Reducer
from ...._core.sizes import ceil_div, round_up
from .. import tma

PATCH_ROWS = 16
_SWIZZLE_SPAN = 1024  # a buffer must start where the widest swizzle pattern does
_MOST_KEPT = 32  # by a topk, whose lists take shared memory
_MAX_LOADED_SIZE = 8  # bytes an element, over all operands that TMA fetches; the rest are gathered


class Port(NamedTuple):
    kind: str  # the template's name
    stored: DType
    value: DType
    reducer: Reducer | None = None  # which the template takes in place of the stored type

    @property
    def instructions(self) -> float:
        """Roughly how many instructions it takes for one element."""
        costs = {"PerRow": 0, "PerColumn": 0.5, "TmaLoad": 2, "Gather": 8, "TmaStore": 0.5 * self.stored.size}
        costs |= {"BestOfRow": 5, "LogSumExp": 9}
        return costs.get(self.kind, 11 if self.is_staged else 4)

    @property
    def has_map(self) -> bool:
        return self.kind in ("TmaLoad", "TmaStore")

    @property
    def is_staged(self) -> bool:
        return self.kind in ("TmaStore", "ScatterRows", "ScatterColumns")

    @property
    def reduces_columns(self) -> bool:
        return self.kind == "DownColumns"

    @property
    def reduces_rows(self) -> bool:
        return self.kind in ("AlongRows", "LogSumExp", "BestOfRow", "TopOfRow")

    @property
    def candidates(self) -> int:
        """How many candidates a ranking keeps in each slot, each as a value and a column."""
        return self.reducer.k if self.reducer else 0


class Staging(NamedTuple):
    """The epilogue's shared memory, in bytes."""

    patch_n: int
    offsets: tuple[int, ...]  # of each port, within the buffer that it uses
    load_bytes: int  # one of a warp's two buffers for operands
    loaded_bytes: int  # what TMA puts in it
    store_bytes: int  # one of a warp's buffers for outputs
    group_bytes: int


def choose_ports(problem: Problem) -> tuple[Port, ...]:
    """A port for each operand, and then one for each output."""
    graph = problem.graph
    ports, loaded_size = [], 0
    for index, view in enumerate(problem.operands):
        read_as = {node.dtype for node in graph.nodes if node.op == "operand" and node.value == index}
        if view.strides[-1] == 0:
            kind = "PerRow"
        elif view.strides[-2] == 0:
            kind = "PerColumn"
        elif tma.can_address(view) and loaded_size + view.dtype.size <= _MAX_LOADED_SIZE:
            kind, loaded_size = "TmaLoad", loaded_size + view.dtype.size
        else:
            kind = "Gather"
        ports.append(Port(kind, view.dtype, read_as.pop() if len(read_as) == 1 else view.dtype))
    for output, value in zip(problem.outputs, problem.result_types, strict=True):
        port = Port(_output_kind(output, value), value if output.reducer else output.view.dtype, value)
        reduces = port.reduces_rows or port.reduces_columns
        ports.append(port._replace(reducer=output.reducer) if reduces else port)
    return tuple(ports)


def why_unfused(problem: Problem) -> str | None:
    for output, value in zip(problem.outputs, problem.result_types, strict=True):
        if (
            output.reducer
            and output.reducer.k
            and _output_kind(output, value) not in ("BestOfRow", "TopOfRow")
        ):
            return f"it ranks only values of 32 bits along a tile's rows, and keeps at most {_MOST_KEPT}"
    return None


def _output_kind(output: Output, value: DType) -> str:
    view, reducer = output
    if reducer:
        if len(view.shape) - 1 in output.reduced_axes:
            if 0 < reducer.k <= _MOST_KEPT and value.bits == 32:
                return "BestOfRow" if reducer.k == 1 else "TopOfRow"
            if reducer == LOGSUMEXP and value is FLOAT32:
                return "LogSumExp"
        for axis, direction in ((-1, "AlongRows"), (-2, "DownColumns")):
            if axis + len(view.shape) in output.reduced_axes:
                return direction
        return "ScatterRows"  # only batch axes are reduced, which the second pass does
    if tma.can_store(view):
        return "TmaStore"
    down, across = (abs(stride) for stride in view.strides[-2:])
    return "ScatterColumns" if down and not 0 < across < down else "ScatterRows"


def lay_out(ports: tuple[Port, ...], rows: int, width: int, max_patch_n: int) -> Staging:
    """Places the ports' buffers in shared memory, for a warpgroup with `rows` by `width` results."""
    widest = max((port.stored.size for port in ports if port.has_map or port.is_staged), default=2)
    patch_n = min(width & -width, 128 // widest, max_patch_n)
    offsets = []
    load_bytes = loaded_bytes = store_bytes = group_bytes = 0
    for port in ports:
        patch_bytes = PATCH_ROWS * patch_n * port.stored.size
        buffer_bytes = round_up(patch_bytes, _SWIZZLE_SPAN)
        if port.kind == "TmaLoad":
            offsets.append(load_bytes)
            load_bytes, loaded_bytes = load_bytes + buffer_bytes, loaded_bytes + patch_bytes
        elif port.is_staged:
            offsets.append(store_bytes)
            store_bytes += buffer_bytes
        else:
            offsets.append(group_bytes)
            vectors = 4 if port.reduces_columns else port.kind == "PerColumn"
            lists = rows * 4 * ceil_div(port.candidates, 4) * 8 * (port.kind == "TopOfRow")
            group_bytes += vectors * width * port.value.size + lists
    return Staging(patch_n, tuple(offsets), load_bytes, loaded_bytes, store_bytes, group_bytes)
