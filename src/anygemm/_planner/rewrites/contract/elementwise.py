"""Contractions that run as maps."""

from __future__ import annotations

from ...._core import dtypes
from ...._core.axes import Axis, in_memory_order
from ...._core.graph import GraphBuilder, Node
from ...._core.problem import Output, Problem, product_of
from ...._core.protocols import Scratch
from ...._core.reducers import SUM
from .contraction import ARRAYS, OUT, A, Arrangement, B, Contraction, copy_of, role_of, view_of

_MOST_GATHERED_BYTES = 64 << 10


def as_map(contraction: Contraction, scratch: Scratch) -> Arrangement | None:
    """The contraction as a map, if it is real and has no matrices: nothing is summed, or it is all dots."""
    problem, accumulator = contraction.problem, product_of(contraction.problem).accumulator
    terms, is_dots = contraction.size_of("k"), contraction.size_of("m") == contraction.size_of("n") == 1
    if accumulator.kind == "complex" or len(problem.outputs) > 1 or not problem.graph.is_identity:
        return None
    largest = max((A, B), key=lambda array: contraction.bytes_of(array))
    inner = contraction.inner_axis(largest)
    if terms > 1 and not (is_dots and inner and role_of(inner) != "k" and accumulator.kind != "bool"):
        return None
    builder = GraphBuilder()
    factors = [builder.add(Node("operand", accumulator, value=array)) for array in (A, B)]
    graph = builder.finish([builder.apply("and" if accumulator is dtypes.BOOL else "mul", *factors)])
    axes = [Axis(1, (0, 0, 0))] * 2 + in_memory_order(contraction.axes, largest if terms > 1 else OUT)
    *operands, result = (view_of(contraction.arrays[array], axes, array) for array in ARRAYS)
    before = []
    for array, view in enumerate(operands):
        is_gathered = view.strides[-1] and contraction.inner_axis(array) != axes[-1]
        if is_gathered and problem.device.kind == "cpu" and view.stored_bytes > _MOST_GATHERED_BYTES:
            room = scratch(view.dtype, view.stored_shape, 1)  # a GPU's maps transpose by themselves
            before.append(copy_of(problem, view, room))
            operands[array] = room.broadcast(view.shape)
    output = Output(result, SUM if terms > 1 else None)
    whole = Problem(problem.device, result.shape, None, graph, tuple(operands), (output,))
    return Arrangement(before, whole, [])
