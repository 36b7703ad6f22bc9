"""The functions through which Python starts a CPU kernel, as IR."""

from __future__ import annotations

from .ir import I32, I64, POINTER, VOID, Function, Module, Variable
from .native import BYTES_CONTENT, METH_FASTCALL, METH_O, call_python, fast_call
from .pool_code import Job

ENTRIES = {
    "launch_frame": METH_O,
    "launch_rows": METH_O,
    "launch_arrays": METH_FASTCALL,
    "layouts": METH_FASTCALL,
    "find": METH_FASTCALL,
}
PYTHON_IMPORTS = (
    *("Py_DecRef", "PyBytes_FromStringAndSize"),
    *("PyTuple_GetItem", "PyObject_CallNoArgs", "PyObject_Vectorcall", "_Py_NoneStruct"),
)
ARRAYS = 3  # that launch_arrays takes

# The fields of an array that NumPy's ABI fixes.
_DATA, _RANK, _SHAPE, _STRIDES, _, _DESCRIPTOR = range(object.__basicsize__, object.__basicsize__ + 48, 8)
_TYPE_CODES = object.__basicsize__ + 8  # in a descriptor: the kind, byte order and type number
_MAX_RANK = 64


def write(module: Module, launch: Function) -> None:
    _launch_frame(module, launch)
    with_rows = _with_rows(module, launch)
    _launch_rows(module, with_rows)
    _launch_arrays(module, launch, with_rows)
    _find(module, _layouts(module))


def _launch_frame(module: Module, launch: Function) -> None:
    """Bound to a job, it takes the frame. Both are bytes objects."""
    f = module.function("launch_frame", POINTER, POINTER, result=POINTER, exported=True)
    job, frame = (argument + BYTES_CONTENT for argument in f.arguments)
    f.return_(f.call(launch, POINTER, job, frame))


def _with_rows(module: Module, launch: Function) -> Function:
    """Launches a copy of a job with fewer rows, in as many blocks as before or fewer, and none larger.

    The job's parameters start with its grid: three sizes, three sizes of a block, and three counts.
    """
    f = module.function("with_rows", POINTER, POINTER, I64, result=POINTER)
    original, frame, rows = f.arguments
    size = (original + Job.BYTES).load(I64)
    job = f.emit(POINTER, f"alloca i8, {size}, align 8")
    for offset in f.range(0, size, 8):
        (job + offset).store((original + offset).load(I64))
    whole = job + Job.PARAMETERS + 8 * (job + Job.ROWS_AXIS).load(I64)
    block, count, multiple = whole + 24, whole + 48, (job + Job.ROWS_MULTIPLE).load(I64)
    with f.when(rows < whole.load(I64)):
        before = count.load(I64)
        share = (((rows - 1) // before + multiple) // multiple * multiple).at_most(block.load(I64))
        after = (rows - 1) // share + 1
        whole.store(rows)
        block.store(share)
        count.store(after)
        (job + Job.TASKS).store(tasks := (job + Job.TASKS).load(I64) // before * after)
        (job + Job.THREADS).store((job + Job.THREADS).load(I64).at_most(tasks))
    f.return_(f.call(launch, POINTER, job, frame))
    return f


def _launch_rows(module: Module, with_rows: Function) -> None:
    """As `launch_frame`, with the number of rows in front of the frame."""
    f = module.function("launch_rows", POINTER, POINTER, result=POINTER, exported=True)
    job, given = (argument + BYTES_CONTENT for argument in f.arguments)
    f.return_(f.call(with_rows, POINTER, job, given + 8, given.load(I64)))


def _launch_arrays(module: Module, launch: Function, with_rows: Function) -> None:
    """Bound to a job, it takes NumPy arrays, whose addresses are the frame. The last tells the rows."""
    f, job, arrays = fast_call(module, "launch_arrays", ARRAYS)
    frame = f.stack(8 * ARRAYS)
    for index, array in enumerate(arrays):
        (frame + 8 * index).store((array + _DATA).load(POINTER))
    job, out = job + BYTES_CONTENT, arrays[-1]
    with f.when((job + Job.ROWS_AXIS).load(I64).differs(0)):
        rows = Variable(f.index(1))
        for axis in f.range((out + _RANK).load(I32).to(I64) - 1):
            rows.value *= ((out + _SHAPE).load(POINTER) + axis * 8).load(I64)
        f.return_(f.call(with_rows, POINTER, job, frame, rows.value))
    f.return_(f.call(launch, POINTER, job, frame))


def _layouts(module: Module) -> Function:
    """Takes two NumPy arrays, and returns bytes that stand for their types, shapes and strides."""
    f, _, arrays = fast_call(module, "layouts", 2)
    key, size = f.stack(2 * 16 * (1 + _MAX_RANK)), f.index(0)
    for array in arrays:
        rank = (array + _RANK).load(I32).to(I64)
        (key + size).store(((array + _DESCRIPTOR).load(POINTER) + _TYPE_CODES).load(I64))
        (key + size + 8).store(rank)
        for axis in f.range(rank):
            for field, offset in ((_SHAPE, 16), (_STRIDES, 24)):
                (key + size + axis * 16 + offset).store(((array + field).load(POINTER) + axis * 8).load(I64))
        size += (rank + 1) * 16
    f.return_(f.call("PyBytes_FromStringAndSize", POINTER, key, size))
    return f


def _find(module: Module, layouts: Function) -> None:
    """Returns the product of two arrays, or None.

    It is bound to the `get` of a dict of (allocate, launch) by `layouts`. Unlike PyDict_GetItem, that gives
    a reference of our own, which another thread cannot free by emptying the dict.
    """
    f, look_up, arrays = fast_call(module, "find", 2)
    key = f.call(layouts, POINTER, *f.arguments)
    with f.when(key.equals(0)):
        f.return_(0)
    found = call_python(f, look_up, key)
    f.call("Py_DecRef", VOID, key)
    with f.when(found.equals(0) | found.equals(f.address_of("_Py_NoneStruct"))):
        f.return_(found)

    allocate, launch = (f.call("PyTuple_GetItem", POINTER, found, index) for index in (0, 1))
    result = f.call("PyObject_CallNoArgs", POINTER, allocate)
    with f.when(result.differs(0)):
        status = call_python(f, launch, *arrays, result)
        with f.when(status.equals(0)):
            f.call("Py_DecRef", VOID, result)
            f.call("Py_DecRef", VOID, found)
            f.return_(0)
        f.call("Py_DecRef", VOID, status)
    f.call("Py_DecRef", VOID, found)
    f.return_(result)
