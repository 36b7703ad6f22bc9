"""Maps with no reduction: copies, casts, transposes and unfused epilogues."""

from __future__ import annotations

from math import prod
from pathlib import Path

from ..._core.axes import Axis, axes_of, in_memory_order, merged, with_axes
from ..._core.problem import Problem
from ..._core.sizes import ceil_div
from ..._core.view import View
from ..._runtime.cuda import elementwise
from ..._runtime.cuda.launch import CudaStep
from ..._runtime.cuda.sizes import WARP, aligned_width, divisors, integers
from ..._runtime.kernel_names import name_for

THREADS = 128
VECTOR_DEPTH, SCALAR_DEPTH = 2, 4  # chunks that a thread has in flight
_SHORTEST_RAGGED_ROW = 4  # in chunks: a row's partial first and last chunks are stored element by element
_SMALLEST_TRANSPOSE = 8
_MOST_STAGED = 2  # tiles take up to 16 KiB of shared memory each
_VECTOR_SPAN = 8  # chunks along a side of a tile: one cache line


def step(problem: Problem) -> CudaStep:
    axes = merged(in_memory_order(axes_of(problem), port=len(problem.operands)))
    if (down := _transposed_axis(problem, axes)) is not None:
        axes.insert(-1, axes.pop(down))
        return _transposing(with_axes(problem, axes))
    return _direct(with_axes(problem, axes))


def _direct(problem: Problem) -> CudaStep:
    vector = elementwise.widest_vector(problem)
    outputs = [output.view for output in problem.outputs]
    is_aligned = all(aligned_width(view, -1) >= vector for view in outputs)
    is_long = problem.n >= _SHORTEST_RAGGED_ROW * vector
    follows_output = not is_aligned and is_long and len(outputs) == 1 and outputs[0].is_contiguous_along(-1)
    if not (is_aligned or follows_output):
        vector = 1
    access = elementwise.accesses(problem, vector)
    if follows_output:
        access = [elementwise.operand_access(view, vector, may_be_aligned=False) for view in problem.operands]
        access.append("ALIGNED")
    sizes = (*problem.shape[:-1], ceil_div(problem.n + (vector - 1) * follows_output, vector))
    depth = VECTOR_DEPTH if vector > 1 else SCALAR_DEPTH
    constants = {"THREADS": THREADS, "DEPTH": depth, "FOLLOWS_OUTPUT": follows_output}
    return CudaStep(
        f"pointwise map, {vector} elements an access",
        problem.device,
        elementwise.source(problem, Path(__file__).with_name("pointwise.cuh"), constants, vector, access),
        name_for(problem, "cuda", "pointwise", THREADS, vector),
        grid=ceil_div(prod(sizes), THREADS * depth),
        block=THREADS,
        shared_bytes=0,
        fields=[*elementwise.fields(problem), divisors(sizes), integers(prod(sizes), problem.n)],
    )


def _transposing(problem: Problem) -> CudaStep:
    crossing = [port for port, view in enumerate(problem.operands) if _crosses(view, *view.strides[-2:])]
    staged = sorted(crossing, key=lambda port: -problem.operands[port].stored_bytes)[:_MOST_STAGED]
    vector = elementwise.widest_vector(problem)
    is_aligned = all(aligned_width(output.view, -1) >= vector for output in problem.outputs)
    if not is_aligned or vector < 4:
        vector = 1
    access = elementwise.accesses(problem, vector)
    for port in staged:
        access[port] = elementwise.operand_access(problem.operands[port], vector, axis=-2)
    span = _VECTOR_SPAN if vector > 1 else WARP
    sizes = (*problem.batch, ceil_div(problem.m, span * vector), ceil_div(problem.n, span * vector))
    constants = {"THREADS": THREADS, "SPAN": span}
    return CudaStep(
        f"transposing map, {vector} elements an access",
        problem.device,
        elementwise.source(
            problem, Path(__file__).with_name("transpose.cuh"), constants, vector, access, staged
        ),
        name_for(problem, "cuda", "transpose", span * vector, span * vector),
        grid=prod(sizes),
        block=THREADS,
        shared_bytes=0,
        fields=[*elementwise.fields(problem), divisors(sizes), integers(problem.m, problem.n)],
    )


def _transposed_axis(problem: Problem, axes: list[Axis]) -> int | None:
    """The inner axis of the largest operand whose inner axis is not the last."""
    for port, view in sorted(enumerate(problem.operands), key=lambda item: -item[1].stored_bytes):
        for index, axis in enumerate(axes[:-1]):
            is_large = min(axis.size, axes[-1].size) >= _SMALLEST_TRANSPOSE
            if is_large and _crosses(view, axis.strides[port], axes[-1].strides[port]):
                return index
    return None


def _crosses(view: View, down: int, right: int) -> bool:
    # Twice the size, for the components of complex numbers.
    return 0 < abs(down) <= 2 * view.dtype.size < abs(right)
