"""Multiplies one triangle of a product whose b is the transpose of `a`, and mirrors it.

The square is cut into a block below the diagonal, which is stored on both sides, and two smaller squares.
Those are cut again for as long as the estimates gain by it. The last squares are multiplied whole, or else
their lower sums go to workspace, and a map mirrors them as it applies the epilogue.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from math import inf, prod
from typing import Literal, NamedTuple

from ..._core.dtypes import INT32, DType
from ..._core.errors import UnsupportedError
from ..._core.graph import GraphBuilder, Node
from ..._core.mirroring import has_symmetric_result, with_mirror_image
from ..._core.problem import Axes, Problem, product_of
from ..._core.protocols import Algorithm, Needs, Schedule
from ..._core.sizes import ceil_div
from ..._core.view import COUNTING, VECTOR_BYTES, WORKSPACE, WORKSPACE_ALIGNMENT, View, dense_strides
from ..select import Choice, engine_of, select
from . import bands, counting, maps, unfuse
from .simplify import simplified

_STEP_SECONDS = 2e-6  # what one more launch costs, beyond its own estimate
_LEAST_STEPS = 12  # a product that takes less time than so many launches is left whole
_MARGIN = 1.1  # the estimates are not good enough to act on a smaller gain
_RIVAL = 1.5  # an engine that is this many times slower than the best is not asked for a triangle
_HOPELESS = 0.45  # of a square's time: if the block below the diagonal takes more, a cut cannot gain
_HALVABLE = 256  # a side that cannot be halved is first cut to a multiple of this
_LEAST_HALVED = 64
_PADDING_BYTES = 128
_UNFUSED = "the sums are mirrored first"

Multiply = Callable[[str, Problem], None]  # emits a product, by the algorithm of that name


class Piece(NamedTuple):
    problem: Problem
    algorithm: str
    seconds: float
    mirrors: Literal["nothing", "outputs", "sums"] = "nothing"
    targets: tuple[View, ...] = ()  # which get copies of the outputs


class Triangle(NamedTuple):
    """The `config` of an algorithm that the planner offers in an engine's name."""

    pieces: tuple[Piece, ...]

    @property
    def seconds(self) -> float:
        return sum(piece.seconds for piece in self.pieces)


def amended(problem: Problem, choice: Choice, candidates: list[Algorithm]) -> list[Algorithm]:
    """With the triangles, and without the algorithms that would spoil the result's symmetry."""
    kept = [x for x in candidates if _is_sound(problem, x) or x.name == choice.algorithm]
    for engine, best in {engine_of(x.name): x for x in reversed(candidates)}.items():
        name = f"{engine}:triangle"
        may_gain = best.seconds > _LEAST_STEPS * _STEP_SECONDS or best not in kept
        if name == choice.algorithm or (may_gain and best.seconds <= _RIVAL * candidates[0].seconds):
            own = Choice(engine, is_tuned=False, failed=choice.failed)
            if triangle := _fastest(problem, own, may_stay_whole=False):
                offer = Algorithm(name, _MARGIN * triangle.seconds, triangle, Needs(unfused=_UNFUSED))
                kept = list(heapq.merge(kept, [offer], key=lambda each: each.seconds))
    return kept or candidates


def run(schedule: Schedule, piece: Piece, multiply: Multiply, count: Callable[[View], None]) -> None:
    """`count` emits the step that fills a vector with 0, 1, 2 and so on."""
    problem = piece.problem
    if piece.mirrors != "sums":
        multiply(piece.algorithm, problem)
        for copy in _copies(problem, piece.targets):
            schedule.solve(copy)
    elif cut := _batch_cut(problem):
        bands.run(schedule, problem, cut, lambda x: run(schedule, piece._replace(problem=x), multiply, count))
    else:
        bare, mirror = _in_two(problem, schedule.scratch)
        mirror = counting.with_counts(schedule, mirror, count)
        multiply(piece.algorithm, bare)
        schedule.solve(mirror)


def why_unfused(piece: Piece) -> str | None:
    return _UNFUSED if piece.mirrors == "sums" and not piece.problem.graph.is_identity else None


def _is_sound(problem: Problem, algorithm: Algorithm) -> bool:
    is_exact = product_of(problem).accumulator.kind in ("bool", "int")
    return algorithm.keeps_symmetry or is_exact or not has_symmetric_result(problem)


def _fastest(square: Problem, choice: Choice, may_stay_whole: bool = True) -> Triangle | None:
    (square,) = simplified(square)
    pieces = [_whole(square, choice) if may_stay_whole else None, _through_sums(square, choice)]
    best = min((Triangle((piece,)) for piece in pieces if piece), key=lambda x: x.seconds, default=None)
    seconds, size = best.seconds if best else inf, _first_square(square)
    below = _below(square, size, choice) if size and seconds > _LEAST_STEPS * _STEP_SECONDS else None
    if below is None or below.seconds > _HOPELESS * seconds:
        return best
    found = [_fastest(each, choice) for each in _squares(square, size)]
    cut = Triangle((below, *(piece for each in found if each for piece in each.pieces)))
    return cut if all(found) and _MARGIN * cut.seconds < seconds else best


