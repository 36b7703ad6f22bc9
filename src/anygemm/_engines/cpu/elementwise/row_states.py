"""The code that takes a block's part of a row into a reducer's record, for one stretch of the row.

A reducer sees each vector of values as the epilogue makes it, and keeps a running result in registers.
Those that must first know the best value go over the values again, from a buffer in the L1 cache.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ...._core.dtypes import INT32, DType
from ...._core.reducers import LOGSUMEXP, SUM, Reducer
from ...._runtime.ir import BOOL, I32, I64, Function, Value, Variable
from ..codegen.convert import arithmetic
from ..codegen.shuffles import fold
from . import elementary

MAX_COLUMNS = 2048  # of a block
_EMPTY = -1  # the position of a place that holds no candidate


class RecordLayout(NamedTuple):
    """A stretch has `places` values, and as many companions, which lie in an array of their own."""

    reducer: Reducer
    dtype: DType

    @property
    def places(self) -> int:
        return 1 << (max(self.reducer.k, 1) - 1).bit_length()

    @property
    def companion(self) -> DType | None:
        """The type of a candidate's position, or of logsumexp's sum."""
        return INT32 if self.reducer.k else self.dtype if self.reducer == LOGSUMEXP else None

    @property
    def size(self) -> int:
        """In bytes, with room for a companion as large as a value."""
        return self.places * self.dtype.size * (2 if self.companion else 1)


class Visit(NamedTuple):
    """One block's part of one row."""

    values: Value  # the addresses of the stretch's record
    companions: Value
    column: Value
    columns: Value
    is_first: Value  # in its stretch
    is_last: Value


class RowState:
    """Made at the start of a visit. It is given each vector, and then updates the record."""

    def __init__(self, f: Function, layout: RecordLayout, lanes: int) -> None:
        self.f, self.layout, self.lanes, self.element = f, layout, lanes, arithmetic(layout.dtype)
        self.identity = f.constant(self.element, layout.reducer.start(layout.dtype).constant)
        self.running = Variable(self.identity.spread(lanes))

    def take(self, values: Value, column: Value) -> None:
        raise NotImplementedError

    def update(self, visit: Visit) -> None:
        raise NotImplementedError

    def earlier(self, visit: Visit) -> Value:
        return visit.is_first.where(self.identity, visit.values.load(self.element))


def start(f: Function, layout: RecordLayout, lanes: int) -> RowState:
    reducer = layout.reducer
    if reducer.k:
        return (_TopK if reducer.k > 1 else _Position)(f, layout, lanes)
    return {SUM: _Sum, LOGSUMEXP: _LogSumExp}.get(reducer, _Extreme)(f, layout, lanes)


class _Sum(RowState):
    def take(self, values: Value, column: Value) -> None:
        self.running.value += values

    def update(self, visit: Visit) -> None:
        visit.values.store(self.earlier(visit) + fold(self.running.value, Value.__add__).lane(0))


class _Extreme(RowState):
    def __init__(self, f: Function, layout: RecordLayout, lanes: int) -> None:
        super().__init__(f, layout, lanes)
        self.prefers_largest = layout.reducer.operation != "minimum"
        # NaN is kept apart, so that the chain from one vector to the next is a single instruction.
        self.nans = Variable(self.running.value)

    def take(self, values: Value, column: Value) -> None:
        self.running.value = self.better_number(self.running.value, values)
        self.nans.value = values.is_nan().where(values, self.nans.value)

    def update(self, visit: Visit) -> None:
        visit.values.store(self.better(self.earlier(visit), self.best()))

    def best(self) -> Value:
        number = fold(self.running.value, self.better_number).lane(0)
        return self.nans.value.is_nan().any().where(math.nan, number) if self.has_nan else number

    @property
    def has_nan(self) -> bool:
        return self.element.kind == "float"

    def better_number(self, x: Value, y: Value) -> Value:
        return x.at_least(y) if self.prefers_largest else x.at_most(y)

    def better(self, x: Value, y: Value) -> Value:
        return self.beats(y, x).where(y, x)

    def beats(self, x: Value, y: Value) -> Value:
        """NaN beats any number."""
        return ~(x <= y if self.prefers_largest else x >= y) & ~y.is_nan()


class _Buffered(_Extreme):
    def __init__(self, f: Function, layout: RecordLayout, lanes: int) -> None:
        super().__init__(f, layout, lanes)
        self.buffer = f.stack(MAX_COLUMNS * self.element.size)

    def take(self, values: Value, column: Value) -> None:
        super().take(values, column)
        (self.buffer + column * self.element.size).store(values)

    def buffered(self, column: Value, lanes: int = 0) -> Value:
        return (self.buffer + column * self.element.size).load(self.element[lanes])


