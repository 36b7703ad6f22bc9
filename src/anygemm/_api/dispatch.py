"""Finds the prepared call for some arguments, under a key that is cheap to build."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from math import prod
from typing import Any

import numpy as np

from .._arrays import KINDS, Adapter, Layout, adapter_for, is_plain, plain, to_array
from .._core.errors import UnsupportedError
from .._core.eviction import make_room
from .._core.problem import CPU
from .._planner.select import Choice
from .._runtime import forking
from .call import Call
from .families import member_of
from .pack import Packed
from .request import BETA, TERMS, Operand, Options, Request, translate
from .shortcuts import Shortcuts
from .upper_layers import taker

MAX_CALLS = 4096

# The operands of a call: a, b, then TERMS, then the epilogue's arguments.
Operands = Sequence[Any]
_NAMES = ("a", "b", *TERMS)
_EPILOGUE = Options._fields.index("epilogue")  # the warm path takes its options as a plain tuple
_NUMBER_TYPES: dict[type, type] = {float: float, bool: bool, int: int, complex: complex}

_inspectors: dict[type, Callable[[Any], tuple[Hashable, int]]] = {Packed: Packed._inspect}


class Dispatcher:
    """The calls prepared under one choice of engine and algorithm."""

    def __init__(self, choice: Choice, check: Callable[[Request], None] | None = None) -> None:
        self.choice = choice
        self.calls: dict[Hashable, Call] = {}
        self.shortcuts = Shortcuts()
        self._need_plain_b: dict[Hashable, None] = {}  # calls whose engine cannot read b's panels
        self._families: dict[Hashable, Call] = {}  # one call for each range of M that has been met
        self.check = check

    def run_by_shortcut(self, operands: Operands, out: Any, options: tuple[Any, ...]) -> Any:
        """Try the native shortcuts, and then `run`. It misses those of bare calls: see `Shortcuts`."""
        result = self.shortcuts.find(options, *operands, out)
        return self.run(operands, out, options, wants_shortcut=True) if result is None else result

    def run(
        self, operands: Operands, out: Any, options: tuple[Any, ...], wants_shortcut: bool = False
    ) -> Any:
        """Find or prepare the call, and run it. A user's options must have been through `plain_options`."""
        key: list[Any] = [options]
        pointers, numbers = [], []
        for operand in operands:
            if operand is None:
                key.append(None)
            elif inspect := _inspectors.get(type(operand)):
                layout, pointer = inspect(operand)
                key.append(layout)
                pointers.append(pointer)
            elif kind := _NUMBER_TYPES.get(type(operand)):
                key.append((kind, operand == 0) if len(key) == BETA + 1 else kind)
                numbers.append(operand)
            else:
                return self._run_unfamiliar(operands, out, options)
        key.append(len(pointers) > 1 and pointers[0] == pointers[1])  # as in a symmetric product
        outs: Sequence[tuple[Any, Adapter] | None] = ()
        if out is not None:
            outs = _adapted_outs(out, options[_EPILOGUE].several)
            key.append((0, *[entry and entry[1].inspect(entry[0])[0] for entry in outs]))
        try:
            call = self.calls[tuple(key)]
        except (KeyError, TypeError):
            call = None
        if call is None:
            return self._run_cold(key, operands, out, outs, Options(*options), pointers, numbers)
        if wants_shortcut and call.shortcuts_left > 0:
            call.shortcuts_left -= 1
            self.shortcuts.remember(operands, out, Options(*options), call)
        return call.run(pointers, numbers, outs)

    def prepared(self, operands: Operands, options: tuple[Any, ...]) -> Call | None:
        """The cached call for exactly these operands and no `out`. None if there is none, or for numbers."""
        if not all(x is None or type(x) in _inspectors for x in operands):
            return None
        inspected = [x if x is None else _inspectors[type(x)](x) for x in operands]
        first, *others = [entry[1] for entry in inspected if entry]
        return self.calls.get((options, *[entry and entry[0] for entry in inspected], others[:1] == [first]))

    def _run_unfamiliar(self, operands: Operands, out: Any, options: tuple[Any, ...]) -> Any:
        """Convert an operand of a new or unreadable class, or hand the call over to its framework."""
        if take_over := _claimant(operands):
            return take_over(self, operands, out, options)
        return self.run(standardised(operands, Options(*options).is_map), out, options)

    def prepare(
        self, operands: Operands, out: Any, options: Options, uses_ranges: bool = True
    ) -> tuple[Call, Operands]:
        """Plan and compile for standardised operands. Returns the operands that the call is for."""
        request = describe(operands, out, options)
        if self.check:
            self.check(request)
        translation = translate(request)
        arrays = [*operands, *(out if isinstance(out, tuple | list) else [out])]

        def planned() -> tuple[Call, Operands]:
            with forking.postponed if translation.problem.device == CPU else contextlib.nullcontext():
                return Call(
                    request, translation, arrays, self.choice._replace(uses_ranges=uses_ranges)
                ), operands

        if request.encoding is None or not request.encoding.is_in_panels:
            return planned()
        if translation.takes_b_whole:
            with contextlib.suppress(UnsupportedError):
                return planned()
        return self.prepare(_with_plain_b(operands), out, options)

    def _run_cold(
        self,
        key: list[Any],
        operands: Operands,
        out: Any,
        outs: Sequence[tuple[Any, Adapter] | None],
        options: Options,
        pointers: list[int],
        numbers: list[Any],
    ) -> Any:
        keys, has_one_address, arrays = key[1 : 1 + len(operands)], key[1 + len(operands)], operands
        if outs:
            keys, arrays = [*keys, *key[-1][1:]], [*operands, *(entry and entry[0] for entry in outs)]
        member = member_of(keys, arrays, options.is_grouped, has_one_address)
        sibling = member and self._families.get((options, member.family))
        # A sibling has passed all the checks below, as this call would.
        if member and sibling and prod(member.leading) == 1:
            call = sibling
        elif member and sibling and sibling.resize:
            own = translate(describe(operands, out, options)) if outs else None
            call = sibling.with_rows(member.leading, operands[0], own)
        else:
            if take_over := _claimant(operands):
                return take_over(self, operands, out, options)
            if tuple(key) in self._need_plain_b:
                return self.run(_with_plain_b(operands), out, options)
            readable = standardised(operands, options.is_map)
            if any(new is not old for new, old in zip(readable, operands, strict=True)):
                return self.run(readable, out, options)
            if not all(is_plain(*entry) for entry in outs if entry):
                translate(describe(operands, out, options))  # a copy would hide that `out` overlaps itself
                return self._run_through_copies(operands, outs, options)
            call, used = self.prepare(operands, out, options, uses_ranges=not sibling)
            if used is not operands:
                make_room(self._need_plain_b, MAX_CALLS)
                self._need_plain_b[tuple(key)] = None
                return self.run(used, out, options)
            if member:
                make_room(self._families, MAX_CALLS)
                self._families[options, member.family] = call
            if member and out is None:
                self.shortcuts.remember_range(operands, options, call)
            if hasattr(call.adapter, "check"):
                self.shortcuts.load()
        make_room(self.calls, MAX_CALLS)
        self.calls[tuple(key)] = call
        return call.run(pointers, numbers, outs)

    def forget(self) -> None:
        for cache in (self.calls, self.shortcuts, self._need_plain_b, self._families):
            cache.clear()

    def _run_through_copies(
        self, operands: Operands, outs: Sequence[tuple[Any, Adapter] | None], options: Options
    ) -> Any:
        """For a byte-swapped or lazily conjugated `out`: compute into a plain copy, and then assign it."""
        several = options.epilogue.several
        for array, adapter in filter(None, outs):
            adapter.prepare_to_write(array)
        stand_ins = tuple(entry and plain(*entry) for entry in outs)
        computed = self.run(operands, stand_ins if several else stand_ins[0], options)
        results = list(computed) if several else [computed]
        for position, entry in enumerate(outs):
            if entry:
                entry[0][...] = results[position]
                results[position] = entry[0]
        return tuple(results) if several else results[0]


