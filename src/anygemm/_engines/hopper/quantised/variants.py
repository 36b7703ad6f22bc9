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

STEPS_OF_TOTALS = 8  # as in rounded.cuh
_REGISTERS = 65536
_BLOCK_OVERHEAD = 1024  # bytes of shared memory that the system keeps for each block
_BARRIER_BYTES = 16  # of a stage
_ENOUGH_STAGES, _MOST_STAGES = 3, 12


class Tile(NamedTuple):
    rows: int
    depth: int  # terms of one stage
    warpgroups: int = 2
    slabs: int = 1  # of 64 columns, for each warpgroup
    resident: int = 1  # blocks that fit a multiprocessor

    @property
    def columns(self) -> int:
        """The columns of b in a tile, counting all its parts."""
        return 64 * self.slabs * self.warpgroups

    @property
    def threads(self) -> int:
        return 128 * (1 + self.warpgroups)


class Variant(NamedTuple):
    form: Form
    tile: Tile

    @property
    def width(self) -> int:
        """Result columns of a tile."""
        return self.tile.columns // len(self.form.parts.starts)

    @property
    def code_line(self) -> int:
        """The bytes of codes that one column has in a stage."""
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
    def reads_codes_in_place(self) -> bool:
        """Whether wgmma reads the codes straight from shared memory, which frees registers for a wide tile.

        It can do so only for 8-bit codes, in runs of 64 neighbouring columns.
        """
        is_direct = self.form.rounds and self.form.encoding.bits == 8
        return is_direct and self.tile.columns > 128 and len(self.form.parts.segments) <= self.tile.slabs

    @property
    def row_numbers(self) -> int:
        return self.tile.rows + 4 * bool(self.form.problem.groups)  # as in stages.cuh

    @property
    def stage_offsets(self) -> list[int]:
        """Where a stage holds its codes, a rounded a's totals, ratios and scales, and each plane.

        The last entry is the end of the stage.
        """
        form, tile, segments = self.form, self.tile, len(self.form.parts.segments)
        factors = round_up(self.row_numbers * FLOAT32.size, 128) * form.rounds
        totals = (
            tile.rows * STEPS_OF_TOTALS * FLOAT32.size * (form.rounds and codes.has_offsets(form.encoding))
        )
        sizes = [
            tile.rows * tile.depth * form.term.size,
            tile.columns * self.code_line,
            totals,
            factors,
            factors,
        ]
        for name, dtype in form.encoding.planes:
            box = tile.columns // segments * self.numbers_in_a_step(name) * dtype.size
            sizes.append(segments * round_up(box, 128))
        return list(accumulate(sizes))

    @property
    def stage_bytes(self) -> int:
        return round_up(self.stage_offsets[-1], 1024)  # the swizzle's period

    @property
    def patch_rows(self) -> int:
        """How many rows the epilogue stages at a time: the most that leave room for enough stages."""
        sizes = [rows for rows in (32, 16, 8) if self.tile.rows % rows == 0]
        return max(sizes, key=lambda rows: min(self._stages_beside(rows), _ENOUGH_STAGES))

    @property
    def staging_bytes(self) -> int:
        return self._staging_bytes_for(self.patch_rows)

    @property
    def stages(self) -> int:
        return min(self._stages_beside(self.patch_rows), _MOST_STAGES)

    def _staging_bytes_for(self, patch_rows: int) -> int:
        return 2 * self.tile.warpgroups * patch_rows * (64 * self.tile.slabs + 4) * FLOAT32.size

    def _stages_beside(self, patch_rows: int) -> int:
        share = (self.form.problem.device.shared_bytes + _BLOCK_OVERHEAD) // self.tile.resident
        room = share - _BLOCK_OVERHEAD - self._staging_bytes_for(patch_rows)
        return room // (self.stage_bytes + _BARRIER_BYTES)

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.stage_bytes + _BARRIER_BYTES) + self.staging_bytes

    def source(self) -> CudaSource:
        (problem, encoding, parts, term), tile = self.form, self.tile
        codes_at, totals_at, ratios_at, scales_at, *planes_at, _ = self.stage_offsets
        at_launch = _REGISTERS // (tile.threads * tile.resident) // 8 * 8
        of_producers = 24 if self.form.rounds else 40
        spare = (at_launch - of_producers) // tile.warpgroups // 8 * 8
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
            "FOLDS": False,
            "TILE_M": tile.rows,
            "TILE_K": tile.depth,
            "WARPGROUPS": tile.warpgroups,
            "SLABS": tile.slabs,
            "PATCH_ROWS": self.patch_rows,
            "RESIDENT_BLOCKS": tile.resident,
            "PRODUCER_REGISTERS": of_producers,
            "CONSUMER_REGISTERS": at_launch + spare,
            "STAGES": self.stages,
            "STAGE_BYTES": self.stage_bytes,
            "CODES_AT": codes_at,
            "PLANES_AT": tuple(planes_at),
            "TOTALS_AT": totals_at,
            "RATIOS_AT": ratios_at,
            "ROW_SCALES_AT": scales_at,
            "READS_CODES_IN_PLACE": self.reads_codes_in_place,
            "STAGING_AT": self.stages * self.stage_bytes,
            "BARRIERS_AT": self.stages * self.stage_bytes + self.staging_bytes,
        }
        vector = min(elementwise.widest_vector(problem), 8)
        weights = UINT8 if term is INT8 else term
        instruction = wgmma.wrapper(weights, term, tile.rows, not self.reads_codes_in_place)
        if self.form.rounds:
            instruction += "\n" + wgmma.wrapper(FLOAT32, FLOAT32, tile.rows, True, name="wgmma_tf32")
        loop = f'#include "loop_{"rounded" if self.form.rounds else "decoded"}.cuh"\n'
        file = Path(__file__).with_name("gemm.cuh")
        return elementwise.source(problem, file, constants, vector, wgmma=instruction, loop=loop)
