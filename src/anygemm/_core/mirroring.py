"""Lets one sum of a symmetric product give the results on both sides of the diagonal."""

from __future__ import annotations

from .graph import GraphBuilder, Node
from .limits import MAX_OPERATIONS
from .problem import Problem

_MOST_VIEWS = 12  # of operands and outputs, so that twice as many still make a kernel of a usual size


def has_symmetric_result(problem: Problem) -> bool:
    """Whether the epilogue of a symmetric product reads the same operand values at (i, j) and (j, i)."""
    return all(view == view.transposed() for view in problem.operands)


def with_mirror_image(problem: Problem, image: Problem) -> Problem | None:
    """The product with the epilogue of `image` too, whose outputs come second. None if that is too large."""
    if len(problem.elementwise_views) > _MOST_VIEWS or 2 * len(problem.graph.nodes) > MAX_OPERATIONS:
        return None
    builder = GraphBuilder()
    operands = (*problem.operands, *(view for view in image.operands if view not in problem.operands))

    def of_the_image(leaf: Node) -> int:
        is_operand = leaf.op == "operand"
        return builder.add(
            leaf._replace(value=operands.index(image.operands[leaf.value])) if is_operand else leaf
        )

    results = [*builder.include(problem.graph, builder.add), *builder.include(image.graph, of_the_image)]
    outputs = problem.outputs + image.outputs
    return problem._replace(graph=builder.finish(results), operands=operands, outputs=outputs)
