"""The kernel for `precision="int8"`: integer codes by rounded activations, for any number of rows.

    for each strip of columns:
        for each record along K:    fold its blocks' planes, and unpack its codes into the L1 cache
            for each tile of rows:  add their product to the sums

A few rows skip the unpacking, and meet the codes in registers. In panels they skip the folding too.
"""

from __future__ import annotations

from math import inf
from typing import Literal, NamedTuple

from ...._core.blocks import PANEL, Blocks
from ...._core.dtypes import BFLOAT16, UINT8
from ...._core.problem import Problem, product_of
from ...._core.protocols import Schedule
from ...._core.sizes import ceil_div, round_up
from ...._runtime.ir import F32, VOID, Module, Variable
from .. import grid
from ..codegen import codes, instructions
from ..elementwise.epilogue import EpilogueSpec
from ..isa import Isa
from ..kernel import LINE
from . import amx, columns, panels, tiles
from .columns import SUMS_STRIDE, Walk
from .next_strip import CURSOR_BYTES, NextStrip
from .records import TERMS, Records, rounding_step
from .tiles import FOLDED_BLOCKS, TileSpec

NAME = "quantised-int8"
# By the bytes of a vector: the most rows that meet the codes in registers, with no unpacking.
REGISTER_ROWS = {64: 8, 32: 2, 16: 4}
# By the terms of a chunk: the fewest rows that go to AMX. Each chunk's sums leave the tiles to be scaled.
AMX_ROWS = {32: 64, 64: 16, 128: 16}
# Likewise, the fewest rows of bfloat16 that are left unrounded, since AMX then has no sums to scale.
BFLOAT16_ROWS = {16: 32, 32: 64}

Method = Literal["codes", "panels", "unpacked", "amx"]
_WRITERS = {
    "codes": tiles.write_for_codes,
    "panels": panels.write,
    "unpacked": tiles.write_for_unpacked,
    "amx": amx.write,
}


class IntegersSpec(NamedTuple):
    isa: Isa
    tile: TileSpec
    method: Method

    def write(self) -> Module:
        module, tile, (walk, records, _) = Module(), self.tile, self.tile
        fold = None
        if self.method != "panels":
            fold = codes.write_folding(module, self.isa, walk.encoding, records.levels, walk.columns)
        unpack = None if self.method in ("codes", "panels") else tiles.write_unpacking(module, tile)
        functions = {height: _WRITERS[self.method](module, tile, height) for height in walk.heights}
        in_a_record = TERMS // records.halves
        for strip in columns.strips(module, walk):
            f, table, unpacked = strip.a.function, strip.columns.table, strip.room
            ring, folded_blocks = unpacked + TERMS * walk.columns, Variable(f.index(0))
            column_bytes = strip.blocks // records.halves * strip.size
            next_strip = NextStrip(f.stack(CURSOR_BYTES), walk.columns)
            next_strip.aim(strip, column_bytes, (strip.rows + (walk.heights[0] - 1)) // walk.heights[0])
            for row in f.range(strip.rows.rounded_up(walk.heights[0])):
                (strip.sums + row * SUMS_STRIDE).store(f.constant(F32[walk.columns], 0))
            if self.method == "amx":
                amx.configure(f, tile)
            for first in f.range(0, column_bytes, in_a_record):
                count = (column_bytes - first).at_most(in_a_record)
                if fold:
                    count = count.rounded_up(self.isa.vector_bytes)
                    needed = tile.block_at(first + count - 1, strip.size) + records.halves
                    for block in f.range(folded_blocks.value, needed, tile.lanes):
                        target = ring + block % FOLDED_BLOCKS * tile.folded_bytes
                        f.call(fold, VOID, table, block, strip.blocks, target)
                        folded_blocks.value = block + tile.lanes
                if unpack:
                    f.call(unpack, VOID, table, first, count, unpacked)
                for function, a, sums, rows in columns.tiles(strip, functions):
                    record, source = a + first // in_a_record * records.size, unpacked if unpack else table
                    sizes = strip.a_strides[0], rows, first, count, strip.size
                    f.call(
                        function,
                        VOID,
                        *tiles.Arguments(record, source, ring, sums, next_strip.cursor, *sizes),
                    )
            if self.method == "amx":
                instructions.release_tiles(f)
        return module


def applies(isa: Isa, problem: Problem, encoding: Blocks) -> bool:
    if problem.precision != "int8" or not (records := Records.of(isa, encoding)):
        return False
    can_choose = "amx" in isa.units and product_of(problem).a.dtype is BFLOAT16 and not problem.invariant
    return not can_choose or problem.m < BFLOAT16_ROWS.get(records.chunk, inf)


def costs(isa: Isa, problem: Problem) -> grid.Costs:
    product = product_of(problem)
    vectors = len(product.b) * product.k / isa.vector_bytes
    return grid.Costs(0.6 * vectors + EpilogueSpec.of(isa, problem).cycles, column=4 * vectors)


def _tiling(isa: Isa, m: int, chunk: int, is_in_panels: bool) -> tuple[Method, int, tuple[int, ...]]:
    """With the vectors across a tile, and the heights of tiles."""
    if "amx" in isa.units and m >= AMX_ROWS.get(chunk, inf):
        return "amx", 2, amx.HEIGHTS
    if m <= REGISTER_ROWS[isa.vector_bytes]:
        heights = (m,) if m <= 2 else (4, 2)
        return ("panels", 4 * PANEL // isa.vector_bytes, heights) if is_in_panels else ("codes", 1, heights)
    return "unpacked", 2, (8, 4, 2) if isa.registers > 16 else (4, 2)


def build(isa: Isa, problem: Problem, encoding: Blocks, schedule: Schedule) -> None:
    records, (*batch, m, k) = Records.of(isa, encoding), product_of(problem).a.shape
    assert records
    method, vectors, heights = _tiling(isa, m, records.chunk, encoding.is_in_panels)
    row_bytes = ceil_div(records.code_bytes(isa, encoding, k) * records.halves, TERMS) * records.size
    rows = round_up(m, heights[-1]) if method == "amx" else m
    rounded = schedule.scratch(UINT8, (*batch, rows, row_bytes), LINE).sliced(-2, 0, m)
    schedule.emit(rounding_step(isa, problem, encoding, records, rounded))
    walk = Walk.of(isa, problem, vectors * isa.vector_bytes // 4, heights)
    tile = TileSpec(walk, records, encoding.size == records.chunk)
    source = "panels" if encoding.is_in_panels else "codes"
    description = f"cpu: integer product by {source} ({isa.name}), {heights[0]} x {walk.columns} tiles"
    room = TERMS * walk.columns + FOLDED_BLOCKS * tile.folded_bytes
    spec = IntegersSpec(isa, tile, method)
    schedule.emit(columns.step(description, spec, walk, problem, rounded, costs(isa, problem), room))
