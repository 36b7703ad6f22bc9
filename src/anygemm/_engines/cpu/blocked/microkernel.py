"""The two innermost loops: along a strip, and for each of its tiles of sums, in registers, along K."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from ...._runtime.ir import I64, POINTER, Function, Module, Value, Variable
from ..codegen.convert import restore
from ..codegen.runs import Access
from ..codegen.shuffles import interleave
from ..codegen.units import Unit
from ..isa import Isa
from ..kernel import LINE
from .lookahead import Walk
from .packing import read_panel
from .spec import Design, RegisterTile

_PACKED_AHEAD_BYTES = 384


class Arguments(NamedTuple):
    """`target = a @ b + earlier - corrections`. Strides count bytes; along b, bytes for each element."""

    a: Value
    b: Value
    target: Value
    earlier: Value  # the sums of the blocks of K before this one, or null
    corrections: Value  # for a unit that flips `a`: the product of b and a row of the flipped bit; or null
    cursor: Value  # see `lookahead`
    next_a: Value  # the next strip, or this one in the next matrix, to prefetch
    written: Value  # what these sums will be stored to, now or by the epilogue, to prefetch; or null
    next_a_stride: Value
    written_stride: Value
    written_step: Value  # from one column to the next
    a_stride: Value
    a_k_stride: Value  # read only if the design takes `a` by columns
    b_k_stride: Value
    b_row_ahead: Value  # from a row of b to the one that is prefetched as it ends
    b_column_stride: Value
    b_tile_stride: Value
    target_stride: Value
    earlier_stride: Value
    ks: Value
    rows: Value  # the real ones; a tile's others repeat the last
    columns: Value


PARAMETERS = (POINTER,) * 8 + (I64,) * 14


class StripVariant(NamedTuple):
    tile: RegisterTile
    masked: bool  # whether the last vector of b may reach past the columns


class StripWriter:
    """Writes what all micro-kernels share, whether vector registers or AMX tiles hold their sums."""

    def __init__(self, module: Module, design: Design, variant: StripVariant) -> None:
        name = f"tile_{variant.tile}{'_masked' * variant.masked}"
        self.f = module.function(name, *PARAMETERS)
        self.design, self.tile, self.given = design, variant.tile, Arguments(*self.f.arguments)
        self._walk, self._next_row = Walk(self.given.cursor), Variable(self.f.index(0))

    def tiles(self) -> Iterator[tuple[Value, Value]]:
        """A loop that gives each tile's first column and its b."""
        design, b = self.design, Variable(self.given.b)
        for column in self.f.range(0, self.given.columns, self.tile.vectors * design.unit.width):
            yield column, b.value
            b.value += self.given.b_tile_stride
            last = design.tile.rows - design.a_prefetches
            self._next_row.value = (self._next_row.value + design.a_prefetches).at_most(last)
        self._walk.save()

    def prefetch(self, k: Value) -> None:
        """Prefetches this turn's share of the memory that later calls will read."""
        given = self.given
        self._walk.turn(self.design.walk_prefetches)
        for row in range(self.design.a_prefetches):
            line = given.next_a + (self._next_row.value + row) * given.next_a_stride
            (line + k * self.design.a.dtype.size).prefetch(2)


def accumulate(
    isa: Isa, unit: Unit, sums: Sequence[Variable], a: Value, b: Sequence[Value], state: int = 0
) -> None:
    """One row's step. Left alone, LLVM would start many rows' loads first, and run out of registers."""
    stepped = [unit.step(total.value, a, vector, state) for total, vector in zip(sums, b, strict=True)]
    for total, value in zip(sums, a.function.pin(stepped, isa.register_class), strict=True):
        total.value = value


def write(module: Module, design: Design, variant: StripVariant) -> Function:
    return _VectorStrip(module, design, variant).f


