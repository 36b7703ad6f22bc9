"""Multiplies one triangle of a product whose b is the transpose of `a`, and mirrors it.

The square is cut into a block below the diagonal, which gives the results on both sides, and two smaller
squares. Those are cut again for as long as the estimates gain by it. The last squares are multiplied whole,
or else only their lower sums are read, by a map that mirrors them as it applies the epilogue.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable
from math import inf, prod
from typing import NamedTuple

from ..._core.dtypes import INT32
from ..._core.errors import UnsupportedError
from ..._core.graph import GraphBuilder, Node
from ..._core.mirroring import has_symmetric_result, with_mirror_image
from ..._core.problem import Axes, Problem, product_of
from ..._core.protocols import Algorithm, Needs, Schedule, Scratch
from ..._core.sizes import ceil_div
from ..._core.view import COUNTING, VECTOR_BYTES, View, in_workspace
from ..select import Choice, engine_of, select
from . import bands, counting, maps, unfuse
from .simplify import simplified

UNFUSED = "maps mirror the sums of one triangle"

_STEP_SECONDS = 2e-6  # what one more launch costs, beyond its own estimate
_LEAST_STEPS = 12  # a product that takes less time than so many launches is left whole
_MARGIN = 1.1  # the estimates are not good enough to act on a smaller gain
_RIVAL = 1.5  # an engine that is this many times slower than the best is not asked for a triangle
_HOPELESS = 0.45  # of a square's time: if the block below the diagonal takes more, a cut cannot gain
_FILLING = 128 * 128  # elements for each multiprocessor: the quarters of a smaller square leave some idle
_HALVABLE = 256  # a side that cannot be halved is first cut to a multiple of this
_LEAST_HALVED = 64
_PADDING_BYTES, _PADDED_MULTIPLE = 128, 512  # padding is cheap, so it starts below _CLASHING_BYTES
_CLASHING_BYTES = 1024  # rows that are a multiple of this apart share few of a cache's sets

Stages = Callable[[Problem, Scratch], list[Problem]]  # gives a product, and then the maps that finish it


class Piece(NamedTuple):
    problem: Problem
    stages: Stages
    algorithm: str  # of its product
    seconds: float

    @property
    def stores_sums(self) -> bool:
        return self.stages in (_square_by_sums, _block_by_sums)


class Triangle(NamedTuple):
    """The `config` of an algorithm that the planner offers in an engine's name."""

    pieces: tuple[Piece, ...]

    @property
    def seconds(self) -> float:
        return sum(piece.seconds for piece in self.pieces)


def amended(problem: Problem, choice: Choice, candidates: list[Algorithm]) -> list[Algorithm]:
    """Add each engine's triangle to the candidates, and drop those that would spoil the exact symmetry."""
    kept = [x for x in candidates if _is_sound(problem, x) or x.name == choice.algorithm]
    for engine, best in {engine_of(x.name): x for x in reversed(candidates)}.items():
        name = f"{engine}:triangle"
        may_gain = best.seconds > _LEAST_STEPS * _STEP_SECONDS or best not in kept
        if name == choice.algorithm or (may_gain and best.seconds <= _RIVAL * candidates[0].seconds):
            own = Choice(engine, is_tuned=False, failed=choice.failed)
            if triangle := _fastest(problem, own, may_stay_whole=False):
                offer = Algorithm(
                    name, _offered_seconds(triangle, best in kept), triangle, Needs(unfused=UNFUSED)
                )
                kept = list(heapq.merge(kept, [offer], key=lambda each: each.seconds))
    return kept or candidates


def run(
    schedule: Schedule, piece: Piece, multiply: Callable[[str, Problem], None], count: Callable[[View], None]
) -> None:
    """`multiply` emits a product by a named algorithm, and `count` fills a vector with 0, 1, 2 and so on."""
    if cut := _bands(piece):
        bands.run(
            schedule, piece.problem, cut, lambda x: run(schedule, piece._replace(problem=x), multiply, count)
        )
        return
    product, *rest = piece.stages(piece.problem, schedule.scratch)
    rest = [counting.with_counts(schedule, each, count) for each in rest]
    multiply(piece.algorithm, product)
    for each in rest:
        schedule.solve(each)


