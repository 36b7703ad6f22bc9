"""Copies that reorder many axes, or short ones."""

from __future__ import annotations

from math import gcd, prod
from pathlib import Path

from ..._core import dtypes
from ..._core.axes import Axis
from ..._core.permutations import SOURCE, TARGET, Permutation, box_of, permutation_of
from ..._core.problem import Device, Problem
from ..._core.sizes import ceil_div, round_up
from ..._core.view import VECTOR_BYTES
from ..._runtime.cuda import render
from ..._runtime.cuda.launch import Constant, CudaStep, Pointer
from ..._runtime.cuda.sizes import WARP, divisor
from ..._runtime.kernel_names import kernel_name

THREADS = 256  # at most
_THREAD_BYTES, _MOST_DEPTH = 64, 8  # what a thread has in flight, unless one square is more
_MOST_SIDE = 8
_MOST_SPAN = 1 << 31  # offsets have 32 bits
_BLOCKS = 32  # for each multiprocessor; beyond that, blocks take several boxes
_LINE = 128  # bytes: the side of a transposing map's tile
_WELL_FILLED = 0.8  # of such tiles
_SMALL_BYTES = 2 << 20


def suited(problem: Problem) -> Permutation | None:
    """The problem as a permutation, if this kernel is the best for it.

    The pointwise and transposing maps already do well when only the two innermost axes matter.
    """
    copy = permutation_of(problem)
    if copy is None or len(copy.axes) < 3:
        return None
    if max(high - low for low, high in (copy.source.extent, copy.target.extent)) >= _MOST_SPAN:
        return None
    reading, writing = copy.inner_first(SOURCE), copy.inner_first(TARGET)
    is_a_batch_of_matrices = len(copy.axes) == 3 and reading[-1] == writing[-1]
    if is_a_batch_of_matrices and (_side(copy) == 1 or copy.target.stored_bytes < _SMALL_BYTES):
        return None
    runs = [copy.axes[order[0]].size * copy.word for order in (reading, writing)]
    if reading[0] == writing[0]:
        return copy if reading != writing and runs[0] < 2 * _LINE else None
    filled = prod(run / round_up(run, _LINE) for run in runs)
    return None if filled >= _WELL_FILLED and copy.word == copy.source.dtype.size else copy


def step(device: Device, copy: Permutation) -> CudaStep:
    side, reading, writing = _side(copy), copy.inner_first(SOURCE), copy.inner_first(TARGET)
    row_strides = copy.axes[writing[0]].strides[SOURCE], copy.axes[reading[0]].strides[TARGET]
    axes = list(copy.axes)
    for at in {reading[0], writing[0]}:  # these count squares
        axes[at] = Axis(axes[at].size // side, tuple(stride * side for stride in axes[at].strides))
    unit_bytes = side * side * copy.word
    depth = min(max(_THREAD_BYTES // unit_bytes, 1), _MOST_DEPTH)
    sides = box_of([axis.size for axis in axes], (writing, reading), THREADS * depth)
    counts = [ceil_div(axis.size, own) for axis, own in zip(axes, sides, strict=True)]
    places = {axis: prod(sides[x] for x in reading[:at]) for at, axis in enumerate(reading)}
    inner = [
        (*divisor(sides[axis], 32), axes[axis].strides[port], places[axis])
        for port, order in ((SOURCE, reading), (TARGET, writing))
        for axis in order
        if sides[axis] > 1
    ]
    outer = [
        (*divisor(counts[axis], 32), sides[axis], axes[axis].size - sides[axis], *axes[axis].strides)
        for axis in writing
        if counts[axis] > 1
    ] or [(*divisor(1, 32), 0, 0, 0, 0)]
    word = dtypes.BY_NAME[f"uint{8 * min(copy.word, 8)}"]
    shape = {"SIDE": side, "DEPTH": depth, "INNER": len(inner) // 2, "OUTER": len(outer), "THREADS": THREADS}
    constants: render.Constants = {**shape, "Word": word, "WORDS": copy.word // word.size}
    numbers = (*(x for level in inner + outer for x in level), *row_strides, prod(sides), prod(counts))
    turns = ceil_div(prod(counts), _BLOCKS * device.multiprocessors)
    return CudaStep(
        f"permuting copy, {side * copy.word} bytes an access",
        device,
        render.source(Path(__file__).with_name("permute.cuh"), constants),
        kernel_name("cuda", "permute", (side, side), [word], [word]),
        grid=ceil_div(prod(counts), turns),
        block=round_up(ceil_div(prod(sides), depth), WARP),
        shared_bytes=0,
        fields=[Pointer(copy.source), Pointer(copy.target), Constant("I", numbers)],
    )


def _side(copy: Permutation) -> int:
    """The side, in words, of the largest squares that can be loaded and stored a whole row at a time."""
    # In sliding windows a second axis also steps by one word, so rows start at every alignment.
    has_windows = sum(axis.strides[SOURCE] == copy.word for axis in copy.axes) > 1
    if has_windows or not copy.transposes:
        return 1
    sizes = (copy.axes[copy.inner_first(side)[0]].size for side in (SOURCE, TARGET))
    return gcd(_MOST_SIDE, gcd(VECTOR_BYTES, copy.alignment) // copy.word, *sizes)