class _VectorStrip(StripWriter):
    def __init__(self, module: Module, design: Design, variant: StripVariant) -> None:
        super().__init__(module, design, variant)
        f, given, unit, tile = self.f, self.given, design.unit, self.tile
        certain = max((height for height in design.heights if height < tile.rows), default=0) + 1
        self.rows = [
            f.index(row) if row < certain else (given.rows - 1).at_most(row) for row in range(tile.rows)
        ]
        self.masked = variant.masked
        # Only the tiles that do most of the work are worth the time that compiling them unrolled takes.
        is_common = tile == design.tile or design.streams or design.tile.rows <= 2
        unrolls = is_common and tile.vectors == design.tile.vectors and not self.masked
        whole = given.ks - given.ks % design.k_turn if unrolls else f.index(0)

        for column, b in self.tiles():
            sums = [
                [[Variable(zero) for zero in unit.zero(f)] for _ in range(tile.vectors)] for _ in self.rows
            ]
            self.prefetch_sums(column)
            if unrolls:
                for k in f.range(0, whole, design.k_turn):
                    self.prefetch(k)
                    for step in range(0, design.k_turn, design.k_step):
                        self.multiply(sums, self.read_b(b, k + step, column), k + step)
            for k in f.range(whole, given.ks, design.k_step):
                if design.walk_prefetches and not unrolls:
                    with f.when((k % design.k_turn).equals(0)):
                        self.prefetch(k)
                self.multiply(sums, self.read_b(b, k, column), k)
            self.store(
                [[Variable(unit.total([x.value for x in states])) for states in row] for row in sums], column
            )

    def prefetch_sums(self, column: Value) -> None:
        given, unit = self.given, self.design.unit
        if self.design.feed != "rows":  # its blocks of K are too short for the sums to have left the cache
            with self.f.when(given.earlier.differs(0)):
                for addresses in self.addresses(given.earlier, given.earlier_stride, column):
                    for address in addresses[:: LINE // unit.vector_bytes]:
                        address.prefetch()
        with self.f.when(given.written.differs(0)):
            for row in self.rows:
                for start in range(0, self.tile.vectors * unit.width, LINE // unit.accumulator.size):
                    offset = row * given.written_stride + (column + start) * given.written_step
                    (given.written + offset).prefetch()

    def multiply(self, sums: list[list[list[Variable]]], b: Sequence[Sequence[Value]], k: Value) -> None:
        given, unit = self.given, self.design.unit
        a_k_stride: Value | int = unit.a.size
        if self.design.takes_a_by_columns:
            a_k_stride = given.a_k_stride
            (given.next_a + k * a_k_stride).prefetch(2)
        for word, vectors in enumerate(zip(*b, strict=True)):
            for row, row_sums in zip(self.rows, sums, strict=True):
                address = given.a + row * given.a_stride + k * a_k_stride + word * unit.word_bytes
                for state in range(unit.states):
                    cells = [states[state] for states in row_sums]
                    accumulate(self.design.isa, unit, cells, unit.broadcast(address, state), vectors, state)

    def read_b(self, b: Value, k: Value, column: Value) -> Sequence[Sequence[Value]]:
        """For each vector of columns, its words in one step of K."""
        design, given, unit, source = self.design, self.given, self.design.unit, self.design.b
        starts = range(0, self.tile.vectors * unit.width, unit.width)
        if design.feed == "packed":
            k_stride = design.nr * unit.b.size
            words = [b + (k + step) * k_stride for step in range(0, design.k_step, unit.depth)]
            for line in range(0, k_stride * design.prefetches_packed, LINE):
                (words[0] + _PACKED_AHEAD_BYTES + line).prefetch()
            return [
                [(word + start * unit.word_bytes).load(unit.b_type) for word in words] for start in starts
            ]
        if design.feed == "panels":
            first = b + k * (unit.width * source.dtype.size)
            addresses = [first + given.b_column_stride * start for start in starts]
            if design.prefetches_along:
                for address in addresses:
                    (address + design.isa.prefetch_bytes).prefetch()
            return [read_panel(design, address) for address in addresses]
        return self.read_rows(b + k * given.b_k_stride, column)

    def read_rows(self, first: Value, column: Value) -> list[list[Value]]:
        design, given, unit, dtype = self.design, self.given, self.design.unit, self.design.b.dtype
        rows = [first + given.b_k_stride * depth for depth in range(unit.depth)]
        if design.spreads:  # prefetch along each row, and near the end of it, in the next
            length = given.columns.rounded_up(unit.width) * dtype.size
            ahead = length.at_most(design.isa.prefetch_bytes)
            ahead += (column * dtype.size + ahead < length).where(0, given.b_row_ahead - length)
            for row, line in product(rows, range(0, self.tile.vectors * unit.width * dtype.size, LINE)):
                (row + ahead + line).prefetch()
        access, words = Access(dtype, "contiguous"), []
        for vector in range(self.tile.vectors):
            start, is_partial = vector * unit.width, self.masked and vector == self.tile.vectors - 1
            count = given.columns - column - start if is_partial else None
            runs = [
                access.load(design.isa, row + start * dtype.size, dtype.size, unit.width, count)
                for row in rows
            ]
            words.append([interleave([restore(run, dtype, unit.b, design.isa) for run in runs])])
        return words

    def store(self, totals: list[list[Variable]], column: Value) -> None:
        given, unit = self.given, self.design.unit

        def paired(first: Value, stride: Value | int) -> Iterator[tuple[Variable, Value]]:
            for row_totals, addresses in zip(totals, self.addresses(first, stride, column), strict=True):
                yield from zip(row_totals, addresses, strict=True)

        with self.f.when(given.earlier.differs(0)):
            for total, address in paired(given.earlier, given.earlier_stride):
                total.value = unit.combine(total.value, address.load(unit.sums_type))
        if unit.flips:
            with self.f.when(given.corrections.differs(0)):
                for total, address in paired(given.corrections, 0):
                    total.value -= address.load(unit.sums_type)
        # A row that repeats another stores the same values to the same place.
        for total, address in paired(given.target, given.target_stride):
            address.store(total.value)

    def addresses(self, first: Value, stride: Value | int, column: Value) -> list[list[Value]]:
        """The address of each vector in a tile of sums."""
        unit = self.design.unit
        starts = [first + column * unit.accumulator.size + row * stride for row in self.rows]
        return [
            [start + vector * unit.vector_bytes for vector in range(self.tile.vectors)] for start in starts
        ]
