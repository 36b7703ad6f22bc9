"""Asks the engines about a problem, and picks one algorithm."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import _engines
from .._core.blocks import Blocks
from .._core.errors import UnsupportedError
from .._core.problem import Problem
from .._core.protocols import Algorithm, Declined
from .._runtime.gpus import HOPPER, was_timed

NOTHING = "none"  # the engine and algorithm of a problem with an empty result


class Choice(NamedTuple):
    """What the caller asked for, if anything."""

    engine: str | None = None
    algorithm: str | None = None
    is_strict: bool = True  # if not, the engine's best stands in where the algorithm does not apply
    is_tuned: bool = True  # whether a stored winner comes before the cost model's choice
    failed: tuple[tuple[str, str], ...] = ()  # engines and algorithms that could not load, and why
    races: int | None = None  # if set, later tuning than this many of the process's races is not heeded
    uses_ranges: bool = True  # off where it is known already that no one kernel serves M's range

    @property
    def named_engine(self) -> str | None:
        return self.engine or (self.algorithm and engine_of(self.algorithm))


class Selection(NamedTuple):
    problem: Problem  # as the engines saw it, after the planner's rewrites
    algorithm: Algorithm
    candidates: tuple[Algorithm, ...]  # best first
    declined: dict[str, str]  # each other engine's reason, and each failed algorithm's
    is_tuned: bool = False  # whether `algorithm` is a stored winner
    is_by_rule: bool = False  # whether cuBLASLt comes first whatever the estimates


def engine_of(algorithm: str) -> str:
    return algorithm.partition(":")[0]


def select(
    problem: Problem,
    choice: Choice,
    amend: Callable[[Problem, Choice, list[Algorithm]], list[Algorithm]] | None = None,
) -> Selection:
    """`amend` changes the engines' offers, which it gets and gives best first."""
    named = choice.named_engine
    candidates: list[Algorithm] = []
    declined, failed = {}, dict(choice.failed)
    for name in [named] if named else _engines.DEVICE_KINDS:
        if reason := failed.get(name):
            declined[name] = reason
            continue
        offer = _ask(name, problem, is_named=bool(named), is_served=bool(candidates))
        if isinstance(offer, Declined):
            declined[name] = offer.reason
        else:
            declined |= {each.name: failed[each.name] for each in offer if each.name in failed}
            usable = [each for each in offer if each.name not in failed]
            # By estimate, but each engine keeps its own order.
            candidates = list(heapq.merge(candidates, usable, key=lambda each: each.seconds))
    if not candidates:
        refusals = (f"engine {name!r} declined: {why}" for name, why in declined.items())
        raise UnsupportedError("; ".join(refusals))
    candidates = amend(problem, choice, candidates) if amend else candidates
    trusted = [] if named else _trusted(problem, candidates)
    candidates = trusted + [candidate for candidate in candidates if candidate not in trusted]
    for candidate in candidates:
        if candidate.name == choice.algorithm:
            return Selection(problem, candidate, tuple(candidates), declined)
    if choice.algorithm is None and (winner := _stored_winner(problem, choice, candidates)):
        others = (candidate for candidate in candidates if candidate is not winner)
        return Selection(problem, winner, (winner, *others), declined, is_tuned=True)
    if choice.algorithm is None or not choice.is_strict:
        return Selection(problem, candidates[0], tuple(candidates), declined, is_by_rule=bool(trusted))
    offered = ", ".join(repr(candidate.name) for candidate in candidates)
    raise UnsupportedError(f"algorithm {choice.algorithm!r} cannot run this problem; these can: {offered}")


def _trusted(problem: Problem, candidates: list[Algorithm]) -> list[Algorithm]:
    """The algorithms that come first on a GPU that was never timed: cuBLASLt's with no copy or extra pass."""
    if problem.device.kind != "cuda" or was_timed(problem.device):
        return []
    of_cublaslt = (each for each in candidates if engine_of(each.name) == "cublaslt")
    return [each for each in of_cublaslt if not (each.needs.copies or each.needs.unfused)]


def _stored_winner(problem: Problem, choice: Choice, candidates: list[Algorithm]) -> Algorithm | None:
    if isinstance(problem.encoding, Blocks):  # these are never raced
        return None
    if not choice.is_tuned or not problem.product or problem.invariant or choice.named_engine == "reference":
        return None
    from . import wisdom  # not at the top, where it would slow `import anygemm` by a third

    stored = wisdom.lookup(problem, choice.named_engine, choice.races)
    if stored is None:
        return None
    winner = next((candidate for candidate in candidates if candidate.name == stored.algorithm), None)
    # Elsewhere in its bucket of M, a winner may rightly not be offered.
    if winner is None and stored.shape == problem.shape:
        wisdom.warn(f"{wisdom.path()} names {stored.algorithm[:200]!r}, which cannot run here and is ignored")
    return winner


def _ask(name: str, problem: Problem, is_named: bool, is_served: bool) -> Sequence[Algorithm] | Declined:
    if problem.device.kind not in _engines.DEVICE_KINDS.get(name, ()):
        return Declined(f"it does not run on {problem.device}")
    if name == "reference" and not is_named:
        return Declined("it runs only when named")
    if name == "triton" and not is_named and problem.device.capability == HOPPER:
        # Compiling with it takes seconds, and importing it more.
        return Declined("this GPU has faster engines, so it runs only when named")
    if problem.invariant and problem.product and is_served:
        # Estimates depend on M, and two engines sum in different orders.
        return Declined("invariant=True keeps to the first engine that accepts")
    engine = _engines.load(name)
    if problem.groups and not engine.FUSES.groups:
        return Declined("it has no grouped product")
    if problem.encoding and not isinstance(problem.encoding, engine.FUSES.encodings):
        return Declined("it reads plain matrices, and b is packed")
    return engine.algorithms(problem)
