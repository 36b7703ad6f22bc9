"""Checks operands against those of a prepared call, and runs it. It is IR."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum

from ..._core.view import VECTOR_ALIGNMENT, WORKSPACE_ALIGNMENT
from ..ir import BOOL, I32, I64, POINTER, Function, Module, Value, Variable
from ..native import BYTES_CONTENT, call_python, variadic
from .keys import MAX_OPERANDS
from .readers import (
    ArrayField,
    Kind,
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

PYTHON_IMPORTS = ("PyErr_NoMemory", "PyLong_FromLongLong", "PyTuple_GetSlice", "_Py_TrueStruct")

_WRITEABLE, _WARNS_ON_WRITE = 0x400, -(1 << 31)  # among an array's flags


class Bound(IntEnum):
    """Positions in the tuple that an attempt is bound to."""

    CHECKS = 0  # bytes: the table of readers, the number of operands, and an `Operand` for each
    GUARDS = 1
    STATES = 2
    JOB = 3  # bytes, or for `call_if` the function, which ends the tuple
    LAUNCHES = 4
    ALLOCATORS = 5
    STREAM = 6
    FINISH = 7
    BEFORE_WRITING = 8
    RESIZE = 9
    RESULT_TYPE = 10  # a NumPy dtype, where M varies
    CPU_JOB = 11


class Operand(IntEnum):
    KIND = 0
    TYPE = 8
    SPAN = 16
    ITEM_BYTES = 24
    SIZE = 32


class Job(IntEnum):
    HAS_OUT = 0
    HAS_WORKSPACE = 8
    RESULTS = 16  # -1 for one that is not in a tuple
    FEWEST_ROWS = 24
    MOST_ROWS = 32  # 0 if M is fixed
    COLUMNS = 40
    RUN_CPU_JOB = 48  # a C function that stands for the one launch, or null
    CPU_JOB_ROWS = 56  # what that is given if M is fixed
    HAS_ONE_ADDRESS = 64  # 1 if `a` and b must start at one place, 0 if they must not, and -1 for a map
    CLASH_COUNT = 72
    CLASHES = 80  # of four words each


def write(module: Module) -> None:
    matches = _matches(module)
    _call_if(module, matches)
    _repeat(module, matches)


def _matches(module: Module) -> Function:
    """Returns 1 if the operands and the framework's state pass the checks, 0 if not, and -1 on an error."""
    f = module.function("matches", POINTER, POINTER, I64, result=I64)
    bound, operands, count = f.arguments
    checks = item(f, bound, Bound.CHECKS) + BYTES_CONTENT

    def require(answer: Value, expected: Value) -> None:
        release(f, answer)
        with f.when(answer.differs(expected)):
            f.return_(answer.equals(0).where(-1, 0))

    with f.when(count.differs(word(checks, 8))):
        f.return_(0)
    guards, states = item(f, bound, Bound.GUARDS), item(f, bound, Bound.STATES)
    tensors = _List(f)
    for position in f.range(count):
        x, check = pointer(operands, position * 8), _check_of(checks, position)
        with f.when(type_of(x).differs(word(check, Operand.TYPE))):
            f.return_(0)
        with f.when(word(check, Operand.KIND).equals(Kind.TENSOR)):
            tensors.append(x)
    guard_count, no_keywords = f.call("PyTuple_Size", I64, guards), f.constant(POINTER, 0)
    for index in f.range(guard_count):
        given = tensors.start + index * 8, guard_count.equals(1).where(tensors.size.value, 1), no_keywords
        answer = f.call("PyObject_Vectorcall", POINTER, item(f, guards, index), *given)
        require(answer, f.address_of("_Py_TrueStruct"))
    for index in f.range(f.call("PyTuple_Size", I64, states)):
        state = item(f, states, index)
        require(call_python(f, item(f, state, 0)), item(f, state, 1))
    f.return_(1)
    return f


def _check_of(checks: Value, position: Value) -> Value:
    return checks + 16 + position * Operand.SIZE


def _require_match(f: Function, matches: Function) -> None:
    with f.when((verdict := f.call(matches, I64, *f.arguments)) < 0):
        f.return_(0)
    _decline_if(f, verdict.equals(0))


def _decline_if(f: Function, condition: Value) -> None:
    with f.when(condition):
        f.return_(owned(f, none(f)))


def _call_if(module: Module, matches: Function) -> None:
    f, bound, operands, count = variadic(module, "call_if")
    _require_match(f, matches)
    function, no_keywords = item(f, bound, Bound.JOB), f.constant(POINTER, 0)
    f.return_(f.call("PyObject_Vectorcall", POINTER, function, operands, count, no_keywords))


class _List:
    """Words on the stack."""

    def __init__(self, f: Function) -> None:
        self.start, self.size = f.stack(8 * (MAX_OPERANDS + 1)), Variable(f.index(0))

    def append(self, value: Value) -> None:
        (self.start + self.size.value * 8).store(value)
        self.size.value += 1


