"""Merges candidates into the state of a ranking, with a program of one warp for each record."""

from __future__ import annotations

from math import prod

from ..._core.rankings import Merge
from ..._runtime.kernel_names import kernel_name
from . import targets
from .render import literal
from .step import MAX_PROGRAMS, TritonStep
from .writer import NARROW_LIMIT, Writer

_TILE = 256


def step(merge: Merge) -> TritonStep:
    gpu, (*sizes, count), dtype = targets.target_of(merge.device), merge.values.shape, merge.values.dtype
    records, k, largest = prod(sizes), merge.reducer.k, merge.reducer.prefers_largest
    writer, places = (
        Writer(max(records, count, merge.length) >= NARROW_LIMIT, gpu.has_tma),
        1 << k.bit_length(),
    )
    for name, size in (("records", records), ("count", count), ("k", k), ("length", merge.length)):
        writer.size(name, size)
    with writer.block("for record in range(tl.program_id(0), records, tl.num_programs(0))"):
        at = [*writer.unravel("record", "at", sizes), None]
        for name, view in zip(("values", "positions", "best", "indices", "seen"), merge.views, strict=True):
            writer.write(f"own_{name} = {writer.addresses(name, view, at, None, False)}")
        writer.write(
            f"place = tl.arange(0, {places})[None, :]",
            f"worst = {literal(merge.reducer.start(dtype))}",
            "first = tl.load(own_seen)",
            "kept = tl.load(own_best + tl.minimum(place, k - 1))",
            "kept_at = tl.load(own_indices + tl.minimum(place, k - 1))",
        )
        with writer.block(f"for start in range(0, count, {_TILE})"):
            position = "tl.load(own_positions + column, mask=column < count)" if merge.positions else "column"
            writer.write(
                f"column = start + tl.arange(0, {_TILE})[None, :]",
                "value = tl.load(own_values + column, mask=column < count)",
                f"position = tl.where(column < count, {position}, -1).to(tl.int64)",
                "index, is_real = first + position, position >= 0",
                f"kept, kept_at = ranked(kept, kept_at, place, k, value, index, is_real, worst, {largest})",
            )
        writer.write(
            "tl.debug_barrier()",
            "tl.store(own_best + place, kept, mask=place < k)",
            "tl.store(own_indices + place, kept_at, mask=place < k)",
            "tl.store(own_seen, first + length)",
        )
    kernel = writer.source(kernel_name("triton", "ranking", (places,), [dtype], [dtype]), 1, 1, True)
    programs = min(records, MAX_PROGRAMS)
    return TritonStep(
        f"Triton {merge.reducer.name}", merge.device, gpu, kernel, tuple(writer.fields), programs
    )