class _LogSumExp(_Buffered):
    """The record is the largest value and the sum of exp(value - largest), and at last the result."""

    def update(self, visit: Visit) -> None:
        earlier = self.earlier(visit)
        largest = self.better(earlier, self.best())
        is_finite = abs(largest) < math.inf
        shift, shares = is_finite.where(largest, 0.0), Variable(self.running.value.like(0))
        for column in self.f.range(0, visit.columns, self.lanes):
            shares.value += elementary.share_of_one(self.buffered(column, self.lanes) - shift)
        total = visit.is_first.where(0.0, visit.companions.load(self.element))
        total = total * elementary.share_of_one(earlier - shift) + fold(shares.value, Value.__add__).lane(0)
        visit.values.store(largest)
        visit.companions.store(total)
        with self.f.when(visit.is_last & is_finite):
            visit.values.store(largest + elementary.log(total))


class _Position(_Extreme):
    """argmax or argmin. Each lane notes the vector that held its best value, and that of its first NaN."""

    def __init__(self, f: Function, layout: RecordLayout, lanes: int) -> None:
        super().__init__(f, layout, lanes)
        self.best_at, self.nan_at = (Variable(f.constant(I32[lanes], at)) for at in (0, MAX_COLUMNS))

    def take(self, values: Value, column: Value) -> None:
        running, here = self.running.value, column.to(I32).spread(self.lanes)
        is_better = values > running if self.prefers_largest else values < running
        self.best_at.value = is_better.where(here, self.best_at.value)
        self.running.value = self.better_number(running, values)
        self.nan_at.value = values.is_nan().where(self.nan_at.value.at_most(here), self.nan_at.value)

    def update(self, visit: Visit) -> None:
        f, bests = self.f, self.running.value
        is_best = bests.equals(fold(bests, self.better_number).lane(0))
        starts, stored = Variable(is_best.where(self.best_at.value, MAX_COLUMNS)), f.stack(bests.type.size)
        stored.store(bests)
        if self.has_nan:
            with f.when((self.nan_at.value < MAX_COLUMNS).any()):
                starts.value = self.nan_at.value
                stored.store(bests.like(math.nan))
        column = fold(starts.value + f.vector(I32, range(self.lanes)), Value.at_most).lane(0)
        # The winner's own lane has the right sign, if it is a zero.
        best = (stored + column.to(I64) % self.lanes * self.element.size).load(self.element)
        is_new = visit.is_first | self.beats(best, self.earlier(visit))
        visit.values.store(is_new.where(best, self.earlier(visit)))
        visit.companions.store(is_new.where(visit.column.to(I32) + column, visit.companions.load(I32)))


class _TopK(_Buffered):
    """The candidates stay sorted, in vectors. Most values are only compared with the last of them."""

    def update(self, visit: Visit) -> None:
        f, places, last = self.f, self.layout.places, self.layout.reducer.k - 1
        kept = Variable(
            visit.is_first.where(self.identity.spread(places), visit.values.load(self.element[places]))
        )
        positions = Variable(visit.is_first.where(_EMPTY, visit.companions.load(I32[places])))
        with f.when((positions.value.lane(last) < 0) | self.beats(self.best(), kept.value.lane(last))):
            floor = Variable(self.identity)
            if last < self.lanes:
                with f.when(visit.is_first):
                    floor.value = self.kth_best_lane()
            for start in f.range(0, visit.columns, self.lanes):
                values = self.buffered(start, self.lanes)
                bar = self.better_number(floor.value, kept.value.lane(last))
                may_enter = ~(values < bar if self.prefers_largest else values > bar)
                with f.when(may_enter.any()):
                    entrants = Variable(may_enter.bits())
                    with f.loop() as leave_if:
                        column = start + _lowest(entrants.value)
                        leave_if(column >= visit.columns)
                        self.insert(kept, positions, self.buffered(column), (visit.column + column).to(I32))
                        entrants.value &= entrants.value - 1
                        leave_if(entrants.value.equals(0))
            visit.values.store(kept.value)
            visit.companions.store(positions.value)

    def kth_best_lane(self) -> Value:
        """k values are at least this good, so an empty record need not take in any that is worse."""
        f, bests = self.f, self.running.value
        stored, as_good = f.stack(bests.type.size), Variable(f.constant(I32[self.lanes], 0))
        stored.store(bests)
        for lane in f.range(self.lanes):
            other = (stored + lane * self.element.size).load(self.element)
            as_good.value += (bests <= other if self.prefers_largest else bests >= other).to(I32)
        enough = as_good.value >= self.layout.reducer.k
        return fold(enough.where(bests, self.identity), self.better_number).lane(0)

    def insert(self, kept: Variable, positions: Variable, value: Value, position: Value) -> None:
        """Each candidate that it beats moves one place down. It comes after them all, and so loses ties."""
        places = self.layout.places
        is_beaten = self.beats(value.spread(places), kept.value) | (positions.value < 0)
        from_above = [places, *range(places - 1)]
        takes_from_above = is_beaten.shuffle(from_above, is_beaten.like(0))
        for vector, new in ((kept, value), (positions, position)):
            moved = takes_from_above.where(vector.value.shuffle(from_above, vector.value), new)
            vector.value = is_beaten.where(moved, vector.value)


def _lowest(bits: Value) -> Value:
    """The number of the lowest bit that is set."""
    return bits.function.call("llvm.cttz.i64", I64, bits, bits.function.constant(BOOL, 1))