def _offered_seconds(triangle: Triangle, is_optional: bool) -> float:
    """The estimate that competes with other algorithms', which leave out their first launch too."""
    return (triangle.seconds - _STEP_SECONDS) * (_MARGIN if is_optional else 1)


def _is_sound(problem: Problem, algorithm: Algorithm) -> bool:
    is_exact = product_of(problem).accumulator.kind in ("bool", "int")
    return algorithm.keeps_symmetry or is_exact or not has_symmetric_result(problem)


def _fastest(square: Problem, choice: Choice, may_stay_whole: bool = True) -> Triangle | None:
    (square,) = simplified(square)
    fits = _bytes_of_sums(square) <= prod(square.batch) * bands.limit(square.device)
    ways: list[Stages] = [*[_whole] * may_stay_whole, *[_square_by_sums] * fits]
    pieces = filter(None, (_piece(square, stages, choice) for stages in ways))
    best = min((Triangle((piece,)) for piece in pieces), key=lambda each: each.seconds, default=None)
    seconds, size = best.seconds if best else inf, _first_square(square)
    fills_the_device = prod(square.shape) >= _FILLING * square.device.multiprocessors
    may_gain = best is None or (fills_the_device and seconds > _LEAST_STEPS * _STEP_SECONDS)
    below = _below(square, size, choice) if size and may_gain else None
    if below is None or below.seconds > _HOPELESS * seconds:
        return best
    found = [_fastest(each, choice) for each in _squares(square, size)]
    cut = Triangle((below, *(piece for each in found if each for piece in each.pieces)))
    return cut if all(found) and _MARGIN * cut.seconds < seconds else best


def _first_square(square: Problem) -> int:
    """The side of the first of two smaller squares: half, or a size that halves well. 0 means no cut."""
    n, views = square.n, (product_of(square).a, *(output.view for output in square.outputs))
    is_aligned = all(n * view.dtype.size % (2 * VECTOR_BYTES) == 0 for view in views)
    return n // 2 if is_aligned and n >= _LEAST_HALVED else n - n % _HALVABLE


def _squares(problem: Problem, size: int) -> list[Problem]:
    """The two squares on the diagonal. Equal ones make a batch, which keeps more of a device busy."""
    first, rest = problem.band(-2, 0, size).band(-1, 0, size), problem.n - size
    if rest != size:
        return [first, problem.band(-2, size, rest).band(-1, size, rest)]

    def both(view: View, axes: Axes) -> View:
        stride = sum(view.strides[axis] for axis in (axes.m, axes.n) if axis)
        return view.with_axes([(2, size * stride), *view.axes])

    return [first.map_views(both)]


def _below(square: Problem, size: int, choice: Choice) -> Piece | None:
    """The block below the diagonal, with the outputs of the one above it after its own."""
    rest = square.n - size
    lower, upper = (
        square.band(-2, size, rest).band(-1, 0, size),
        square.band(-2, 0, size).band(-1, size, rest),
    )
    if has_symmetric_result(square):
        targets = upper.transposed().outputs
        return _piece(lower._replace(outputs=lower.outputs + targets), _block_by_copies, choice)
    both = with_mirror_image(lower, upper.transposed())
    return both and _piece(both, _block_by_sums, choice)


def _piece(problem: Problem, stages: Stages, choice: Choice) -> Piece | None:
    """Choose an algorithm for a piece's product, and estimate it with its maps, which any engine may run."""
    product, *rest = (simplified(each)[0] for each in stages(problem, in_workspace))
    try:
        offered = select(product, choice).candidates
    except UnsupportedError:
        return None
    if not (best := next((x for x in offered if stages is not _whole or _is_sound(problem, x)), None)):
        return None
    finishing = sum(select(each, choice._replace(engine=None)).algorithm.seconds for each in rest)
    steps = 1 + len(rest) + (stages is _square_by_sums)  # which counts its rows first
    return Piece(problem, stages, best.name, best.seconds + finishing + steps * _STEP_SECONDS)


