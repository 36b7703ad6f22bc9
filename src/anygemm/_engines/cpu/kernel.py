"""What all the kernels share: how sizes and views reach them, and how they become steps.

A kernel is compiled from a spec, which holds types and layouts but no sizes. Sizes, strides and the
places of pointers in the frame are its parameters: int64 words, read in the order they were written.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

from ..._core.problem import Problem
from ..._core.protocols import Launch, Resizer
from ..._core.view import View
from ..._runtime import llvm
from ..._runtime.ir import I64, POINTER, Function, Module, Value
from ..._runtime.pool import CallersRows, NativeLaunch, Work
from .isa import Isa

ENTRY = "kernel"
CYCLES_PER_SECOND = 3e9  # the cost models count cycles
MEMORY_BYTES_PER_CYCLE = 5.0
L2_BYTES_PER_CYCLE = 24.0
L1_BYTES = 32 << 10
LINE = 64  # the bytes of a cache line


class KernelSpec(Protocol):
    """Hashable, with a repr that determines its code."""

    @property
    def isa(self) -> Isa: ...

    def write(self) -> Module:
        """A module that exports ENTRY."""

    def __hash__(self) -> int: ...


@lru_cache(maxsize=None, typed=True)  # as tuples, two kinds of spec could be equal
def address(spec: KernelSpec) -> int:
    key = f"{spec!r} {llvm.source_digest(__file__)}"
    return llvm.load(key, spec.write, spec.isa.machine, [ENTRY])[0]


class Frame:
    """Where a problem's pointers and numbers are in the frame of a launch."""

    def __init__(self, problem: Problem, *others: View) -> None:
        factors = (problem.product.a, *problem.product.b) if problem.product else ()
        slots = {view.slot for view in (*factors, *problem.elementwise_views, *others)}
        # A symmetric product ignores b's own pointer, but a frame with no gap has a quicker shortcut.
        self.slots = sorted(slots | {1} if problem.is_symmetric else slots)
        self.number_codes = "".join("d" if dtype.kind == "float" else "q" for dtype in problem.numbers)
        self.numbers_offset = 8 * len(self.slots)

    def words(self, views: Sequence[View]) -> list[int]:
        """The parameters that `Parameters.view` reads."""
        return [
            word for view in views for word in (8 * self.slots.index(view.slot), view.offset, *view.strides)
        ]


class CpuStep(NamedTuple):
    description: str
    spec: KernelSpec
    frame: Frame
    divide: Callable[[int], Work]  # among that many threads
    cycles: float
    rows: CallersRows | None = None

    def load(self) -> Launch:
        return self._launch(None).with_rows(0)

    def _launch(self, rows: CallersRows | None) -> NativeLaunch:
        frame, seconds = self.frame, self.cycles / CYCLES_PER_SECOND
        return NativeLaunch(address(self.spec), self.divide, seconds, frame.slots, frame.number_codes, rows)

    @property
    def can_drop_rows(self) -> bool:
        return self.rows is not None

    def load_resizer(self) -> Resizer:
        return self._launch(self.rows).with_rows


class StridedPointer(NamedTuple):
    """A view, inside a kernel."""

    first: Value
    strides: list[Value]

    def at(self, *index: Value) -> Value:
        """The address at an index into the leading axes."""
        return sum(
            (position * stride for position, stride in zip(index, self.strides, strict=False)), self.first
        )


class Parameters:
    """Reads a kernel's parameters in order."""

    def __init__(self, position: Value, frame: Value) -> None:
        self.position, self.frame = position, frame

    def words(self, count: int) -> list[Value]:
        words = [(self.position + 8 * index).load(I64) for index in range(count)]
        self.position += 8 * count
        return words

    def view(self, rank: int) -> StridedPointer:
        slot, offset, *strides = self.words(2 + rank)
        return StridedPointer((self.frame + slot).load(POINTER) + offset, strides)


def begin(module: Module) -> tuple[Function, Parameters, Value, Value]:
    """Start a kernel as the pool calls it. Gives its function, parameters, workspace and task number."""
    f = module.function(ENTRY, POINTER, POINTER, POINTER, I64, exported=True)
    parameters, frame, workspace, task = f.arguments
    return f, Parameters(parameters, frame), workspace, task


def unravel(flat: Value, sizes: Sequence[Value]) -> list[Value]:
    """The row-major index of position `flat`."""
    index = []
    for size in reversed(sizes[1:]):
        index.append(flat % size)
        flat //= size
    return [flat, *reversed(index)] if sizes else []


def batched(problem: Problem) -> Problem:
    """The same problem with at least one batch axis, so that batched and plain calls share their code."""
    return problem if problem.batch else problem.with_leading_axis(1)
