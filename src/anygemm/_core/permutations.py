"""Copies that reorder axes, and the boxes that such work is cut into."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

from .axes import Axis, axes_of, in_memory_order, merged
from .dtypes import FLOAT8_MAX
from .problem import Problem
from .sizes import even_block
from .view import VECTOR_BYTES, View

SOURCE, TARGET = 0, 1


class Permutation(NamedTuple):
    """A copy that reorders axes. It moves words: runs of up to 16 bytes that stay together."""

    source: View  # only its address counts, and likewise the target's
    target: View
    word: int
    axes: tuple[Axis, ...]  # outermost first, as the target lies

    @property
    def sizes(self) -> list[int]:
        return [axis.size for axis in self.axes]

    def inner_first(self, side: int) -> list[int]:
        """The positions of the axes, as one side lies in memory."""
        return sorted(range(len(self.axes)), key=lambda index: self.axes[index].strides[side])

    @property
    def transposes(self) -> bool:
        """Whether both sides are contiguous, each along another axis."""
        across = self.axes[self.inner_first(SOURCE)[0]]
        return across.strides[SOURCE] == self.axes[-1].strides[TARGET] == self.word < across.strides[TARGET]

    @property
    def alignment(self) -> int:
        """A power of two that divides the address of each contiguous run, on both sides."""
        strides = (stride for axis in self.axes for stride in axis.strides if stride != self.word)
        return gcd(self.source.alignment, self.target.alignment, *strides)


def permutation_of(problem: Problem) -> Permutation | None:
    """The map as a Permutation, or None unless it only copies bits and all its strides are positive."""
    if not _copies_bits(problem):
        return None
    count = len(problem.operands)
    source, target = problem.operands[0], problem.outputs[0].view
    axes = [Axis(size, strides[::count]) for size, strides in axes_of(problem)]
    if not axes or any(stride <= 0 for axis in axes for stride in axis.strides):
        return None
    axes, word = merged(in_memory_order(axes, TARGET)), source.dtype.size * count
    needs_alignment = problem.device.kind != "cpu"
    if axes[1:] and axes[-1].strides == (word, word):
        widest = Permutation(source, target, word, tuple(axes)).alignment if needs_alignment else 0
        wider = max(word, gcd(VECTOR_BYTES, axes[-1].size * word, widest))
        run = Axis(axes.pop().size * word // wider, (wider, wider))
        axes, word = axes + [run] * (run.size > 1), wider
    found = Permutation(source, target, word, tuple(axes))
    return None if needs_alignment and found.alignment % word else found


def _copies_bits(problem: Problem) -> bool:
    """Whether the map copies one array, which may be complex, and changes none of its bits."""
    sources, targets = problem.operands, [output.view for output in problem.outputs]
    if problem.product or problem.reduces or not len(sources) == len(targets) <= 2:
        return False
    dtype, results = sources[0].dtype, [problem.graph.nodes[result] for result in problem.graph.results]
    if dtype in FLOAT8_MAX or dtype.kind == "bool":  # their stores may change the bits
        return False
    for index, (node, target) in enumerate(zip(results, targets, strict=True)):
        holds_it = node.dtype is dtype or (node.dtype.kind == dtype.kind and node.dtype.size > dtype.size)
        if (node.op, node.value, target.dtype) != ("operand", index, dtype) or not holds_it:
            return False
    return len(sources) == 1 or (are_components(sources) and are_components(targets))


def are_components(views: Sequence[View]) -> bool:
    """Whether the second of two views follows the first, as the imaginary parts do the real ones."""
    return views[1] == views[0]._replace(offset=views[0].offset + views[0].dtype.size)


def box_of(sizes: Sequence[int], orders: Sequence[Sequence[int]], capacity: int) -> list[int]:
    """The sides of a box of at most `capacity` elements, whose runs are long in each order of the axes."""
    sides, growing = [1] * len(sizes), list(orders)

    def run(order: Sequence[int]) -> int:
        whole = next((at for at, axis in enumerate(order) if sides[axis] < sizes[axis]), len(order))
        return prod(sides[axis] for axis in order[: whole + 1])

    while growing:
        order = min(growing, key=run)
        axis = next((axis for axis in order if sides[axis] < sizes[axis]), None)
        if axis is not None:
            limit = min(2 * sides[axis], capacity // (prod(sides) // sides[axis]))
            if (side := even_block(sizes[axis], limit)) > sides[axis]:
                sides[axis] = side
                continue
        growing.remove(order)
    return sides
