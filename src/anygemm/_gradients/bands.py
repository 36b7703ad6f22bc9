"""Cuts a call into bands of its product, on any framework's arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from math import isqrt, prod
from typing import Any, NamedTuple

from .._api.request import BIAS, A, B
from .._core.trace import Trace, Traced, record, trace
from .rule import SavedCall
from .shapes import Shape, Shaped, sum_shape

_MULTIPLE = 64  # of a band's rows and columns, which keeps its operands aligned


class Range(NamedTuple):
    start: Any  # an integer, which a framework may be tracing
    size: int


Band = Mapping[int, Range]  # along each axis that is cut, counted from the end


class Slicing(NamedTuple):
    """What work in bands needs of arrays, beside `rule.Framework`."""

    can_slice: Callable[[Any], bool]  # false for packed weights
    sliced: Callable[[Any, Band], Any]
    replaced: Callable[[Any, Band, Any], Any]  # the array with new values in a band, perhaps in place
    plain: Callable[[Any], Any]  # as an array, what `Framework.transposed` may only have marked
    zeros: Callable[[Any, Shape], Any]  # like the given array
    detached: Callable[[Any], Any]
    scattered: Callable[[Any, Any, int], Any]  # (values, columns, width): zero rows, but for these
    integer: Callable[[Any], Any]  # a range's start, as an argument of an epilogue
    loop: Callable[[int, int, Callable[[Any, Any], Any], Any], Any]  # as jax.lax.fori_loop
    is_on_a_gpu: Callable[[Any], bool]


def sizes_for(call: SavedCall, elements: int, can_slice_b: bool) -> dict[int, int]:
    """The size of a band along each axis of z that must be cut for it to have about so many elements."""
    options, forms = call.options, call.forms
    if options.is_map or min(len(forms[A].shape), len(forms[B].shape)) < 2:  # z is no larger than an operand
        return {}
    shape, sizes = sum_shape(forms, options), {}
    if prod(shape) <= elements:
        return {}
    if options.sum_batch or options.is_grouped or not (can_slice_b or len(forms[B].shape) == 2):
        elements = max(elements // prod(shape[:-2]), 1)
    else:
        sizes = {axis: max(elements // prod(shape[axis + 1 :]), 1) for axis in range(-len(shape), -2)}
    m, n = shape[-2:]
    can_cut_columns = can_slice_b and not options.epilogue.moves_columns
    # Square bands add least to the factors' gradients for the work that they do.
    sizes[-2] = _rounded(max(elements // n, isqrt(elements) if can_cut_columns else 1), m)
    sizes[-1] = _rounded(max(elements // sizes[-2], 1), n) if can_cut_columns else n
    return {axis: size for axis, size in sizes.items() if size < shape[axis]}


def _rounded(size: int, whole: int) -> int:
    return whole if size >= whole else size - size % _MULTIPLE or size


def fold(slicing: Slicing, shape: Shape, sizes: Mapping[int, int], visit: Callable[[Band, Any], Any]) -> Any:
    """Runs `state = visit(band, state)` for each band in turn, starting from None.

    The state must keep the shapes and types that the first band gives it, as a JAX loop requires.
    """

    def along(axes: Sequence[int], band: Band, state: Any) -> Any:
        if not axes:
            return visit(band, state)
        axis, size = axes[0], sizes[axes[0]]
        count, rest = divmod(shape[axis], size)

        def at(index: Any, state: Any, length: int = size) -> Any:
            return along(axes[1:], {**band, axis: Range(index * size, length)}, state)

        first, state = (1, at(0, None)) if state is None else (0, state)
        state = slicing.loop(first, count, at, state) if first < count else state
        return at(count, state, rest) if rest else state

    return along(sorted(sizes), {}, None)


def within(band: Band, shape: Shape) -> Band:
    """The band's ranges that cut an array of this shape, which broadcasts against z."""
    return {axis: each for axis, each in band.items() if -axis <= len(shape) and shape[axis] != 1}


def of_operand(call: SavedCall, position: int, band: Band) -> Band:
    shape = call.forms[position].shape
    if call.options.is_grouped and position == len(call.forms) - 1:
        return {}
    has_a_row_for_each_group = position == BIAS and call.options.is_grouped and not call.groups_k
    other_axis = -1 if position == A else -2 if position == B or has_a_row_for_each_group else None
    return {axis: each for axis, each in within(band, shape).items() if axis != other_axis}


def call_of(slicing: Slicing, call: SavedCall, band: Band) -> SavedCall:
    """The part of a call that computes one band.

    An epilogue that reads indices gets two more arguments: the band's first row and column.
    """
    if not band:
        return call
    options, operands, forms, needs = call.options, list(call.operands), list(call.forms), list(call.needs)
    for position, (shape, dtype) in enumerate(call.forms):
        if own := of_operand(call, position, band):
            operands[position] = slicing.sliced(operands[position], own)
            sizes = (own[axis].size if axis in own else shape[axis] for axis in range(-len(shape), 0))
            forms[position] = Shaped(tuple(sizes), dtype)
    row, column = (band[axis].start if axis in band else 0 for axis in (-2, -1))
    if options.is_grouped and not call.groups_k:
        operands[-1] = operands[-1].clip(min=row) - row
    if options.epilogue.reads_indices:
        end, starts = len(operands) - options.is_grouped, [slicing.integer(row), slicing.integer(column)]
        operands[end:end], needs[end:end] = starts, [False, False]
        forms[end:end] = [Shaped((), getattr(start, "dtype", None)) for start in starts]
        options = options._replace(epilogue=_with_first_indices(options.epilogue))
    return SavedCall(options, operands, forms, tuple(needs), (False, False), is_a_band=True)


@lru_cache(maxsize=256)
def _with_first_indices(recorded: Trace) -> Trace:
    def shifted(*inputs: Traced) -> list[Traced]:
        values: list[Traced] = []
        for op, operands, attribute in recorded.instructions:
            if op == "input":
                values.append(inputs[attribute])
                continue
            value = record(op, *(values[index] for index in operands), attribute=attribute)
            values.append(value + inputs[attribute] if op == "index" else value)
        return [values[index] for index in recorded.results]

    return trace(shifted, sum(op == "input" for op, _, _ in recorded.instructions) + 1)
