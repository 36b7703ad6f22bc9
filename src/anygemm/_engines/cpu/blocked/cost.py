"""A model of the cycles that a blocked kernel takes."""

from __future__ import annotations

from math import prod

from ...._core.sizes import ceil_div, round_up
from .. import grid
from ..codegen.convert import conversion_cycles
from ..codegen.units import AMX_WORDS, Unit
from ..elementwise.epilogue import EpilogueSpec
from ..isa import l2_bytes
from ..kernel import L2_BYTES_PER_CYCLE, MEMORY_BYTES_PER_CYCLE
from .blocking import Blocking
from .spec import FEW, RegisterTile, StoredFactor

_RUN_CYCLES = 60  # the wait at the start of a block's part of each row of a large row-major b
_PACKED_ROW_CYCLES = 8  # to enter and leave the loops that pack a row of `a`, however short it is


def step_cycles(unit: Unit, tile: RegisterTile, conversions: float = 0.0) -> float:
    """The cycles for one word of K, which arithmetic, loads or the latency of one sum may limit."""
    arithmetic = (tile.rows * unit.cycles + conversions) * tile.vectors
    if unit.name == "amx":  # both operands' tiles come from the L2 cache
        b_loads = tile.vectors * (unit.arrangements if unit.accumulator.kind == "int" else 1)
        loads = tile.rows // AMX_WORDS * unit.arrangements + b_loads
        return max(arithmetic, loads * unit.vector_bytes / L2_BYTES_PER_CYCLE)
    return max(arithmetic, 0.6 * (tile.rows * unit.states + tile.vectors), 4.0)


def cycles(blocking: Blocking) -> float:
    """The cycles that the whole product takes on one thread."""
    (*batch, m, n), (mc, nc), each = blocking.problem.shape, blocking.limits, costs(blocking)
    # A few rows stay in some cache from one block to the next.
    across = 1 if m <= FEW and not blocking.packs_a else ceil_div(n, nc)
    elements, rows = float(m * n), float(m * across)
    if (design := blocking.design).skips_upper:
        elements, rows = m * min(n, (n + design.unit.width + design.tile.rows) / 2), m * (across + 1) / 2
    return prod(batch) * (each.element * elements + each.row * rows + each.column * n * ceil_div(m, mc) + 200)


def costs(blocking: Blocking) -> grid.Costs:
    problem, product, design, unit = blocking.problem, blocking.product, blocking.design, blocking.unit
    parts, mr = len(product.b), design.tile.rows
    words = ceil_div(round_up(product.k, design.k_step), unit.depth) * prod(product.summed) * parts
    whole, rest = divmod(problem.m, mr)
    strips = [(whole, mr), (int(rest > 0), rest)]
    if whole and 0 < rest <= design.lent_rows:
        strips = [(whole - 1, mr), (2, mr - design.lent_rows)]
    element = words * sum(count * _strip_cycles(blocking, rows) for count, rows in strips)
    element /= problem.m * problem.n
    element += blocking.passes * parts * (1.0 + 10 / (mr * design.tile.vectors)) / unit.width
    if not blocking.stores_directly:
        element += EpilogueSpec.of(design.isa, problem).cycles

    row, column = _memory_cycles(blocking, design.a, problem.m), _memory_cycles(blocking, design.b, problem.n)
    # Packing waits for memory, while a micro-kernel hides half of it or more.
    if blocking.packs_a:
        transposes = design.a.order == "lines"  # and then reads in short runs
        row *= 3.0 if transposes else 1.0
        row += words * _packing_cycles(unit, design.a, problem.m, transposes)
        row += _PACKED_ROW_CYCLES * blocking.passes
    elif unit.name != "amx" or problem.n > 2:  # tiles that are nearly empty hide none of it
        row *= 0.3 if design.walk == "a" else 0.5
    if design.feed == "packed":
        column *= 0.7 if design.streams else 1.0
        transposes = design.b.order == "k"  # which is done in whole squares
        squares = round_up(words, unit.width) if transposes else words
        column += squares * _packing_cycles(unit, design.b, problem.n, transposes)
    else:
        column *= 0.5
    waits = design.b.order == "lines" and product.b[0].stored_bytes > l2_bytes() // 2
    block = 200 + _RUN_CYCLES * product.terms * parts * waits
    row += 10 * blocking.passes + 4 * blocking.calls_epilogue
    return grid.Costs(element, row, column + unit.flips * words / unit.width, block)


def _strip_cycles(blocking: Blocking, rows: int) -> float:
    """The cycles that a strip takes for one word of K, across all of N."""
    design, unit = blocking.design, blocking.unit
    height = min(height for height in design.heights if height >= rows)
    conversions = conversion_cycles(design.b.dtype, unit.b) + 0.5 * (design.b.depth > unit.depth)
    conversions *= design.feed != "packed"
    if design.feed == "rows":  # unaligned loads, and for a deep unit the interleaving of rows
        conversions += unit.depth - 0.8
    whole, rest = divmod(round_up(blocking.problem.n, unit.width), design.nr)
    edges = ceil_div(rest, design.edge_vectors * unit.width)
    counts = (whole, design.tile.vectors), (edges, design.edge_vectors)
    return sum(
        count * step_cycles(unit, RegisterTile(height, vectors), conversions) for count, vectors in counts
    )


def _memory_cycles(blocking: Blocking, source: StoredFactor, lines: int) -> float:
    """The cycles to read one of a factor's lines from memory."""
    line_bytes = blocking.product.terms * source.bits / 8
    # A row-major b under one strip is usually one of many weights, which no cache holds together.
    design = blocking.design
    is_cold = source is design.b and source.order == "lines" and blocking.problem.m <= design.tile.rows
    is_cached = prod(blocking.problem.batch) * lines * line_bytes <= l2_bytes() // 2 and not is_cold
    return len(blocking.product.b) * line_bytes / MEMORY_BYTES_PER_CYCLE * (0.45 if is_cached else 1.0)


def _packing_cycles(unit: Unit, source: StoredFactor, lines: int, transposes: bool) -> float:
    """The cycles to pack one word of one line."""
    gathered = 1.0 if source.order == "strided" else 0.4 * transposes * (lines % unit.width) / lines
    vector = (4.0 if transposes else 1.5) + conversion_cycles(source.dtype, unit.b)
    if not transposes and lines % unit.width:
        vector += 6 * unit.width / lines  # the last, partial vector
    if unit.arrangements > 1:
        vector += 3.0 * unit.arrangements
    return 2.0 * gathered * unit.depth + vector / unit.width
