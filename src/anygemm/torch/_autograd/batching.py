"""The rule for `torch.vmap`, which becomes a batch axis of one call where it can."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._api.matmul import default_dispatcher
from ..._api.request import ALPHA, BETA, A, B, Options
from ..._core.reducers import BY_NAME
from ..._gradients import derivative
from ..._gradients.shapes import sum_shape
from .._operator.product import as_list
from .._operator.shapes import empty_results, result_types


def vmap(info: Any, axes: Sequence[Any], options: Options, *operands: Any) -> tuple[Any, int]:
    is_mapped = [isinstance(axis, int) for axis in axes[1:]]
    moved = [
        x.movedim(axis, 0) if mapped else x
        for x, axis, mapped in zip(operands, axes[1:], is_mapped, strict=True)
    ]
    run = _in_one_call if _can_batch(moved, is_mapped, options) else _in_a_loop
    return tuple(run(info.batch_size, moved, is_mapped, options)), 0


def _can_batch(operands: Sequence[Any], is_mapped: Sequence[bool], options: Options) -> bool:
    """Whether one batched call can replace a loop. A mapped vector must not be mistaken for a matrix."""
    if options.is_grouped or is_mapped[ALPHA] or is_mapped[BETA]:
        return False
    a_rank = len(operands[A].shape) - is_mapped[A]
    b_rank = a_rank if options.is_map else len(operands[B].shape) - is_mapped[B]
    if min(a_rank, b_rank) < 2 and options.epilogue.reads_indices:  # the new axis would count as rows
        return False
    if options.is_map:
        return a_rank > 0
    return (a_rank > 1 and (b_rank > 1 or not is_mapped[B])) or (b_rank == 2 and not is_mapped[B])


def _one_of_each(operands: Sequence[Any], is_mapped: Sequence[bool]) -> list[Any]:
    """Stand-ins with the shapes that the mapped function sees."""
    return [
        x.new_empty(()).expand(x.shape[1:]) if mapped else x
        for x, mapped in zip(operands, is_mapped, strict=True)
    ]


def _in_a_loop(
    size: int, operands: Sequence[Any], is_mapped: Sequence[bool], options: Options
) -> list[Tensor]:
    def one(index: int) -> list[Tensor]:
        sliced = [x[index] if mapped else x for x, mapped in zip(operands, is_mapped, strict=True)]
        return as_list(default_dispatcher.run(sliced, None, options))

    if size == 0:
        results = empty_results(_one_of_each(operands, is_mapped), options)
        return [x.new_empty((0, *x.shape)) for x in results]
    return [torch.stack(results) for results in zip(*map(one, range(size)), strict=True)]


def _in_one_call(
    size: int, operands: Sequence[Any], is_mapped: Sequence[bool], options: Options
) -> list[Tensor]:
    inner = _one_of_each(operands, is_mapped)
    result_types(inner, options)  # raises for shapes that only the new axis would make fit
    z_rank = len(sum_shape(inner, options))
    factor_rank = max(len(x.shape) for x in inner[:2] if x is not None)
    ranks = [factor_rank if inner[0].ndim > 1 else 1, factor_rank, *[z_rank] * (len(inner) - 2)]
    operands, is_mapped = list(operands), list(is_mapped)
    if not any(is_mapped[:2]):
        operands[0], is_mapped[0] = operands[0].expand(size, *operands[0].shape), True
    batched = [
        x.reshape(size, *[1] * (rank + 1 - x.ndim), *x.shape[1:]) if mapped else x
        for x, mapped, rank in zip(operands, is_mapped, ranks, strict=True)
    ]
    return as_list(default_dispatcher.run(batched, None, _after_a_new_axis(options, z_rank, factor_rank - 2)))


def _after_a_new_axis(options: Options, z_rank: int, batch_rank: int) -> Options:
    """The same reductions, of arrays that have one more axis in front."""
    recorded = options.epilogue
    instructions = list(recorded.instructions)
    for position, index in enumerate(recorded.results):
        # The other reductions count their one axis from the end.
        if instructions[index][0] in BY_NAME and (
            axes := derivative.reduced_axes(recorded, position, z_rank)
        ):
            instructions[index] = (*instructions[index][:2], tuple(axis + 1 for axis in axes))
    return options._replace(
        epilogue=recorded._replace(instructions=tuple(instructions)),
        sum_batch=tuple(axis % batch_rank + 1 for axis in options.sum_batch),
    )
