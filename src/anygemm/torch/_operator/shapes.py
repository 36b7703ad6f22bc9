"""The shapes and types of a call's results, for tensors whose sizes may be symbols."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._api.dispatch import operand_names
from ..._api.request import A, B, Operand, Options, Request, translate
from ..._arrays import Layout
from ..._core import dtypes
from ..._core.problem import CPU
from ..._core.reducers import KEEP_K
from ..._core.trace import Trace
from ..._core.view import dense_strides
from ..._gradients import derivative
from ..._gradients.shapes import arguments, outline, sum_shape


def unused_rows(count: int, offsets: torch.Tensor) -> torch.Tensor:
    """A column that marks the rows past the last end."""
    return (torch.arange(count, device=offsets.device)[:, None] >= offsets).all(1, keepdim=True)


def result_types(operands: Sequence[Any], options: Options) -> list[torch.dtype]:
    """The types of the results. It also checks the call, at its smallest sizes if any are symbols."""
    has_symbols = any(type(size) is not int for x in operands for size in getattr(x, "shape", ()))
    exact = options.epilogue.moves_columns
    if has_symbols:  # no k may exceed the smallest shape
        options = options._replace(epilogue=_with_k_of_one(options.epilogue))
    has_columns = options.is_map or len(operands[B].shape) > 1
    # The axis of each operand that runs along the columns of z is the last, but for these.
    column_axes = {"offsets": None, "b": -1 if has_columns else None}
    column_axes["a"] = -1 if options.is_map else None if has_columns else -2
    names = operand_names(len(operands), options.is_grouped)
    described: dict[str, Operand] = {}
    for name, operand in zip(names, operands, strict=True):
        if hasattr(operand, "shape"):
            shape = [1 if has_symbols else size for size in operand.shape]
            if exact and (axis := column_axes.get(name, -1)) and len(shape) >= -axis:
                shape[axis] = int(operand.shape[axis])
            dtype = dtypes.parse(operand.dtype, name)
            described[name] = Layout(dtype, tuple(shape), dense_strides(shape, dtype.size), 16, CPU)
        elif operand is not None:
            kinds = (kind for kind in (bool, int, complex) if isinstance(operand, kind))
            described[name] = next(kinds, int if isinstance(operand, torch.SymInt) else float)
    translation = translate(Request(described, (), options.unrounded, False, 16))
    return [getattr(torch, view.dtype.name) for view in translation.results]


def _with_k_of_one(recorded: Trace) -> Trace:
    instructions = [(op, x, (1, each[1]) if op in KEEP_K else each) for op, x, each in recorded.instructions]
    return recorded._replace(instructions=tuple(instructions))


def empty_results(operands: Sequence[Any], options: Options) -> list[torch.Tensor]:
    types, recorded = result_types(operands, options), options.epilogue
    a, b = operands[A], operands[B]
    if not options.is_map and a.shape[-1] != b.shape[-2:][0]:
        raise ValueError(f"the inner sizes differ: a has shape {tuple(a.shape)} and b {tuple(b.shape)}")
    z = sum_shape(operands, options)
    shapes, results = [z] * len(types), []
    if recorded.moves_columns:
        inputs = [z, *(getattr(x, "shape", ()) for x in arguments(operands, options))]
        outlines = derivative.result_shapes(recorded, [outline(shape, keeps_width=True) for shape in inputs])
        shapes = [(*z[:-1], *shape[-1:]) for shape in outlines]
    for position, (shape, dtype) in enumerate(zip(shapes, types, strict=True)):
        dropped = derivative.reduced_axes(recorded, position, len(shape))
        op, _, attribute = recorded.instructions[recorded.results[position]]
        kept = [size for i, size in enumerate(shape) if i not in dropped]
        results.append(a.new_empty([*kept, attribute[0]] if op in KEEP_K else kept, dtype=dtype))
    return results
