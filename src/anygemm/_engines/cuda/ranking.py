"""Merges candidates into the state of a ranking."""

from __future__ import annotations

from math import prod
from pathlib import Path

from ..._core.dtypes import INT32
from ..._core.rankings import Merge
from ..._core.sizes import ceil_div
from ..._runtime.cuda import render
from ..._runtime.cuda.launch import CudaStep, Field, Pointer
from ..._runtime.cuda.sizes import WARP, divisors, integers
from ..._runtime.kernel_names import kernel_name

_THREADS = 128
_MOST_FOR_A_THREAD = 16  # candidates


def step(merge: Merge) -> CudaStep:
    (*sizes, count), dtype, k = merge.values.shape, merge.values.dtype, merge.reducer.k
    slots, records = ceil_div(k, WARP), prod(sizes)
    by_thread = k == 1 and count <= _MOST_FOR_A_THREAD
    constants: render.Constants = {
        "RANK": len(sizes),
        "THREADS": _THREADS,
        "SLOTS": slots,
        "BY_THREAD": by_thread,
        "LARGEST": merge.reducer.prefers_largest,
        "HAS_POSITIONS": merge.positions is not None,
        "Value": dtype,
        "Position": merge.positions.dtype if merge.positions else INT32,
    }
    views: list[Field] = [x for view in merge.views for x in (Pointer(view), integers(*view.strides[:-1]))]
    return CudaStep(
        f"{merge.reducer.name} by a {'thread' if by_thread else 'warp'} for each result",
        merge.device,
        render.source(Path(__file__).with_name("ranking.cuh"), constants),
        kernel_name("cuda", "ranking", (_THREADS, slots), [dtype], [dtype]),
        grid=ceil_div(records * (1 if by_thread else WARP), _THREADS),
        block=_THREADS,
        shared_bytes=0,
        fields=[*views, divisors(sizes), integers(records, count, k, merge.length)],
    )
