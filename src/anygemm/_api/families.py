"""Calls that differ only in how many rows they have, so that one can be made from another."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import prod
from typing import Any, NamedTuple

from numpy import ndarray

from .._planner.ranges import top_of
from .request import BIAS, A, B


class Member(NamedTuple):
    family: Hashable  # the call's key, with a range of M in place of the leading axes
    leading: tuple[int, ...]  # all axes of `a` but K


def member_of(
    keys: Sequence[Any], operands: Sequence[Any], is_grouped: bool = False, has_one_address: bool = False
) -> Member | None:
    """The family of calls that differ from this one only in M, or None if it must be planned alone.

    `keys` has each operand's part of the call cache's key. An array's starts with its shape and strides.
    """
    if object in map(type, keys):  # the key of an array that cannot be read, and may not even have a shape
        return None
    if len(getattr(operands[B], "shape", ())) != 2 + is_grouped:
        return None
    leading, family = tuple(getattr(operands[A], "shape", ())[:-1]), list(keys)
    if type(rows := prod(leading)) is not int or rows <= is_grouped:  # a tracer's sizes are not
        return None
    for position, operand in enumerate(operands):
        if operand is None or position == B or (is_grouped and position == BIAS):  # its rows are groups
            continue
        shape: Sequence[int] = getattr(operand, "shape", ())
        key, own = keys[position], shape[:-1]
        if type(key) is int:  # of a packed matrix, which only b may be
            return None
        if (own_rows := prod(own)) == 1:
            if own and key[0] == shape:  # the last row of a prompt has that prompt's length in its strides
                family[position] = shape, key[1][-1], key[2:]
            continue
        if own_rows != rows or own != leading[-len(own) :] or key[0] != shape:
            return None
        if (stride := key[1][0] if len(own) == 1 else _row_stride(shape, key[1])) is None:
            return None
        family[position] = len(own), shape[-1], stride, key[1][-1], key[2:]
    if has_one_address and rows > 1 and leading[-1] == operands[B].shape[-1]:
        is_plain_square = keys[A] == keys[B] and len(set(keys[A][1])) > 1  # as in x @ x
        if not is_plain_square:  # it may be symmetric, and is then planned for its own M
            return None
    is_cpu = isinstance(operands[A], ndarray) or getattr(operands[A], "is_cpu", False)
    top = 0 if is_grouped else top_of(rows, is_cpu)  # groups serve any M
    return Member((top, has_one_address, *family), leading)


def _row_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The stride from row to row if the leading axes merge into one, and otherwise None."""
    stride, rows = None, 1
    for axis in range(len(shape) - 2, -1, -1):
        if shape[axis] > 1:
            if stride is not None and strides[axis] != stride * rows:
                return None
            stride, rows = strides[axis] if stride is None else stride, rows * shape[axis]
    return stride
