"""Splits a long K into stretches, so that a small output has work for many threads.

The stretches depend on the shape alone, and their sums are added in order, so bits do not depend on threads.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from ...._core.dtypes import DType
from ...._core.graph import passthrough
from ...._core.problem import Output, Problem
from ...._core.protocols import Schedule, Step
from ...._core.sizes import round_up
from ...._core.view import View
from ...._runtime.ir import Module, Variable
from ...._runtime.pool import Work
from .. import grid, kernel
from ..codegen.convert import storage
from ..codegen.runs import Access
from ..elementwise import epilogue
from ..elementwise.epilogue import EpilogueSpec
from ..isa import Isa
from ..kernel import LINE, CpuStep, Frame

_MAX_ELEMENTS = 1 << 14  # of the output; a larger one divides among threads by itself
_MIN_STRETCH = 4096
_MIN_MULTIPLIES = 1 << 17  # in a stretch
_MAX_STRETCHES = 64
_RUN_BYTES = 4096  # of totals, for each call of the epilogue


def stretch_length(problem: Problem) -> int:
    """Along K; 0 where splitting does not apply."""
    product, elements = problem.product, prod(problem.shape)
    assert product
    if problem.invariant or product.panels or product.accumulator.kind == "bool" or elements > _MAX_ELEMENTS:
        return 0
    if prod(problem.batch) >= _MAX_STRETCHES // 4:
        return 0
    length = round_up(max(_MIN_STRETCH, _MIN_MULTIPLIES // elements, product.k // _MAX_STRETCHES), 256)
    return length if product.k >= max(4 * length, 32 * max(problem.m, problem.n)) else 0


def build(isa: Isa, problem: Problem, schedule: Schedule, step_for: Callable[[Problem], Step]) -> None:
    """`step_for` gives the kernel of a product that is not split further."""
    product, length = problem.product, stretch_length(problem)
    assert product
    whole, rest = divmod(product.k, length)
    partials = schedule.scratch(product.accumulator, (len(product.b), whole + bool(rest), *problem.shape))
    parts = [partials.sliced(0, part, 1).with_axes(partials.axes[1:]) for part in range(len(product.b))]
    views = [part.component(index) for part in parts for index in range(product.accumulators // len(parts))]
    bare = problem._replace(graph=passthrough("acc", [view.dtype for view in views]), operands=())

    def cut(view: View, axis: int, first: int, count: int, size: int) -> View:
        one = view.sliced(axis, first * length, size)
        return one.with_axes([(count, length * view.strides[axis]), *one.axes])

    for first, count, size in [(0, whole, length), (whole, 1, rest)][: 1 + bool(rest)]:
        a = cut(product.a, -1, first, count, size)
        b = tuple(cut(part, -2, first, count, size) for part in product.b)
        outputs = tuple(Output(view.sliced(0, first, count)) for view in views)
        batch = bare._replace(shape=(count, *problem.shape), outputs=outputs)
        schedule.emit(step_for(batch._replace(product=product._replace(a=a, b=b))))
    schedule.emit(_total_step(isa, kernel.batched(problem), partials))


class _TotalSpec(NamedTuple):
    """Adds the stretches' sums, a run of a row at a time, and hands the totals to the epilogue."""

    isa: Isa
    accumulator: DType
    parts: int

    def write(self) -> Module:
        module, size = Module(), self.accumulator.size
        f, parameters, workspace, task = kernel.begin(module)
        blocks = grid.blocks(f, parameters, task)
        (stretches,), partials = parameters.words(1), parameters.view(5)
        access, width = Access(self.accumulator, "contiguous"), self.isa.vector_bytes // size
        for block in blocks:
            for part in f.range(self.parts):
                for column in f.range(0, block.columns, width):
                    total = Variable(f.constant(storage(self.accumulator, width), 0))
                    for stretch in f.range(stretches):
                        address = partials.at(part, stretch, block.item, block.row, block.column + column)
                        total.value += access.load(self.isa, address, size, width, block.columns - column)
                    (workspace + part * _RUN_BYTES + column * size).store(total.value)
            epilogue.call(parameters, block, workspace, 0, f.index(_RUN_BYTES))
        return module


def _total_step(isa: Isa, problem: Problem, partials: View) -> CpuStep:
    (parts, stretches), size = partials.shape[:2], partials.dtype.size
    items = prod(problem.batch), problem.m * problem.n * size
    partials = partials.with_axes([*partials.axes[:2], items, *partials.axes[-2:]])
    frame = Frame(problem, partials)
    costs = grid.Costs(
        parts * stretches * size / kernel.MEMORY_BYTES_PER_CYCLE + EpilogueSpec.of(isa, problem).cycles
    )

    def divide(threads: int) -> Work:
        cut = grid.divide(problem.shape, threads, (1, _RUN_BYTES // size), (1, LINE), costs)
        words = [*cut.words, stretches, *frame.words([partials]), *epilogue.call_words(isa, problem, frame)]
        return Work(cut.tasks, words, parts * _RUN_BYTES + epilogue.SUMS_PADDING)

    spec, cycles = _TotalSpec(isa, partials.dtype, parts), costs.element * prod(problem.shape)
    return CpuStep(f"cpu: sum of {stretches} stretches of K ({isa.name})", spec, frame, divide, cycles)
