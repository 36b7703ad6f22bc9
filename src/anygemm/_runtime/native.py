"""Generated code as Python functions. It follows CPython's C conventions, so no extension is needed."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from . import llvm
from .ir import I32, I64, POINTER, Function, Module, Value

_METH_FASTCALL = 0x80
BYTES_CONTENT = bytes.__basicsize__ - 1  # what PyBytes_AS_STRING adds to an address

_calloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
    ("PyMem_RawCalloc", ctypes.pythonapi)
)
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class Binder(NamedTuple):
    """Makes a function whose code is given an object before its arguments, as a method's is given `self`."""

    address: int
    definition: int  # a PyMethodDef

    def __call__(self, first: object) -> Callable[..., Any]:
        function: Callable[..., Any] = _new_function(self.definition, first, None)
        return function


def load(
    key: str, write: Callable[[], Module], entries: Sequence[str], imports: Mapping[str, int]
) -> dict[str, Binder]:
    """As `llvm.load`."""
    key = f"{key} {object.__basicsize__} {bytes.__basicsize__}"
    imports = {**imports, **addresses(ctypes.pythonapi, "PyErr_BadArgument")}
    code = llvm.load(key, write, llvm.Machine(llvm.host_triple(), far=True), entries, imports)
    binders: dict[str, Binder] = {}
    for name, address in zip(entries, code, strict=True):
        definition = struct.pack("PPiP", permanent(name.encode() + b"\0"), address, _METH_FASTCALL, 0)
        binders[name] = Binder(address, permanent(definition))
    return binders


def addresses(library: ctypes.CDLL, *names: str) -> dict[str, int]:
    return {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names}


def permanent(content: bytes) -> int:
    """A copy that outlives the interpreter, as other threads may."""
    if not (address := _calloc(len(content), 1)):
        raise MemoryError("no memory is left to load a kernel")
    ctypes.memmove(address, content, len(content))
    return int(address)


def variadic(module: Module, name: str) -> tuple[Function, Value, Value, Value]:
    """Start a function. Gives it, the object that it is bound to, the array of arguments and their count."""
    f = module.function(name, POINTER, POINTER, I64, result=POINTER, exported=True)
    bound, arguments, count = f.arguments
    return f, bound, arguments, count


def fast_call(module: Module, name: str, count: int) -> tuple[Function, Value, list[Value]]:
    """Start a function of `count` arguments. Gives it, the object that it is bound to, and the arguments."""
    f, bound, arguments, given = variadic(module, name)
    with f.when(given.differs(count)):
        f.call("PyErr_BadArgument", I32)
        f.return_(0)
    return f, bound, [(arguments + 8 * index).load(POINTER) for index in range(count)]


def call_python(f: Function, function: Value, *arguments: Value) -> Value:
    """The result, or null with an exception set."""
    listed = f.stack(8 * len(arguments))
    for index, argument in enumerate(arguments):
        (listed + 8 * index).store(argument)
    return f.call("PyObject_Vectorcall", POINTER, function, listed, len(arguments), f.constant(POINTER, 0))
