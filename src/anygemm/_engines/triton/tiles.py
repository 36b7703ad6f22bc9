"""The tiles that fit a GPU, and how long each would take."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from ..._core.dtypes import INT8
from ..._core.problem import Problem, product_of
from ..._core.sizes import ceil_div
from ..._core.view import View
from .arithmetic import Arithmetic
from .targets import LAUNCH_SECONDS, Target
from .writer import NARROW_LIMIT, is_vectorised, lanes

# Rows, columns, bytes of K, and warps.
_SHAPES = ((128, 256, 128, 8), (128, 128, 128, 8), (64, 128, 128, 4), (64, 64, 128, 4), (16, 64, 256, 4))
_SMALLEST = (16, 32, 64, 4)
_SQUARE = 128 * 128
_ACCUMULATOR_BYTES = 128 << 10  # half of a multiprocessor's registers
_SPLITS = (1, 2, 4, 8)
_MIN_SHARE = 8  # steps
_MAX_PARTIAL_BYTES = 48 << 20
_FEED_BYTES_PER_FLOP = 0.0125  # what the cache can deliver to a multiprocessor, beside its matrix rate


class ProgramTile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    splits: int = 1  # of K
    uses_tma: bool = False

    @property
    def name(self) -> str:
        fields = [f"triton:{self.m}x{self.n}x{self.k}{'-tma' if self.uses_tma else ''}"]
        return ",".join(fields + [f"split-k={self.splits}"] * (self.splits > 1))


def vector_axis(view: View) -> int | None:
    return next((axis for axis in (-1, -2) if is_vectorised(view, axis)), None)


def suits_tma(view: View, axis: int | None) -> bool:
    if axis is None or len(view.shape) > 2 or max(view.shape) >= NARROW_LIMIT:
        return False
    (length, _), (count, pitch) = view.axes[axis], view.axes[-3 - axis]
    return count == 1 or length * view.dtype.size <= pitch < 2**40


def tiles_for(problem: Problem, arithmetic: Arithmetic, target: Target) -> Iterator[ProgramTile]:
    product = product_of(problem)
    factors = (product.a, *product.b)
    is_streamed = all(vector_axis(view) is not None for view in factors)
    uses_tma = (
        target.has_tma
        and not (problem.groups or problem.invariant)
        and all(view.dtype is arithmetic.factor and view.dtype.size == 2 for view in factors)
        and all(suits_tma(view, vector_axis(view)) for view in factors)
    )
    # Only asynchronous copies leave the registers to the sums.
    is_roomy = (
        arithmetic.method == "dot" and arithmetic.factor.size < 8 and (is_streamed or problem.invariant)
    )
    budget = _ACCUMULATOR_BYTES // (1 if is_roomy else 4) // (arithmetic.total.size * product.accumulators)
    if arithmetic.is_scalar or problem.invariant:
        budget = min(budget, _SQUARE // (4 if arithmetic.is_scalar else 1))
    if target.architecture in (100, 103):  # Triton takes sums out of tensor memory through shared memory
        budget = min(budget, _SQUARE // product.accumulators)
    # Where a step's factors pass through registers beside the sums, a larger or deeper tile would spill.
    is_cramped = target.is_radeon or (target.multiplies_from_registers and arithmetic.factor is INT8)
    if is_cramped:
        budget = min(budget, _SQUARE // product.accumulators)
    element = max(arithmetic.factor.size, *(view.dtype.size for view in factors))

    def tile_of(m: int, n: int, k_bytes: int, warps: int) -> ProgramTile:
        k_bytes = max(k_bytes // 2, _SMALLEST[2]) if is_cramped else k_bytes
        k = 1 if arithmetic.method == "outer" else 16 if arithmetic.is_scalar else max(k_bytes // element, 16)
        return ProgramTile(m, n, k, warps, 1, 1, uses_tma)

    def room_for(tile: ProgramTile) -> int:
        """How many stages shared memory holds."""
        staging = 2 * tile.m * tile.n if stores_with_tma(problem, tile) else 0
        stage = (tile.m + tile.n * len(product.b)) * tile.k * element
        return (target.shared_bytes - staging - 1024) // stage

    unsplit = [tile_of(*shape) for shape in _SHAPES if shape[0] * shape[1] <= budget]
    unsplit = [tile for tile in unsplit if room_for(tile)] or [tile_of(*_SMALLEST)]
    for whole in unsplit:
        for splits in _SPLITS:
            tile = whole._replace(splits=splits)
            room = room_for(tile)
            overlaps = room >= (1 if target.backend == "hip" else 2)  # its loads with its arithmetic
            if (overlaps or whole is unsplit[-1]) and _may_split(problem, tile, splits, target):
                yield tile._replace(stages=_stages(room, uses_tma, target))
                if problem.invariant:  # one tile for every M, with K in one stretch
                    return


def _stages(room: int, uses_tma: bool, target: Target) -> int:
    """The stages of the pipeline. Where factors pass through registers, those hold one of the stages."""
    if target.backend == "hip":
        return min(room + 1, 2)
    return max(min(room + target.multiplies_from_registers, 5 if uses_tma else 4), 1)


def stores_with_tma(problem: Problem, tile: ProgramTile) -> bool:
    """Shared memory has room to stage one narrow tile, while the next tile's loads are under way."""
    (view, reduction), *others = problem.outputs
    if not tile.uses_tma or tile.splits > 1 or others or reduction or view.dtype.size > 2:
        return False
    matrix = view.with_axes(view.axes[-2:])
    return problem.n % lanes(view.dtype) == 0 and is_vectorised(view, -1) and suits_tma(matrix, -1)


