"""Lists the ways to run the blocked kernel: each unit, orientation and feed, with its tile and KC."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...._core.problem import Problem, product_of
from ...._core.sizes import round_up
from ...._runtime.pool import CallersRows, Work
from .. import kernel
from ..codegen import terms, units
from ..codegen.terms import TermsSpec
from ..codegen.units import Unit
from ..elementwise import stretches
from ..isa import Isa, l2_bytes
from ..kernel import CpuStep, Frame
from . import cost, decoding, designs
from .blocking import Blocking
from .nest import BlockedSpec
from .spec import FEW, Design

_MAX_KC = 8192
_SHARES_OF_A_TRIANGLE = 3  # for each thread, as nearly half of the blocks are empty and some are half so
# Pieces make four times the terms. AMX adds them in runs of 16, so from here a sum rounds fewer than K times.
_MIN_K_IN_PIECES = 64


class Blocked(NamedTuple):
    design: Design
    transposed: bool
    kc: int  # at most
    cycles: float

    @property
    def name(self) -> str:
        unit, feed = self.design.unit.name, self.design.feed
        return f"blocked,unit={unit},b={feed},kc={self.kc}{',transposed' * self.transposed}"

    @property
    def can_reduce_rows(self) -> bool:
        """Rows of b that are read where they lie are best read whole, and not in stretches."""
        return not self.transposed and self.design.feed != "rows"

    def step(self, problem: Problem) -> CpuStep:
        problem = kernel.batched(problem.transposed() if self.transposed else problem)
        design, frame = self.design, Frame(problem, *(view for x in problem.factors for view in x.side_views))

        def divide(threads: int) -> Work:
            blocking, multiples = Blocking(problem, design, self.kc), (design.tile.rows, design.nr)
            shares = threads * (_SHARES_OF_A_TRIANGLE if design.skips_upper and threads > 1 else 1)
            cut = stretches.divide(problem, shares, blocking.limits, multiples, cost.costs(blocking))
            sizes, workspace_bytes = blocking.sizes(cut, threads)
            words = [
                *cut.words,
                cut.width,
                *sizes,
                *terms.words(problem, frame),
                *frame.words([problem.outputs[0].view]),
                *decoding.words(problem, frame),
            ]
            if blocking.calls_epilogue:
                words += stretches.call_words(design.isa, problem, frame)
            return Work(cut.tasks, words, workspace_bytes)

        description = f"cpu: blocked kernel ({design.isa.name}), {design.tile.rows} x {design.nr} tiles"
        description += ", up to the diagonal" * design.skips_upper
        spec = BlockedSpec(design.isa, design, TermsSpec.of(problem))
        return CpuStep(description, spec, frame, divide, self.cycles, self._callers_rows(problem))

    def _callers_rows(self, problem: Problem) -> CallersRows | None:
        if not self.transposed:
            return CallersRows(1, self.design.tile.rows)
        # Reading rows of b in place, or storing whole vectors, would depend on the exact number of columns.
        is_free = self.design.feed == "packed" and not Blocking(problem, self.design, self.kc).stores_directly
        return CallersRows(2, self.design.nr) if is_free else None


def candidates(isa: Isa, problem: Problem) -> Iterator[Blocked]:
    for transposed in (False, True) if _may_gain_by_transposing(problem) else (False,):
        oriented = problem.transposed() if transposed else problem
        for unit in _units(isa, oriented):
            for design in designs.candidates(isa, unit, oriented, transposed):
                kc, *others = _k_blocks(design, oriented)
                cycles = cost.cycles(Blocking(oriented, design, kc))
                yield Blocked(design, transposed, kc, cycles)
                # The model cannot tell these apart, but tuning can.
                yield from (Blocked(design, transposed, other, 1.1 * cycles) for other in others)


def _units(isa: Isa, problem: Problem) -> tuple[Unit, ...]:
    product = product_of(problem)
    types = product.a.dtype, product.factors[1].dtype, product.accumulator
    available = units.available(isa, *types)
    if problem.invariant:  # a row's bits depend on the unit and on the blocks of K, and on nothing else
        return available[:1]
    return available + units.in_pieces(isa, *types) * (product.k >= _MIN_K_IN_PIECES)


def _may_gain_by_transposing(problem: Problem) -> bool:
    """The kernel streams `a` without packing it, and is vectorised along the output's columns."""
    if len(product_of(problem).b) > 1 or problem.encoding:
        return False
    if not problem.outputs[0].view.is_contiguous_along(-1):
        return True
    if problem.n <= FEW:
        return product_of(problem).a.is_contiguous_along(-2) and problem.m > 1
    return problem.m <= FEW


def _k_blocks(design: Design, problem: Problem) -> list[int]:
    """The limits on KC that are worth offering, best first."""
    product, unit = product_of(problem), design.unit
    row_bytes = 1536 if unit.name == "amx" or l2_bytes() <= 512 << 10 else 3072
    kc = row_bytes // max(unit.word_bytes, 4) * unit.depth
    if unit.arrangements > 1 and unit.accumulator.kind == "float":
        kc //= unit.arrangements  # as large a strip of `a` as for bfloat16
    if problem.invariant:
        return [kc]
    if design.skips_upper and design.a.order == "lines" and unit.depth == unit.arrangements == 1:
        return [128, kc]  # shallow blocks are wide, so fewer of them transpose the same rows of `a`
    if design.spreads:
        return [8, 16]  # each row of b is a stream for the hardware to prefetch, and it follows only so many
    if designs.reads_many_rows(design, product):
        # Rows a power of two apart evict one another, so take only as many as repay a pass over the sums.
        rows = 32 if problem.m > 16 else 16 if problem.n < 1024 else 8
        return [rows, 8 if rows == 16 else 16]
    if design.streams and problem.m > FEW:
        return [256 * unit.depth, kc]
    if design.streams and design.b.order == "lines" and unit.name != "amx":
        # A shallow, wide block reads b in long runs.
        return [(32 if problem.m <= 16 else 64) * unit.depth, kc]
    if problem.n <= FEW or (design.feed == "panels" and problem.m <= FEW):
        # One operand is small, and the other should stream from memory in long runs.
        lines = round_up(problem.n, unit.width) if problem.n <= FEW else round_up(problem.m, design.tile.rows)
        budget = l2_bytes() // (4 if max(problem.m, problem.n) <= FEW else 2)
        longest = 1 << (budget // (lines * unit.b.size)).bit_length() - 1
        is_revisited = design.streams and unit.name != "amx"
        kc = max(kc, min(longest, 1024 * unit.depth if is_revisited else _MAX_KC // unit.arrangements))
    return [kc, kc // 2] if product.k > kc // 2 else [kc]
