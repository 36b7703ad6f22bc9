"""The block sizes of a blocked kernel on one problem, and a model of the cycles that it takes."""

from __future__ import annotations

from math import prod

from ..._core.problem import Problem
from ..._core.sizes import ceil_div, round_up
from . import epilogue, grid, terms
from .blocked_spec import Layout, Sizes, Source, Tile
from .convert import conversion_cycles
from .epilogue import EpilogueSpec
from .isa import l2_bytes
from .kernel import L2_BYTES_PER_CYCLE, LINE, MEMORY_BYTES_PER_CYCLE, even_block
from .units import AMX_WORDS, Unit

FEW = 64  # with no more rows or columns than this, reading the other operand takes much of the time
_MAX_NC = 4096  # for packed b; in place, its rows are best read whole
_SUMS_BYTES = 4 << 20  # the most that a task keeps between blocks of K
_RUN_CYCLES = 60
_L1_WAY_BYTES = 4096  # rows this far apart compete for the same sets of the L1 cache


def step_cycles(unit: Unit, tile: Tile, conversions: float = 0.0) -> float:
    """For one word of K: bound by arithmetic, by loads, or by the latency of one sum."""
    arithmetic = (tile.rows * unit.cycles + conversions) * tile.vectors
    if unit.name == "amx":  # both operands' tiles come from the L2 cache
        b_loads = tile.vectors * (unit.arrangements if unit.accumulator.kind == "int" else 1)
        loads = tile.rows // AMX_WORDS * unit.arrangements + b_loads
        return max(arithmetic, loads * unit.vector_bytes / L2_BYTES_PER_CYCLE)
    return max(arithmetic, 0.6 * (tile.rows * unit.states + tile.vectors), 4.0)


