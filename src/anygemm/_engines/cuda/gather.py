"""Reorders the columns of a matrix, for quantised weights in activation order."""

from __future__ import annotations

from math import prod
from pathlib import Path

from ..._core import dtypes
from ..._core.problem import Device
from ..._core.sizes import ceil_div
from ..._core.view import View
from ..._runtime.cuda import render
from ..._runtime.cuda.launch import CudaStep, Field, Pointer
from ..._runtime.cuda.sizes import divisors, integers
from ..._runtime.kernel_names import kernel_name

_THREADS = 256


def step(device: Device, source: View, indices: View, target: View) -> CudaStep:
    word, elements = dtypes.BY_NAME[f"uint{source.dtype.bits}"], prod(target.shape)
    constants: render.Constants = {"RANK": len(target.shape), "THREADS": _THREADS, "Word": word}
    views: list[Field] = [
        x for view in (source, indices, target) for x in (Pointer(view), integers(*view.strides))
    ]
    return CudaStep(
        "gather of columns",
        device,
        render.source(Path(__file__).with_name("gather.cuh"), constants),
        kernel_name("cuda", "gather", (_THREADS,), [word], [word]),
        grid=ceil_div(elements, _THREADS),
        block=_THREADS,
        shared_bytes=0,
        fields=[*views, divisors(target.shape), integers(elements)],
    )