def _claimant(operands: Operands) -> Any:
    """The upper layer whose framework must see the call, to differentiate or trace it, if there is one."""
    for position, operand in enumerate(operands):
        adapter: Any = adapter_for(operand)
        if hasattr(adapter, "claims") and adapter.claims(operand, is_first=position == 0):
            return taker(adapter.FRAMEWORK)
    return None


def _with_plain_b(operands: Operands) -> Operands:
    return [operands[0], operands[1]._plain, *operands[2:]]


def operand_names(count: int, is_grouped: bool = False) -> list[str]:
    arguments = (f"args[{index}]" for index in range(count - len(_NAMES) - is_grouped))
    return [*_NAMES, *arguments, *["offsets"] * is_grouped]


def standardised(operands: Operands, is_map: bool = False) -> list[Any]:
    named = zip(operands, operand_names(len(operands)), strict=True)
    return [None if is_map and name == "b" else standard(operand, name) for operand, name in named]


def standard(operand: Any, name: str) -> Any:
    """None, a Python number, a Packed, or an array whose memory holds its values."""
    if isinstance(operand, np.generic):
        operand = operand.item()
    if operand is None and name not in TERMS:
        raise TypeError(f"{name} is None")
    if isinstance(operand, Packed):
        if name != "b":
            raise TypeError(f"{name} is a packed matrix, which only b can be")
    elif isinstance(operand, int | float | complex):
        if type(operand) not in _NUMBER_TYPES:  # a subclass, such as an enum
            operand = next(kind(operand) for kind in _NUMBER_TYPES if isinstance(operand, kind))
    elif operand is not None:
        operand, adapter = to_array(operand, name)
        _inspectors[type(operand)] = adapter.inspect
    return operand


