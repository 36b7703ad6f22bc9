"""The function through which Python starts a CPU kernel, as IR."""

from __future__ import annotations

from .ir import F64, I64, POINTER, VOID, Function, Module
from .native import BYTES_CONTENT, fast_call
from .pool_code import Job

ENTRY = "launch_job"
RUN_JOB = "run_job"  # a C function of a job, a frame and M
PYTHON_IMPORTS = (
    *("Py_DecRef", "PyErr_Occurred", "PyFloat_AsDouble", "PyLong_AsLongLong"),
    *("PySequence_GetItem", "PyTuple_GetItem"),
)
POINTER_WORD, INTEGER_WORD, FLOAT_WORD = range(3)  # what a word of the frame holds


def write(module: Module, launch: Function) -> None:
    """It takes M, or 0 for the job's own, and then what a `Launch` does.

    It is bound to a job and to the frame's layout: a count, and each word's kind and index.
    """
    run_job = _run_job(module, launch)
    f, bound, (rows, pointers, numbers, _) = fast_call(module, ENTRY, 4)
    job, layout = (f.call("PyTuple_GetItem", POINTER, bound, index) + BYTES_CONTENT for index in (0, 1))
    frame = f.emit(POINTER, f"alloca i64, {(count := layout.load(I64))}, align 8")
    for position in f.range(count):
        kind, index = ((layout + position * 16 + offset).load(I64) for offset in (8, 16))
        sequence = kind.equals(POINTER_WORD).where(pointers, numbers)
        item = f.call("PySequence_GetItem", POINTER, sequence, index)
        with f.when(item.equals(0)):
            f.return_(0)
        for is_float in f.either(kind.equals(FLOAT_WORD)):
            convert, result = ("PyFloat_AsDouble", F64) if is_float else ("PyLong_AsLongLong", I64)
            (frame + position * 8).store(f.call(convert, result, item))
        f.call("Py_DecRef", VOID, item)
    m = f.call("PyLong_AsLongLong", I64, rows)
    with f.when(f.call("PyErr_Occurred", POINTER).differs(0)):
        f.return_(0)
    f.return_(f.call(run_job, POINTER, job, frame, m))


def _run_job(module: Module, launch: Function) -> Function:
    """For an M other than 0, launches a copy with those rows, in no more blocks, and none larger.

    The job's parameters start with its grid: three sizes, three sizes of a block, and three counts.
    """
    f = module.function(RUN_JOB, POINTER, POINTER, I64, result=POINTER, exported=True)
    original, frame, rows = f.arguments
    with f.when(rows.equals(0)):
        f.return_(f.call(launch, POINTER, original, frame))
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
