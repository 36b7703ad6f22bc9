"""Reads Python objects, NumPy arrays and tensors from IR."""

from __future__ import annotations

from enum import IntEnum

from ..ir import I32, I64, POINTER, VOID, Function, Value, Variable
from ..native import BYTES_CONTENT


class Kind(IntEnum):
    ABSENT = 0
    FLOAT = 1
    ARRAY = 2
    TENSOR = 3
    PACKED = 4


class Readers(IntEnum):
    """Byte offsets in the process's one table. All from HANDLE_OFFSET is zero until tensors are met."""

    NONE_TYPE = 0
    FLOAT_TYPE = 8
    ARRAY_TYPE = 16
    NEW_ARRAY = 24  # PyArray_Empty
    PACKED_WORDS = 32  # the name of an attribute: bytes that hold a number for the layout, and the address
    PACKED_TYPE = 40
    HANDLE_OFFSET = 48
    UNREADABLE_IF = 56
    COUNT_OF = 64
    ADDRESS = 72
    STORAGE_BYTES = 80
    STORAGE_OFFSET = 88
    TENSOR_TYPE = 96  # a kind's types are written last, as they are what makes a reader use the rest
    PARAMETER_TYPE = 104


class ArrayField(IntEnum):
    """The byte offsets that NumPy's ABI fixes."""

    DATA = object.__basicsize__
    RANK = DATA + 8
    SHAPE = DATA + 16
    STRIDES = DATA + 24
    DESCRIPTOR = DATA + 40
    FLAGS = DATA + 48


def word(place: Value, offset: Value | int) -> Value:
    return (place + offset).load(I64)


def pointer(place: Value, offset: Value | int) -> Value:
    return (place + offset).load(POINTER)


def type_of(x: Value) -> Value:
    return word(x, object.__basicsize__ - 8)


def item(f: Function, of_tuple: Value, index: Value | int) -> Value:
    return f.call("PyTuple_GetItem", POINTER, of_tuple, index)


def release(f: Function, *objects: Value) -> None:
    """Any may be null."""
    for x in objects:
        f.call("Py_DecRef", VOID, x)


def owned(f: Function, x: Value) -> Value:
    f.call("Py_IncRef", VOID, x)
    return x


def none(f: Function) -> Value:
    return f.address_of("_Py_NoneStruct")


def of_tensor(f: Function, readers: Value, x: Value, what: Readers) -> Value:
    """The answer of one of the framework's functions, or -1 if it fails."""
    answer, handle = f.stack(8), x + word(readers, Readers.HANDLE_OFFSET)
    status = f.call(pointer(readers, what), I32, handle, answer)
    return status.equals(0).where(answer.load(I64), -1)


def of_packed(f: Function, readers: Value, x: Value, index: int) -> Value:
    """One of its two words, or 0 if it has not been made whole."""
    found = Variable(f.index(0))
    words = f.call("PyObject_GetAttr", POINTER, x, pointer(readers, Readers.PACKED_WORDS))
    for is_missing in f.either(words.equals(0)):
        if is_missing:
            f.call("PyErr_Clear")
        else:
            found.value = word(words, BYTES_CONTENT + 8 * index)
    release(f, words)
    return found.value
