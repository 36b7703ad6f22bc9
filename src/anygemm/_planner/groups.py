"""Rewrites that leave engines only the plain case of a grouped problem."""

from __future__ import annotations

from .._core.dtypes import BOOL, FLOAT32
from .._core.graph import Graph, GraphBuilder, Node, constant
from .._core.problem import Output, Problem, Product
from .._core.protocols import Schedule
from .._core.view import View
from . import rewrites

_MOST_PARTS = 2


def plain_cases(schedule: Schedule, problem: Problem) -> list[Problem]:
    """Problems to run in turn. Those that still have groups have a product, few parts and no reduction."""
    assert problem.groups is not None
    product, is_over_rows = problem.product, problem.groups.axis == "rows"
    has_terms = product is not None and product.terms > 0
    if 0 in problem.shape[-2:] or not (is_over_rows or (has_terms and problem.shape[0])):
        return [problem._replace(groups=None)]
    if problem.reduces:
        stored, reduction = _reduced_apart(schedule, problem)
        return [*plain_cases(schedule, stored), reduction]
    if problem.shape[0] == 0:  # every row is past the last end
        return [rewrites.zero_fill(problem.device, _one_matrix(view)) for view, _ in problem.outputs]
    if product is None or not has_terms:
        return _with_zero_product(schedule, problem)
    if len(product.b) > _MOST_PARTS:
        bare, rest = schedule.unfuse(problem, f"the product is split into more than {_MOST_PARTS} parts")
        return [*bare.part_by_part(), *plain_cases(schedule, rest)]
    return [problem]


def _one_matrix(view: View) -> View:
    return view.with_axes(view.axes[1:])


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
    needs_mask = is_over_rows and any(reduce == "max" for _, reduce in problem.outputs)
    mask = rewrites.scratch_for(schedule, problem, BOOL) if needs_mask else None
    is_in_a_group = read(mask) if mask else None
    for index, (output, result) in enumerate(zip(problem.outputs, graph.results, strict=True)):
        if not output.reduce:
            outputs.append(output)
            continue
        dtype = graph.nodes[result].dtype
        outputs.append(Output(rewrites.scratch_for(schedule, problem, dtype)))
        value = read(outputs[-1].view)
        if is_in_a_group is not None and output.reduce == "max" and problem.groups.reduced_over_rows[index]:
            lowest = builder.add(constant(-float("inf") if dtype.kind == "float" else dtype.limits[0], dtype))
            value = builder.apply("where", is_in_a_group, value, lowest)
        reductions.append(output)
        results.append(value)
    if mask:
        graph = Graph((*graph.nodes, constant(True, BOOL)), (*graph.results, len(graph.nodes)))
        outputs.append(Output(mask))
    reduction = Problem(
        problem.device, problem.shape, None, builder.finish(results), tuple(operands), tuple(reductions)
    )._replace(invariant=problem.invariant)
    stored = problem._replace(graph=graph, outputs=tuple(outputs))
    return stored, reduction.with_views(_one_matrix) if is_over_rows else reduction


def _with_zero_product(schedule: Schedule, problem: Problem) -> list[Problem]:
    """A map has no groups, so one that needs them rides on a product of one zero, which it ignores."""
    zero = schedule.scratch(FLOAT32, (1, 1))
    groups, m, n = problem.shape
    product = Product(zero.broadcast((groups, m, 1)), (zero.broadcast((groups, 1, n)),), FLOAT32)
    graph = rewrites.with_zero_sums(problem.graph)
    return [rewrites.zero_fill(problem.device, zero), problem._replace(product=product, graph=graph)]
