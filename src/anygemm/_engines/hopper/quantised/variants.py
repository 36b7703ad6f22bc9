"""One compiled kernel: its tile, its shared memory and its source."""

from __future__ import annotations

from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from ...._core.blocks import SUPER_BLOCK
from ...._core.dtypes import FLOAT32, INT8, INT32, UINT8
from ...._core.problem import product_of
from ...._core.sizes import round_up
from ...._runtime.cuda import codes, elementwise, groups
from ...._runtime.cuda.nvrtc import CudaSource
from .. import wgmma
from .forms import Form

ROW_NUMBERS_PADDING, STEPS_OF_TOTALS = 8, 4  # as in stages.cuh
_REGISTERS, _PRODUCER_REGISTERS, _MOST_REGISTERS = 65536, 40, 232
_BLOCK_OVERHEAD = 1024  # bytes of shared memory that the system keeps for each block
_MOST_STAGES = 12


class Tile(NamedTuple):
    rows: int
    depth: int  # terms of one stage
    warpgroups: int = 2
    slabs: int = 1  # of 64 columns, for each warpgroup
    resident: int = 1  # blocks that fit a multiprocessor
    pieces: int = 1

    @property
    def columns(self) -> int:
        """Of b, over all its parts."""
        return 64 * self.slabs * self.warpgroups

    @property
    def threads(self) -> int:
        return 128 * (1 + self.warpgroups)

    @property
    def patch_rows(self) -> int:
        return min(self.rows, 16 if self.rows % 32 or self.columns > 128 or self.resident > 1 else 32)


class Variant(NamedTuple):
    form: Form
    tile: Tile

    @property
    def width(self) -> int:
        """Result columns of a tile."""
        return self.tile.columns // len(self.form.parts.starts)

    @property
    def code_line(self) -> int:
        """Bytes of one column in a stage."""
        return self.tile.depth // self.form.encoding.codes_in_a_byte

    def numbers_in_a_step(self, plane: str) -> int:
        span = (
            codes.WHOLE_ROW
            if plane == "row_scales"
            else SUPER_BLOCK
            if "super" in plane
            else self.form.block_size
        )
        return max(self.tile.depth // span, 1)

    @property
    def stage_offsets(self) -> list[int]:
        """Of the codes, each plane, the scales and the totals of a rounded `a`, and the end."""
        form, tile, segments = self.form, self.tile, len(self.form.parts.segments)
        boxes = [
            tile.columns // segments * self.numbers_in_a_step(name) * dtype.size
            for name, dtype in form.encoding.planes
        ]
        row_numbers = (tile.rows + ROW_NUMBERS_PADDING) * FLOAT32.size * form.rounds
        totals = STEPS_OF_TOTALS * row_numbers * codes.has_offsets(form.encoding)
        sizes = [tile.rows * tile.depth * form.term.size, tile.columns * self.code_line]
        sizes += [*(segments * round_up(box, 128) for box in boxes), round_up(row_numbers, 128), totals]
        return list(accumulate(sizes))

    @property
    def stage_bytes(self) -> int:
        return round_up(self.stage_offsets[-1], 1024)  # the swizzle's period

    @property
    def staging_bytes(self) -> int:
        return 2 * self.tile.warpgroups * self.tile.patch_rows * (64 * self.tile.slabs + 4) * FLOAT32.size

    @property
    def stages(self) -> int:
        share = (
            self.form.problem.device.shared_bytes + _BLOCK_OVERHEAD
        ) // self.tile.resident - _BLOCK_OVERHEAD
        return min((share - self.staging_bytes) // (self.stage_bytes + 16), _MOST_STAGES)

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.stage_bytes + 16) + self.staging_bytes

    def source(self) -> CudaSource:
        (problem, encoding, parts, term), tile = self.form, self.tile
        codes_at, *planes_at, scales_at, totals_at, _ = self.stage_offsets
        at_launch = _REGISTERS // (tile.threads * tile.resident) // 8 * 8
        spare = (at_launch - _PRODUCER_REGISTERS) // tile.warpgroups // 8 * 8
        constants = {
            **codes.constants(encoding, product_of(problem).k, term),
            "Term": term,
            "Sum": FLOAT32,
            "BlockSum": INT32 if term is INT8 else FLOAT32,
            "PARTS": len(parts.starts),
            "SPACING": parts.spacing,
            "PART_PLACES": sum(start << 2 * i for i, start in enumerate(parts.starts)) * (parts.spacing > 1),
            "BATCH_AXES": len(problem.batch),
            "GROUPING": groups.grouping(problem.groups),
            "TILE_M": tile.rows,
            "TILE_K": tile.depth,
            "WARPGROUPS": tile.warpgroups,
            "SLABS": tile.slabs,
            "PIECES": tile.pieces,
            "PATCH_ROWS": tile.patch_rows,
            "RESIDENT_BLOCKS": tile.resident,
            "PRODUCER_REGISTERS": _PRODUCER_REGISTERS,
            "CONSUMER_REGISTERS": min(at_launch + spare, _MOST_REGISTERS),
            "STAGES": self.stages,
            "STAGE_BYTES": self.stage_bytes,
            "CODES_AT": codes_at,
            "PLANES_AT": tuple(planes_at),
            "SCALES_OF_A_AT": scales_at,
            "TOTALS_OF_A_AT": totals_at,
            "STAGING_AT": self.stages * self.stage_bytes,
            "BARRIERS_AT": self.stages * self.stage_bytes + self.staging_bytes,
        }
        vector = min(elementwise.widest_vector(problem), 8)
        source = elementwise.source(problem, Path(__file__).with_name("gemm.cuh"), constants, vector)
        weights = UINT8 if term is INT8 else term
        instruction = wgmma.wrapper(weights, term, tile.rows // tile.pieces, from_registers=True)
        loop = f'#include "loop_{"rounded" if self.form.rounds else "decoded"}.cuh"\n'
        return source._replace(
            generated=(*source.generated, ("generated_wgmma.cuh", instruction), ("generated_loop.cuh", loop))
        )
