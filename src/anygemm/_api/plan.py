"""Plans: a product prepared ahead, whose algorithm can be chosen and explained."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from .._core.blocks import Blocks
from .._core.dtypes import as_float
from .._core.problem import Precision
from .._engines import DEVICE_KINDS
from .._planner.explain import explain
from .._planner.schedule import Schedule
from .._planner.select import NOTHING, Choice, engine_of
from .dispatch import Operands, operand_names, standardised
from .epilogue import trace_of
from .grouped import checked_offsets
from .matmul import checked_args, forget_prepared_calls
from .options import plain_options
from .plan_dispatch import PlanDispatcher
from .request import Options

if TYPE_CHECKING:
    from .._planner.tune import Race


def plan(
    a: Any,
    b: Any,
    offsets: Any = None,
    /,
    *,
    engine: str | None = None,
    algorithm: str | None = None,
    tune: bool = False,
    c: Any = None,
    alpha: Any = None,
    beta: Any = None,
    bias: Any = None,
    epilogue: Callable[..., Any] | None = None,
    args: Sequence[Any] = (),
    out: Any = None,
    out_dtype: Any = None,
    sum_batch: int | Sequence[int] = (),
    precision: Precision = "ieee",
    invariant: bool = False,
) -> Plan:
    """Prepare and compile `matmul` for arrays like these, which are neither read nor written.

    `engine` keeps the plan to one engine, and `algorithm` to one entry of `Plan.algorithms`. `tune`
    races the algorithms on scratch memory, unless a winner is stored already, and stores the fastest for
    this plan and for later calls. The other arguments are those of `matmul`, or with `offsets` those of
    `grouped_matmul`.
    """
    choice = _checked_choice(engine, algorithm, tune)
    args = checked_args(args)
    ends = () if offsets is None else (checked_offsets(offsets),)
    options = Options(
        *plain_options(trace_of(epilogue, len(args)), out_dtype, sum_batch, precision, invariant, bool(ends))
    )
    operands = standardised((a, b, c, alpha, beta, bias, *args, *ends))
    made = Plan(operands, out, options, choice)
    return Plan(operands, out, options, choice) if tune and made._tune() else made


def _checked_choice(engine: Any, algorithm: Any, tune: bool) -> Choice:
    for name, value in (("engine", engine), ("algorithm", algorithm)):
        if not isinstance(value, str | None):
            raise TypeError(f"{name} must be a string, not {value!r}")
        named = engine_of(value) if value and name == "algorithm" else value
        if named not in (None, NOTHING, *DEVICE_KINDS):
            raise ValueError(f"{name}={value!r} names no engine; the engines are {', '.join(DEVICE_KINDS)}")
    if tune not in (True, False):
        raise TypeError(f"tune must be True or False, not {tune!r}")
    if tune and algorithm is not None:
        raise ValueError(
            f"tune=True chooses the algorithm, so algorithm={algorithm!r} cannot be given with it"
        )
    return Choice(engine, algorithm)


class Plan:
    """What `plan` returns. Call it as you would `matmul`, with other strides, batch sizes and M if you like.

    It holds no arrays, and threads can share it. Its attributes describe the planned shapes.
    """

    def __init__(self, operands: Operands, out: Any, options: Options, choice: Choice) -> None:
        from .._planner import wisdom  # not at the top, where it would slow `import anygemm` by a third

        choice = choice._replace(races=wisdom.race_count())  # later tuning must not change what it runs
        self._dispatcher = PlanDispatcher(operands, out, options, choice)
        call = self._dispatcher.planned_call
        self._problem, self._schedule = call.translation.problem, call.program.schedule
        self._is_for_a_range = call.resize is not None
        self._options, self._is_grouped = tuple(self._dispatcher.options), options.is_grouped
        self._numbers = [x if isinstance(x, int | float | complex) else None for x in operands]
        if options.is_grouped:
            self._numbers.pop()
        self._float_positions = [position for position, x in enumerate(self._numbers) if type(x) is float]

    def __call__(
        self,
        a: Any,
        b: Any,
        offsets: Any = None,
        /,
        *,
        c: Any = None,
        alpha: Any = None,
        beta: Any = None,
        bias: Any = None,
        args: Sequence[Any] = (),
        out: Any = None,
    ) -> Any:
        """Numbers that are left out keep their planned values; planned arrays must be passed again."""
        if offsets is c is alpha is beta is None and type(args) is tuple and not args:
            find, options = self._dispatcher.shortcuts.find, self._options
            result = find(None, a, b, out) if bias is None else find(options, a, b, c, alpha, beta, bias, out)
            if result is not None:
                return result
        given = [a, b, c, alpha, beta, bias, *checked_args(args)]
        planned = self._numbers
        if len(args) == 0:
            given += [None] * (len(planned) - len(given))
        if len(given) != len(planned):
            raise ValueError(
                f"args has {len(args)} entries, but the plan has {len(args) + len(planned) - len(given)}"
            )
        operands = [number if x is None else x for x, number in zip(given, planned, strict=True)]
        for position in range(6, len(operands)):
            if operands[position] is None:
                raise ValueError(
                    f"{operand_names(len(operands))[position]} is a planned array: pass it again"
                )
        for position in self._float_positions:
            if isinstance(operands[position], int | np.integer):  # which would keep integer sums integers
                operands[position] = as_float(operands[position])
        if self._is_grouped != (offsets is not None):
            raise ValueError(
                f"the plan was made {'with' if self._is_grouped else 'without'} offsets, unlike this call"
            )
        if self._is_grouped:
            operands.append(checked_offsets(offsets))
        return self._dispatcher.run_by_shortcut(operands, out, self._options)

    @property
    def engine(self) -> str:
        return engine_of(self.algorithm)

    @property
    def algorithm(self) -> str:
        selection = self._schedule.selection
        return selection.algorithm.name if selection else NOTHING

    @property
    def algorithms(self) -> tuple[str, ...]:
        """What `algorithm=` accepts for this problem, best first. The names may change between releases."""
        selection = self._schedule.selection
        if selection is None:
            return (NOTHING,)
        names = [candidate.name for candidate in selection.candidates]
        if self._is_for_a_range:  # others than the chosen one may have to be planned for M itself
            exact = Schedule(self._problem, self._dispatcher.choice).selection
            offered = [self.algorithm, *(x.name for x in exact.candidates)] if exact else []
            names = [name for name in names if name in offered]
        return tuple(names)

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that each call takes from the framework's allocator."""
        return self._schedule.workspace_bytes

    def explain(self) -> str:
        """What runs, whether the epilogue is fused, what is copied, and why each other engine declined."""
        return explain(self._problem, self._schedule)

    def __repr__(self) -> str:
        return f"<Plan {self.algorithm}>"

    def __deepcopy__(self, memo: Any = None) -> Plan:
        return self  # nothing that a caller can see ever changes

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Plan cannot be pickled: call plan() again, with its `algorithm` if need be")

    def _tune(self, seconds: float | None = None, again: bool = False) -> Race | None:
        """Store the fastest algorithm for the planned problem. Later plans and plain calls use it."""
        from .._planner.tune import TIMING_SECONDS, tune

        if isinstance(self._problem.encoding, Blocks):  # a trial cannot stand in for codes
            return None
        engine = self._dispatcher.choice.engine
        selection, adapter = self._schedule.selection, self._dispatcher.planned_call.adapter
        # A winner is looked up for the largest M of a range, so that is what races.
        problem = selection.problem if selection and self._is_for_a_range else self._problem
        race = tune(problem, adapter, engine, self.algorithms, seconds or TIMING_SECONDS, again)
        if race:
            forget_prepared_calls()
        return race
