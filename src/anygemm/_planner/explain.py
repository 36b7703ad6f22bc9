"""A schedule in words."""

from __future__ import annotations

from .._core.problem import Problem
from .schedule import Schedule
from .select import engine_of

_BY_RULE = "it was never timed on this GPU, and cuBLASLt needs no copy or pass"


def explain(problem: Problem, schedule: Schedule) -> str:
    lines = [f"problem: {_summary(problem)}"]
    selection = schedule.selection
    if selection is None:
        return "\n".join([*lines, "runs: nothing, as the result is empty"])
    chosen = selection.algorithm
    lines.append(f"algorithm: {chosen.name}{' (the stored winner of tuning)' * selection.is_tuned}")
    lines += [f"step {number}: {step.description}" for number, step in enumerate(schedule.steps, 1)]
    if schedule.unfused:
        lines.append(f"epilogue: not fused, as {'; '.join(dict.fromkeys(schedule.unfused))}")
    else:
        lines.append(f"epilogue: {'none' if problem.graph.is_identity and not problem.reduces else 'fused'}")
    lines.append(f"copies: {'; '.join(dict.fromkeys(schedule.copies)) or 'none'}")
    lines.append(f"workspace: {schedule.workspace_bytes:,} bytes")
    rivals = {engine_of(candidate.name): candidate for candidate in reversed(selection.candidates)}
    for engine, rival in rivals.items():
        if engine != engine_of(chosen.name) and not selection.is_tuned:
            estimates = f"{rival.seconds * 1e6:,.1f} µs against {chosen.seconds * 1e6:,.1f}"
            reason = _BY_RULE if selection.is_by_rule else f"the estimate is {estimates}"
            lines.append(f"{engine} was not chosen: {reason}")
    lines += [f"{engine} declined: {reason}" for engine, reason in selection.declined.items()]
    return "\n".join(lines)


def _summary(problem: Problem) -> str:
    results = ", ".join(dict.fromkeys(output.view.dtype.name for output in problem.outputs))
    batch = f"batch {problem.batch}, " if problem.batch else ""
    product = problem.product
    if product is None:
        return f"{batch}M={problem.m} N={problem.n} to {results} on {problem.device}"
    n = problem.n if len(product.b) == 1 else f"{len(product.b)}x{problem.n}"
    types = f"{product.a.dtype} by {product.b[0].dtype}, summed in {product.accumulator}, to {results}"
    return f"{batch}M={problem.m} N={n} K={product.k}, {types}, on {problem.device}"
