"""The shapes and types of a call's results, for tensors whose sizes may be symbols."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._api.dispatch import operand_names
from .._api.request import Operand, Options, Request, translate
from .._arrays import Layout
from .._core import dtypes, grad
from .._core.problem import CPU
from .._core.trace import Trace
from .._core.view import dense_strides

Shape = tuple[int, ...]

A, B, C, ALPHA, BETA, BIAS, ARGS = range(7)  # positions among the operands


def arguments(operands: Sequence[Any], options: Options) -> Sequence[Any]:
    """The epilogue's."""
    return operands[ARGS : len(operands) - options.is_grouped]


def shape_of(operand: Any) -> Shape:
    return tuple(operand.shape) if isinstance(operand, torch.Tensor) else ()


def batch_shape(a: Shape, b: Shape) -> Shape:
    if len(a) <= 2 or len(b) <= 2:
        return a[:-2] + b[:-2]
    return tuple(torch.broadcast_shapes(a[:-2], b[:-2]))


def sum_shape(operands: Sequence[Any], options: Options) -> Shape:
    """The shape of `z`, the value that the epilogue is given."""
    a, b = tuple(operands[0].shape), tuple(operands[1].shape)
    if options.is_grouped:
        return (*operands[-1].shape[: len(b) == 2], a[0], b[-1])
    batch = batch_shape(a, b)
    summed = [axis % len(batch) for axis in options.sum_batch]
    kept = [size for axis, size in enumerate(batch) if axis not in summed]
    return (*kept, *a[-2:-1], *b[1:][-1:])


def empty_factors(
    like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Their product has this shape and is zero, as K is empty, so a call with them is a pass over `c`."""
    return like.new_empty((*shape[:-1], 0), dtype=dtype), like.new_empty((0, *shape[-1:]), dtype=dtype)


def unused_rows(count: int, offsets: torch.Tensor) -> torch.Tensor:
    """A column that marks the rows past the last end."""
    return (torch.arange(count, device=offsets.device)[:, None] >= offsets).all(1, keepdim=True)


def moves_columns(recorded: Trace) -> bool:
    return any(op in ("split", "join") for op, _, _ in recorded.instructions)


def width_stand_ins(recorded: Trace, shapes: Sequence[Shape]) -> list[Shape]:
    """Shapes of z and the arguments that broadcast alike, with no symbols, and alike for every M."""
    z, exact = shapes[0], moves_columns(recorded)

    def size(own: int, axis: int) -> int:
        return int(own) if axis == -1 and exact else 2 if own == z[axis] and own != 1 else 1

    return [tuple(size(shape[axis], axis) for axis in range(-len(shape), 0)) for shape in shapes]


def unreduced_shapes(recorded: Trace, shapes: Sequence[Shape]) -> list[Shape]:
    if not moves_columns(recorded):
        return [shapes[0]] * len(recorded.results)
    return [
        (*shapes[0][:-1], *x[-1:]) for x in grad.result_shapes(recorded, width_stand_ins(recorded, shapes))
    ]


def result_types(operands: Sequence[Any], options: Options) -> list[torch.dtype]:
    """Found by translating the call, which also checks it: at its smallest, if any size is a symbol."""
    has_symbols = any(type(size) is not int for x in operands for size in getattr(x, "shape", ()))
    exact = moves_columns(options.epilogue)
    has_columns = len(operands[1].shape) > 1
    names = operand_names(len(operands), options.is_grouped)
    described: dict[str, Operand] = {}
    for name, operand in zip(names, operands, strict=True):
        if hasattr(operand, "shape"):
            shape = [1 if has_symbols else size for size in operand.shape]
            axis = -2 if name == "a" else -1
            is_width = {"a": not has_columns, "b": has_columns, "offsets": False}.get(name, True)
            if exact and is_width and len(shape) >= -axis:
                shape[axis] = int(operand.shape[axis])
            dtype = dtypes.parse(operand.dtype, name)
            described[name] = Layout(dtype, tuple(shape), dense_strides(shape, dtype.size), 16, CPU)
        elif operand is not None:
            kinds = (kind for kind in (bool, int, complex) if isinstance(operand, kind))
            described[name] = next(kinds, int if isinstance(operand, torch.SymInt) else float)
    translation = translate(Request(described, (), options, False, 16))
    return [getattr(torch, view.dtype.name) for view in translation.results]


def empty_results(operands: Sequence[Any], options: Options) -> list[torch.Tensor]:
    types, recorded = result_types(operands, options), options.epilogue
    a, b = operands[:2]
    if a.shape[-1] != b.shape[-2:][0]:
        raise ValueError(f"the inner sizes differ: a has shape {tuple(a.shape)} and b {tuple(b.shape)}")
    shapes = [sum_shape(operands, options), *map(shape_of, arguments(operands, options))]
    results = []
    for position, (shape, dtype) in enumerate(zip(unreduced_shapes(recorded, shapes), types, strict=True)):
        dropped = grad.reduced_axes(recorded, position, len(shape))
        results.append(a.new_empty([size for i, size in enumerate(shape) if i not in dropped], dtype=dtype))
    return results