def _repeat(module: Module, matches: Function) -> None:
    f, bound, operands, count = variadic(module, "repeat")
    checks, job = (item(f, bound, field) + BYTES_CONTENT for field in (Bound.CHECKS, Bound.JOB))
    rows = Variable(f.index(0))
    with f.when(word(job, Job.MOST_ROWS).differs(0)):  # its key has shown that `a` is a NumPy matrix
        rows.value = word(pointer(pointer(operands, 0), ArrayField.SHAPE), 0)
        _decline_if(f, (rows.value < word(job, Job.FEWEST_ROWS)) | (rows.value > word(job, Job.MOST_ROWS)))
    _require_match(f, matches)
    addresses, numbers = _read_operands(f, checks, operands, count)
    with f.when((expected := word(job, Job.HAS_ONE_ADDRESS)) >= 0):
        _decline_if(
            f, word(addresses.start, 0).equals(word(addresses.start, 8)).where(1, 0).differs(expected)
        )
    run = _Run(f, bound, job, pointer(checks, 0), pointer(operands, (count - 1) * 8), rows.value)
    with f.when(run.has_out):
        _check_out(f, job, run.readers, run.out, addresses)

    # From here on it either runs or raises.
    with f.when((before_writing := item(f, bound, Bound.BEFORE_WRITING)).differs(none(f))):
        with f.when((written := f.call("PyTuple_New", POINTER, 1)).equals(0)):
            f.return_(0)
        f.call("PyTuple_SetItem", I32, written, 0, owned(f, run.out))
        release(f, status := call_python(f, before_writing, written), written)
        with f.when(status.equals(0)):
            f.return_(0)
    with f.when(word(job, Job.RUN_CPU_JOB).differs(0)):
        run.one_cpu_job(addresses)
    run.launches(addresses, numbers)


class _Run:
    """Writes the two ways to run a call. Each returns its result, or null with an exception set."""

    def __init__(
        self, f: Function, bound: Value, job: Value, readers: Value, out: Value, rows: Value
    ) -> None:
        self.f, self.bound, self.job, self.readers, self.out, self.rows = f, bound, job, readers, out, rows
        self.has_out = word(job, Job.HAS_OUT).differs(0)
        self._leave_if: Callable[[Value], None]

    def one_cpu_job(self, addresses: _List) -> None:
        """With no Python objects for the addresses, which would take longer than a tiny product."""
        f = self.f
        with self._owning(1) as (result, new):
            with f.when(~self.has_out):
                new.value = self._checked(self._allocated(f.index(0)))
                addresses.append(self._address_of(new.value))
            cpu_job = self._item(Bound.CPU_JOB) + BYTES_CONTENT
            rows = self.rows.equals(0).where(word(self.job, Job.CPU_JOB_ROWS), self.rows)
            status = f.call(pointer(self.job, Job.RUN_CPU_JOB), POINTER, cpu_job, addresses.start, rows)
            release(f, self._checked(status))
            result.value = self._one_result(new.value)

    def launches(self, addresses: _List, numbers: _List) -> None:
        f, job, checked = self.f, self.job, self._checked
        new_count = f.call("PyTuple_Size", I64, self._item(Bound.ALLOCATORS))

        def put(place: Variable, index: Value, x: Value) -> None:
            f.call("PyTuple_SetItem", I32, place.value, index, checked(x))

        def integer(value: Value) -> Value:
            return f.call("PyLong_FromLongLong", POINTER, value)

        with self._owning(6) as (result, made, pointers, floats, stream, m, resized):
            sizes = new_count, addresses.size.value + new_count, numbers.size.value
            for place, size in zip((made, pointers, floats), sizes, strict=True):
                place.value = checked(f.call("PyTuple_New", POINTER, size))
            for slot in f.range(addresses.size.value):
                put(pointers, slot, integer(word(addresses.start, slot * 8)))
            for index in f.range(numbers.size.value):
                put(floats, index, owned(f, pointer(numbers.start, index * 8)))
            for index in f.range(new_count):
                put(made, index, new := self._allocated(index))
                address = self._address_of(new)
                is_workspace = word(job, Job.HAS_WORKSPACE).differs(0) & index.equals(new_count - 1)
                address = is_workspace.where(address.rounded_up(WORKSPACE_ALIGNMENT), address)
                put(pointers, addresses.size.value + index, integer(address))
            with f.when(self.rows.differs(0)):
                m.value = checked(integer(self.rows))
                resized.value = checked(call_python(f, self._item(Bound.RESIZE), m.value))
            stream.value = checked(call_python(f, self._item(Bound.STREAM)))
            for index in f.range(f.call("PyTuple_Size", I64, launches := self._item(Bound.LAUNCHES))):
                launch = resized.value.equals(0).where(item(f, launches, index), resized.value)
                release(f, checked(call_python(f, launch, pointers.value, floats.value, stream.value)))
            with f.when((several := word(job, Job.RESULTS)) >= 0):
                result.value = f.call("PyTuple_GetSlice", POINTER, made.value, 0, several)
            with f.when(self.has_out):
                result.value = owned(f, self.out)
            with f.when(~self.has_out & (several < 0)):
                result.value = self._one_result(item(f, made.value, 0))

    @contextmanager
    def _owning(self, count: int) -> Iterator[list[Variable]]:
        """Gives a variable for the result, and some whose objects are released however the block ends."""
        f = self.f
        result, *held = variables = [Variable(f.constant(POINTER, 0)) for _ in range(1 + count)]
        with f.loop() as self._leave_if:
            yield variables
            self._leave_if(f.constant(BOOL, 1))
        release(f, *(x.value for x in held))
        f.return_(result.value)

    def _checked(self, x: Value) -> Value:
        self._leave_if(x.equals(0))
        return x

    def _item(self, field: Bound) -> Value:
        return item(self.f, self.bound, field)

    def _allocated(self, index: Value) -> Value:
        f, shape = self.f, self.f.stack(16)
        new = Variable(f.constant(POINTER, 0))
        for has_own_rows in f.either(self.rows.differs(0)):
            if has_own_rows:
                shape.store(self.rows)
                (shape + 8).store(word(self.job, Job.COLUMNS))
                rank, by_rows, dtype = f.constant(I32, 2), f.constant(I32, 0), self._item(Bound.RESULT_TYPE)
                empty = pointer(self.readers, Readers.NEW_ARRAY)
                new.value = f.call(empty, POINTER, rank, shape, owned(f, dtype), by_rows)
            else:
                new.value = call_python(f, item(f, self._item(Bound.ALLOCATORS), index))
        return new.value

    def _address_of(self, new: Value) -> Value:
        f, address = self.f, Variable(self.f.index(0))
        for is_array in f.either(type_of(new).equals(word(self.readers, Readers.ARRAY_TYPE))):
            if is_array:
                address.value = word(new, ArrayField.DATA)
            else:
                address.value = of_tensor(f, self.readers, new, Readers.ADDRESS)
        with f.when(has_none := address.value.equals(-1)):
            f.call("PyErr_NoMemory", POINTER)
        self._leave_if(has_none)
        return address.value

    def _one_result(self, new: Value) -> Value:
        f, finish = self.f, self._item(Bound.FINISH)
        result = Variable(self.has_out.where(self.out, new))
        for is_as_it_is in f.either(finish.equals(none(f))):
            result.value = owned(f, result.value) if is_as_it_is else call_python(f, finish, result.value)
        return result.value


