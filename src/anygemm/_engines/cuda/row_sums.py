"""Gathers rows of a matrix and adds them up in one pass, as a mixture of experts combines its results."""

from __future__ import annotations

from pathlib import Path

from ..._core.problem import Device
from ..._core.view import View
from ..._runtime.cuda import render
from ..._runtime.cuda.launch import CudaStep, Pointer
from ..._runtime.cuda.sizes import integers
from ..._runtime.kernel_names import kernel_name

_THREADS = 128


def step(device: Device, source: View, rows: View, target: View) -> CudaStep:
    """Sets target[i] to the sum of source[rows[i, j]] over j. All are dense, and `rows` holds int64."""
    return CudaStep(
        "sums of gathered rows",
        device,
        render.source(
            Path(__file__).with_name("row_sums.cuh"), {"THREADS": _THREADS, "Element": target.dtype}
        ),
        kernel_name("cuda", "row_sums", (_THREADS,), [source.dtype], [target.dtype]),
        grid=target.shape[0],
        block=_THREADS,
        shared_bytes=0,
        fields=[*map(Pointer, (source, rows, target)), integers(target.shape[1], rows.shape[1])],
    )
