"""Products of floats by scaled int8 panels. A prologue rounds each row of `a` for the integer units.

A row becomes `levels * step + middle`. Activations are lopsided, so centring them gains a bit.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from ..._core.dtypes import FLOAT32, INT8, INT32
from ..._core.graph import Graph, GraphBuilder, Node
from ..._core.panels import LEAST_STEP, MOST_LEVEL
from ..._core.problem import Factor, Problem, Product, product_of
from ..._core.protocols import Scratch
from ..._core.view import View
from ..._runtime.ir import F32, I32, Module, Value, Variable
from ..._runtime.pool import CallersRows, Work
from . import grid, kernel
from .codegen.convert import decode, encode
from .codegen.runs import Access
from .codegen.shuffles import fold
from .isa import Isa
from .kernel import LINE, CpuStep, Frame, unravel

_CYCLES_A_VECTOR = 8


class Rounded(NamedTuple):
    problem: Problem  # of integers, with the scales in its epilogue
    a: View
    levels: View
    of_rows: View  # each row's step and middle


def in_integers(problem: Problem, scratch: Scratch) -> Rounded:
    product, panels = product_of(problem), problem.panels
    assert panels and panels.scaled
    a, b = product.a, product.b[0]._replace(dtype=INT8)
    levels, of_rows = scratch(INT8, a.shape, LINE), scratch(FLOAT32, (*a.shape[:-1], 2), 1)
    of_columns = View(
        b.slot, FLOAT32, (2, problem.n), (4 * problem.n, 4), prod(panels.stored_shape(b.shape[-2:]))
    )
    sides = [of_rows.sliced(-1, index, 1) for index in (0, 1)]
    sides += [of_columns.sliced(0, index, 1) for index in (0, 1)]
    integers = problem._replace(
        product=Product((Factor(levels), Factor(b, panels._replace(scaled=False))), INT32),
        graph=_scaled_up(problem.graph, len(problem.operands)),
        operands=(*problem.operands, *(side.broadcast(problem.shape) for side in sides)),
    )
    return Rounded(integers, a, levels, of_rows)


def _scaled_up(graph: Graph, first_operand: int) -> Graph:
    """The graph with each sum replaced by `(sum * step + middle * column's sum) * scale`."""
    builder, moved = GraphBuilder(), list[int]()
    for node in graph.nodes:
        if node.op != "acc":
            moved.append(builder.add(node._replace(inputs=tuple(moved[source] for source in node.inputs))))
            continue
        step, middle, scale, column_sum = (
            builder.add(Node("operand", node.dtype, value=first_operand + index)) for index in range(4)
        )
        terms = builder.apply("mul", builder.add(node), step), builder.apply("mul", middle, column_sum)
        moved.append(builder.apply("mul", builder.apply("add", *terms), scale))
    return builder.finish([moved[result] for result in graph.results])


class _RoundingSpec(NamedTuple):
    isa: Isa
    a: Access
    batch_rank: int

    def write(self) -> Module:
        module, isa, lanes = Module(), self.isa, self.isa.vector_bytes // 2
        f, parameters, _, task = kernel.begin(module)
        blocks = grid.blocks(f, parameters, task)
        *batch, k = parameters.words(self.batch_rank + 1)
        a, levels, of_rows = (parameters.view(self.batch_rank + 2) for _ in range(3))
        step_along, whole = self.a.step(a.strides[-1]), k - k % lanes
        for block in blocks:
            for row in f.range(block.row, block.row + block.rows):
                index = *unravel(block.item, batch), row

                def read(start: Value, count: Value | None = None, index: Sequence[Value] = index) -> Value:
                    stored = self.a.load(isa, a.at(*index) + start * step_along, step_along, lanes, count)
                    return decode(stored, self.a.dtype, isa).to(F32)

                first = read(f.index(0), f.index(1)).lane(0).spread(lanes)
                high, low, poison = Variable(first), Variable(first), Variable(first.like(0))
                for start, count in _runs(k, whole, lanes):
                    x = read(start, count)
                    if count is not None:
                        x = (f.vector(I32, range(lanes)) < count.to(I32)).where(x, first)
                    high.value, low.value = high.value.at_least(x), low.value.at_most(x)
                    poison.value += x * 0  # NaN once any element is not finite
                top, bottom = fold(high.value, Value.at_least), fold(low.value, Value.at_most)
                middle = top - (top - bottom) * 0.5 + fold(poison.value, Value.__add__)
                step = ((top - middle) / MOST_LEVEL).at_least(LEAST_STEP)
                of_rows.at(*index).store(step)
                (of_rows.at(*index) + 4).store(middle)
                middle, per_step = middle.lane(0), (1 / step).lane(0)
                for start, count in _runs(k, whole, lanes):  # rows of levels are padded to whole vectors
                    (levels.at(*index) + start).store(
                        encode((read(start, count) - middle) * per_step, INT8, isa)
                    )
        return module


def _runs(k: Value, whole: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """A loop over the whole vectors of a row, and then its partial one."""
    for start in k.function.range(0, whole, lanes):
        yield start, None
    with k.function.when(whole < k):
        yield whole, k - whole


def cycles(isa: Isa, a: View) -> float:
    return prod(a.shape) * _CYCLES_A_VECTOR * 4 / isa.vector_bytes


def step(isa: Isa, rounded: Rounded) -> CpuStep:
    views = [view.broadcast((1, *view.shape)) for view in rounded[1:]]
    *batch, m, k = views[0].shape
    frame, total = Frame(rounded.problem, *views), cycles(isa, rounded.a)

    def divide(threads: int) -> Work:
        cut = grid.divide(
            (*batch, m, 1), threads, (m, 1), (1, 1), grid.Costs(total * k / prod(views[0].shape))
        )
        return Work(cut.tasks, [*cut.words, *batch, k, *frame.words(views)])

    spec = _RoundingSpec(isa, Access.of(rounded.a), len(batch))
    return CpuStep(
        f"cpu: rounding of rows to int8 ({isa.name})", spec, frame, divide, total, CallersRows(1, 1)
    )
