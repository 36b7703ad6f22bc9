"""Builds the key of some operands, and tries the attempts that are stored under it. It is IR."""

from __future__ import annotations

from ..ir import F64, I32, I64, POINTER, Function, Module, Value, Variable
from ..native import BYTES_CONTENT, call_python, variadic
from .readers import (
    ArrayField,
    Readers,
    item,
    none,
    of_packed,
    of_tensor,
    owned,
    pointer,
    release,
    type_of,
    word,
)

PYTHON_IMPORTS = (
    *("Py_IncRef", "Py_DecRef", "PyBytes_FromStringAndSize", "PyFloat_AsDouble", "PyObject_GetAttr"),
    *("PyObject_Vectorcall", "PyTuple_GetItem", "PyTuple_New", "PyTuple_SetItem", "PyTuple_Size"),
    *("PyErr_Clear", "_Py_NoneStruct", "_Py_FalseStruct"),
)
MAX_OPERANDS = 16
ROWS = 24  # where a key has the first size of its first operand, if that is an array

_TYPE_CODES = object.__basicsize__ + 8  # in a descriptor: the kind, byte order and type number
_MAX_RANK = 8
_KEY_BYTES = MAX_OPERANDS * (24 + 16 * _MAX_RANK)


def write(module: Module) -> None:
    layouts = _layouts(module)
    _key(module, layouts)
    _find(module, layouts, _try_all(module))


def _layouts(module: Module) -> Function:
    """Fills in a key and returns its size, or 0. It has an array's layout, but only a tensor's count."""
    f = module.function("layouts", POINTER, POINTER, I64, POINTER, result=I64)
    readers, operands, count, key = f.arguments
    with f.when(count > MAX_OPERANDS):
        f.return_(0)
    size = Variable(f.index(0))

    def append(value: Value) -> None:
        (key + size.value).store(value)
        size.value += 8

    for position in f.range(count):
        x = pointer(operands, position * 8)
        append(kind := type_of(x))
        is_absent, is_float, is_array, is_packed, is_tensor, is_parameter = (
            kind.equals(word(readers, field)) for field in Readers if field.name.endswith("_TYPE")
        )
        with f.when(~(is_absent | is_float | is_array | is_packed | is_tensor | is_parameter)):
            f.return_(0)
        with f.when(is_float):  # a beta of zero makes another call
            append(f.call("PyFloat_AsDouble", F64, x).equals(0).where(1, 0))
        with f.when(is_array):
            with f.when((rank := (x + ArrayField.RANK).load(I32).to(I64)) > _MAX_RANK):
                f.return_(0)
            append(word(pointer(x, ArrayField.DESCRIPTOR), _TYPE_CODES))
            append(rank)
            for axis in f.range(rank):
                append(word(pointer(x, ArrayField.SHAPE), axis * 8))
                append(word(pointer(x, ArrayField.STRIDES), axis * 8))
        with f.when(is_packed):
            append(of_packed(f, readers, x, 0))
        with f.when(is_tensor | is_parameter):
            flag = f.call("PyObject_GetAttr", POINTER, x, pointer(readers, Readers.UNREADABLE_IF))
            release(f, flag)
            with f.when(flag.differs(f.address_of("_Py_FalseStruct"))):
                f.call("PyErr_Clear")
                f.return_(0)
            append(of_tensor(f, readers, x, Readers.COUNT_OF))
    f.return_(size.value)
    return f


def _key(module: Module, layouts: Function) -> None:
    f, bound, operands, count = variadic(module, "key")
    key = f.stack(_KEY_BYTES)
    size = f.call(layouts, I64, pointer(bound, BYTES_CONTENT), operands, count, key)
    with f.when(size.equals(0)):
        f.return_(owned(f, none(f)))
    f.return_(f.call("PyBytes_FromStringAndSize", POINTER, key, size))


def _try_all(module: Module) -> Function:
    """Returns the first result of the attempts under a key, or None.

    Unlike PyDict_GetItem, a dict's `get` gives a reference of our own, which no other thread can free.
    """
    f = module.function("try_all", POINTER, POINTER, POINTER, I64, POINTER, I64, result=POINTER)
    look_up, tag, layouts, size, operands, count = f.arguments
    key = Variable(f.call("PyBytes_FromStringAndSize", POINTER, layouts, size))
    with f.when(key.value.equals(0)):
        f.return_(0)
    with f.when(tag.differs(none(f))):
        with f.when((pair := f.call("PyTuple_New", POINTER, 2)).equals(0)):
            release(f, key.value)
            f.return_(0)
        for position, part in enumerate((owned(f, tag), key.value)):
            f.call("PyTuple_SetItem", I32, pair, position, part)
        key.value = pair
    found = call_python(f, look_up, key.value)
    release(f, key.value)
    with f.when(found.equals(0) | found.equals(none(f))):
        f.return_(found)
    for index in f.range(f.call("PyTuple_Size", I64, found)):
        result = _call(f, item(f, found, index), operands, count)
        with f.when(result.differs(none(f))):
            release(f, found)
            f.return_(result)
        release(f, result)
    release(f, found)
    f.return_(owned(f, none(f)))
    return f


def _call(f: Function, function: Value, arguments: Value, count: Value) -> Value:
    return f.call("PyObject_Vectorcall", POINTER, function, arguments, count, f.constant(POINTER, 0))


def _find(module: Module, layouts: Function, try_all: Function) -> None:
    """Takes a tag and the operands. With no `out`, a NumPy matrix is first looked for with any M."""
    f, bound, given, total = variadic(module, "find")
    readers, look_up = pointer(item(f, bound, 0), BYTES_CONTENT), item(f, bound, 1)
    key, operands, count = f.stack(_KEY_BYTES), given + 8, total - 1
    with f.when((size := f.call(layouts, I64, readers, operands, count, key)).equals(0)):
        f.return_(owned(f, none(f)))
    arguments = look_up, pointer(given, 0), key, size, operands, count
    is_array = word(key, 0).equals(word(readers, Readers.ARRAY_TYPE))
    has_no_out = pointer(operands, (count - 1) * 8).equals(none(f))
    with f.when(is_array & has_no_out), f.when(word(key, ROWS - 8).equals(2)), f.when(word(key, ROWS) > 1):
        rows = word(key, ROWS)
        (key + ROWS).store(f.index(-1))
        with f.when((result := f.call(try_all, POINTER, *arguments)).differs(none(f))):
            f.return_(result)
        release(f, result)
        (key + ROWS).store(rows)
    f.return_(f.call(try_all, POINTER, *arguments))
