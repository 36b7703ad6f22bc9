"""The contract between the planner and the engines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from .dtypes import DType
from .problem import Problem
from .view import View

# launch(pointers, numbers, stream) runs one step, and may be called from several threads at once.
# On a GPU, `stream` is the handle to queue the work on. On the CPU it is OWN_THREADS, or else the
# size of the OpenMP team that the arrays' framework keeps.
Launch = Callable[[Sequence[int], Sequence[Any], int], None]
OWN_THREADS = 0


class Step(Protocol):
    """One kernel launch. Making a step compiles nothing and needs no device; loading it does."""

    @property
    def description(self) -> str: ...

    def load(self) -> Launch: ...


class Algorithm(NamedTuple):
    name: str  # "engine:fields", free of the problem's sizes: users pass it and tuning files store it
    seconds: float  # the cost model's estimate, with the copies and further passes that it needs
    config: Any = None  # the engine's own


class Declined(NamedTuple):
    reason: str


class Schedule(Protocol):
    """Collects the steps of a call, in order, and offers engines the shared rewrites."""

    def emit(self, step: Step) -> None: ...

    def scratch(self, dtype: DType, shape: Sequence[int], row_alignment: int = 1) -> View:
        """Uninitialised row-major workspace, aligned to 256 bytes, that lives until the call ends."""

    def solve(self, problem: Problem) -> None:
        """Append the steps of a further problem, on whichever engine suits it."""

    def copy(self, view: View, reason: str, dtype: DType | None = None, inner_axis: int = -1) -> View:
        """Copy and convert a matrix operand, so that `inner_axis` (-1 or -2) is contiguous.

        Its other strides become multiples of 128 bytes (16 for short rows), and the padding holds
        anything. Broadcast batch axes stay broadcast.
        """

    def unfuse(self, problem: Problem, reason: str) -> tuple[Problem, Problem]:
        """Split into a bare product, stored row-major in workspace in the accumulator's type, and a map.

        Nothing is emitted: the caller runs the first and passes the second to `solve`.
        """


class Engine(Protocol):
    """A module with these two functions. Neither compiles anything.

    Problems arrive simplified: no size is 0, and batch and summed axes are merged as far as strides
    allow, into one another and into M and K.
    """

    def algorithms(self, problem: Problem) -> Sequence[Algorithm] | Declined:
        """Every algorithm that can run the problem, best first."""

    def build(self, problem: Problem, algorithm: Algorithm, schedule: Schedule) -> None: ...
