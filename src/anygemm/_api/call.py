"""A prepared call: what is left to do once the layouts are known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from .._arrays import Adapter, adapter_for
from .._core import dtypes
from .._core.protocols import Launch, Resizer
from .._core.sizes import round_up
from .._core.view import WORKSPACE_ALIGNMENT
from .._planner.schedule import Schedule, loaded_schedule
from .._planner.select import Choice
from .overlap import shares_memory
from .pack import Packed
from .request import Request, Translation
from .streams import in_order_with

if TYPE_CHECKING:
    from .._runtime.shortcuts import Attempt, Checks, Steps


def _to_word(dtype: dtypes.DType) -> Callable[[int], int]:
    """Convert an integer to a signed 64-bit word. One that does not fit is refused, not wrapped."""
    low, high = dtype.limits

    def convert(number: int) -> int:
        if not low <= number <= high:
            raise ValueError(f"an integer that is passed to this call must fit {dtype}: from {low} to {high}")
        return int(number) if number < 2**63 else number - 2**64

    return convert


_NUMBER_CONVERTERS: dict[dtypes.DType, tuple[Callable[[Any], Any], ...]] = {
    dtypes.FLOAT64: (dtypes.as_float,),
    dtypes.INT64: (_to_word(dtypes.INT64),),
    dtypes.UINT64: (_to_word(dtypes.UINT64),),
    dtypes.COMPLEX128: (lambda number: dtypes.as_float(number.real), lambda number: float(number.imag)),
}


def _extent_pairs(translation: Translation) -> list[tuple[int, int, int, int, str]]:
    """For each result and each array before it: their slots, and the distances at which they can meet."""
    earlier = [(name, view.slot, view.extent) for name, view in translation.inputs.items()]
    pairs = []
    for result in translation.results:
        low, high = result.extent
        pairs += [(result.slot, slot, start - high, end - low, name) for name, slot, (start, end) in earlier]
        earlier.append(("out", result.slot, (low, high)))
    return pairs


class Executable(NamedTuple):
    """A schedule, loaded, with the allocator of its workspace."""

    schedule: Schedule
    launches: tuple[Launch, ...]
    allocate_workspace: Callable[[], Any] | None


class Call:
    """A product or map, compiled for one set of layouts. It holds no arrays, so threads can share it."""

    shortcuts_left = 4  # one serves one state of the framework, such as inference mode

    def __init__(
        self, request: Request, translation: Translation, arrays: Sequence[Any], choice: Choice
    ) -> None:
        """`arrays` has the operands, `a` first, and then each `out`."""
        device, adapter = translation.problem.device, adapter_for(arrays[0])
        assert adapter is not None
        self.translation, self.adapter, self.choice = translation, adapter, choice
        self._guests = {guest for array in arrays if (guest := adapter_for(array))} - {adapter}
        self.program, self.resize = self._load(stage_outputs=False)
        self._staged: Executable | None = None
        self._extent_pairs = _extent_pairs(translation) if request.outs else []
        self.has_one_address = None if request.options.is_map else request.has_one_address
        self.several = request.options.epilogue.several
        self.allocators = self._allocators(arrays[0], [view.shape for view in translation.results])
        self.has_rank_zero = any(not view.shape for view in translation.results)
        self._finish = getattr(adapter, "finish", None) if self.has_rank_zero else None
        self.address, self.current_stream = adapter.address, adapter.stream_getter(device)
        self.converters = tuple(
            (position, convert)
            for position, dtype in enumerate(translation.number_types)
            for convert in _NUMBER_CONVERTERS[dtype]
        )

    def with_rows(self, leading: tuple[int, ...], a: Any, translation: Translation | None) -> Call:
        """The call for other leading axes, in the same range of M. One with `out` needs its translation."""
        assert self.resize is not None
        call = object.__new__(Call)
        vars(call).update(vars(self))
        call.shortcuts_left = Call.shortcuts_left
        schedule, _, allocate_workspace = self.program
        call.program = Executable(schedule, self._in_order((self.resize(prod(leading)),)), allocate_workspace)
        call.allocators = self._allocators(
            a, [(*leading, view.shape[-1]) for view in self.translation.results]
        )
        if translation:
            call.translation, call._extent_pairs, call._staged = translation, _extent_pairs(translation), None
        return call

    def _allocators(self, a: Any, shapes: list[tuple[int, ...]]) -> list[Callable[[], Any]]:
        like_a, device = getattr(self.adapter, "result_allocator", None), self.translation.problem.device
        return [
            like_a(a, shape, view.dtype) if like_a else self.adapter.allocator(shape, view.dtype, device)
            for shape, view in zip(shapes, self.translation.results, strict=True)
        ]

    def run(
        self,
        pointers: list[int],
        numbers: Sequence[Any] = (),
        outs: Sequence[tuple[Any, Adapter] | None] = (),
    ) -> Any:
        """`pointers` has the inputs' addresses, and is extended. `outs` pairs each `out` with its adapter."""
        if numbers:
            numbers = [convert(numbers[position]) for position, convert in self.converters]
        program = self.program
        results = []
        if outs:
            for out, allocate in zip(outs, self.allocators, strict=True):
                results.append(allocate() if out is None else out[0])
                pointers.append((self.adapter if out is None else out[1]).address(results[-1]))
            if self._overlaps_an_input(pointers):
                program = self._staged = self._staged or self._load(stage_outputs=True)[0]
            for out in outs:
                if out is not None:
                    out[1].prepare_to_write(out[0])
        else:
            for allocate in self.allocators:
                results.append(result := allocate())
                pointers.append(self.address(result))
        if program.allocate_workspace:
            workspace = program.allocate_workspace()
            pointers.append(round_up(self.address(workspace), WORKSPACE_ALIGNMENT))
        stream = self.current_stream()
        for launch in program.launches:
            launch(pointers, numbers, stream)
        if self._finish:
            given = outs or [None] * len(results)
            results = [x if out or x.ndim else self._finish(x) for x, out in zip(results, given, strict=True)]
        return tuple(results) if self.several else results[0]

    def attempt(self, given: Sequence[Any], has_out: bool = False, is_guarded: bool = True) -> Attempt | None:
        """`run` as a native function of arrays like these, which have the addresses of the call's own.

        Any `out` comes last. Without guards, the caller answers for tensors' layouts and PyTorch's state.
        """
        if self.several and (has_out or self._finish):
            return None
        if checks := self.checks(given, is_guarded):
            from .._runtime.shortcuts import repeat

            return repeat(checks, self.steps(has_out))
        return None

    def checks(self, given: Sequence[Any], is_guarded: bool = True) -> Checks | None:
        takes_floats = all(convert is dtypes.as_float for _, convert in self.converters)
        if not (hasattr(self.adapter, "check") and takes_floats) or self._guests:
            return None
        from .._runtime.shortcuts import Check, Kind

        adapter: Any = self.adapter
        kinds = {type(None): Kind.ABSENT, float: Kind.FLOAT, Packed: Kind.PACKED}
        arrays = [x for x in given if type(x) not in kinds]
        found = [Check(kinds[type(x)], type(x)) if type(x) in kinds else adapter.check(x) for x in given]
        return adapter.checks(found, arrays, is_guarded) if all(found) else None

    def steps(self, has_out: bool) -> Steps:
        from .._runtime.shortcuts import Steps

        _, launches, allocate_workspace = self.program
        return Steps(
            launches,
            [*([] if has_out else self.allocators), *filter(None, [allocate_workspace])],
            self.current_stream,
            results=len(self.allocators) if self.several else None,
            has_workspace=allocate_workspace is not None,
            finish=None if has_out else self._finish,
            has_out=has_out,
            before_writing=getattr(self.adapter, "note_writing", None) if has_out else None,
            clashes=[pair[:4] for pair in self._extent_pairs],
            has_one_address=self.has_one_address,
        )

    def _load(self, stage_outputs: bool) -> tuple[Executable, Resizer | None]:
        choice = self.choice._replace(is_strict=False) if stage_outputs else self.choice
        problem = self.translation.problem
        schedule, launches, resize = loaded_schedule(problem, choice, stage_outputs)
        shape = (schedule.workspace_bytes + WORKSPACE_ALIGNMENT,)
        allocate = (
            self.adapter.allocator(shape, dtypes.UINT8, problem.device) if schedule.workspace_bytes else None
        )
        return Executable(schedule, self._in_order(launches), allocate), resize

    def _in_order(self, launches: tuple[Launch, ...]) -> tuple[Launch, ...]:
        device = self.translation.problem.device
        return (
            in_order_with(self._guests, device, launches)
            if self._guests and device.kind != "cpu"
            else launches
        )

    def _overlaps_an_input(self, pointers: list[int]) -> bool:
        found = False
        for slot, other_slot, low, high, name in self._extent_pairs:
            if low < pointers[slot] - pointers[other_slot] < high:
                found |= self._conflict(pointers, slot, other_slot, name)
        return found

    def _conflict(self, pointers: list[int], slot: int, other_slot: int, name: str) -> bool:
        translation = self.translation
        first_result = translation.results[0].slot
        result = translation.results[slot - first_result]
        other = translation.results[other_slot - first_result] if name == "out" else translation.inputs[name]
        is_a_factor = name in ("a", "b") and "b" in translation.inputs  # a map's input is none
        if (
            not is_a_factor
            and name not in ("offsets", "out")
            and pointers[slot] == pointers[other_slot]
            and translation.is_elementwise
        ):
            is_reduced = any(
                output.reducer for output in translation.problem.outputs if output.view.slot == slot
            )
            if not is_reduced and (result.dtype, result.axes) == (other.dtype, other.axes):
                return False  # each element is read before it is written
        shared = shares_memory(result, pointers[slot], other, pointers[other_slot])
        if shared and name == "out":
            raise ValueError("two arrays of out overlap each other")
        return shared
