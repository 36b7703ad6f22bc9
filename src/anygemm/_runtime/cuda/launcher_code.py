"""The native side of a launch, as IR: it copies a job's frame, fills in the blanks and makes the calls."""

from __future__ import annotations

from enum import IntEnum

from .. import native
from ..ir import F64, I32, I64, POINTER, VOID, Function, Module, Value, Variable

ENTRY = "launch_kernel"
PYTHON_IMPORTS = (
    *(
        "PyTuple_GetItem",
        "PySequence_GetItem",
        "PyLong_AsLongLong",
        "PyFloat_AsDouble",
        "PyLong_FromLongLong",
    ),
    *("PyErr_Occurred", "Py_DecRef", "PyEval_SaveThread", "PyEval_RestoreThread", "PyObject_Vectorcall"),
    "PyBool_FromLong",
)
DRIVER_CALLS = ("cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2")
LINE = 64  # a frame is whole lines
MAX_ARGUMENTS = 16  # integers or pointers. Every function is given them all, and ignores those it lacks.


class LaunchField(IntEnum):
    """Byte offsets in a job, which never changes. The blanks follow the frame, and then the calls' places.

    A call, in the frame, is the address of a function and its arguments.
    """

    GET_CONTEXT = 0  # the first three are the addresses of DRIVER_CALLS
    PUSH_CONTEXT = 8
    POP_CONTEXT = 16
    CONTEXT = 24  # the one that the calls are for
    FRAME_BYTES = 32
    BLANKS = 40  # how many
    CALLS = 48
    FRAME = 56


class BlankSource(IntEnum):
    """A blank is three words: its place in the frame, its source, and an index. The source is added to it."""

    FRAME = 0  # the address of the frame's copy
    STREAM = 1
    POINTER = 2
    INTEGER = 3
    FLOAT = 4


def write() -> Module:
    """A `Launch`, bound to a job and to functions that raise for a failed call and for a failed context."""
    module = Module()
    f, bound, call = native.fast_call(module, ENTRY, 3)
    job = f.call("PyTuple_GetItem", POINTER, bound, 0) + native.BYTES_CONTENT
    size, blanks = (job + LaunchField.FRAME_BYTES).load(I64), (job + LaunchField.BLANKS).load(I64)
    frame = f.emit(POINTER, f"alloca i8, {size}, align {LINE}")  # so threads share nothing
    for offset in f.range(0, size, LINE):
        (frame + offset).store((job + LaunchField.FRAME + offset).load(I64[LINE // 8]))
    for position in f.range(blanks):
        _fill(f, frame, job + LaunchField.FRAME + size + position * 24, *call)

    thread = f.call("PyEval_SaveThread", POINTER)  # the driver waits when its queue is full
    status, has_entered = _call_in_context(f, job, frame, job + LaunchField.FRAME + size + blanks * 24)
    f.call("PyEval_RestoreThread", VOID, thread)
    with f.when(status.equals(0)):
        f.return_(f.call("PyBool_FromLong", POINTER, 1))

    number = f.call("PyLong_FromLongLong", POINTER, status.to(I64))
    _leave_on_error(f)
    fail = f.call("PyTuple_GetItem", POINTER, bound, has_entered.where(f.index(1), 2))
    result = native.call_python(f, fail, number)
    f.call("Py_DecRef", VOID, number)
    f.return_(result)
    return module


def _call_in_context(f: Function, job: Value, frame: Value, places: Value) -> tuple[Value, Value]:
    """Another GPU's context may be current, or none. Gives a status, and whether ours could be entered."""

    def pointer(field: LaunchField) -> Value:
        return (job + field).load(POINTER)

    current, status = f.stack(8), Variable(f.constant(I32, 0))
    current.store(f.constant(I64, 0))
    f.call(pointer(LaunchField.GET_CONTEXT), I32, current)
    is_elsewhere = current.load(I64).differs((job + LaunchField.CONTEXT).load(I64))
    with f.when(is_elsewhere):
        status.value = f.call(pointer(LaunchField.PUSH_CONTEXT), I32, pointer(LaunchField.CONTEXT))
    has_entered = status.value.equals(0)
    for index in f.range((job + LaunchField.CALLS).load(I64)):
        with f.when(status.value.equals(0)):
            call = frame + (places + index * 8).load(I64)
            arguments = [(call + 8 * (1 + word)).load(I64) for word in range(MAX_ARGUMENTS)]
            status.value = f.call(call.load(POINTER), I32, *arguments)
    with f.when(is_elsewhere & has_entered):
        f.call(pointer(LaunchField.POP_CONTEXT), I32, current)
    return status.value, has_entered


def _fill(f: Function, frame: Value, blank: Value, pointers: Value, numbers: Value, stream: Value) -> None:
    offset, source, index = ((blank + 8 * word).load(I64) for word in range(3))
    place = frame + offset

    def add_integer(item: Value) -> None:
        place.store(place.load(I64) + f.call("PyLong_AsLongLong", I64, item))

    with f.when(source.equals(BlankSource.FRAME)):
        place.store(frame + place.load(I64))
    with f.when(source.equals(BlankSource.STREAM)):
        add_integer(stream)
    with f.when(source >= BlankSource.POINTER):
        sequence = source.equals(BlankSource.POINTER).where(pointers, numbers)
        item = f.call("PySequence_GetItem", POINTER, sequence, index)
        _leave_on_error(f)
        for is_float in f.either(source.equals(BlankSource.FLOAT)):
            if is_float:
                place.store(f.call("PyFloat_AsDouble", F64, item))
            else:
                add_integer(item)
        f.call("Py_DecRef", VOID, item)
    _leave_on_error(f)


def _leave_on_error(f: Function) -> None:
    with f.when(f.call("PyErr_Occurred", POINTER).differs(0)):
        f.return_(0)
