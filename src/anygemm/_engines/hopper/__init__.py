"""Persistent, warp-specialised wgmma and TMA kernels for the H100 and H200, with the epilogue fused."""

from __future__ import annotations

from collections.abc import Sequence

from ..._core.blocks import Blocks
from ..._core.problem import Problem
from ..._core.protocols import Algorithm, Declined, Fuses, Needs, Schedule
from . import steps, tma
from .forms import Form, forms_of
from .heuristics import estimates, ranking
from .heuristics.grid import STREAM, Config
from .heuristics.workload import workload_of
from .kernel import ports
from .quantised import choice as quantised_choice
from .quantised import steps as quantised_steps

FUSES = Fuses(
    reducers=("sum", "max", "min", "logsumexp", "argmax", "argmin", "topk"), groups=True, encodings=(Blocks,)
)


def algorithms(problem: Problem) -> Sequence[Algorithm] | Declined:
    if isinstance(problem.encoding, Blocks):
        return quantised_choice.algorithms(problem, problem.encoding)
    if (axis := _looped_axis(problem)) is not None:
        each, count = algorithms(problem.at(axis, 0)), problem.shape[axis]
        if isinstance(each, Declined):
            return each
        return [
            Algorithm(
                x.name, x.seconds * count, needs=x.needs._replace(partial_bytes=x.needs.partial_bytes * count)
            )
            for x in each
        ]
    forms = forms_of(problem)
    if isinstance(forms, Declined):
        return forms
    offered = []
    for form in forms:
        unfused = ports.why_unfused(form.problem)
        preparation = estimates.preparation_seconds(form) + estimates.unfused_seconds(problem) * bool(unfused)
        for seconds, config in ranking.shortlist(workload_of(form).with_round_m()):
            chosen = Algorithm(name_of(form, config), preparation + seconds, needs=Needs(unfused=unfused))
            if not unfused:
                chosen = chosen._replace(
                    config=(form, config),
                    needs=Needs(partial_bytes=steps.partial_bytes(form, config)),
                    keeps_symmetry=(config.split == 1 or form.folds) and not form.is_split,
                )
            offered.append(chosen)
    if not offered:
        return Declined("no tile has room for this epilogue's operands and outputs")
    return sorted(offered, key=lambda algorithm: algorithm.seconds)


def build(problem: Problem, algorithm: Algorithm, schedule: Schedule) -> None:
    if problem.encoding:
        quantised_steps.emit(problem, algorithm.config, schedule)
        return
    if algorithm.config:
        form, config = algorithm.config
        steps.emit(form, config, schedule)
        return
    # It has no configuration yet: the batch takes a loop of launches, or the epilogue has been split off.
    axis = _looped_axis(problem)
    for part in [problem] if axis is None else (problem.at(axis, i) for i in range(problem.shape[axis])):
        offered = algorithms(part)  # its alignment may differ from the first one's
        fused = [] if isinstance(offered, Declined) else [x for x in offered if not x.needs.unfused]
        if fused:
            build(part, next((x for x in fused if x.name == algorithm.name), fused[0]), schedule)
        else:
            schedule.solve(part)


def name_of(form: Form, config: Config) -> str:
    fields = [f"hopper:{config.kernel.tile}"]
    if config.cluster != (1, 1):
        fields.append("cluster={}x{}".format(*config.cluster))
    if config.split != 1:
        fields.append("stream-k" if config.split == STREAM else f"split-k={config.split}")
    if form.label:
        fields.append(form.label)
    return ",".join(fields)


def _looped_axis(problem: Problem) -> int | None:
    """The batch axis to loop over on the host, if the problem has more axes than a tensor map.

    It is the shortest one that no output reduces.
    """
    if problem.product is None:
        return None
    summed_axes = len(problem.product.summed)
    if len(problem.batch) + max(summed_axes, problem.precision == "split") <= tma.MAX_OUTER_AXES:
        return None
    kept = [
        axis for axis in range(len(problem.batch)) if all(view.strides[axis] for view, _ in problem.outputs)
    ]
    return min(kept, key=problem.shape.__getitem__, default=None)