def _read_operands(f: Function, checks: Value, operands: Value, count: Value) -> tuple[_List, _List]:
    """The arrays' addresses, and the numbers. A tensor must be aligned, and within its storage."""
    readers, addresses, numbers = pointer(checks, 0), _List(f), _List(f)
    for position in f.range(count):
        x, check = pointer(operands, position * 8), _check_of(checks, position)
        kind = word(check, Operand.KIND)
        with f.when(kind.equals(Kind.FLOAT)):
            numbers.append(x)
        with f.when(kind.equals(Kind.ARRAY)):
            addresses.append(word(x, ArrayField.DATA))
        with f.when(kind.equals(Kind.PACKED)):
            addresses.append(of_packed(f, readers, x, 1))
        with f.when(kind.equals(Kind.TENSOR)):
            end = of_tensor(f, readers, x, Readers.STORAGE_OFFSET) + word(check, Operand.SPAN)
            held = of_tensor(f, readers, x, Readers.STORAGE_BYTES)
            _decline_if(f, end * word(check, Operand.ITEM_BYTES) > held)
            address = of_tensor(f, readers, x, Readers.ADDRESS)
            _decline_if(f, address.equals(0) | (address & VECTOR_ALIGNMENT - 1).differs(0))
            addresses.append(address)
    return addresses, numbers


def _check_out(f: Function, job: Value, readers: Value, out: Value, addresses: _List) -> None:
    with f.when(type_of(out).equals(word(readers, Readers.ARRAY_TYPE))):
        flags = (out + ArrayField.FLAGS).load(I32)
        _decline_if(f, (flags & (_WRITEABLE | _WARNS_ON_WRITE)).differs(_WRITEABLE))
    for index in f.range(word(job, Job.CLASH_COUNT)):
        slot, other, low, high = (word(job + Job.CLASHES + index * 32, 8 * field) for field in range(4))
        distance = word(addresses.start, slot * 8) - word(addresses.start, other * 8)
        _decline_if(f, (low < distance) & (distance < high))
