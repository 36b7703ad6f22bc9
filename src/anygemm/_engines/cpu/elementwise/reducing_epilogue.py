"""The epilogue of a product whose rows are reduced. Product kernels call it as they do any other."""

from __future__ import annotations

from typing import NamedTuple

from ...._core.problem import Problem
from ...._runtime.ir import I32, Module
from .. import kernel
from ..isa import Isa
from ..kernel import Frame, unravel
from . import epilogue, row_states
from .epilogue import EpilogueSpec, EpilogueWriter
from .row_states import RecordLayout, Visit


class ReducingSpec(NamedTuple):
    epilogue: EpilogueSpec  # its graph gives the stored outputs, and then the values to reduce
    layouts: tuple[RecordLayout, ...]

    @property
    def isa(self) -> Isa:
        return self.epilogue.isa

    def write(self) -> Module:
        module, lanes, stored = Module(), self.epilogue.lanes, len(self.epilogue.outputs)
        f, parameters, block, load_sums = epilogue.begin(module, self.epilogue)
        n, length, count = parameters.words(3)
        records = [parameters.view(self.epilogue.rank) for _ in self.layouts]
        code = EpilogueWriter(f, self.epilogue, parameters)
        item, stretch, end = (
            unravel(block.item, code.batch),
            block.column // length,
            block.column + block.columns,
        )
        is_first, is_last = (
            block.column.equals(stretch * length),
            end.equals(((stretch + 1) * length).at_most(n)),
        )
        corners = [view.at(*item, block.row, block.column) for view in code.views]
        for row in f.range(block.rows):
            visits = []
            for layout, record in zip(self.layouts, records, strict=True):
                first, size = record.at(*item, block.row + row), layout.places * layout.dtype.size
                companion_size = layout.places * layout.companion.size if layout.companion else 0
                addresses = first + stretch * size, first + count * size + stretch * companion_size
                addresses[0].prefetch()  # another thread may have the line, for the next stretch
                visits.append(Visit(*addresses, block.column, block.columns, is_first, is_last))
            states = [row_states.start(f, layout, lanes) for layout in self.layouts]
            starts = code.moved_down(corners, row)
            for column, rest in code.runs(block.columns):
                elements = code.moved_across(starts, column)
                results = code.evaluate(elements, load_sums(row, column), lanes, rest)
                code.store(elements, results[:stored], rest)
                for state, values in zip(states, results[stored:], strict=True):
                    if rest is not None:
                        values = (f.vector(I32, range(lanes)) < rest.to(I32)).where(values, state.identity)
                    state.take(values, column)
            for state, visit in zip(states, visits, strict=True):
                state.update(visit)
        return module


def layouts(problem: Problem) -> dict[int, RecordLayout]:
    """By the position of each output that is reduced."""
    typed = enumerate(zip(problem.outputs, problem.result_types, strict=True))
    return {at: RecordLayout(reducer, dtype) for at, ((_, reducer), dtype) in typed if reducer}


def call_words(isa: Isa, problem: Problem, frame: Frame, length: int, count: int) -> list[int]:
    """For `count` stretches of `length` columns. The view of a reduced output has each row's records."""
    reduced = layouts(problem)
    stored = [at for at in range(len(problem.outputs)) if at not in reduced]
    ordered = problem.with_outputs([*stored, *reduced])
    storing = ordered._replace(outputs=ordered.outputs[: len(stored)])
    spec = ReducingSpec(EpilogueSpec.of(isa, storing), tuple(reduced.values()))
    records = frame.words([problem.outputs[at].view for at in reduced])
    return [kernel.address(spec), problem.n, length, count, *records, *epilogue.words(storing, frame)]
