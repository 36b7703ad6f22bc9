"""Where the sums wait between the library's product and our epilogue, in as little workspace as may be."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from ..._core.graph import Node
from ..._core.problem import Problem
from ..._core.protocols import Schedule
from ..._core.sizes import ceil_div, round_up
from ..._core.view import View
from .affine import Affine
from .matrices import is_row_major
from .route import Route, is_aligned, uses_tensor_cores

MOST_SUMS_BYTES = 31 << 20  # with the library's own workspace, within 64 MiB
_BAND_MULTIPLES = (256, 16)  # of rows: whole tiles, or at least what the 8-bit kernels need
_REASON = "cuBLASLt cannot apply this epilogue, or store to this output"


class Band(NamedTuple):
    """A share of the problem: its factors, where each part's product goes, and the map that follows."""

    a: View
    b: tuple[View, ...]
    targets: list[Affine]
    rest: Problem | None


def bands(problem: Problem, route: Route, schedule: Schedule) -> list[Band]:
    product = problem.product
    assert product is not None
    if holder := _output_that_holds_sums(problem, route):
        return [Band(product.a, product.b, [Affine(holder)], _reading_sums_from(problem, holder))]
    axis = problem.shape.index(max(problem.shape[:-1]))
    size, height = problem.shape[axis], _band_height(problem, axis)
    bare, whole_rest = schedule.unfuse(_band(problem, axis, 0, height), _REASON)
    found = []
    for start in range(0, size, height):
        count = min(height, size - start)
        band = _band(problem, axis, start, count)
        assert band.product is not None
        sums = tuple(output.view.sliced(axis, 0, count) for output in bare.outputs)
        rest = band._replace(product=None, graph=whole_rest.graph, operands=sums + band.operands)
        firsts = sums[:: product.accumulators // len(product.b)]
        targets = [Affine(view._replace(dtype=product.accumulator)) for view in firsts]
        found.append(Band(band.product.a, band.product.b, targets, rest))
    return found


def _band_height(problem: Problem, axis: int) -> int:
    assert problem.product is not None
    size = problem.shape[axis]
    sums_bytes = prod(problem.shape) * len(problem.product.b) * problem.product.accumulator.size
    if sums_bytes <= MOST_SUMS_BYTES or problem.reduces:
        return size
    most = max(size * MOST_SUMS_BYTES // sums_bytes, 1)
    multiples = (1,) if axis < len(problem.batch) else _BAND_MULTIPLES
    multiple = next((each for each in multiples if each <= most), multiples[-1])
    count = ceil_div(size, max(most - most % multiple, multiple))
    return min(round_up(ceil_div(size, count), multiple), size)


def _band(problem: Problem, axis: int, start: int, count: int) -> Problem:
    product = problem.product
    assert product is not None

    def sliced(view: View) -> View:
        return view.sliced(axis, start, count)

    b = tuple(map(sliced, product.b)) if axis < len(problem.batch) else product.b
    return problem.with_views(sliced)._replace(product=product._replace(a=sliced(product.a), b=b))


def _output_that_holds_sums(problem: Problem, route: Route) -> View | None:
    """An output in which the epilogue can run in place."""
    product = problem.product
    assert product is not None
    for view, reduce in problem.outputs:
        fits = not reduce and product.accumulators == 1 and view.dtype is product.accumulator
        may_be_an_operand = any(operand.strides == view.strides for operand in problem.operands)
        is_fast = is_aligned(view) or not uses_tensor_cores(problem, route)
        if fits and is_row_major(view) and is_fast and not may_be_an_operand:
            return view
    return None


def _reading_sums_from(problem: Problem, holder: View) -> Problem:
    def read_back(leaf: Node) -> Node:
        return leaf._replace(op="operand", value=len(problem.operands)) if leaf.op == "acc" else leaf

    graph = problem.graph.rewritten(read_back)
    return problem._replace(product=None, graph=graph, operands=(*problem.operands, holder))
