"""A copy that reorders any number of axes.

Its unit is a square that is transposed in registers, or one vector where the innermost axis stays. Units make
up a box, and while one box is copied the next is prefetched. The last unit or box along an axis overlaps the
one before, so all boxes have one shape, and one table has the offsets of their units.
"""

from __future__ import annotations

import itertools
from math import prod
from typing import NamedTuple

import numpy as np

from ...._core.permutations import SOURCE, TARGET, Permutation, box_of, permutation_of
from ...._core.problem import Problem
from ...._core.sizes import ceil_div
from ...._runtime.ir import I64, Module, Type, Value, Variable
from ...._runtime.pool import Work
from .. import kernel
from ..codegen.shuffles import transpose
from ..isa import Isa, l2_bytes
from ..kernel import L2_BYTES_PER_CYCLE, LINE, MEMORY_BYTES_PER_CYCLE, CpuStep, Frame, Parameters

_BOX_BYTES, _MOST_UNITS = 64 << 10, 1024
_TASK_BOXES = 4  # at least, or too few would be prefetched
_MOST_SIDE = 16  # a larger square has too few registers
_AXIS_BYTES = 5 * 8  # among the parameters, for each axis that boxes cut


class PermuteSpec(NamedTuple):
    isa: Isa
    word: int
    rows: int
    columns: int

    @property
    def cycles(self) -> float:
        """For one unit in the L1 cache."""
        return 1 + self.rows * (1 + 0.5 * (self.rows.bit_length() - 1))

    def write(self) -> Module:
        module = Module()
        f, parameters, _, task = kernel.begin(module)
        source, target = parameters.view(1), parameters.view(1)
        boxes, task_boxes, units, cut_axes = parameters.words(4)
        table = parameters.position + cut_axes * _AXIS_BYTES
        lane = min(self.word, 8)
        row_type, first = Type("uint", 8 * lane, self.columns * self.word // lane), task * task_boxes
        last_byte = row_type.size - 1  # the line of a row's first is often that of another unit
        following = [Variable(offset) for offset in _corner(parameters, cut_axes, first)]
        for box in f.range(first, (first + task_boxes).at_most(boxes)):
            here, ahead = [offset.value for offset in following], _corner(parameters, cut_axes, box + 1)
            for variable, offset in zip(following, ahead, strict=True):
                variable.value = offset
            for entry in f.range(0, 16 * units, 16):
                read, written = ((table + entry + at).load(I64) for at in (0, 8))
                rows = []
                for row in range(self.rows):
                    address = source.at(f.index(row)) + read
                    (address + ahead[SOURCE] + last_byte).prefetch(2)
                    rows.append((address + here[SOURCE]).load(row_type))
                for row, values in enumerate(transpose(rows) if self.rows > 1 else rows):
                    address = target.at(f.index(row)) + written
                    (address + ahead[TARGET] + last_byte).prefetch(2)
                    (address + here[TARGET]).store(values)
        return module


def _corner(parameters: Parameters, cut_axes: Value, box: Value) -> list[Value]:
    """A box's offsets in the source and the target."""
    f, rest = box.function, Variable(box)
    offsets = [Variable(f.index(0)) for _ in (SOURCE, TARGET)]
    for axis in f.range(cut_axes):
        count, side, last, *strides = Parameters(
            parameters.position + axis * _AXIS_BYTES, parameters.frame
        ).words(5)
        start = (rest.value % count * side).at_most(last)
        rest.value //= count
        for offset, stride in zip(offsets, strides, strict=True):
            offset.value += start * stride
    return [offset.value for offset in offsets]


def suited(problem: Problem) -> Permutation | None:
    copy = permutation_of(problem)
    return copy if copy and copy.inner_first(SOURCE) != copy.inner_first(TARGET) else None


def cycles(isa: Isa, copy: Permutation) -> float:
    spec, unit = _unit(isa, copy)
    size = prod(copy.sizes) * copy.word
    rate = L2_BYTES_PER_CYCLE if size <= l2_bytes() else MEMORY_BYTES_PER_CYCLE
    return 200 + prod(map(ceil_div, copy.sizes, unit)) * spec.cycles + 2 * size / rate


def step(isa: Isa, problem: Problem, copy: Permutation) -> CpuStep:
    (spec, unit), frame = _unit(isa, copy), Frame(problem)
    orders = [copy.inner_first(side) for side in (SOURCE, TARGET)]
    # Long runs matter only to a side that is not in the cache.
    spans = [high - low for low, high in (copy.source.extent, copy.target.extent)]
    leading = orders[SOURCE if spans[SOURCE] > spans[TARGET] else TARGET]
    is_even = min(spans) > 4 * l2_bytes() or spec.columns * spec.word < LINE // 2
    capacity = min(_BOX_BYTES // (prod(unit) * copy.word), _MOST_UNITS)
    counts = box_of(list(map(ceil_div, copy.sizes, unit)), orders if is_even else [leading], capacity)
    sides = [min(count * own, size) for count, own, size in zip(counts, unit, copy.sizes, strict=True)]
    table = np.zeros((1, 2), np.int64)
    for axis in leading:
        starts = np.minimum(np.arange(counts[axis]) * unit[axis], sides[axis] - unit[axis])
        table = (np.outer(starts, copy.axes[axis].strides)[:, None] + table).reshape(-1, 2)
    row_strides = copy.axes[orders[TARGET][0]].strides[SOURCE], copy.axes[orders[SOURCE][0]].strides[TARGET]
    views = [x.with_axes([(2, stride)]) for x, stride in zip(copy[:2], row_strides, strict=True)]
    boxes = prod(map(ceil_div, copy.sizes, sides))
    cut_axes = [
        (ceil_div(size, sides[at]), sides[at], size - sides[at], *strides)
        for at in leading
        for size, strides in [copy.axes[at]]
        if sides[at] < size
    ]
    lists = [*itertools.chain(*cut_axes), *table.ravel().tolist()]

    def divide(threads: int) -> Work:
        each = min(max(boxes // (4 * threads), _TASK_BOXES), 64 * _TASK_BOXES)
        return Work(
            ceil_div(boxes, each), [*frame.words(views), boxes, each, len(table), len(cut_axes), *lists]
        )

    description = f"cpu: permuting copy ({isa.name}), {spec.rows} x {spec.columns} words at a time"
    return CpuStep(description, spec, frame, divide, cycles(isa, copy))


def _unit(isa: Isa, copy: Permutation) -> tuple[PermuteSpec, list[int]]:
    """The kernel, and its unit's size along each axis."""
    unit, lanes = [1] * len(copy.axes), max(isa.vector_bytes // copy.word, 1)
    across, last = copy.inner_first(SOURCE)[0], copy.axes[-1]
    if not copy.transposes:
        if last.strides == (copy.word, copy.word):
            unit[-1] = min(lanes, 1 << last.size.bit_length() - 1)
        return PermuteSpec(isa, copy.word, 1, unit[-1]), unit
    sizes = copy.axes[across].size, last.size
    squares = (
        PermuteSpec(isa, copy.word, 1 << bit, 1 << bit)
        for bit in range(min(lanes, _MOST_SIDE, *sizes).bit_length())
    )
    spec = min(squares, key=lambda x: x.cycles * prod(ceil_div(size, x.rows) for size in sizes))
    unit[across] = unit[-1] = spec.rows
    return spec, unit
