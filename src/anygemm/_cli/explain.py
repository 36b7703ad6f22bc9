"""`anygemm explain`: the plan for one shape."""

from __future__ import annotations

from argparse import Namespace

from .. import plan
from .case import DEFAULT_DTYPES, Case
from .operands import call_keywords, empty_operands, usable_device


def with_call_options(case: Case, options: Namespace) -> Case:
    return case._replace(fusion=options.epilogue, precision=options.precision, packed=options.pack)


def run(options: Namespace) -> int:
    device = usable_device(options.device)
    dtype = options.dtype or DEFAULT_DTYPES[device]
    case = Case(options.m, options.n, options.k, dtype, options.layout, options.batch)
    case = with_call_options(case, options)._replace(invariant=options.invariant)
    a, b, *extras = empty_operands(case, device)
    planned = plan(a, b, engine=options.engine, algorithm=options.algorithm, **call_keywords(case, extras))
    print(planned.explain())
    print("algorithms, best first:", *planned.algorithms, sep="\n  ")
    return 0
