"""The shapes of a call's sums and results, for sizes that may be symbols."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from .._api.request import ARGS, A, B, Options

Shape = tuple[int, ...]


class Shaped(NamedTuple):
    """What is known of an operand without its values. A number, or an absent operand, has no type."""

    shape: Shape = ()
    dtype: Any = None


def arguments(operands: Sequence[Any], options: Options) -> Sequence[Any]:
    """The operands that are passed to the epilogue as `args`."""
    return operands[ARGS : len(operands) - options.is_grouped]


def sum_shape(operands: Sequence[Any], options: Options) -> Shape:
    """The shape of `z`, the value that the epilogue is given."""
    if options.is_map:
        return tuple(operands[A].shape)
    a, b = tuple(operands[A].shape), tuple(operands[B].shape)
    if options.is_grouped:
        return (*operands[-1].shape[: len(b) == 2], a[0], b[-1])
    batch = [y if x == 1 else x for x, y in zip_longest(a[-3::-1], b[-3::-1], fillvalue=1)][::-1]
    summed = [axis % len(batch) for axis in options.sum_batch]
    return (*(size for axis, size in enumerate(batch) if axis not in summed), *a[-2:-1], *b[1:][-1:])


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + tuple(shape)


def outline(shape: Shape, keeps_width: bool = False) -> Shape:
    """Replaces each size but 1 with 2. The result broadcasts like the shape, and can serve as a cache key."""
    sizes = [1 if size == 1 else 2 for size in shape]
    return (*sizes[:-1], int(shape[-1])) if keeps_width and shape else tuple(sizes)
