"""Lays out a route's steps: the copies, the library's calls, and the epilogue's own pass."""

from __future__ import annotations

from math import prod

from ..._core.dtypes import UINT8, DType
from ..._core.graph import Node
from ..._core.problem import Problem
from ..._core.protocols import Schedule
from ..._core.view import View
from .affine import Affine
from .matrices import is_row_major
from .route import Route, is_aligned, uses_tensor_cores, uses_tf32
from .step import MatmulStep

_LEAST_WORKSPACE, _MOST_WORKSPACE = 1 << 20, 32 << 20
_TILE_ELEMENTS = 128 * 128
_SHORTEST_STRETCH = 128  # of K, in a split sum
_UNFUSED = "cuBLASLt cannot apply this epilogue, or store to this output"


def build(problem: Problem, route: Route, rank: int, schedule: Schedule) -> None:
    if route.is_transposed:
        problem = problem.transposed()
    product = problem.product
    assert product is not None
    a = _factor(product.a, route.copies[0], route.types[0], -1, schedule)
    parts = [_factor(part, route.copies[1], route.types[1], -2, schedule) for part in product.b]
    targets, rest = ([route.fused], None) if route.fused else _unfused(problem, route, schedule)
    workspace = schedule.scratch(UINT8, (_workspace_bytes(problem),))
    tf32 = uses_tf32(problem, a.dtype)
    for b, target in zip(parts, targets, strict=True):
        schedule.emit(MatmulStep(problem.device, a, b, target, product.accumulator, tf32, workspace, rank))
    if rest:
        schedule.solve(rest)


def _factor(view: View, reason: str | None, dtype: DType, k_axis: int, schedule: Schedule) -> View:
    if reason is None:
        return view
    down, right = map(abs, view.strides[-2:])
    inner_axis = k_axis if dtype.size == 1 else -2 if 0 < down < right else -1
    return schedule.copy(view, reason, dtype, inner_axis)


def _unfused(problem: Problem, route: Route, schedule: Schedule) -> tuple[list[Affine], Problem]:
    """Where each part's sums go, and the map that finishes them."""
    product = problem.product
    assert product is not None
    if holder := _output_that_holds_sums(problem, route):

        def read_back(leaf: Node) -> Node:
            return leaf._replace(op="operand", value=len(problem.operands)) if leaf.op == "acc" else leaf

        graph = problem.graph.rewritten(read_back)
        return [Affine(holder)], problem._replace(
            product=None, graph=graph, operands=(*problem.operands, holder)
        )
    bare, rest = schedule.unfuse(problem, _UNFUSED)
    firsts = bare.outputs[:: product.accumulators // len(product.b)]
    return [Affine(output.view._replace(dtype=product.accumulator)) for output in firsts], rest


def _output_that_holds_sums(problem: Problem, route: Route) -> View | None:
    """An output in which the epilogue can run in place, to spare a workspace of its size."""
    product = problem.product
    assert product is not None
    for view, reduce in problem.outputs:
        fits = not reduce and product.accumulators == 1 and view.dtype is product.accumulator
        may_be_an_operand = any(operand.strides == view.strides for operand in problem.operands)
        is_fast = is_aligned(view) or not uses_tensor_cores(problem, route)
        if fits and is_row_major(view) and is_fast and not may_be_an_operand:
            return view
    return None


def _workspace_bytes(problem: Problem) -> int:
    """Room for split sums, where there are too few tiles to fill the device."""
    assert problem.product is not None
    elements = prod(problem.shape)
    wanted = 4 * problem.device.multiprocessors * _TILE_ELEMENTS // elements
    splits = min(wanted, problem.product.k // _SHORTEST_STRETCH)
    partials = splits * elements * problem.product.accumulator.size if splits > 1 else 0
    return min(_LEAST_WORKSPACE + partials, _MOST_WORKSPACE)
