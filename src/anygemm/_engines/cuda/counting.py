"""Fills a vector with 0, 1, 2 and so on."""

from __future__ import annotations

from pathlib import Path

from ..._core.problem import Device
from ..._core.sizes import ceil_div
from ..._core.view import View
from ..._runtime.cuda import render
from ..._runtime.cuda.launch import CudaStep, Pointer
from ..._runtime.cuda.sizes import integers
from ..._runtime.kernel_names import kernel_name

_THREADS = 256


def step(device: Device, target: View) -> CudaStep:
    return CudaStep(
        "count of rows and columns",
        device,
        render.source(Path(__file__).with_name("counting.cuh"), {"THREADS": _THREADS, "Index": target.dtype}),
        kernel_name("cuda", "counting", (_THREADS,), [], [target.dtype]),
        grid=ceil_div(target.shape[0], _THREADS),
        block=_THREADS,
        shared_bytes=0,
        fields=[Pointer(target), integers(target.shape[0])],
    )
