"""`anygemm explain`: the plan for one shape."""

from __future__ import annotations

from argparse import Namespace

from .. import plan
from .case import DEFAULT_DTYPES, Case
from .operands import call_keywords, empty_operands, usable_device


def run(options: Namespace) -> int:
    device = usable_device(options.device)
    case = Case(
        options.m,
        options.n,
        options.k,
        options.dtype or DEFAULT_DTYPES[device],
        options.layout,
        options.batch,
        options.epilogue,
        options.precision,
        options.pack,
        options.invariant,
    )
    a, b, *extras = empty_operands(case, device)
    planned = plan(a, b, engine=options.engine, algorithm=options.algorithm, **call_keywords(case, extras))
    print(planned.explain())
    print("algorithms, best first:", *planned.algorithms, sep="\n  ")
    return 0
