"""Runs an epilogue as a pass of its own, over sums that the product has stored."""

from __future__ import annotations

from math import prod

from ..._core.dtypes import DType
from ..._core.graph import Node
from ..._core.problem import Problem, product_of
from ..._core.protocols import Fuses, Needs, Schedule
from ..._core.view import VECTOR_BYTES, View


def reason(problem: Problem, fuses: Fuses, needs: Needs) -> str | None:
    """Why the epilogue cannot be fused, if it cannot."""
    if has_too_many_parts(problem, fuses.parts):
        return f"the product is split into more than {fuses.parts} parts"
    is_a_map_anyway = problem.product is None or (needs.split and needs.split.total == "epilogue")
    if lacks_a_reducer(problem, fuses) and not is_a_map_anyway:
        return "the epilogue has a reduction, which this engine does in a pass of its own"
    return needs.unfused


def lacks_a_reducer(problem: Problem, fuses: Fuses) -> bool:
    fused = fuses.reducers if problem.product else fuses.map_reducers
    return any(reducer and reducer.name not in fused for _, reducer in problem.outputs)


def has_too_many_parts(problem: Problem, most_parts: int | None) -> bool:
    return most_parts is not None and len(problem.factors) - 1 > most_parts


def _computed_shape(problem: Problem) -> tuple[int, ...]:
    """The shape of the values that are computed. Groups of rows share one matrix, so they add no axis."""
    return problem.shape[1:] if problem.grouped_axis == "rows" else problem.shape


def bytes_for(problem: Problem, element_size: int) -> int:
    return prod(_computed_shape(problem)) * element_size


def bytes_of_sums(problem: Problem) -> int:
    product = problem.product
    return bytes_for(problem, len(product.b) * product.accumulator.size) if product else 0


def scratch_for(schedule: Schedule, problem: Problem, dtype: DType) -> View:
    """Room for one value at each index that the problem computes."""
    return schedule.scratch(dtype, _computed_shape(problem), VECTOR_BYTES).broadcast(problem.shape)


def in_two(schedule: Schedule, problem: Problem, holder: View | None = None) -> tuple[Problem, Problem]:
    """The bare product, which stores its sums in `holder` or else in workspace, and the map that follows."""
    product = product_of(problem)
    rooms = [holder] if holder else [scratch_for(schedule, problem, product.accumulator) for _ in product.b]
    sums = tuple(component for room in rooms for component in room.components)
    first_sum, first_operand = (len(problem.operands), 0) if holder else (0, len(sums))

    def read_back(leaf: Node) -> Node:
        first = {"acc": first_sum, "operand": first_operand}.get(leaf.op)
        return leaf if first is None else leaf._replace(op="operand", value=first + leaf.value)

    operands = problem.operands + sums if holder else sums + problem.operands
    rest = problem._replace(product=None, graph=problem.graph.rewritten(read_back), operands=operands)
    return problem.storing_sums(sums), rest


def within_limit(bare: Problem, most_parts: int | None) -> list[Problem]:
    """The bare product itself, or one product for each part of b if it has too many."""
    a, *parts = bare.factors
    if not has_too_many_parts(bare, most_parts):
        return [bare]
    sums, each = [output.view for output in bare.outputs], len(bare.outputs) // len(parts)
    singles = (bare.with_factors([a, part]) for part in parts)
    return [single.storing_sums(sums[i * each :][:each]) for i, single in enumerate(singles)]
