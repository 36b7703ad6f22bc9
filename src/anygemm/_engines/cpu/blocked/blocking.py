"""The block sizes of a blocked kernel on one problem."""

from __future__ import annotations

from math import gcd, prod

from ...._core.problem import Problem, product_of
from ...._core.sizes import ceil_div, even_block, round_up
from .. import grid
from ..codegen import terms
from ..elementwise import epilogue
from ..isa import l2_bytes, needs_many_streams
from ..kernel import L1_BYTES, LINE
from .spec import FEW, Design, Sizes

_MAX_NC = 4096  # for packed b; in place, its rows are best read whole
_SUMS_BYTES = 4 << 20  # the most that a task keeps between blocks of K
_SHORT_ROW_BYTES = 1536  # where one stream is fast, shorter rows of b are best read in order
_L1_WAY_BYTES = 4096  # rows this far apart compete for the same sets of the L1 cache


class Blocking:
    """Chooses MC, NC and KC. `problem` is already transposed, if the kernel runs it so."""

    def __init__(self, problem: Problem, design: Design, kc_limit: int) -> None:
        product, unit = product_of(problem), design.unit
        self.problem, self.product, self.design, self.unit = problem, product, design, unit
        self.kc = even_block(product.k, kc_limit, max(design.k_step, min(kc_limit, 16 * unit.depth)))
        self.passes = ceil_div(product.k, self.kc) * prod(product.summed)
        self.keeps_sums = self.passes > 1 or len(product.b) > 1
        self.packs_a = self._packs_a()
        self.limits = self._limits()

    def _packs_a(self) -> bool:
        a, unit, n = self.design.a, self.unit, self.problem.n
        if self.design.takes_a_by_columns:
            return not self._columns_of_a_stay_cached()
        if a.order != "k" or a.dtype is not unit.a or a.dtype.kind == "bool" or unit.flips:
            return True
        if self.product.k % self.design.k_step or unit.arrangements > 1:
            return True
        # A strip that many tiles read is worth a copy that is spread over the cache's sets.
        stride = self.product.a.strides[-2]
        if unit.name == "amx":
            return n > FEW and (stride % LINE > 0 or stride % (_L1_WAY_BYTES // 2) == 0)
        collides = stride % _L1_WAY_BYTES == 0 and self.design.isa.registers <= 16
        return collides and n > 4 * FEW and self.problem.m > FEW

    def _columns_of_a_stay_cached(self) -> bool:
        """Whether a column-major `a` is best read where it lies. A strip has a cache line in each column."""
        stride, columns = abs(self.product.a.strides[-1]), min(self.kc, self.product.k)
        if columns <= L1_BYTES // _L1_WAY_BYTES:
            return True
        if stride <= LINE and self.problem.n <= 2 * self.design.nr:
            return True  # it is one stream, which is read twice at most
        # Columns that lie a multiple of a large power of two apart reach only some of the cache's sets.
        room = L1_BYTES // max(LINE, gcd(stride, _L1_WAY_BYTES))
        return columns <= room and columns * stride <= 2 * L1_BYTES

    def _limits(self) -> tuple[int, int]:
        """The most rows (MC) and columns (NC) that a block may have."""
        design, m = self.design, self.problem.m
        sum_bytes = self.unit.accumulator.size * len(self.product.b)
        # When b streams, the next block shares the cache with this one.
        nc = min(_MAX_NC, l2_bytes() // (4 if design.streams else 2) // (self.kc * self.unit.b.size))
        if design.streams and (design.feed == "rows" or m > FEW):
            block_bytes = 64 << 10 if design.feed == "rows" else 256 << 10
            nc = min(nc, block_bytes // (self.kc * self.unit.b.size))
        elif design.feed == "rows":
            nc = l2_bytes() // 4 // (min(m, FEW) * sum_bytes)
        elif design.feed == "panels" and m <= design.tile.rows:
            nc = l2_bytes() // 8 // (design.tile.rows * sum_bytes)  # b is read once: only the sums need room
        elif design.feed == "panels" and m <= FEW and not self.packs_a:
            nc = design.nr
        nc = max(min(nc, _SUMS_BYTES // (design.tile.rows * sum_bytes)), design.nr)
        row_bytes = round_up(min(nc, self.problem.n), design.nr) * sum_bytes + 2 * LINE * len(self.product.b)
        return (_SUMS_BYTES // row_bytes if self.keeps_sums else m), nc

    @property
    def stores_directly(self) -> bool:
        accumulator, views = self.unit.accumulator, [output.view for output in self.problem.outputs]
        if not self.problem.graph.is_identity or len(self.product.b) > 1 or self.problem.reduces:
            return False
        if accumulator.kind == "complex":
            return len(views) == 2 and views[0].dtype is accumulator.real and epilogue.alternate(*views)
        return len(views) == 1 and views[0].dtype is accumulator and views[0].is_contiguous_along(-1)

    @property
    def calls_epilogue(self) -> bool:
        """Whether the epilogue stores the sums, as it must if they fill only part of a vector or tile."""
        return not self.stores_directly or self.problem.n % self.unit.width > 0 or self.unit.name == "amx"

    def sizes(self, cut: grid.TaskGrid, threads: int) -> tuple[Sizes[int], int]:
        """The kernel's sizes, and the bytes of workspace that they span."""
        design, unit, mr = self.design, self.unit, self.design.tile.rows
        tiles = ceil_div(min(cut.width, self.problem.n), design.nr)
        b_tile_stride = _odd_lines(self.kc * design.nr * unit.b.size)
        # Column-major a is packed many rows at a time, to use whole cache lines of it.
        a_rows = mr if design.a.order == "k" else round_up(96, mr)
        a_offset = tiles * b_tile_stride if design.feed == "packed" else 0
        a_stride = _odd_lines(self.kc * unit.packed_a_size)
        corrections_offset = a_offset + a_rows * a_stride * (self.packs_a or unit.name == "amx")
        sums_stride = _odd_lines(tiles * design.nr * unit.accumulator.size)
        part_stride = (round_up(min(cut.rows, self.problem.m), mr) if self.keeps_sums else mr) * sums_stride
        is_one_stream = self.problem.n * design.b.dtype.size < _SHORT_ROW_BYTES and not needs_many_streams()
        sizes = Sizes(
            k=self.product.k,
            kc=self.kc,
            # It is odd, so that the streams fall in different cache sets.
            k_spacing=1 if is_one_stream else self.product.k // self.kc - 1 | 1,
            rows_ahead=2 * self.kc if is_one_stream else 1,
            b_tile_stride=b_tile_stride,
            next_b=self._next_b(cut, threads),
            packs_a=int(self.packs_a),
            a_misalignment=(LINE - 1) * (unit.name == "amx" and self.problem.n > FEW),
            a_rows=a_rows,
            a_offset=a_offset,
            a_stride=a_stride,
            sums_offset=corrections_offset + sums_stride,
            sums_stride=sums_stride,
            sums_part_stride=part_stride,
            keeps_sums=int(self.keeps_sums),
            corrections_offset=corrections_offset,
            stores_directly=int(self.stores_directly),
        )
        return sizes, sizes.sums_offset + len(self.product.b) * part_stride + epilogue.SUMS_PADDING

    def _next_b(self, cut: grid.TaskGrid, threads: int) -> int:
        b = terms.parts(self.product)[0]
        if self.product.summed or len(self.product.b) > 1:
            return 0
        if cut.width < self.problem.n:
            return cut.width * b.strides[-1] if threads == 1 or cut.width < cut.columns else 0
        return b.strides[-3] if cut.items > 1 else 0


def _odd_lines(size: int) -> int:
    """A stride of an odd number of cache lines spreads rows over all the cache's sets."""
    return (ceil_div(size, LINE) | 1) * LINE