def describe(operands: Operands, out: Any, options: Options) -> Request:
    described: dict[str, Operand] = {}
    names = operand_names(len(operands), options.is_grouped)
    for name, operand in zip(names, operands, strict=True):
        if isinstance(operand, Packed):
            described[name] = operand._layout
        elif adapter := adapter_for(operand):
            described[name] = adapter.layout(operand, name)
        elif operand is not None:
            described[name] = _NUMBER_TYPES[type(operand)]
    outs: tuple[Layout | None, ...] = ()
    if out is not None:
        adapted = _adapted_outs(out, options.epilogue.several)
        outs = tuple(entry and entry[1].layout(entry[0], "out") for entry in adapted)
    adapter, b, beta = adapter_for(operands[0]), operands[1], operands[BETA]
    return Request(
        described,
        outs,
        options,
        beta_is_zero=type(beta) in _NUMBER_TYPES and beta == 0,
        result_alignment=adapter.RESULT_ALIGNMENT if adapter else 1,
        encoding=b._encoding if isinstance(b, Packed) else None,
        has_one_address=0 != _address(operands[0]) == _address(b),
    )


def _address(operand: Any) -> int:
    """The address of an array's first element, or 0 for anything that has no memory."""
    adapter = adapter_for(operand)
    return adapter.inspect(operand)[1] if adapter else 0


def _adapted_outs(out: Any, several: bool) -> list[tuple[Any, Adapter] | None]:
    if several != isinstance(out, tuple | list) or (several and not out):
        form = "a tuple of arrays, with None for one to allocate," if several else "one array,"
        raise TypeError(f"out must be {form} like what the epilogue returns, not {type(out).__name__}")
    adapted: list[tuple[Any, Adapter] | None] = []
    for array in out if several else (out,):
        adapter = adapter_for(array)
        if adapter is None and array is not None:
            raise TypeError(f"out must be {KINDS}, not {type(array).__name__}")
        adapted.append((array, adapter) if adapter else None)
    return adapted