def _may_split(problem: Problem, tile: ProgramTile, splits: int, target: Target) -> bool:
    product = product_of(problem)
    partial_bytes = splits * prod(problem.shape) * product.accumulator.size * len(product.b)
    return splits == 1 or (
        not problem.groups
        and product.accumulator.kind != "bool"
        and product.k >= splits * _MIN_SHARE * max(tile.k, 16)
        and splits * tile_count(problem, tile) <= 2 * target.multiprocessors
        and partial_bytes <= _MAX_PARTIAL_BYTES
    )


def tiles_down(problem: Problem, tile: ProgramTile) -> int:
    """Groups of rows each start a new tile, and so do the rows after them."""
    return ceil_div(problem.m, tile.m) + (problem.batch[0] if problem.grouped_axis == "rows" else 0)


def tile_count(problem: Problem, tile: ProgramTile) -> int:
    matrices = 1 if problem.grouped_axis == "rows" else prod(problem.batch)
    return matrices * tiles_down(problem, tile) * ceil_div(problem.n, tile.n)


def seconds(problem: Problem, arithmetic: Arithmetic, tile: ProgramTile, target: Target) -> float:
    product = product_of(problem)
    streaming = problem.traffic / (0.8 * target.bandwidth)
    parts, real_products = len(product.b), 4 if product.accumulator.kind == "complex" else 1
    k = product.k // problem.batch[0] if problem.grouped_axis == "k" else product.k
    terms = ceil_div(k, tile.k * tile.splits) * tile.k * prod(product.summed)
    rate = target.matrix_rate * (1.0 if tile.uses_tma else 0.85)
    multiplying = 2 * tile.m * tile.n * parts * real_products / (rate * arithmetic.speed)
    loaded = tile.m * product.a.dtype.size + tile.n * parts * product.b[0].dtype.size
    is_streamed = all(vector_axis(view) is not None for view in (product.a, *product.b))
    feeding = loaded / (rate * _FEED_BYTES_PER_FLOP) * (1 if is_streamed else 4)
    finishing = 0.3e-6 + tile.m * tile.n * (100 + 10 * len(problem.graph.nodes)) * 3 / target.matrix_rate
    waves = ceil_div(tile_count(problem, tile) * tile.splits, target.multiprocessors)
    total = LAUNCH_SECONDS + max(waves * (terms * max(multiplying, feeding) + finishing), streaming)
    if tile.splits > 1 or problem.reduces:
        sums_bytes = tile.splits * prod(problem.shape) * product.accumulator.size * parts
        total += LAUNCH_SECONDS + 5 * sums_bytes / target.bandwidth
    return total
