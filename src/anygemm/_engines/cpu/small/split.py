"""Splits a long K into stretches, so that a small output has work for many threads.

The stretches depend on the shape alone, and their sums are added in order, so bits do not depend on threads.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import NamedTuple

from ...._core.dtypes import DType
from ...._core.problem import Problem, product_of
from ...._core.protocols import SplitK
from ...._core.sizes import ceil_div, round_up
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


def offered(isa: Isa, problem: Problem) -> SplitK | None:
    product, elements = product_of(problem), prod(problem.shape)
    if problem.invariant or problem.encoding or product.accumulator.kind == "bool":
        return None
    if elements > _MAX_ELEMENTS or prod(problem.batch) >= _MAX_STRETCHES // 4:
        return None
    length = round_up(max(_MIN_STRETCH, _MIN_MULTIPLIES // elements, product.k // _MAX_STRETCHES), 256)
    if product.k < max(4 * length, 32 * max(problem.m, problem.n)):
        return None
    return SplitK(ceil_div(product.k, length), partial(_total_step, isa), length)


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


def _total_step(isa: Isa, problem: Problem, sums: Sequence[View]) -> CpuStep:
    """The parts' sums were allocated one after another, so they lie evenly spaced."""
    problem, spacing = kernel.batched(problem), sums[1].offset - sums[0].offset if sums[1:] else 0
    partials = sums[0].with_axes([(len(sums), spacing), *sums[0].axes])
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
