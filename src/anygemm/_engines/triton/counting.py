"""Fills a vector with 0, 1, 2 and so on."""

from __future__ import annotations

from ..._core.problem import Device
from ..._core.sizes import ceil_div
from ..._core.view import View
from ..._runtime.kernel_names import kernel_name
from . import targets
from .step import MAX_PROGRAMS, TritonStep
from .writer import NARROW_LIMIT, Writer

_WARPS, _TILE = 4, 1024


def step(device: Device, target: View) -> TritonStep:
    gpu, (count,) = targets.target_of(device), target.shape
    writer, tiles = Writer(count >= NARROW_LIMIT, gpu.has_tma), ceil_div(count, _TILE)
    writer.size("count", count)
    with writer.block(
        f"for tile in range(tl.program_id(0), {writer.size('tiles', tiles)}, tl.num_programs(0))"
    ):
        writer.write(
            f"index = tile * {_TILE} + tl.arange(0, {_TILE})",
            f"tl.store({writer.pointer('target', target)} + index, index, mask=index < count)",
        )
    kernel = writer.source(kernel_name("triton", "counting", (_TILE,), [], [target.dtype]), _WARPS, 1, True)
    programs = min(tiles, MAX_PROGRAMS)
    return TritonStep("Triton count of rows and columns", device, gpu, kernel, tuple(writer.fields), programs)
