"""The CPU engine: kernels written as LLVM IR and compiled for the host. See docs/internals/cpu.md."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod

from ..._core import dtypes
from ..._core.blocks import Blocks
from ..._core.dtypes import DType
from ..._core.panels import Panels
from ..._core.problem import Problem, product_of
from ..._core.protocols import Algorithm, Declined, Fuses, Needs, Schedule
from ..._core.view import in_workspace
from ..._runtime import llvm, threads
from . import isa, rounding
from .blocked import plan as blocked_plan
from .codegen import units
from .elementwise import maps, permute, ranking, reductions, stretches
from .kernel import CYCLES_PER_SECOND, L2_BYTES_PER_CYCLE, MEMORY_BYTES_PER_CYCLE
from .quantised import choice, gather
from .small import dot, short, split, tiny

FUSES = Fuses(reducers=stretches.REDUCERS, encodings=(Panels, Blocks))
gather_step, merging_step = gather.step, ranking.step

_MAX_ALGORITHMS = 6
_MAP, _SPLIT = "cpu:map", "cpu:split-k"
_OWN_PASS = "the epilogue has a reduction, which this kernel leaves to a pass of its own"

_Option = tiny.Tiny | short.Short | dot.Dot | blocked_plan.Blocked


def algorithms(problem: Problem) -> Sequence[Algorithm] | Declined:
    if problem.product is None:
        copy = permute.suited(problem)
        cycles = permute.cycles(isa.host(), copy) if copy else maps.cycles(isa.host(), problem)
        return [Algorithm(_MAP, cycles / CYCLES_PER_SECOND)]
    if isinstance(problem.encoding, Blocks):
        if reason := choice.refusal(isa.host(), problem, problem.encoding):
            return Declined(reason)
        if of_codes := choice.algorithm(isa.host(), problem, problem.encoding):
            return [_with_reductions(problem, of_codes)]
    if problem.panels and problem.panels.scaled:
        rounded = rounding.in_integers(problem, in_workspace)
        extra = rounding.cycles(isa.host(), rounded.a) / CYCLES_PER_SECOND
        offered = algorithms(rounded.problem)
        assert not isinstance(offered, Declined)
        return [each._replace(seconds=each.seconds + extra) for each in offered]
    kernels = _kernels(_bare(problem) if problem.reduces else problem)
    if not kernels:
        return Declined("b is packed for a product of other types")
    listed = [
        Algorithm(
            f"cpu:{x.name}", x.cycles / CYCLES_PER_SECOND, x, keeps_symmetry=_keeps_symmetry(problem, x)
        )
        for x in kernels
    ]
    if problem.reduces:
        listed = sorted((_with_reductions(problem, each) for each in listed), key=lambda each: each.seconds)
    if of_k := split.offered(isa.host(), problem):
        needs = Needs(unfused=_OWN_PASS if problem.reduces else None, split=of_k)
        listed.insert(
            0, Algorithm(_SPLIT, listed[0].seconds, None, needs, all(x.keeps_symmetry for x in listed))
        )
    return listed[:_MAX_ALGORITHMS]


def build(problem: Problem, algorithm: Algorithm, schedule: Schedule) -> None:
    if problem.product and problem.reduces:
        stretches.build(problem, schedule, partial(_build_kernel, algorithm=algorithm, schedule=schedule))
    else:
        _build_kernel(problem, algorithm, schedule)


def _build_kernel(problem: Problem, algorithm: Algorithm, schedule: Schedule) -> None:
    if problem.panels and problem.panels.scaled:
        rounded = rounding.in_integers(problem, schedule.scratch)
        schedule.emit(rounding.step(isa.host(), rounded))
        problem = rounded.problem
    if callable(algorithm.config):
        algorithm.config(isa.host(), problem, problem.encoding, schedule)
    elif algorithm.name == _MAP and (copy := permute.suited(problem)):
        schedule.emit(permute.step(isa.host(), problem, copy))
    elif algorithm.name == _MAP:
        reductions.build(isa.host(), problem, schedule)
    else:  # the stretches of a split K get the best kernel for their own shape
        schedule.emit((algorithm.config or _kernels(problem)[0]).step(problem))


def panels(dtype: DType) -> Panels | None:
    """The layout for a packed b of this type: that of the best unit for its product with its own type."""
    accumulator = dtypes.product_typing(dtype, dtype).accumulator
    unit = units.available(isa.host(), dtype, dtype, accumulator)[0]
    return Panels(unit.width, unit.depth, units.AMX_WORDS * unit.depth, staggered=True)


def gains_by_panels(encoding: Blocks, precision: str) -> bool:
    """Whether products with this precision are faster with these weights in panels."""
    return choice.gains_by_panels(isa.host(), encoding, precision)


def describe() -> str:
    count = threads.get_num_threads()
    return f"{llvm.host_name()} with {isa.host().name} kernels, {count} thread{'s' * (count > 1)}"


def _kernels(problem: Problem) -> list[_Option]:
    """The kernels that can run the problem, fastest first."""
    host = isa.host()
    found: list[_Option] = []
    if not isinstance(problem.encoding, Blocks):
        found += (
            *tiny.candidates(host, problem),
            *dot.candidates(host, problem),
            *short.candidates(host, problem),
        )
    found += blocked_plan.candidates(host, problem)
    return sorted(found, key=lambda kernel: kernel.cycles)


def _keeps_symmetry(problem: Problem, kernel: _Option) -> bool:
    """The small kernels' complex terms, and AMX's pieces, meet in an order that tells `a` from b."""
    if isinstance(kernel, blocked_plan.Blocked):
        return kernel.design.unit.arrangements == 1
    return product_of(problem).accumulator.kind != "complex"


def _with_reductions(problem: Problem, algorithm: Algorithm) -> Algorithm:
    """Adds what reductions cost: their records if they are fused, and otherwise a second pass."""
    if not problem.reduces:
        return algorithm
    kernel = algorithm.config
    can_fuse = callable(kernel) or (
        isinstance(kernel, dot.Dot | blocked_plan.Blocked) and kernel.can_reduce_rows
    )
    if not (reason := stretches.refusal(problem) or (None if can_fuse else _OWN_PASS)):
        return algorithm._replace(needs=Needs(partial_bytes=stretches.record_bytes(problem)))
    product = product_of(problem)
    size = prod(problem.shape) * len(product.b) * product.accumulator.size
    cycles = size / (L2_BYTES_PER_CYCLE if size <= isa.l2_bytes() else MEMORY_BYTES_PER_CYCLE)
    return algorithm._replace(
        seconds=algorithm.seconds + cycles / CYCLES_PER_SECOND, needs=Needs(unfused=reason)
    )


def _bare(problem: Problem) -> Problem:
    """The product without its reductions, for choosing a kernel."""
    return problem.storing_sums([in_workspace(product_of(problem).accumulator.real, problem.shape)])