def _first_square(square: Problem) -> int:
    """Half of the side, or else as much as can be halved several times. It is 0 if there is no such cut."""
    n, views = square.n, (product_of(square).a, *(output.view for output in square.outputs))
    is_aligned = all(n * view.dtype.size % (2 * VECTOR_BYTES) == 0 for view in views)
    return n // 2 if is_aligned and n >= _LEAST_HALVED else n - n % _HALVABLE


def _squares(problem: Problem, size: int) -> list[Problem]:
    """The two on the diagonal. Equal ones make a batch, which keeps more of a device busy."""
    first, rest = problem.band(-2, 0, size).band(-1, 0, size), problem.n - size
    if rest != size:
        return [first, problem.band(-2, size, rest).band(-1, size, rest)]

    def both(view: View, axes: Axes) -> View:
        stride = sum(view.strides[axis] for axis in (axes.m, axes.n) if axis)
        return view.with_axes([(2, size * stride), *view.axes])

    return [first.map_views(both)]


def _estimates(problem: Problem, choice: Choice) -> Sequence[Algorithm]:
    """Best first. A map may run on any engine."""
    (simple,) = simplified(problem)
    try:
        found = select(simple, choice if problem.product else choice._replace(engine=None)).candidates
    except UnsupportedError:
        return []
    return [each._replace(seconds=each.seconds + _STEP_SECONDS) for each in found]


def _piece(product: Problem, followers: Sequence[Problem], choice: Choice) -> Piece | None:
    """A product, with the time of the maps that follow it."""
    best = [algorithm for each in (product, *followers) for algorithm in _estimates(each, choice)[:1]]
    is_served = len(best) > len(followers)
    return Piece(product, best[0].name, sum(each.seconds for each in best)) if is_served else None


def _whole(square: Problem, choice: Choice) -> Piece | None:
    sound = (x for x in _estimates(square, choice) if _is_sound(square, x))
    return next((Piece(square, x.name, x.seconds) for x in sound), None)


def _below(problem: Problem, size: int, choice: Choice) -> Piece | None:
    """The block below the diagonal, which gives the results of the one above it too."""
    rest = problem.n - size
    lower = problem.band(-2, size, rest).band(-1, 0, size)
    upper = problem.band(-2, 0, size).band(-1, size, rest).transposed()
    if has_symmetric_result(problem):
        targets = tuple(output.view for output in upper.outputs)
        piece = _piece(lower, _copies(lower, targets), choice)
        return piece and piece._replace(mirrors="outputs", targets=targets)
    both = with_mirror_image(lower, upper)
    return both and _piece(both, [], choice)


def _copies(problem: Problem, targets: Sequence[View]) -> list[Problem]:
    return [maps.copy(problem.device, x.view, y) for x, y in zip(problem.outputs, targets, strict=False)]


def _through_sums(square: Problem, choice: Choice) -> Piece | None:
    if _bytes_of_sums(square) > prod(square.batch) * bands.limit(square.device):
        return None

    def unplaced(dtype: DType, shape: Sequence[int], row_alignment: int) -> View:
        strides = dense_strides(shape, dtype.size, row_alignment)
        return View(WORKSPACE, dtype, tuple(shape), strides, 0, WORKSPACE_ALIGNMENT)

    bare, mirror = _in_two(square, unplaced)
    piece = _piece(bare, [mirror], choice)
    return piece and Piece(square, piece.algorithm, piece.seconds + _STEP_SECONDS, "sums")


def _in_two(square: Problem, scratch: Callable[[DType, Sequence[int], int], View]) -> tuple[Problem, Problem]:
    """The product that stores the lower sums, and the map that reads each from its own side or the other."""
    dtype, shape, first = product_of(square).accumulator, square.shape, len(square.operands)
    sums = scratch(dtype, (*shape[:-1], _pitch(square)), VECTOR_BYTES).sliced(-1, 0, square.n).components
    columns = View(COUNTING, INT32, (square.n,), (INT32.size,)).broadcast(shape)
    operands = (*square.operands, columns, columns.transposed(), *sums, *(x.transposed() for x in sums))
    builder = GraphBuilder()

    def add_leaf(leaf: Node) -> int:
        if leaf.op != "acc":
            return builder.add(leaf)
        column, row = (builder.add(Node("operand", INT32, value=first + index)) for index in range(2))
        positions = (first + 2 + side * len(sums) + leaf.value for side in range(2))
        own, other = (builder.add(leaf._replace(op="operand", value=position)) for position in positions)
        return builder.apply("where", builder.apply("le", column, row), own, other)

    graph = builder.finish(builder.include(square.graph, add_leaf))
    bare = square.storing_sums(sums)._replace(upper_is_unread=True)
    return bare, square._replace(product=None, graph=graph, operands=operands)


def _pitch(square: Problem) -> int:
    """Of the sums. A column of rows that are a power of two apart would fall in few of a cache's sets."""
    size = product_of(square).accumulator.size
    return square.n + _PADDING_BYTES // size * (square.n * size % (4 * _PADDING_BYTES) == 0)


def _bytes_of_sums(square: Problem) -> int:
    return unfuse.bytes_of_sums(square) // square.n * _pitch(square)


def _batch_cut(square: Problem) -> bands.Cut | None:
    """Only whole matrices are symmetric, so bands are of the batch."""
    if (count := ceil_div(_bytes_of_sums(square), bands.limit(square.device))) == 1:
        return None
    axis = max(range(-len(square.shape), -2), key=square.shape.__getitem__)
    return bands.Cut(axis, max(square.shape[axis] // count, 1))