def _whole(square: Problem, scratch: Scratch) -> list[Problem]:
    return [square]


def _square_by_sums(square: Problem, scratch: Scratch) -> list[Problem]:
    sums = [square.outputs[0].view] if _can_mirror_in_place(square) else _sums(square, scratch)
    first, builder = len(square.operands), GraphBuilder()
    columns = View(COUNTING, INT32, (square.n,), (INT32.size,)).broadcast(square.shape)
    operands = (*square.operands, columns, columns.transposed(), *sums, *(x.transposed() for x in sums))

    def add_leaf(leaf: Node) -> int:
        if leaf.op != "acc":
            return builder.add(leaf)
        column, row = (builder.add(Node("operand", INT32, value=first + index)) for index in range(2))
        positions = (first + 2 + side * len(sums) + leaf.value for side in range(2))
        own, other = (builder.add(leaf._replace(op="operand", value=position)) for position in positions)
        return builder.apply("where", builder.apply("le", column, row), own, other)

    graph = builder.finish(builder.include(square.graph, add_leaf))
    bare = square.storing_sums(sums)._replace(upper_is_unread=True)
    return [bare, square._replace(product=None, graph=graph, operands=operands)]


def _can_mirror_in_place(square: Problem) -> bool:
    """Whether the output can hold the sums, which spares a CPU the page faults of a second matrix.

    The map then rewrites each lower element with its own value, so the order of its tasks does not matter.
    """
    (view, _), *others = square.outputs
    is_plain = square.graph.is_identity and not others and view.dtype is product_of(square).accumulator
    has_good_rows = view.is_contiguous_along(-1) and view.strides[-2] % _CLASHING_BYTES != 0
    return square.device.kind == "cpu" and is_plain and has_good_rows


def _block_by_copies(block: Problem, scratch: Scratch) -> list[Problem]:
    half = len(block.outputs) // 2
    pairs = zip(block.outputs[:half], block.outputs[half:], strict=True)
    return [block.with_outputs(range(half)), *(maps.copy(block.device, x.view, y.view) for x, y in pairs)]


def _block_by_sums(block: Problem, scratch: Scratch) -> list[Problem]:
    """Store a block's sums, and finish each side of the diagonal by a map that writes along its rows."""
    sums, first, half = _sums(block, scratch), len(block.operands), len(block.outputs) // 2
    graph = block.graph.rewritten(
        lambda x: x._replace(op="operand", value=first + x.value) if x.op == "acc" else x
    )
    both = block._replace(product=None, graph=graph, operands=(*block.operands, *sums))
    return [block.storing_sums(sums), *(both.with_outputs(range(at, at + half)) for at in (0, half))]


def _sums(problem: Problem, scratch: Scratch) -> list[View]:
    room = scratch(product_of(problem).accumulator, (*problem.shape[:-1], _pitch(problem)), VECTOR_BYTES)
    return room.sliced(-1, 0, problem.n).components


def _pitch(problem: Problem) -> int:
    """The length of a row of stored sums, padded because rows a power of two apart share cache sets."""
    size = product_of(problem).accumulator.size
    return problem.n + _PADDING_BYTES // size * (problem.n * size % _PADDED_MULTIPLE == 0)


def _bytes_of_sums(problem: Problem) -> int:
    return unfuse.bytes_of_sums(problem) // problem.n * _pitch(problem)


def _bands(piece: Piece) -> bands.Cut | None:
    problem = piece.problem
    if piece.stages is _block_by_sums:
        return bands.cut(problem, _bytes_of_sums(problem))
    if (
        not piece.stores_sums
        or (count := ceil_div(_bytes_of_sums(problem), bands.limit(problem.device))) == 1
    ):
        return None
    axis = max(
        range(-len(problem.shape), -2), key=problem.shape.__getitem__
    )  # only whole squares are symmetric
    return bands.Cut(axis, max(problem.shape[axis] // count, 1))
