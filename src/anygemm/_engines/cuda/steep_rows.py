"""A pass over a loss's stored exponentials that touches only the rare rows in which they overflowed."""

from __future__ import annotations

from pathlib import Path

from ..._core.problem import Device
from ..._core.view import View
from ..._runtime.cuda import render
from ..._runtime.cuda.launch import CudaStep, Pointer
from ..._runtime.cuda.sizes import integers
from ..._runtime.kernel_names import kernel_name

_THREADS = 256


def step(device: Device, stored: View, excess: View, steep: int) -> CudaStep:
    """`stored` is a matrix of bfloat16 with aligned rows, and `excess` a dense float32 for each row."""
    return CudaStep(
        "softmax of steep rows",
        device,
        render.source(Path(__file__).with_name("steep_rows.cuh"), {"THREADS": _THREADS, "STEEP": steep}),
        kernel_name("cuda", "steep_rows", (_THREADS,), [stored.dtype], [stored.dtype]),
        grid=stored.shape[0],
        block=_THREADS,
        shared_bytes=0,
        fields=[
            Pointer(stored),
            Pointer(excess),
            integers(stored.shape[1], stored.strides[0] // stored.dtype.size),
        ],
    )
