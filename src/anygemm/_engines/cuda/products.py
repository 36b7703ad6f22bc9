"""Ranks the product kernels, and wraps the chosen one in the passes that it needs."""

from __future__ import annotations

from math import prod

from ..._core.problem import Output, Problem
from ..._core.protocols import Algorithm, Schedule
from . import elementwise, reduce, skinny, tiled, tiny
from .costs import LAUNCH_SECONDS, memory_seconds
from .factors import Offer, product_of
from .sizes import with_leading_axis

_MOST_PARTS = 2  # each has accumulators and a share of shared memory of its own


def algorithms(problem: Problem) -> list[Algorithm]:
    product = product_of(problem)
    runs, single = 1, problem
    if len(product.b) > _MOST_PARTS:  # one kernel runs each part in turn, so it must suit them all
        least_aligned = min(product.b, key=lambda part: part.alignment)
        runs, single = len(product.b), problem._replace(product=product._replace(b=(least_aligned,)))
    if problem.groups:
        offers = [offer for offer in tiled.offers(single) if offer.splits == 1]
    elif problem.invariant:
        offers = tiny.offers(single) or tiled.offers(single)  # K decides, never M
    else:
        offers = tiny.offers(single) + skinny.offers(single) + tiled.offers(single)
    sums_bytes = prod(problem.shape) * product.accumulator.size * len(product.b)

    def seconds(offer: Offer) -> float:
        passes = (offer.splits > 1) + (_unfusing_reason(problem, offer) is not None)
        traffic = 2 * sums_bytes * offer.splits if passes else 0
        return runs * offer.seconds + passes * LAUNCH_SECONDS + memory_seconds(problem.device, traffic)

    listed = [Algorithm(f"cuda:{offer.name}", seconds(offer), offer) for offer in offers]
    return sorted(listed, key=lambda algorithm: algorithm.seconds)


def build(problem: Problem, offer: Offer, schedule: Schedule) -> None:
    if reason := _unfusing_reason(problem, offer):
        bare, rest = schedule.unfuse(problem, reason)
        has_too_many_parts = len(product_of(bare).b) > _MOST_PARTS
        for part in bare.part_by_part() if has_too_many_parts else [bare]:
            _run(part, offer, schedule)
        schedule.solve(rest)
    else:
        _run(problem, offer, schedule)


def _unfusing_reason(problem: Problem, offer: Offer) -> str | None:
    if problem.reduces:
        return "the cuda engine reduces in a pass of its own"
    if len(product_of(problem).b) > _MOST_PARTS:
        return f"the product is split into more than {_MOST_PARTS} parts"
    if offer.splits > 1 and not problem.graph.is_identity:
        return "K is split among blocks"
    return None


def _run(problem: Problem, offer: Offer, schedule: Schedule) -> None:
    if offer.splits == 1:
        schedule.emit(offer.step(problem, schedule))
        return
    product = product_of(problem)
    a, *b = (with_leading_axis(view, offer.splits) for view in (product.a, *product.b))
    shape = (offer.splits, *problem.shape)
    partials = [schedule.scratch(dtype, shape) for dtype in elementwise.result_types(problem)]
    stretches = problem._replace(
        shape=shape,
        product=product._replace(a=a, b=tuple(b)),
        operands=(),
        outputs=tuple(map(Output, partials)),
    )
    schedule.emit(offer.step(stretches, schedule))
    schedule.solve(reduce.combining(problem, partials, problem.outputs))
