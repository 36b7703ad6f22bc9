"""Writes out the values of weights that are arranged for tensor cores."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from pathlib import Path

from ..._core.blocks import Blocks
from ..._core.problem import Device
from ..._core.sizes import ceil_div
from ..._core.view import View
from ..._runtime.cuda import codes, render
from ..._runtime.cuda.launch import CudaStep, Field, Pointer
from ..._runtime.cuda.sizes import divisors, integers
from ..._runtime.kernel_names import kernel_name

_THREADS = 256


def step(device: Device, encoding: Blocks, sections: Mapping[str, View], target: View) -> CudaStep:
    """Decodes `sections` into `target`. The views are (..., N, K); the target's K is padded."""
    run = codes.RUN * encoding.codes_in_a_byte
    sizes = (*target.shape[:-1], target.shape[-1] // run)
    constants = codes.constants(encoding, sections["codes"].shape[-1], target.dtype)
    constants |= {"RANK": len(sizes), "THREADS": _THREADS, "Weight": target.dtype}
    planes = [(sections[name], 0) for name, _ in encoding.planes]
    fields: list[Field] = []
    for view, run_bytes in [(sections["codes"], codes.RUN), *planes, (target, run * target.dtype.size)]:
        fields += [Pointer(view), integers(*view.strides[:-1], run_bytes)]
    return CudaStep(
        "decoding of weights",
        device,
        render.source(Path(__file__).with_name("decoding.cuh"), constants),
        kernel_name("cuda", "decoding", (_THREADS,), [encoding.code_type], [target.dtype]),
        grid=ceil_div(prod(sizes), _THREADS),
        block=_THREADS,
        shared_bytes=0,
        fields=[
            *fields,
            divisors(sizes),
            integers(prod(sizes), encoding.plane_width),
            codes.levels(encoding),
        ],
    )
