"""The form in which the integer kernel multiplies both factors, and the step that rounds `a` to it.

A lane of a vector serves one chunk: 32 or 16 neighbours along K, within one block. A record holds a chunk for
each lane. Its first vectors have four terms of each chunk. Then come two vectors of floats: for `a`, each
chunk's step, and the sum of its rounded values; and for the weights, its scale and offset. So lanes are added
up only once, at the end of K.
"""

from __future__ import annotations

from math import gcd, prod
from typing import NamedTuple

from ...._core.blocks import Blocks
from ...._core.dtypes import INT8
from ...._core.panels import LEAST_STEP, MOST_LEVEL
from ...._core.problem import Problem, product_of
from ...._core.sizes import ceil_div
from ...._core.view import View
from ...._runtime.ir import F32, I32, Module, Value, Variable
from ...._runtime.pool import CallersRows, Work
from .. import grid, kernel
from ..codegen.convert import decode, encode
from ..codegen.runs import Access
from ..codegen.shuffles import fold
from ..isa import Isa
from ..kernel import CpuStep, Frame, unravel

_CYCLES_A_TERM = 1.5


class Records(NamedTuple):
    """They come in the order of the codes' bytes: for each `lanes` chunks of those, one for each half."""

    lanes: int
    chunk: int
    halves: int

    @staticmethod
    def of(isa: Isa, encoding: Blocks) -> Records:
        return Records(isa.vector_bytes // 4, gcd(encoding.size, 32), encoding.codes_in_a_byte)

    @property
    def words(self) -> int:
        """Of four terms, in a chunk."""
        return self.chunk // 4

    @property
    def size(self) -> int:
        return self.vector(self.words + 2)

    def vector(self, index: int) -> int:
        """Where one lies in a record."""
        return index * 4 * self.lanes

    def in_a_row(self, encoding: Blocks, k: int) -> int:
        return ceil_div(encoding.padded_k(k), self.halves * self.lanes * self.chunk) * self.halves


class _RoundingSpec(NamedTuple):
    isa: Isa
    records: Records
    a: Access
    batch_rank: int

    def write(self) -> Module:
        module, (lanes, chunk, halves) = Module(), self.records
        f, parameters, _, task = kernel.begin(module)
        blocks = grid.blocks(f, parameters, task)
        *batch, k, size, count = parameters.words(self.batch_rank + 3)
        a, rounded = (parameters.view(self.batch_rank + 2) for _ in range(2))
        along = self.a.step(a.strides[-1])
        for block in blocks:
            for row in f.range(block.row, block.row + block.rows):
                index = *unravel(block.item, batch), row
                for place in f.range(count * lanes):
                    record, lane = place // lanes, place % lanes
                    byte = (record // halves * lanes + lane) * chunk
                    start = (byte // size * halves + record % halves) * size + byte % size
                    first, left = a.at(*index) + start * along, (k - start).at_least(0)
                    x = Variable(f.constant(F32[chunk], 0))
                    for is_whole in (True, False):
                        with f.when(left >= chunk if is_whole else left < chunk):
                            stored = self.a.load(self.isa, first, along, chunk, None if is_whole else left)
                            x.value = decode(stored, self.a.dtype, self.isa)
                    self._round(x.value, rounded.at(*index) + record * self.records.size + lane * 4)
        return module

    def _round(self, x: Value, target: Value) -> None:
        poison = fold(x * 0, Value.__add__)  # NaN if any term is not finite
        step = (fold(abs(x), Value.at_least) / MOST_LEVEL).at_least(LEAST_STEP) + poison
        levels = encode(x * (1 / step).lane(0), INT8, self.isa)
        total = fold(levels.to(I32), Value.__add__).to(F32) * step
        words = [levels.view(I32).lane(word) for word in range(self.records.words)]
        for index, value in enumerate([*words, step, total]):
            (target + self.records.vector(index)).store(value)


def rounding_cycles(a: View) -> float:
    return prod(a.shape) * _CYCLES_A_TERM


def rounding_step(isa: Isa, problem: Problem, encoding: Blocks, rounded: View) -> CpuStep:
    """`rounded` has a row of records for each row of `a`."""
    records, a = Records.of(isa, encoding), product_of(problem).a
    views = [view.broadcast((1, *view.shape)) for view in (a, rounded)]
    *batch, m, k = views[0].shape
    frame, sizes = Frame(problem, *views), (k, encoding.size, records.in_a_row(encoding, k))

    def divide(threads: int) -> Work:
        cut = grid.divide((*batch, m, 1), threads, (m, 1), (1, 1), grid.Costs(k * _CYCLES_A_TERM))
        return Work(cut.tasks, [*cut.words, *batch, *sizes, *frame.words(views)])

    spec = _RoundingSpec(isa, records, Access.of(a), len(batch))
    description = f"cpu: rounding of each {records.chunk} terms to int8 ({isa.name})"
    return CpuStep(description, spec, frame, divide, rounding_cycles(a), CallersRows(1, 1))
