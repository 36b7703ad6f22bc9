"""Problems with no product and no reduction: copies, casts and unfused epilogues."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from ...._core.problem import Problem
from ...._runtime.ir import Module
from ...._runtime.pool import Work
from .. import grid, kernel
from ..isa import Isa
from ..kernel import CpuStep, Frame
from . import epilogue
from .epilogue import EpilogueSpec, EpilogueWriter


class MapSpec(NamedTuple):
    isa: Isa
    epilogue: EpilogueSpec

    def write(self) -> Module:
        module = Module()
        f, parameters, _, task = kernel.begin(module)
        blocks = grid.blocks(f, parameters, task)
        code = EpilogueWriter(f, self.epilogue, parameters)
        for block in blocks:
            code.apply(block, lambda row, column: ())
        return module


def cycles(isa: Isa, problem: Problem) -> float:
    arithmetic = prod(problem.shape) * EpilogueSpec.of(isa, problem).cycles
    return arithmetic + problem.traffic / kernel.MEMORY_BYTES_PER_CYCLE


def step(isa: Isa, problem: Problem) -> CpuStep:
    problem = kernel.batched(problem)
    first = problem.outputs[0].view
    if problem.m > 1 and (problem.n == 1 or abs(first.strides[-2]) < abs(first.strides[-1])):
        problem = problem.transposed()
    spec, frame, total = EpilogueSpec.of(isa, problem), Frame(problem), cycles(isa, problem)
    # A transposing copy goes in blocks, whose cache lines stay put until every element is used.
    crosses = any(0 < abs(view.strides[-2]) < abs(view.strides[-1]) for view in problem.elementwise_views)
    limits = (256, 64) if crosses else (problem.m, 1 << 16)

    def divide(threads: int) -> Work:
        costs = grid.Costs(total / prod(problem.shape), row=10)
        cut = grid.divide(problem.shape, threads, limits, (1, 64), costs)
        return Work(cut.tasks, [*cut.words, *epilogue.words(problem, frame)])

    return CpuStep(f"cpu: elementwise kernel ({isa.name})", MapSpec(isa, spec), frame, divide, total)
