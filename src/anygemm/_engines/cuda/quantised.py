"""Products of a few rows by quantised weights, on the tensor cores of any GPU from sm_80."""

from __future__ import annotations

from math import prod
from pathlib import Path

from ..._core.blocks import SLICE, Blocks
from ..._core.dtypes import BFLOAT16, FLOAT16
from ..._core.problem import Problem, product_of
from ..._core.protocols import Algorithm, Copy, Declined, Needs, Schedule
from ..._core.sizes import ceil_div
from ..._core.view import VECTOR_BYTES
from ..._runtime.cuda import codes, elementwise, groups
from ..._runtime.cuda.launch import CudaStep, Field, Pointer
from ..._runtime.cuda.sizes import aligned_width, divisors, integers, power_of_two
from ..._runtime.kernel_names import name_for
from . import factors
from .costs import LAUNCH_SECONDS, memory_seconds

_THREADS = 256
_COLUMNS = 16  # of a thread block
_TILE_ROWS = 8
_MOST_ROWS = 32  # of a matrix, or of an average group. Every thread block reads them all.


def algorithms(problem: Problem, encoding: Blocks) -> list[Algorithm] | Declined:
    product = product_of(problem)
    if problem.device.capability < (8, 0) or product.a.dtype not in (FLOAT16, BFLOAT16):
        return Declined("it decodes weights in registers only to 16 bits, and from sm_80")
    if problem.typical_rows > _MOST_ROWS or problem.invariant:  # a larger M would sum in another order
        return Declined(
            f"it decodes weights in registers for at most {_MOST_ROWS} rows, and never if invariant"
        )
    if product.summed or problem.grouped_axis == "k" or encoding.is_transposed or encoding.is_permuted:
        return Declined("it decodes weights in registers only for a forward product")
    if not encoding.is_for_tensor_cores or product.k % SLICE or max(problem.m, product.k) >= codes.WHOLE_ROW:
        return Declined(f"it decodes weights in registers only if K and the blocks are multiples of {SLICE}")
    weight_bytes = prod(problem.batch) * len(product.b) * problem.n * product.k * encoding.bits / 8
    rows_bytes = weight_bytes * 16 / encoding.bits * problem.typical_rows / _COLUMNS  # read from L2
    seconds = 2 * LAUNCH_SECONDS + memory_seconds(problem.device, 1.3 * weight_bytes + rows_bytes / 2)
    is_aligned = aligned_width(product.a, -1) * product.a.dtype.size == VECTOR_BYTES
    copies = [] if is_aligned else [Copy("a is not aligned along K"), *[None] * len(product.b)]
    return [
        Algorithm("cuda:quantised", seconds, factors.Offer("quantised", seconds, _step), Needs(copies=copies))
    ]


def _step(problem: Problem, schedule: Schedule) -> CudaStep:
    product, encoding = product_of(problem), problem.encoding
    assert isinstance(encoding, Blocks)
    row_tiles = power_of_two(ceil_div(problem.typical_rows, _TILE_ROWS))
    constants = {
        **factors.constants(problem),
        **codes.constants(encoding, product.k, product.a.dtype),
        "THREADS": _THREADS,
        "ROW_TILES": row_tiles,
        "GROUPING": groups.grouping(problem.groups),
    }
    planes: list[Field] = []
    for view in (view for part in product.factors[1:] for view in part.side_views):
        planes += [Pointer(view), integers(*view.strides)]
    group_count = problem.shape[0] if problem.groups else 0
    sizes = (*([group_count + 1] if problem.groups else problem.batch), 1, ceil_div(problem.n, _COLUMNS))
    steps = ceil_div(encoding.padded_k(product.k) // encoding.codes_in_a_byte, 4 * codes.RUN)
    return CudaStep(
        f"product of {_TILE_ROWS * row_tiles} rows at a time by weights that are decoded in registers",
        problem.device,
        elementwise.source(problem, Path(__file__).with_name("quantised.cuh"), constants),
        name_for(problem, "cuda", "quantised", _TILE_ROWS * row_tiles, _COLUMNS),
        grid=prod(sizes),
        block=_THREADS,
        shared_bytes=0,
        fields=[
            *factors.fields(problem),
            *planes,
            divisors(sizes),
            integers(steps, group_count, encoding.plane_width),
            *groups.fields(problem.groups),
            codes.levels(encoding),
        ],
    )
