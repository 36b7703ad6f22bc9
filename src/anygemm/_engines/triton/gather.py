"""Reorders the columns of a matrix, for quantised weights in activation order."""

from __future__ import annotations

from math import prod

from ..._core import dtypes
from ..._core.problem import Device
from ..._core.sizes import ceil_div
from ..._core.view import View
from ..._runtime.kernel_names import kernel_name
from . import targets
from .step import MAX_PROGRAMS, TritonStep
from .writer import NARROW_LIMIT, Writer

_WARPS, _TILE = 4, 1024  # a tile is a run of one row


def step(device: Device, source: View, indices: View, target: View) -> TritonStep:
    gpu, word = targets.target_of(device), dtypes.BY_NAME[f"uint{source.dtype.bits}"]
    *leading, width = target.shape
    runs = ceil_div(width, _TILE)
    tiles = prod(leading) * runs
    writer = Writer(max(width, tiles) >= NARROW_LIMIT, gpu.has_tma)
    for name, size in (("width", width), ("runs", runs), ("tiles", tiles)):
        writer.size(name, size)
    with writer.block("for tile in range(tl.program_id(0), tiles, tl.num_programs(0))"):
        row = writer.unravel("tile // runs", "row", leading)
        writer.write(f"columns = tile % runs * {_TILE} + tl.arange(0, {_TILE})", "in_row = columns < width")
        order = writer.addresses("indices", indices, [*row, "columns"], -1, False)
        read = writer.addresses("source", source._replace(dtype=word), [*row, "places"], None, False)
        written = writer.addresses("target", target._replace(dtype=word), [*row, "columns"], -1, False)
        writer.write(
            f"places = tl.load({order}, mask=in_row, other=0)",
            f"tl.store({written}, tl.load({read}, mask=in_row), mask=in_row)",
        )
    kernel = writer.source(kernel_name("triton", "gather", (_TILE,), [word], [word]), _WARPS, 1, fuses=True)
    programs = min(tiles, MAX_PROGRAMS)
    return TritonStep("Triton gather of columns", device, gpu, kernel, tuple(writer.fields), programs)
