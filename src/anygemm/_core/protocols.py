"""The contract between the planner and the engines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from .dtypes import DType
from .problem import Output, Problem
from .view import View

# launch(pointers, numbers, stream) runs one step, and may be called from several threads at once.
# On a GPU, `stream` is the handle to queue the work on. On the CPU it is OWN_THREADS, or else the
# size of the OpenMP team that the arrays' framework keeps.
Launch = Callable[[Sequence[int], Sequence[Any], int], None]
OWN_THREADS = 0

Scratch = Callable[[DType, Sequence[int], int], View]  # `Schedule.scratch`, or `in_workspace` for an estimate


class Step(Protocol):
    """One kernel launch. Making a step compiles nothing and needs no device; loading it does."""

    @property
    def description(self) -> str: ...

    def load(self) -> Launch: ...


Resizer = Callable[[int], Launch]  # from a number of rows, no more than the step was made for


@runtime_checkable
class Resizable(Protocol):
    """A step that may be able to leave out its problem's last rows, at little cost."""

    @property
    def can_drop_rows(self) -> bool: ...

    def load_resizer(self) -> Resizer: ...


class Fuses(NamedTuple):
    """What an engine's kernels do by themselves. The planner does the rest round them, or asks another."""

    parts: int | None = None  # the most parts of b in one kernel, if there is a limit
    # In a product's epilogue, by name: "sum", "max", "min", "logsumexp", "argmax", "argmin" and "topk".
    reducers: tuple[str, ...] = ()
    groups: bool = False
    encodings: tuple[type, ...] = ()
    map_reducers: tuple[str, ...] = ()  # in a map, where the planner would compose them


class Copy(NamedTuple):
    """A request to copy a factor, and perhaps convert it, so that `inner_axis` (-1 or -2) is contiguous.

    Its other strides become multiples of 128 bytes (16 for short rows), and the padding holds anything.
    Broadcast batch axes stay broadcast.
    """

    reason: str
    dtype: DType | None = None
    inner_axis: int = -1


class SplitK(NamedTuple):
    """A request to cut K into stretches. The engine gets bare products, whose new first axis counts them."""

    stretches: int
    # Who adds them: a reduction, for a bare product; the epilogue's map; or a step of the engine's own,
    # made from the problem and the sums of each part.
    total: Literal["reduction", "epilogue"] | Callable[[Problem, Sequence[View]], Step]
    length: int = 0  # of a stretch. With 0 the engine gets all of K at each index, and takes its share.
    row_alignment: int = 1  # of the sums


class Needs(NamedTuple):
    """What the planner must do, in this order, before one algorithm's kernel can be built."""

    transposed: bool = False
    copies: Sequence[Copy | None] = ()  # for each factor, if any is copied
    partial_bytes: int = 0  # workspace of the engine's own that grows with M·N, and so calls for bands
    unfused: str | None = None  # why the epilogue must be a pass of its own
    sums_in: View | None = None  # an output that can hold the sums until that pass
    split: SplitK | None = None


class Algorithm(NamedTuple):
    name: str  # "engine:fields", free of the problem's sizes: users pass it and tuning files store it
    seconds: float  # the cost model's estimate, with the copies and further passes that it needs
    config: Any = None  # the engine's own
    needs: Needs = Needs()
    # Whether all elements are summed alike, so that a symmetric product's (i, j) has the bits of its (j, i).
    keeps_symmetry: bool = False


class Declined(NamedTuple):
    reason: str


class Schedule(Protocol):
    """Collects the steps of a call, in order."""

    def emit(self, step: Step) -> None: ...

    def scratch(self, dtype: DType, shape: Sequence[int], row_alignment: int = 1) -> View:
        """Uninitialised row-major workspace, aligned to 256 bytes, that lives until the call ends."""

    def solve(self, problem: Problem) -> None:
        """Append the steps of a further problem, on whichever engine suits it."""

    def copy(self, view: View, how: Copy) -> View: ...

    def second_pass(self, problem: Problem, partials: Sequence[View], outputs: Sequence[Output]) -> Problem:
        """The map that reduces arrays of partial results, along the axes that their outputs lack or repeat.

        An output with no reducer gets a sum. Nothing is emitted. A partial result of logsumexp is one
        number: the logsumexp of its stretch, which is -inf for none.
        """

    def merge_candidates(self, problem: Problem, output: Output, values: View, positions: View) -> None:
        """Emit the step that takes a kernel's candidates into an argmax, an argmin or a topk.

        Such an output's reducer has `k` (1 unless it is a topk) and `prefers_largest`. It reduces at most
        one axis, `output.reduced_axes`, which may be any. Its view is the planner's, and no kernel writes it.

        `values` has the type of the output's node, and `positions` is int32 or int64. Both have the shape
        `(*output.view.stored_shape, candidates)`, and are contiguous along the last axis. A position counts
        from 0 along the reduced axis of `problem`. A negative one marks an empty place, whatever its value.
        Candidates may come in any order, but none twice, and must include the k best: NaN first, then the
        better value, then the lower position. So the best k of each stretch will do.

        Call it once for each such output of each problem that is built. The planner adds the band's first
        index, and stores the results. Count both arrays in `Needs.partial_bytes`.
        """

    def steps_of(self, work: Callable[[], None]) -> list[Step]:
        """Plan some work without emitting it. Its workspace is free again for what is planned next."""


class Engine(Protocol):
    """A module with `FUSES` and these two functions. Neither compiles anything.

    Problems arrive simplified: no size is 0, and batch and summed axes are merged as far as strides
    allow, into one another and into M and K.
    """

    FUSES: Fuses

    def algorithms(self, problem: Problem) -> Sequence[Algorithm] | Declined:
        """Every algorithm that can run the problem, best first."""

    def build(self, problem: Problem, algorithm: Algorithm, schedule: Schedule) -> None:
        """Emit the kernel, for the problem as it is once the algorithm's needs are met."""
