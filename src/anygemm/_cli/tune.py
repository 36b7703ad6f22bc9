"""`anygemm tune`: finds and stores the fastest algorithm for each shape of a file."""

from __future__ import annotations

import time
from argparse import Namespace

from .. import plan
from .._core.errors import UnsupportedError
from .._planner import wisdom
from .._planner.tune import TIMING_SECONDS
from . import shapes, terminal
from .case import DEFAULT_DTYPES, Case
from .explain import with_call_options
from .operands import call_keywords, empty_operands, usable_device


def run(options: Namespace) -> int:
    device = usable_device(options.device)
    listed = shapes.read(options.shapes, options.dtype or [DEFAULT_DTYPES[device]])
    cases = [with_call_options(case, options) for case in listed]
    output = terminal.console()
    width = max(len(case.label) for case in cases)
    end, done, failed = time.monotonic() + options.budget, 0, 0
    try:
        with terminal.progress_bar(output) as progress:
            task = progress.add_task("", total=len(cases))
            for case in cases:
                left = end - time.monotonic()
                if left <= 0:
                    output.print(f"The budget of {options.budget:g} s is spent.")
                    break
                progress.update(task, description=case.label, refresh=True)
                try:
                    # With its final, the race takes half of a shape's share. The rest is for compiling.
                    seconds = min(TIMING_SECONDS, left / (len(cases) - done - failed) / 3)
                    output.print(f"{case.label:<{width}}  {_tune(case, device, seconds, options.again)}")
                    done += 1
                except (UnsupportedError, MemoryError, ValueError, TypeError) as error:
                    output.print(f"{case.label:<{width}}  FAILED: {error}", style="bold red")
                    failed += 1
                progress.advance(task)
    finally:
        output.print(f"{done} of {len(cases)} shapes are tuned for {device}, in {wisdom.path()}.")
        if done + failed < len(cases):
            output.print("Run the command again, without --again, to go on with the rest.")
    return 1 if failed else 0


def _tune(case: Case, device: str, seconds: float, again: bool) -> str:
    a, b, *extras = empty_operands(case, device)
    planned = plan(a, b, **call_keywords(case, extras))
    race = planned._tune(seconds, again)
    if race is None:
        return f"{planned.algorithm} ({'stored earlier' if len(planned.algorithms) > 1 else 'the only one'})"
    against = "the default" if race.winner == race.default else f"{race.gain:.2f} times the default's speed"
    time_taken = terminal.duration(race.seconds[race.winner])
    return f"{race.winner} ({time_taken}, best of {len(race.seconds)}: {against})"
