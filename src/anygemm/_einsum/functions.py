"""The public functions, and the cache of their programs."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from string import ascii_letters
from typing import Any

from .._api.matmul import default_dispatcher
from .._api.options import plain_options
from .._api.upper_layers import einsum_while_compiling
from .._arrays import KINDS, adapter_for, dlpack
from .._core import dtypes
from .._core.eviction import make_room
from .._core.imported import is_compiling
from .._core.problem import ROUNDING_PRECISIONS, Precision
from .._core.trace import IDENTITY
from .program import Program, program_of
from .subscripts import parse
from .views import type_of, viewable

_MAX_PROGRAMS = 4096
_MORE_LETTERS = 0x4E00  # where thousands follow one another in Unicode
_programs: dict[Hashable, Program] = {}
_shortcuts = default_dispatcher.shortcuts


def einsum(
    subscripts: str,
    /,
    *operands: Any,
    out: Any = None,
    out_dtype: Any = None,
    precision: Precision = "ieee",
) -> Any:
    """Sum products of the operands over the indices that the output lacks, as `numpy.einsum` does.

    The result is C-contiguous, is never a view, and has the array type and device of the first operand.
    Three or more operands are multiplied two at a time, in the order that `numpy.einsum_path` finds.

    Args:
        subscripts: such as "ij,jk->ik", "...ij,...jk" or "ii".
        out: where to store the result. It may overlap any operand.
        out_dtype: a type's name, or any framework's dtype.
        precision: "split" and "tf32" permit faster ways to multiply float32.
    """
    if is_compiling():
        return einsum_while_compiling(subscripts, operands, out, out_dtype, precision)
    is_bare = out is out_dtype is None and type(subscripts) is type(precision) is str and precision == "ieee"
    if is_bare and (result := _shortcuts.find(subscripts, *operands)) is not None:
        return result
    return run(subscripts, operands, out, out_dtype, precision, wants_shortcut=is_bare)


def run(
    subscripts: str,
    operands: Sequence[Any],
    out: Any,
    out_dtype: Any,
    precision: Precision,
    wants_shortcut: bool = False,
) -> Any:
    if type(precision) is not str or out_dtype is not None:
        _, out_dtype, _, precision, _ = plain_options(IDENTITY, out_dtype, (), precision, False)
    target = out
    if out is not None:
        target = _writable(out)
        out_dtype = out_dtype or dtypes.parse(type_of(target), "out").name
    key: list[Any] = [subscripts, out_dtype, precision]
    arrays: list[Any] = []
    for operand in operands:
        arrays.append(array := viewable(operand, f"operand {len(arrays)}"))
        dtype = type_of(array)
        key += array.shape, type(dtype), dtype  # so that no two frameworks' types are ever compared
    try:
        program = _programs.get(tuple(key))
    except TypeError:  # a size is a compiler's symbol
        program, key = None, []
    if program is None:
        program, wants_shortcut = _planned(subscripts, arrays, out_dtype, precision), False
        if key:
            make_room(_programs, _MAX_PROGRAMS)
            _programs[tuple(key)] = program
    if out is None:
        result = program.run(arrays, None)
        if wants_shortcut and all(map(operator.is_, arrays, operands)):
            program.remember(subscripts, arrays)
        return result
    if tuple(target.shape) != program.shape:
        raise ValueError(f"out has shape {tuple(target.shape)}, but the result has shape {program.shape}")
    program.run(arrays, target)
    return out


def _writable(out: Any) -> Any:
    if (adapter := adapter_for(out)) is None:
        raise TypeError(f"out must be {KINDS}, not {type(out).__name__}")
    if adapter is dlpack:  # the steps will see only its memory
        adapter.prepare_to_write(out)
    return viewable(out, "out")


def _planned(subscripts: Any, arrays: Sequence[Any], out_dtype: Any, precision: Precision) -> Program:
    if not isinstance(subscripts, str):
        raise TypeError(f'subscripts must be a string such as "ij,jk->ik", not {type(subscripts).__name__}')
    if isinstance(out_dtype, tuple):
        raise TypeError(f"out_dtype must be one type, not {out_dtype!r}")
    plain_options(IDENTITY, None, (), precision, False)
    if precision in ROUNDING_PRECISIONS:
        raise ValueError(f'precision="{precision}" needs a quantised b, which einsum does not take')
    shapes = [tuple(array.shape) for array in arrays]
    types = [dtypes.parse(type_of(array), f"operand {at}") for at, array in enumerate(arrays)]
    return program_of(parse(subscripts, shapes), shapes, types, out_dtype, precision)


def tensordot(a: Any, b: Any, axes: int | Sequence[int | Sequence[int]] = 2) -> Any:
    """Sum products over pairs of axes, as `numpy.tensordot` does. The other axes of `a` come first.

    Args:
        axes: the axes of `a` and those of `b` that they meet; or a count of the last of `a` and first of `b`.
    """
    if not (hasattr(a, "shape") and hasattr(b, "shape")):
        a, b = viewable(a, "a"), viewable(b, "b")
    of_a, of_b = _paired_axes(axes, tuple(a.shape), tuple(b.shape))
    letters = [_letter(axis) for axis in range(len(a.shape) + len(b.shape))]
    left, right = letters[: len(a.shape)], letters[len(a.shape) :]
    for in_a, in_b in zip(of_a, of_b, strict=True):
        right[in_b] = left[in_a]
    kept = [x for x in left if x not in right] + [x for x in right if x not in left]
    return einsum(f"{''.join(left)},{''.join(right)}->{''.join(kept)}", a, b)


def _letter(position: int) -> str:
    return ascii_letters[position] if position < len(ascii_letters) else chr(_MORE_LETTERS + position)


def _paired_axes(axes: Any, a: tuple[int, ...], b: tuple[int, ...]) -> tuple[list[int], list[int]]:
    try:
        if _is_one(axes):
            count = operator.index(axes)
            of_a, of_b = list(range(-count, 0)), list(range(count))
        else:
            count = 0
            of_a, of_b = ([operator.index(x) for x in ([own] if _is_one(own) else own)] for own in axes)
    except (TypeError, ValueError):
        raise TypeError(
            f"axes must be an integer, or a pair of axes or of lists of them, not {axes!r}"
        ) from None
    if count < 0 or len(of_a) != len(of_b):
        raise ValueError(f"axes={axes!r} does not name as many axes of a as of b")
    for name, own, shape in (("a", of_a, a), ("b", of_b, b)):
        rank = len(shape)
        if not all(-rank <= axis < rank for axis in own) or len({axis % rank for axis in own}) < len(own):
            raise ValueError(f"axes={axes!r} does not name distinct axes of {name}, which has shape {shape}")
    for in_a, in_b in zip(of_a, of_b, strict=True):
        if a[in_a] != b[in_b]:
            raise ValueError(f"axis {in_a} of a has size {a[in_a]}, but axis {in_b} of b has size {b[in_b]}")
    return of_a, of_b


def _is_one(axes: Any) -> bool:
    return not isinstance(axes, tuple | list | range) and getattr(axes, "ndim", 0) == 0
