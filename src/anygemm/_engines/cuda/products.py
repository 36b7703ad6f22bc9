"""Ranks the product kernels."""

from __future__ import annotations

from math import prod

from ..._core.problem import Problem, product_of
from ..._core.protocols import Algorithm, Needs, SplitK
from . import skinny, tiled, tiny
from .costs import LAUNCH_SECONDS, memory_seconds
from .factors import Offer

MOST_PARTS = 2  # each has accumulators and a share of shared memory of its own
_TOTAL_SECONDS = 0.6e-6  # to add up a split K, beyond the launch


def algorithms(problem: Problem) -> list[Algorithm]:
    product = product_of(problem)
    runs, single = 1, problem
    if len(product.b) > MOST_PARTS:  # one kernel runs each part in turn, so it must suit them all
        least_aligned = min(product.factors[1:], key=lambda part: part.view.alignment)
        runs, single = len(product.b), problem.with_factors([product.factors[0], least_aligned])
    if problem.groups:
        offers = [offer for offer in tiled.offers(single) if offer.splits == 1]
    elif problem.invariant:
        offers = tiny.offers(single) or tiled.offers(single)  # K decides, never M
    else:
        offers = tiny.offers(single) + skinny.offers(single) + tiled.offers(single)
    sums_bytes = prod(problem.shape) * product.accumulator.size * len(product.b)

    def algorithm(offer: Offer) -> Algorithm:
        is_split = offer.splits > 1
        unfused = "K is split among blocks" if is_split and not problem.graph.is_identity else None
        passes = is_split + bool(unfused or problem.reduces or runs > 1)
        traffic = 2 * sums_bytes * offer.splits if passes else 0
        seconds = runs * offer.seconds + passes * LAUNCH_SECONDS + memory_seconds(problem.device, traffic)
        seconds += is_split * _TOTAL_SECONDS
        needs = Needs(unfused=unfused, split=SplitK(offer.splits, "reduction") if is_split else None)
        return Algorithm(f"cuda:{offer.name}", seconds, offer, needs, product.accumulator.kind != "complex")

    return sorted(map(algorithm, offers), key=lambda algorithm: algorithm.seconds)
