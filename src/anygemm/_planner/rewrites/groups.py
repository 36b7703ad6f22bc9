"""Rewrites that leave engines only the plain case of a grouped problem."""

from __future__ import annotations

from ..._core.dtypes import BOOL, FLOAT32
from ..._core.errors import UnsupportedError
from ..._core.graph import Graph, GraphBuilder, Node, constant
from ..._core.problem import Factor, Output, Problem, Product
from ..._core.protocols import Fuses, Needs, Schedule
from ..._core.view import View
from . import bands, compose, maps, unfuse

_EVERY_ENGINE = Fuses(parts=2)  # what an engine that takes groups can be relied on for


def has_too_many_parts(problem: Problem) -> bool:
    return problem.groups is not None and unfuse.has_too_many_parts(problem, _EVERY_ENGINE.parts)


def why_unfused(problem: Problem) -> str | None:
    if problem.groups and problem.reduces:
        return "a grouped product reduces in a pass of its own"
    return unfuse.reason(problem, _EVERY_ENGINE, Needs()) if problem.groups else None


def cut(problem: Problem) -> bands.Cut | None:
    """The bands in which `plain_cases` fits the workspace."""
    if not why_unfused(problem):
        return None
    pairs = zip(problem.outputs, problem.result_types, strict=True)
    reduced_bytes = unfuse.bytes_for(problem, sum(dtype.size for output, dtype in pairs if output.reducer))
    if composed := compose.positions(problem):  # they may store their values again, masked or turned
        reduced_bytes += unfuse.bytes_for(problem, 1 + max(problem.result_types[i].size for i in composed))
    return bands.cut(problem, reduced_bytes + unfuse.bytes_of_sums(problem) * has_too_many_parts(problem))


def plain_cases(schedule: Schedule, problem: Problem) -> list[Problem]:
    """Problems to run in turn. Those that still have groups have a product, few parts and no reduction."""
    if problem.groups is None:
        return [problem]
    if problem.panels:
        raise UnsupportedError("groups cannot divide a packed matrix")
    product, is_over_rows = problem.product, problem.groups.axis == "rows"
    has_terms = product is not None and product.terms > 0
    if 0 in problem.shape[-2:] or not (is_over_rows or (has_terms and problem.shape[0])):
        return [problem._replace(groups=None)]
    if problem.reduces:
        stored, reduction = _reduced_apart(schedule, problem)
        return [*plain_cases(schedule, stored), reduction]
    if problem.shape[0] == 0:  # every row is past the last end
        return [maps.zero_fill(problem.device, view.at(0, 0)) for view, _ in problem.outputs]
    if product is None or not has_terms:
        return _with_zero_product(schedule, problem)
    if why_unfused(problem):
        bare, rest = unfuse.in_two(schedule, problem)
        return [*unfuse.within_limit(bare, _EVERY_ENGINE.parts), *plain_cases(schedule, rest)]
    return [problem]


def _reduced_apart(schedule: Schedule, problem: Problem) -> tuple[Problem, Problem]:
    """The problem storing in full what it would reduce, and the map that reduces that."""
    assert problem.groups is not None
    graph, is_over_rows = problem.graph, problem.groups.axis == "rows"
    outputs, operands, reductions, results = [], [], [], []
    builder = GraphBuilder()

    def read(view: View) -> int:
        operands.append(view)
        return builder.add(Node("operand", view.dtype, value=len(operands) - 1))

    # Rows past the last end are stored as zero, so this marks them.
    needs_mask = is_over_rows and any(reducer and reducer.identity for _, reducer in problem.outputs)
    mask = unfuse.scratch_for(schedule, problem, BOOL) if needs_mask else None
    is_in_a_group = read(mask) if mask else None
    for index, (output, dtype) in enumerate(zip(problem.outputs, problem.result_types, strict=True)):
        if not output.reducer:
            outputs.append(output)
            continue
        outputs.append(Output(unfuse.scratch_for(schedule, problem, dtype)))
        value = read(outputs[-1].view)
        if is_in_a_group is not None and output.reducer.identity and problem.groups.reduced_over_rows[index]:
            value = builder.apply("where", is_in_a_group, value, builder.add(output.reducer.start(dtype)))
        reductions.append(output)
        results.append(value)
    if mask:
        graph = Graph((*graph.nodes, constant(True, BOOL)), (*graph.results, len(graph.nodes)))
        outputs.append(Output(mask))
    reduction = Problem(
        problem.device, problem.shape, None, builder.finish(results), tuple(operands), tuple(reductions)
    )._replace(invariant=problem.invariant)
    stored = problem._replace(graph=graph, outputs=tuple(outputs))
    return stored, reduction.at(0, 0) if is_over_rows else reduction


def _with_zero_product(schedule: Schedule, problem: Problem) -> list[Problem]:
    """Only product kernels can find a row's group, so a grouped map gets a product with K = 1 to ignore."""
    zero = schedule.scratch(FLOAT32, (1, 1))
    groups, m, n = problem.shape
    factors = Factor(zero.broadcast((groups, m, 1))), Factor(zero.broadcast((groups, 1, n)))
    ignoring = problem._replace(product=Product(factors, FLOAT32), graph=problem.graph.with_zero_sums())
    return [maps.zero_fill(problem.device, zero), ignoring]
