"""The form in which the integer kernel multiplies both factors, and the step that rounds `a` to it.

A chunk is up to 128 neighbours along K, within one block. Its terms of `a` share a step, and their products
are summed as integers. A record has the levels of `TERMS` terms of a row, and then for each chunk its step
and a correction for the weights' offsets.
"""

from __future__ import annotations

from math import gcd, prod
from typing import NamedTuple

from ...._core.blocks import Blocks
from ...._core.dtypes import UINT8
from ...._core.panels import LEAST_STEP, MOST_LEVEL
from ...._core.problem import Problem, product_of
from ...._core.sizes import round_up
from ...._core.view import View
from ...._runtime.ir import F32, I8, I32, Module, Value, Variable
from ...._runtime.pool import CallersRows, Work
from .. import grid, kernel
from ..codegen import codes
from ..codegen.codes import Levels
from ..codegen.convert import decode
from ..codegen.runs import Access
from ..codegen.shuffles import fold
from ..isa import Isa
from ..kernel import LINE, CpuStep, Frame, unravel

TERMS = 512
LEAST_CHUNK = 16
_MOST_CHUNK = 128
_CYCLES_A_TERM = 1.0
_WHOLE = 1.5 * 2**23  # adding it rounds a small float to an integer, which is left in the low bits


class Records(NamedTuple):
    """Chunks come in the order of the codes' bytes: for each `chunk` bytes, one for each half of a byte."""

    unit: str  # "vnni", "sdot" or "madd"
    chunk: int
    halves: int
    levels: Levels
    table: tuple[int, ...]  # each code's level, if that is not the code itself
    zero: int | None  # the level of a weight of 0, if that is the same in every block

    @staticmethod
    def of(isa: Isa, encoding: Blocks) -> Records | None:
        """The records for these weights, or None if this processor cannot multiply them as integers."""
        units = [x for x in ("vnni", "sdot", *["madd"] * (isa.vector_bytes > 16)) if x in isa.units]
        if not units or not (levels := _levels(encoding, is_signed=units[0] == "sdot")):
            return None
        table = tuple(int(x * levels.factor) + levels.bias for x in encoding.table or ())
        chunk, largest = gcd(encoding.size, _MOST_CHUNK), max(table or [2**encoding.bits - 1])
        while units[0] == "madd" and chunk // 2 * largest * MOST_LEVEL >= 2**15:
            chunk //= 2  # without a dot product, each half of a chunk is summed in 16 bits
        if chunk < LEAST_CHUNK:
            return None
        zero = None if codes.has_offsets(encoding) else int(encoding.zero * levels.factor) + levels.bias
        return Records(units[0], chunk, encoding.codes_in_a_byte, levels, table, zero)

    @property
    def size(self) -> int:
        return round_up(TERMS + 8 * TERMS // self.chunk, LINE)

    def step(self, record: Value, chunk: Value) -> Value:
        return (record + chunk * 8 + TERMS).load(F32)

    def correction(self, record: Value, chunk: Value) -> Value:
        """What a fixed zero point adds to the integer sum. Without one, the sum of the rounded terms."""
        return (record + chunk * 8 + (TERMS + 4)).load(F32 if self.zero is None else I32)

    def code_bytes(self, isa: Isa, encoding: Blocks, k: int) -> int:
        """The bytes of a column's codes, rounded up to whole vectors. `a` is padded with zeros to match."""
        return round_up(encoding.padded_k(k) // self.halves, isa.vector_bytes)


def _levels(encoding: Blocks, is_signed: bool) -> Levels | None:
    """How the weights become bytes. A table may hold multiples of a half, as E2M1 does."""
    if encoding.code_type is not UINT8:
        return None
    if not encoding.table:
        return Levels(bias=-128 * (is_signed and encoding.bits == 8))
    for factor in (1, 2):
        numbers = [x * factor for x in encoding.table]
        if all(x % 1 == 0 and -128 <= x < 128 for x in numbers):
            return Levels(factor, 0 if is_signed else -int(min(numbers)))
    return None


class _RoundingSpec(NamedTuple):
    isa: Isa
    records: Records
    a: Access
    batch_rank: int

    def write(self) -> Module:
        module, chunk, halves = Module(), self.records.chunk, self.records.halves
        f, parameters, _, task = kernel.begin(module)
        blocks = grid.blocks(f, parameters, task)
        *batch, k, size, count = parameters.words(self.batch_rank + 3)
        a, rounded = (parameters.view(self.batch_rank + 2) for _ in range(2))
        along, lanes, in_a_record = self.a.step(a.strides[-1]), self.isa.vector_bytes // 4, TERMS // chunk
        terms = f.stack(4 * chunk)
        for block in blocks:
            for row in f.range(block.row, block.row + block.rows):
                index = *unravel(block.item, batch), row
                for number in f.range(count):
                    byte = number // halves * chunk
                    start = (byte // size * halves + number % halves) * size + byte % size
                    peaks = Variable(f.constant(I32[lanes], 0))
                    for is_whole in f.either(k - start >= chunk):
                        for term in f.range(0, chunk, lanes):
                            left = None if is_whole else (k - start - term).at_least(0)
                            stored = self.a.load(
                                self.isa, a.at(*index) + (start + term) * along, along, lanes, left
                            )
                            x = decode(stored, self.a.dtype, self.isa)
                            (terms + term * 4).store(x)
                            peaks.value = peaks.value.at_least(abs(x).view(I32))  # as bits, NaN is largest
                    record = rounded.at(*index) + number // in_a_record * self.records.size
                    self._round(
                        terms, fold(peaks.value, Value.at_least).view(F32), record, number % in_a_record
                    )
        return module

    def _round(self, terms: Value, peak: Value, record: Value, place: Value) -> None:
        f, records, lanes = terms.function, self.records, self.isa.vector_bytes // 4
        step = (peak / MOST_LEVEL).at_least(LEAST_STEP) + peak * 0  # NaN if any term is not finite
        inverse, totals = (1 / step).lane(0), f.constant(I32[lanes], 0)
        for term in range(0, records.chunk, lanes):
            shifted = (terms + term * 4).load(F32[lanes]) * inverse + _WHOLE
            levels = shifted.view(I32) - shifted.like(_WHOLE).view(I32)
            (record + place * records.chunk + term).store(levels.to(I8))
            totals += levels
        total, numbers = fold(totals, Value.__add__), record + place * 8 + TERMS
        numbers.store(step)
        (numbers + 4).store(total.to(F32) * step if records.zero is None else total * -records.zero)


def rounding_step(isa: Isa, problem: Problem, encoding: Blocks, records: Records, rounded: View) -> CpuStep:
    """`rounded` has a row of records for each row of `a`."""
    a = product_of(problem).a
    views = [view.broadcast((1, *view.shape)) for view in (a, rounded)]
    *batch, m, k = views[0].shape
    count = records.code_bytes(isa, encoding, k) // records.chunk * records.halves
    frame = Frame(problem, *views)

    def divide(threads: int) -> Work:
        cut = grid.divide((*batch, m, 1), threads, (m, 1), (1, 1), grid.Costs(k * _CYCLES_A_TERM))
        return Work(cut.tasks, [*cut.words, *batch, k, encoding.size, count, *frame.words(views)])

    spec = _RoundingSpec(isa, records, Access.of(a), len(batch))
    description = f"cpu: rounding of each {records.chunk} terms to int8 ({isa.name})"
    return CpuStep(description, spec, frame, divide, prod(a.shape) * _CYCLES_A_TERM, CallersRows(1, 1))
