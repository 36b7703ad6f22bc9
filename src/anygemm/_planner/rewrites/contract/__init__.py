"""Finds the matrices in a contraction, and the copies that make them large.

A contraction arrives as a batch of 1 by 1 matrices, with a batch axis or a summed axis for each index. So do
its gradients.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from math import prod

from ...._core.axes import Axis
from ...._core.problem import Problem, product_of
from ...._core.protocols import Schedule
from ...._core.sizes import even_block, round_up
from ...._core.view import in_workspace
from ...select import Choice, engine_of, select
from .. import bands
from ..simplify import simplified
from .contraction import ARRAYS, OUT, A, B, Contraction, product_like, role_of, view_of
from .contraction import contraction_of as contraction_of
from .elementwise import as_map
from .matrices import Copied, arranged, worthwhile_copies

_COPY_WEIGHT = 1.25  # a copy also takes fresh memory, and evicts what the cache held
_FEW_TERMS = 1 << 14  # in all: so little work is not worth a second kernel
# Of a band's copies. On a CPU they then stay in the cache; on a GPU more launches would cost what that saves.
_CPU_BAND_BYTES, _GPU_BAND_BYTES = 6 << 20, 256 << 20
_BAND_MULTIPLE = 16
_BLOCK_SECONDS, _L2_SPEED = 1.2e-6, 1.25  # on a GPU; the speed is relative to memory's
_SHORTEST_RUN = 1024  # bytes that follow one another, in a band of each array


def run(
    schedule: Schedule,
    contraction: Contraction,
    choice: Choice,
    multiply: Callable[[Problem], None],
    may_be_a_map: bool,
    copy_reasons: list[str],
) -> None:
    """`multiply` emits the steps of an ordinary product. `choice` is only for estimates."""
    arrangement = as_map(contraction, schedule.scratch) if may_be_a_map else None
    if arrangement is None:
        copied = best_copies(contraction, choice)
        if in_bands := _cut(contraction, copied):

            def solve(band: Problem) -> None:
                own = contraction_of(band)
                assert own
                run(schedule, own, choice, multiply, may_be_a_map, copy_reasons)

            bands.run(schedule, *in_bands, solve)
            return
        arrangement = arranged(contraction, copied, schedule.scratch)
    before, product, after = arrangement
    copy_reasons += ["an array's axes are reordered, to make larger matrices"] * len(before + after)
    for copy in before:
        schedule.solve(copy)
    multiply(product)
    for copy in after:
        schedule.solve(copy)


def best_copies(contraction: Contraction, choice: Choice) -> Copied:
    if prod(axis.size for axis in contraction.axes) <= _FEW_TERMS:
        return (False,) * len(ARRAYS)
    best, *others = worthwhile_copies(contraction)
    return min(best, *others, key=lambda copied: _seconds(contraction, copied, choice)) if others else best


def _seconds(contraction: Contraction, copied: Copied, choice: Choice) -> float:
    before, product, after = arranged(contraction, copied, in_workspace)
    chosen, *copies = (select(simplified(each)[0], choice) for each in (product, *before, *after))
    seconds = chosen.algorithm.seconds
    if engine_of(chosen.algorithm.name) == "cublaslt":
        seconds = max(seconds, _least_library_seconds(chosen.problem))
    return seconds + _COPY_WEIGHT * sum(copy.algorithm.seconds for copy in copies)


def _least_library_seconds(problem: Problem) -> float:
    """A lower bound for cuBLASLt, where each matrix of a batch takes a block that reads both factors."""
    product, device, count = product_of(problem), problem.device, prod(problem.batch)
    read = product.k * (problem.m * product.a.dtype.size + problem.n * product.b[0].dtype.size)
    return count * max(_BLOCK_SECONDS / device.multiprocessors, read / (_L2_SPEED * device.bandwidth))


def _cut(contraction: Contraction, copied: Copied) -> tuple[Problem, bands.Cut] | None:
    """Bands of the result whose copies are small, if one axis gives them without spoiling the matrices."""
    problem, sizes = contraction.problem, [contraction.bytes_of(array) for array in ARRAYS]
    limit = _CPU_BAND_BYTES if problem.device.kind == "cpu" else _GPU_BAND_BYTES
    if (needed := sum(itertools.compress(sizes, copied))) <= limit:
        return None
    axes = sorted(contraction.axes, key=lambda axis: role_of(axis) == "k")
    offers = []
    for at, axis in enumerate(axes):
        # An array that lacks the axis is read, and perhaps copied, for every band.
        repeated = sum(size for size, stride in zip(sizes, axis.strides, strict=True) if not stride)
        side = even_block(axis.size, max(axis.size * limit // needed, 1))
        side = round_up(side, _BAND_MULTIPLE if side > _BAND_MULTIPLE else 1)
        run = side * min(abs(stride) for stride in axis.strides if stride) if axis.strides[OUT] else 0
        if repeated <= limit // 8 and run >= _SHORTEST_RUN and side < axis.size:
            offers.append((run, at, side))
    if not offers:
        return None
    _, at, side = max(offers)
    units, kept = [Axis(1, (0, 0, 0))] * 2, [axis for axis in axes if role_of(axis) != "k"]
    a, b = (view_of(contraction.arrays[array], axes + units, array) for array in (A, B))
    whole = product_like(problem, a, b, view_of(contraction.arrays[OUT], kept + units, OUT))
    return whole, bands.Cut(at - len(whole.shape), side)
