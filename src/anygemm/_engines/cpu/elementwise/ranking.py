"""Merges candidates into the state of a ranking. Most vectors of them cost one comparison."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from ...._core.dtypes import DType
from ...._core.graph import Graph
from ...._core.problem import Problem
from ...._core.rankings import NO_INDEX, Merge
from ...._core.sizes import ceil_div
from ...._runtime.ir import I64, Module, Value, Variable
from ...._runtime.pool import Work
from .. import isa, kernel
from ..codegen.convert import storage
from ..isa import Isa
from ..kernel import CpuStep, Frame, unravel

_CYCLES_PER_CANDIDATE, _CYCLES_PER_PLACE = 0.3, 100
_TASKS_PER_THREAD = 4


class MergeSpec(NamedTuple):
    isa: Isa
    rank: int
    dtype: DType
    positions: DType | None
    prefers_largest: bool

    def write(self) -> Module:
        module = Module()
        f, parameters, _, task = kernel.begin(module)
        share, records, count, k, length, *sizes = parameters.words(4 + self.rank)
        views = [parameters.view(self.rank) for _ in range(5)]
        element, size, lanes = storage(self.dtype), self.dtype.size, self.isa.vector_bytes // self.dtype.size

        for record in f.range(task * share, (task * share + share).at_most(records)):
            values, positions, best, indices, seen = (view.at(*unravel(record, sizes)) for view in views)
            first, last = seen.load(I64), best + (k - 1) * size
            filled = Variable(f.index(0))
            for place in f.range(k):
                filled.value += (indices + place * 8).load(I64).differs(NO_INDEX).to(I64)
            for start in f.range(0, count, lanes):
                may_enter = Variable(start + lanes > count)
                with f.when(~may_enter.value):
                    run = (values + start * size).load(element[lanes])
                    may_enter.value = self._may_beat(run, last.load(element)).any()
                with f.when(may_enter.value):
                    for column in f.range(start, (start + lanes).at_most(count)):
                        value, position = (values + column * size).load(element), column
                        if self.positions:
                            position = (positions + column * self.positions.size).load(
                                storage(self.positions)
                            )
                        with f.when((position >= 0) & self._may_beat(value, last.load(element))):
                            self._insert(value, first + position.to(I64), best, indices, k, filled.value)
                            filled.value = (filled.value + 1).at_most(k)
            seen.store(first + length)
        return module

    def _may_beat(self, x: Value, y: Value) -> Value:
        if self.positions:
            return ~(x < y if self.prefers_largest else x > y)
        # Candidates that come in order lose every tie, unless it is with an empty place.
        worst = self._worst(y)
        return ~(x <= y if self.prefers_largest else x >= y) | x.like(y).equals(worst)

    def _worst(self, like: Value) -> Value:
        low, high = (-float("inf"), float("inf")) if self.dtype.kind == "float" else self.dtype.limits
        return like.like(low if self.prefers_largest else high)

    def _insert(
        self, value: Value, index: Value, best: Value, indices: Value, k: Value, filled: Value
    ) -> None:
        """Moves each candidate that it beats one place down."""
        f, size, place = value.function, self.dtype.size, Variable(filled)

        def keep(kept: Value, its_index: Value) -> None:
            with f.when(place.value < k):
                (best + place.value * size).store(kept)
                (indices + place.value * 8).store(its_index)

        with f.loop() as leave_if:
            leave_if(place.value.equals(0))
            above = place.value - 1
            other, other_index = (best + above * size).load(value.type), (indices + above * 8).load(I64)
            is_better = (
                value > other if self.prefers_largest else value < other
            ) | value.is_nan() & ~other.is_nan()
            is_tied = value.equals(other) | value.is_nan() & other.is_nan()
            leave_if(~(is_better | is_tied & (index < other_index)))
            keep(other, other_index)
            place.value = above
        keep(value, index)


def step(merge: Merge) -> CpuStep:
    host, (*sizes, count), k = isa.host(), merge.values.shape, merge.reducer.k
    positions = merge.positions.dtype if merge.positions else None
    spec = MergeSpec(host, len(sizes) + 1, merge.values.dtype, positions, merge.reducer.prefers_largest)
    frame = Frame(Problem(merge.device, merge.values.shape, None, Graph((), ()), merge.views, ()))
    records = prod(sizes)

    def divide(threads: int) -> Work:
        share = ceil_div(records, threads * _TASKS_PER_THREAD if threads > 1 else 1)
        words = [share, records, count, k, merge.length, *sizes, *frame.words(merge.views)]
        return Work(ceil_div(records, share), words)

    cycles = records * (count * _CYCLES_PER_CANDIDATE + min(k, count) * _CYCLES_PER_PLACE)
    return CpuStep(f"cpu: {merge.reducer.name} kernel ({host.name})", spec, frame, divide, cycles)
