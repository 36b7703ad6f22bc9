"""Lists the ways to run the blocked kernel: each unit, orientation and feed, with its tile and KC."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..._core.problem import Problem
from ..._core.sizes import round_up
from ..._runtime.pool import Work
from . import blocked_cost, epilogue, grid, kernel, layouts, terms, units
from .blocked import BlockedSpec
from .blocked_spec import FEW, Layout
from .blocking import Blocking
from .isa import Isa, l2_bytes
from .kernel import Frame, KernelStep
from .terms import TermsSpec
from .units import Unit

_MAX_KC = 8192
# Pieces make four times the terms. AMX adds them in runs of 16, so from here a sum rounds fewer than K times.
_MIN_K_IN_PIECES = 64


class Blocked(NamedTuple):
    layout: Layout
    transposed: bool
    kc: int  # at most
    cycles: float

    @property
    def name(self) -> str:
        layout = self.layout
        return (
            f"blocked,unit={layout.unit.name},b={layout.feed},kc={self.kc}{',transposed' * self.transposed}"
        )

    def step(self, problem: Problem) -> KernelStep:
        problem = kernel.batched(problem.transposed() if self.transposed else problem)
        layout, frame = self.layout, Frame(problem)

        def divide(threads: int) -> Work:
            blocking, multiples = Blocking(problem, layout, self.kc), (layout.tile.rows, layout.nr)
            cut = grid.divide(
                problem.shape, threads, blocking.limits, multiples, blocked_cost.costs(blocking)
            )
            sizes, workspace_bytes = blocking.sizes(cut, threads)
            words = [
                *cut.words,
                *sizes,
                *terms.words(problem, frame),
                *frame.words([problem.outputs[0].view]),
            ]
            if blocking.calls_epilogue:
                words += epilogue.call_words(layout.isa, problem, frame)
            return Work(cut.tasks, words, workspace_bytes)

        description = f"cpu: blocked kernel ({layout.isa.name}), {layout.tile.rows} x {layout.nr} tiles"
        return KernelStep(description, BlockedSpec(layout, TermsSpec.of(problem)), frame, divide, self.cycles)


def candidates(isa: Isa, problem: Problem) -> Iterator[Blocked]:
    for transposed in (False, True) if _may_gain_by_transposing(problem) else (False,):
        oriented = problem.transposed() if transposed else problem
        for unit in _units(isa, oriented):
            for layout in layouts.candidates(isa, unit, oriented, transposed):
                kc, *others = _k_blocks(layout, oriented)
                cycles = blocked_cost.cycles(Blocking(oriented, layout, kc))
                yield Blocked(layout, transposed, kc, cycles)
                # The model cannot tell these apart, but tuning can.
                yield from (Blocked(layout, transposed, other, 1.1 * cycles) for other in others)


def _units(isa: Isa, problem: Problem) -> tuple[Unit, ...]:
    product = problem.product
    assert product
    types = product.a.dtype, product.b[0].dtype, product.accumulator
    available = units.available(isa, *types)
    if problem.invariant:  # a row's bits depend on the unit and on the blocks of K, and on nothing else
        return available[:1]
    return available + units.in_pieces(isa, *types) * (product.k >= _MIN_K_IN_PIECES)


def _may_gain_by_transposing(problem: Problem) -> bool:
    """The kernel streams `a` without packing it, and is vectorised along the output's columns."""
    assert problem.product
    if len(problem.product.b) > 1 or problem.product.panels:
        return False
    if not problem.outputs[0].view.is_contiguous_along(-1):
        return True
    if problem.n <= FEW:
        return problem.product.a.is_contiguous_along(-2) and problem.m > 1
    return problem.m <= FEW


def _k_blocks(layout: Layout, problem: Problem) -> list[int]:
    """Limits on KC, best first."""
    product, unit = problem.product, layout.unit
    assert product
    row_bytes = 1536 if unit.name == "amx" or l2_bytes() <= 512 << 10 else 3072
    kc = row_bytes // max(unit.word_bytes, 4) * unit.depth
    if unit.arrangements > 1 and unit.accumulator.kind == "float":
        kc //= unit.arrangements  # as large a strip of `a` as for bfloat16
    if problem.invariant:
        return [kc]
    if layout.spreads:
        return [8, 16]  # each row of b is a stream for the hardware to prefetch, and it follows only so many
    if layouts.reads_many_rows(layout, product):
        # Rows a power of two apart evict one another, so take only as many as repay a pass over the sums.
        rows = 32 if problem.m > 16 else 16 if problem.n < 1024 else 8
        return [rows, 8 if rows == 16 else 16]
    if layout.streams and problem.m > FEW:
        return [256 * unit.depth, kc]
    if layout.streams and layout.b.order == "lines" and unit.name != "amx":
        # A shallow, wide block reads b in long runs.
        return [(32 if problem.m <= 16 else 64) * unit.depth, kc]
    if problem.n <= FEW or (layout.feed == "panels" and problem.m <= FEW):
        # One operand is small, and the other should stream from memory in long runs.
        lines = round_up(problem.n, unit.width) if problem.n <= FEW else round_up(problem.m, layout.tile.rows)
        budget = l2_bytes() // (4 if max(problem.m, problem.n) <= FEW else 2)
        longest = 1 << (budget // (lines * unit.b.size)).bit_length() - 1
        is_revisited = layout.streams and unit.name != "amx"
        kc = max(kc, min(longest, 1024 * unit.depth if is_revisited else _MAX_KC // unit.arrangements))
    return [kc, kc // 2] if product.k > kc // 2 else [kc]
