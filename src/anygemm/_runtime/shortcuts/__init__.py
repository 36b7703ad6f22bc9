"""Native functions that check a warm call's operands and repeat it, in place of microseconds of Python.

An attempt is such a function for one set of layouts. It returns None for operands that it does not suit.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._core.protocols import Launch, Resizer
from .. import forking, native
from ..ir import Module
from ..pool import direct_job
from . import attempts, keys
from .readers import Kind as Kind
from .readers import Readers

Attempt = Callable[..., Any]

_PYARRAY_EMPTY = 184  # its place in NumPy's C interface
_ENTRIES = ("key", "find", "call_if", "repeat")
PYTHON_IMPORTS = (*keys.PYTHON_IMPORTS, *attempts.PYTHON_IMPORTS)


class Check(NamedTuple):
    """What an attempt asks of one operand. An array's layout is in the key that found the attempt."""

    kind: Kind
    type: type
    span: int = 0  # how many elements of storage a tensor reaches over
    item_bytes: int = 0


class Checks(NamedTuple):
    operands: Sequence[Check]
    states: Sequence[tuple[Callable[[], Any], Any]] = ()  # each function must return this very object
    guards: Sequence[Callable[..., bool]] = ()  # of the tensors' layouts: one for all, or one for each


class Steps(NamedTuple):
    """A prepared call. Its pointers are the arrays', with `out` last, and then those of what it allocates."""

    launches: Sequence[Launch]
    allocators: Sequence[Callable[..., Any]]  # of new results, and then of any workspace
    stream: Callable[[], int]
    results: int | None = None  # how many, if they are returned in a tuple
    has_workspace: bool = False
    finish: Callable[[Any], Any] | None = None  # for a result that is not returned as it was allocated
    has_out: bool = False
    before_writing: Callable[[Any], object] | None = None  # takes a tuple of the tensor that is `out`
    clashes: Sequence[tuple[int, int, int, int]] = ()  # two slots, and bounds on the distances that overlap
    has_one_address: bool | None = None  # whether the first two arrays must start at one place, or must not


class Rows(NamedTuple):
    """Lets `a` have any M between two bounds, in a call on NumPy matrices with one new result."""

    fewest: int
    most: int
    columns: int
    dtype: np.dtype[Any]
    resize: Resizer


class TensorAccess(NamedTuple):
    """How native code reads a framework's tensors: by C functions of (handle, pointer to the answer)."""

    types: tuple[type, type]
    handle_offset: int  # in the Python object
    unreadable_if: str  # an attribute that is True for tensors whose guards must not be called
    elements: int
    address: int
    storage_bytes: int
    storage_offset: int


def read_tensors_by(access: TensorAccess) -> None:
    _kept.append(access)
    types, offset, attribute, *functions = access
    words = struct.pack("8q", offset, id(attribute), *functions, *map(id, types))
    ctypes.memmove(_readers + Readers.HANDLE_OFFSET, words, len(words))


def read_packed_by(kind: type, attribute: str) -> None:
    _kept.append((kind, attribute))
    ctypes.memmove(_readers + Readers.PACKED_WORDS, struct.pack("2q", id(attribute), id(kind)), 16)


def key(tag: Hashable, operands: Sequence[Any], for_any_rows: bool = False) -> Hashable:
    """Where `finder` looks for these operands, or None if it cannot read them."""
    layouts: bytes | None = _binders()["key"](_for_readers)(*operands)
    if layouts and for_any_rows:
        layouts = layouts[: keys.ROWS] + b"\xff" * 8 + layouts[keys.ROWS + 8 :]
    return layouts if layouts is None or tag is None else (tag, layouts)


def finder(table: dict[Hashable, tuple[Attempt, ...]]) -> Callable[..., Any]:
    """`find(tag, *operands)` gives the first result of the attempts under their key, or None."""
    return _binders()["find"]((_for_readers, table.get))


def call_if(checks: Checks, function: Callable[..., Any]) -> Attempt:
    """An attempt that passes the operands to a function."""
    return _binders()["call_if"]((*_checking(checks), function))


def repeat(checks: Checks, steps: Steps, rows: Rows | None = None) -> Attempt:
    """An attempt that runs a prepared call."""
    several = -1 if steps.results is None else steps.results
    words = [steps.has_out, steps.has_workspace, several, *(rows[:3] if rows else (0, 0, 0))]
    direct = None
    if len(steps.launches) == 1 and not steps.has_workspace and steps.results is None:
        arrays = sum(x.kind in (Kind.ARRAY, Kind.TENSOR, Kind.PACKED) for x in checks.operands)
        direct = direct_job(steps.launches[0], arrays + len(steps.allocators))
    words += (direct.function, direct.rows) if direct else (0, 0)
    words.append(-1 if steps.has_one_address is None else steps.has_one_address)
    words += [len(steps.clashes), *(word for clash in steps.clashes for word in clash)]
    work = tuple(steps.launches), tuple(steps.allocators), steps.stream, steps.finish, steps.before_writing
    job, for_rows = struct.pack(f"{len(words)}q", *words), (rows.resize, rows.dtype) if rows else (None, None)
    return _binders()["repeat"]((*_checking(checks), job, *work, *for_rows, direct and direct.job))


def _checking(checks: Checks) -> tuple[Any, ...]:
    """The first items of an attempt's tuple, in the order of `attempts.Bound`."""
    operands = checks.operands
    words = [_readers, len(operands)]
    words += [word for x in operands for word in (x.kind, id(x.type), x.span, x.item_bytes)]
    return struct.pack(f"{len(words)}q", *words), tuple(checks.guards), tuple(checks.states)


def _of_numpys_interface(index: int) -> int:
    table = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    return int(table[index])


_kept: list[object] = []  # native code holds the addresses of their objects
_from_the_start = id(type(None)), id(float), id(np.ndarray), _of_numpys_interface(_PYARRAY_EMPTY)
_readers = native.permanent(struct.pack("4q", *_from_the_start).ljust(max(Readers) + 8, b"\0"))
_for_readers = struct.pack("q", _readers)


@forking.once
def _binders() -> dict[str, native.Binder]:
    def write() -> Module:
        module = Module()
        keys.write(module)
        attempts.write(module)
        return module

    return native.load("shortcuts", write, _ENTRIES, native.addresses(ctypes.pythonapi, *PYTHON_IMPORTS))
