"""Reorders and merges the axes of a map, which treats them all alike."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .problem import Output, Problem


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each operand, then of each output


def axes_of(problem: Problem) -> list[Axis]:
    """The axes that are longer than 1."""
    views = problem.elementwise_views
    return [
        Axis(size, tuple(view.strides[index] for view in views))
        for index, size in enumerate(problem.shape)
        if size > 1
    ]


def unit_axis(problem: Problem) -> Axis:
    return Axis(1, (0,) * len(problem.elementwise_views))


def in_memory_order(axes: Iterable[Axis], port: int) -> list[Axis]:
    """Outermost first, as that operand or output lies. The axes that it is broadcast along come first."""
    return sorted(axes, key=lambda axis: (axis.strides[port] != 0, -abs(axis.strides[port])))


def merged(axes: Iterable[Axis]) -> list[Axis]:
    fewer: list[Axis] = []
    for axis in axes:
        if fewer and fewer[-1].strides == tuple(stride * axis.size for stride in axis.strides):
            axis = axis._replace(size=fewer.pop().size * axis.size)
        fewer.append(axis)
    return fewer


def with_axes(problem: Problem, axes: Sequence[Axis]) -> Problem:
    """The map with these axes, after as many of size 1 as it takes to have two."""
    axes = [*[unit_axis(problem)] * (2 - len(axes)), *axes]
    views = [
        view.with_axes([(axis.size, axis.strides[port]) for axis in axes])
        for port, view in enumerate(problem.elementwise_views)
    ]
    count = len(problem.operands)
    outputs = (Output(view, old.reducer) for view, old in zip(views[count:], problem.outputs, strict=True))
    return problem._replace(shape=views[-1].shape, operands=tuple(views[:count]), outputs=tuple(outputs))
