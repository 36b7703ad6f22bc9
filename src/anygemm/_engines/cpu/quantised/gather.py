"""Reorders the columns of a matrix, for quantised weights in activation order."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from ...._core.dtypes import DType
from ...._core.graph import passthrough
from ...._core.problem import Device, Output, Problem
from ...._core.view import View
from ...._runtime.ir import I32, I64, Module
from ...._runtime.pool import CallersRows, Work
from .. import grid, isa, kernel
from ..codegen.convert import storage
from ..kernel import CpuStep, Frame, unravel

_CYCLES_AN_ELEMENT = 1.5


class _GatherSpec(NamedTuple):
    isa: isa.Isa
    dtype: DType
    batch_rank: int

    def write(self) -> Module:
        module = Module()
        f, parameters, _, task = kernel.begin(module)
        blocks, batch = grid.blocks(f, parameters, task), parameters.words(self.batch_rank)
        source, indices, target = (parameters.view(self.batch_rank + 2) for _ in range(3))
        for block in blocks:
            for row in f.range(block.row, block.row + block.rows):
                index = *unravel(block.item, batch), row
                first, order, room = (view.at(*index) for view in (source, indices, target))
                for column in f.range(block.column, block.column + block.columns):
                    element = first + (order + column * 4).load(I32).to(I64) * source.strides[-1]
                    (room + column * self.dtype.size).store(element.load(storage(self.dtype)))
        return module


def step(device: Device, source: View, indices: View, target: View) -> CpuStep:
    """The three views have one shape, and the rows of the last two are contiguous."""
    views = [view.broadcast((1, *view.shape)) for view in (source, indices, target)]
    *batch, m, k = shape = views[0].shape
    copy = Problem(
        device, target.shape, None, passthrough("operand", [source.dtype]), (source,), (Output(target),)
    )
    frame = Frame(copy, indices)

    def divide(threads: int) -> Work:
        cut = grid.divide(shape, threads, (m, k), (1, k), grid.Costs(_CYCLES_AN_ELEMENT))
        return Work(cut.tasks, [*cut.words, *batch, *frame.words(views)])

    spec, cycles = _GatherSpec(isa.host(), source.dtype, len(batch)), prod(shape) * _CYCLES_AN_ELEMENT
    return CpuStep("cpu: gather of columns", spec, frame, divide, cycles, CallersRows(1, 1))
