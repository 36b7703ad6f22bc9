"""Problems with no product: one pass for each set of reduced axes."""

from __future__ import annotations

from ..._core.graph import Node
from ..._core.problem import Output, Problem
from ..._core.protocols import Schedule
from . import permute, pointwise, reduce


def build(problem: Problem, schedule: Schedule) -> None:
    passes: dict[tuple[int, ...], list[int]] = {}
    for position, output in enumerate(problem.outputs):
        passes.setdefault(output.reduced_axes, []).append(position)
    # Plain outputs may overwrite operands, so they are stored by the last pass.
    plain = passes.pop((), [])
    *earlier, last = passes.values() or [[]]
    for positions in [*earlier, last + plain]:
        part = only_outputs(problem, positions)
        if part.reduces:
            reduce.build(part, schedule)
        elif copy := permute.suited(part):
            schedule.emit(permute.step(part.device, copy))
        else:
            schedule.emit(pointwise.step(part))


def only_outputs(problem: Problem, positions: list[int]) -> Problem:
    """The map without its other outputs, and without the operands that only they need."""
    used: dict[int, int] = {}

    def renumbered(leaf: Node) -> Node:
        return leaf._replace(value=used.setdefault(leaf.value, len(used))) if leaf.op == "operand" else leaf

    problem = problem.with_outputs(positions)
    graph = problem.graph.rewritten(renumbered)
    outputs = tuple(output if output.reduced_axes else Output(output.view) for output in problem.outputs)
    return problem._replace(graph=graph, operands=tuple(problem.operands[i] for i in used), outputs=outputs)