class Blocking:
    """`problem` is in the orientation that the kernel runs in."""

    def __init__(self, problem: Problem, layout: Layout, kc_limit: int) -> None:
        product, unit = problem.product, layout.unit
        assert product
        self.problem, self.product, self.layout, self.unit = problem, product, layout, unit
        self.kc = even_block(product.k, kc_limit, max(layout.k_step, min(kc_limit, 16 * unit.depth)))
        self.passes = ceil_div(product.k, self.kc) * prod(product.summed)
        self.keeps_sums = self.passes > 1 or len(product.b) > 1
        self.packs_a = self._packs_a()
        self.limits = self._limits()

    def _packs_a(self) -> bool:
        a, unit, n = self.layout.a, self.unit, self.problem.n
        if a.order != "k" or a.dtype is not unit.a or a.dtype.kind == "bool" or unit.flips:
            return True
        if self.product.k % self.layout.k_step or unit.arrangements > 1:
            return True
        # A strip that many tiles read is worth a copy that is spread over the cache's sets.
        stride = self.product.a.strides[-2]
        if unit.name == "amx":
            return n > FEW and (stride % LINE > 0 or stride % (_L1_WAY_BYTES // 2) == 0)
        collides = stride % _L1_WAY_BYTES == 0 and self.layout.isa.registers <= 16
        return collides and n > 4 * FEW and self.problem.m > FEW

    def _limits(self) -> tuple[int, int]:
        """MC and NC."""
        layout, m = self.layout, self.problem.m
        sum_bytes = self.unit.accumulator.size * len(self.product.b)
        # When b streams, the next block shares the cache with this one.
        nc = min(_MAX_NC, l2_bytes() // (4 if layout.streams else 2) // (self.kc * self.unit.b.size))
        if layout.streams and (layout.feed == "rows" or m > FEW):
            block_bytes = 64 << 10 if layout.feed == "rows" else 256 << 10
            nc = min(nc, block_bytes // (self.kc * self.unit.b.size))
        elif layout.feed == "rows":
            nc = l2_bytes() // 4 // (min(m, FEW) * sum_bytes)
        elif layout.feed == "panels" and m <= layout.tile.rows:
            nc = l2_bytes() // 8 // (layout.tile.rows * sum_bytes)  # b is read once: only the sums need room
        elif layout.feed == "panels" and m <= FEW and not self.packs_a:
            nc = layout.nr
        nc = max(nc, layout.nr)
        row_bytes = round_up(min(nc, self.problem.n), layout.nr) * sum_bytes + 2 * LINE * len(self.product.b)
        return (_SUMS_BYTES // row_bytes if self.keeps_sums else m), nc

    @property
    def stores_directly(self) -> bool:
        accumulator, views = self.unit.accumulator, [output.view for output in self.problem.outputs]
        if not self.problem.graph.is_identity or len(self.product.b) > 1:
            return False
        if accumulator.kind == "complex":
            return len(views) == 2 and views[0].dtype is accumulator.real and epilogue.alternate(*views)
        return len(views) == 1 and views[0].dtype is accumulator and views[0].is_contiguous_along(-1)

    @property
    def calls_epilogue(self) -> bool:
        """Sums that fill only part of a vector, or of an AMX tile, always go through it."""
        return not self.stores_directly or self.problem.n % self.unit.width > 0 or self.unit.name == "amx"

    def sizes(self, cut: grid.Grid, threads: int) -> tuple[Sizes[int], int]:
        """The kernel's sizes, and the bytes of workspace that they span."""
        layout, unit, mr = self.layout, self.unit, self.layout.tile.rows
        tiles = ceil_div(min(cut.columns, self.problem.n), layout.nr)
        b_tile_stride = _odd_lines(self.kc * layout.nr * unit.b.size)
        # Column-major a is packed many rows at a time, to use whole cache lines of it.
        a_rows = mr if layout.a.order == "k" else round_up(96, mr)
        a_offset = tiles * b_tile_stride if layout.feed == "packed" else 0
        a_stride = _odd_lines(self.kc * unit.packed_a_size)
        corrections_offset = a_offset + a_rows * a_stride * (self.packs_a or unit.name == "amx")
        sums_stride = _odd_lines(tiles * layout.nr * unit.accumulator.size)
        part_stride = (round_up(min(cut.rows, self.problem.m), mr) if self.keeps_sums else mr) * sums_stride
        sizes = Sizes(
            k=self.product.k,
            kc=self.kc,
            k_spacing=self.product.k // self.kc - 1 | 1,  # odd, so the streams fall in different cache sets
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

    def _next_b(self, cut: grid.Grid, threads: int) -> int:
        b = terms.parts(self.product)[0]
        if self.product.summed or len(self.product.b) > 1:
            return 0
        if cut.columns < self.problem.n:
            return cut.columns * b.strides[-1] if threads == 1 else 0
        return b.strides[-3] if cut.items > 1 else 0

    @property
    def cycles(self) -> float:
        (*batch, m, n), costs = self.problem.shape, self.costs
        down, across = ceil_div(m, self.limits[0]), ceil_div(n, self.limits[1])
        if m <= FEW and not self.packs_a:
            across = 1  # a few rows stay in some cache from one block to the next
        return prod(batch) * (costs.element * m * n + costs.row * m * across + costs.column * n * down + 200)

    @property
    def costs(self) -> grid.Costs:
        problem, layout, unit = self.problem, self.layout, self.unit
        parts = len(self.product.b)
        words = (
            ceil_div(round_up(self.product.k, layout.k_step), unit.depth) * prod(self.product.summed) * parts
        )
        whole, rest = divmod(problem.m, layout.tile.rows)
        strips = [(whole, layout.tile.rows), (int(rest > 0), rest)]
        if whole and 0 < rest <= layout.lent_rows:
            strips = [(whole - 1, layout.tile.rows), (2, layout.tile.rows - layout.lent_rows)]
        element = words * sum(count * self._strip_cycles(rows) for count, rows in strips)
        element /= problem.m * problem.n
        element += self.passes * parts * (1.0 + 10 / (layout.tile.rows * layout.tile.vectors)) / unit.width
        if not self.stores_directly:
            element += EpilogueSpec.of(layout.isa, problem).cycles
        row = self._line_cycles(layout.a, problem.m, words, self.packs_a, layout.a.order == "lines")
        column = self._line_cycles(layout.b, problem.n, words, layout.feed == "packed", layout.b.order == "k")
        # A block reads a run of each row of a row-major b, and waits for the start of each.
        waits = layout.b.order == "lines" and self.product.b[0].stored_bytes > l2_bytes() // 2
        block = 200 + _RUN_CYCLES * self.product.terms * parts * waits
        return grid.Costs(element, row + 10 * self.passes, column + unit.flips * words / unit.width, block)

    def _strip_cycles(self, rows: int) -> float:
        """For one word of K, across all of N."""
        layout, unit = self.layout, self.unit
        height = min(height for height in layout.heights if height >= rows)
        conversions = conversion_cycles(layout.b.dtype, unit.b) + 0.5 * (layout.b.depth > unit.depth)
        conversions *= layout.feed != "packed"
        if layout.feed == "rows":  # unaligned loads, and for a deep unit the interleaving of rows
            conversions += unit.depth - 0.8
        whole, rest = divmod(round_up(self.problem.n, unit.width), layout.nr)
        edges = ceil_div(rest, layout.edge_vectors * unit.width)
        counts = (whole, layout.tile.vectors), (edges, layout.edge_vectors)
        return sum(count * step_cycles(unit, Tile(height, vectors), conversions) for count, vectors in counts)

    def _line_cycles(self, source: Source, lines: int, words: int, packs: bool, transposes: bool) -> float:
        """For reading one line of an operand. Packing waits for memory, while a micro-kernel hides half."""
        line_bytes, elements = self.product.terms * source.dtype.size, words * self.unit.depth
        is_cached = lines * line_bytes <= l2_bytes() // 2
        memory = len(self.product.b) * line_bytes / MEMORY_BYTES_PER_CYCLE * (0.15 if is_cached else 1.0)
        if not packs:
            return memory * (0.3 if source is self.layout.a and self.layout.walk == "a" else 0.5)
        if source is self.layout.b and self.layout.streams:
            memory *= 0.7  # it was prefetched
        elif transposes and source.order == "lines":
            memory *= 1.5  # in short runs
        gathered = 1.0 if source.order == "strided" else transposes * (lines % self.unit.width) / lines
        vector = (3.0 if transposes else 1.5) + conversion_cycles(source.dtype, self.unit.b)
        if not transposes and lines % self.unit.width:
            vector += 6.0 * self.unit.width / lines  # the last, partial vector
        if self.unit.arrangements > 1:
            vector += 4.0
        return memory + 2.0 * gathered * elements + vector * words / self.unit.width


def _odd_lines(size: int) -> int:
    """A stride of an odd number of cache lines spreads rows over all the cache's sets."""
    return (ceil_div(size, LINE) | 1) * LINE
