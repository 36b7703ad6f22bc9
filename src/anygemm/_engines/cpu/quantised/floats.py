"""The kernel for a few rows by quantised weights, which it decodes to float32 in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import gcd
from typing import NamedTuple

from ...._core.blocks import Blocks
from ...._core.dtypes import BFLOAT16, UINT8, DType
from ...._core.problem import Problem, product_of
from ...._core.protocols import Schedule
from ...._core.sizes import ceil_div, round_up
from ...._runtime.ir import F32, I32, I64, POINTER, U8, U32, VOID, Function, Module, Value, Variable
from .. import grid
from ..codegen import codes, instructions
from ..codegen.convert import decode
from ..codegen.runs import Access
from ..codegen.shuffles import fold
from ..elementwise.epilogue import EpilogueSpec
from ..isa import Isa
from ..kernel import LINE
from . import columns
from .columns import SUMS_STRIDE, Walk

NAME = "quantised"
_PLANES_AHEAD = 2048  # bytes

_Decoder = Callable[[Value], Value]  # from codes to weights


class _Arguments(NamedTuple):
    """A tile's first arguments; the address of each column's codes follows. Extra rows repeat the last."""

    a: Value
    folded: Value
    sums: Value
    a_row_stride: Value
    a_k_stride: Value
    line_bytes: Value
    rows: Value
    k: Value
    size: Value
    ahead: Value  # from a code to the one that is prefetched


class FloatsSpec(NamedTuple):
    isa: Isa
    walk: Walk
    a: Access
    unrolled: int  # the bytes of a column that a loop takes at once
    is_block_unrolled: bool

    def write(self) -> Module:
        module = Module()
        functions = {height: _TileWriter(module, self, height).f for height in self.walk.heights}
        fold = self._write_folding(module)
        for strip in columns.strips(module, self.walk):
            f, line_bytes = strip.a.function, (strip.blocks * 4).rounded_up(LINE)
            each = [strip.columns.after(j) for j in range(self.walk.columns)]
            for j, column in enumerate(each):
                f.call(
                    fold, VOID, strip.room + 2 * j * line_bytes, line_bytes, strip.blocks, *column.planes()
                )
            ahead = strip.codes_stride * self.walk.columns
            for tile, a, sums, rows in columns.tiles(strip, functions):
                sizes = *strip.a_strides, line_bytes, rows, strip.k, strip.size, ahead
                f.call(tile, VOID, a, strip.room, sums, *sizes, *(column.start() for column in each))
        return module

    def _write_folding(self, module: Module) -> Function:
        """A column gets a line of scales, and then a line of offsets."""
        encoding = self.walk.encoding
        f = module.function("fold", POINTER, I64, I64, *[POINTER] * len(encoding.planes))
        lines, line_bytes, count, *planes = f.arguments
        for block in f.range(0, count, self.isa.vector_bytes // 4):
            for start, (name, dtype) in zip(planes, encoding.planes, strict=True):
                if name in codes.BLOCK_PLANES:
                    (start + block * dtype.size + _PLANES_AHEAD).prefetch(2)
            scale, offset = codes.folded(self.isa, encoding, planes, block, codes.float_levels(encoding))
            (lines + block * 4).store(scale)
            (lines + line_bytes + block * 4).store(offset)
        return f


class _TileWriter:
    """Writes the code for one tile. Sums are indexed by set, row and column."""

    def __init__(self, module: Module, spec: FloatsSpec, height: int) -> None:
        width, self.encoding = spec.walk.columns, spec.walk.encoding
        self.f = f = module.function(f"tile_{height}", *[POINTER] * 3, *[I64] * 7, *[POINTER] * width)
        self.spec, self.lanes = spec, spec.isa.vector_bytes // 4
        self.given, self.codes = _Arguments(*f.arguments[:-width]), f.arguments[-width:]
        given, halves = self.given, self.encoding.codes_in_a_byte
        self.size = size = f.index(spec.unrolled) if spec.is_block_unrolled else given.size
        self.a = [given.a + (given.rows - 1).at_most(row) * given.a_row_stride for row in range(height)]
        # Too few sums would wait on their own latency, so they alternate between sets.
        self.sets = [
            [[Variable(f.constant(F32[self.lanes], 0)) for _ in self.codes] for _ in self.a]
            for _ in range(ceil_div(spec.isa.registers // 4, height * width))
        ]
        self.turn = 0

        # A run is the blocks that share bytes. Only the last can reach past K.
        whole = given.k // (size * halves)
        for run in f.range(whole):
            decoders = self.decoders(run)
            for start in [f.index(0)] if spec.is_block_unrolled else f.range(0, size, spec.unrolled):
                for first in self.codes:
                    (first + run * size + start + given.ahead).prefetch(2)
                for lane in range(0, spec.unrolled, self.lanes):
                    self.multiply(run, start + lane, decoders, is_last=False)
        with f.when(whole * size * halves < given.k):
            decoders = self.decoders(whole)
            for start in f.range(0, size, self.lanes):
                self.multiply(whole, start, decoders, is_last=True)

        for row, row_sets in enumerate(zip(*self.sets, strict=True)):
            for j, cells in enumerate(zip(*row_sets, strict=True)):
                total = fold(reduce(Value.__add__, (cell.value for cell in cells)), Value.__add__)
                (given.sums + row * SUMS_STRIDE + j * 4).store(total)

    def decoders(self, run: Value) -> list[list[_Decoder]]:
        """Indexed by block of the run, and then by column."""
        halves, given = self.encoding.codes_in_a_byte, self.given
        return [
            [
                self.decoder(given.folded + 2 * j * given.line_bytes + (run * halves + half) * 4)
                for j in range(len(self.codes))
            ]
            for half in range(halves)
        ]

    def decoder(self, folded: Value) -> _Decoder:
        isa, encoding = self.spec.isa, self.encoding
        scale, offset = (x.load(F32).spread(self.lanes) for x in (folded, folded + self.given.line_bytes))

        def weights(words: Value) -> Value:
            return codes.numbers_of(isa, encoding, words).times_plus(scale, offset)

        if encoding.bits == 4 and self.lanes == 16:  # one vector holds every weight that the block can have
            table = self.f.vector(F32, encoding.table or range(16)).times_plus(scale, offset)
            return partial(instructions.look_up, table)
        return weights

    def multiply(
        self, run: Value, start: Value, decoders: Sequence[Sequence[_Decoder]], is_last: bool
    ) -> None:
        """One vector of bytes of each column, from `start` within the run."""
        spec, given, lanes = self.spec, self.given, self.lanes
        words = [(first + run * self.size + start).load(U8[lanes]).to(U32) for first in self.codes]
        if len(decoders) > 1:  # or LLVM shifts the bytes, and widens them twice
            words = self.f.pin(words, spec.isa.register_class)
        step = spec.a.step(given.a_k_stride)
        for half, of_columns in enumerate(decoders):
            k = (run * len(decoders) + half) * self.size + start
            weights = [decoder(x >> 4 * half) for decoder, x in zip(of_columns, words, strict=True)]
            count = (given.k - k).at_least(0).at_most(lanes) if is_last else None
            if count is not None:  # the padding's weights could overflow, and infinity times 0 is NaN
                weights = [(self.f.vector(I32, range(lanes)) < count.to(I32)).where(x, 0) for x in weights]
            self.turn += 1
            for row, cells in zip(self.a, self.sets[self.turn % len(self.sets)], strict=True):
                a = decode(spec.a.load(spec.isa, row + k * step, step, lanes, count), spec.a.dtype, spec.isa)
                for cell, weight in zip(cells, weights, strict=True):
                    cell.value = a.times_plus(weight, cell.value)


def applies(isa: Isa, problem: Problem, encoding: Blocks) -> bool:
    if problem.invariant:  # a larger M would sum in another order
        return False
    return not encoding.is_in_panels and problem.m <= most_rows(isa, encoding, product_of(problem).a.dtype)


def most_rows(isa: Isa, encoding: Blocks, a: DType) -> int:
    """Each tile decodes the weights anew. With more rows, the blocked kernel's packing is repaid."""
    if a is BFLOAT16 and "bf16" in isa.units:
        return 4
    if isa.vector_bytes == 64:
        return 12
    return 4 if encoding.table or encoding.code_type is not UINT8 else 8


def costs(isa: Isa, problem: Problem) -> grid.Costs:
    product = product_of(problem)
    vectors = len(product.b) * product.k / (isa.vector_bytes // 4)
    return grid.Costs(0.9 * vectors + EpilogueSpec.of(isa, problem).cycles, column=vectors)


def build(isa: Isa, problem: Problem, encoding: Blocks, schedule: Schedule) -> None:
    # Each column's scales and offsets take four registers, which only reuse by several rows repays.
    is_low = isa.registers <= 16 and problem.m <= 2
    walk = Walk.of(isa, problem, *((1, (2, 1)) if is_low else (isa.registers // 8, (4, 2, 1))))
    a, description = product_of(problem).a, f"cpu: product by weights decoded in registers ({isa.name})"
    spec = FloatsSpec(isa, walk, Access.of(a), gcd(encoding.size, 32), encoding.size <= 32)
    room = 2 * walk.columns * round_up(4 * encoding.numbers_in_a_row("scales", a.shape[-1]), LINE)
    schedule.emit(columns.step(description, spec, walk, problem, a, costs(isa, problem), room))
