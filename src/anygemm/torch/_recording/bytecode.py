"""What a function's bytecode shows without running it."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Iterator
from typing import NamedTuple

_STATE_CHANGES = {"STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME", "PUSH_EXC_INFO"}
_UNSEEN_TESTS = {"IS_OP", "MATCH_SEQUENCE", "MATCH_MAPPING"}  # a stand-in is not asked, so cannot refuse


class Summary(NamedTuple):
    refusal: str | None  # why it must not be run on stand-ins
    tests_for_none: bool
    global_names: frozenset[str]


@functools.lru_cache(maxsize=1024)
def summary(code: types.CodeType) -> Summary:
    found = instructions(code)
    operations = {x.opname for x in found}
    refusal = None
    if operations & _STATE_CHANGES:
        refusal = "it imports, assigns a global, or has a try or with block"
    elif operations & _UNSEEN_TESTS:
        refusal = "it compares identities, or matches a pattern"
    elif any(map(_has_a_while_loop, _with_inner_functions(code))):
        refusal = "it has a while loop"
    names = frozenset(x.argval for x in found if x.opname == "LOAD_GLOBAL")
    return Summary(refusal, any(name.endswith("_NONE") for name in operations), names)


def instructions(code: types.CodeType) -> list[dis.Instruction]:
    """The instructions of the code, including those of its lambdas and comprehensions."""
    return [x for each in _with_inner_functions(code) for x in _own_instructions(each)]


def _own_instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]


def _with_inner_functions(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner_functions(constant)


def _has_a_while_loop(code: types.CodeType) -> bool:
    own = _own_instructions(code)
    targets = [jump.argval for jump in own if "BACKWARD" in jump.opname]
    return any(next(x for x in own if x.offset >= target).opname != "FOR_ITER" for target in targets)
