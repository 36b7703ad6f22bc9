"""Check random problems against independent formulas. Each seed is a choice of types and epilogue."""

import argparse
import json
import math
import os
import re
import time
from collections import Counter
from pathlib import Path

from .seeds import is_quantised
from .supervisor import Outcome, outcomes

_SHARE_HELP = "past this share of the time, pass over algorithms that need a new kernel; default: %(default)s"


def parse(arguments):
    parser = argparse.ArgumentParser("stress", description=__doc__)
    add = parser.add_argument
    add("--gpu", action="store_true")
    add("--seeds", default="0:100", help="FIRST:END, or a list with commas; default: %(default)s")
    add("--quantised", action="store_true", help="keep to the seeds with quantised weights: one in five")
    add("--problems", type=int, default=100, help="drawn for each seed; default: %(default)s")
    add("--algorithms", type=int, default=4, help="the most that run each problem; default: %(default)s")
    add("--compile-share", type=float, default=0.5, metavar="SHARE", help=_SHARE_HELP)
    add("--scale", type=int, default=1, help="allow problems this many times the usual size")
    add("--replay", metavar="SEED.INDEX", help="run one problem, on every algorithm")
    add("--level", help="an x86 instruction set, which is emulated if this processor lacks it")
    add("--processes", type=int, default=os.cpu_count())
    add("--seconds", type=float, default=math.inf, help="stop after this long")
    add("--patience", type=float, default=300, metavar="SECONDS", help="until a problem counts as hung")
    add("--stop-at-a-fault", action="store_true")
    add("--log", type=Path, help="record finished seeds in this file, and resume from it")
    add("--only", default="", metavar="PREFIX", help="keep to the algorithms whose names start so")
    options = parser.parse_args(arguments)
    options.index, options.deadline = None, time.time() + options.seconds
    if options.replay:
        seed, options.index = map(int, options.replay.split("."))
        options.seeds, options.algorithms, options.compile_share = str(seed), None, 1
    numbers = list(map(int, re.split("[:,]", options.seeds)))
    options.seeds = range(*numbers) if ":" in options.seeds else numbers
    if options.quantised:
        options.seeds = list(filter(is_quantised, options.seeds))
    # The workers fill the cores. They inherit this, which holds NumPy and PyTorch to one thread.
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    return options


def main(arguments=None):
    options, began = parse(arguments), time.monotonic()
    done = []
    if options.log and options.log.exists():
        done = [Outcome(*json.loads(line)) for line in options.log.read_text().splitlines()]
    logged = {outcome.seed for outcome in done}
    for outcome in outcomes(options, (seed for seed in options.seeds if seed not in logged)):
        done.append(outcome)
        for index, message in outcome.faults:
            place = " --gpu" * options.gpu + f" --level {options.level}" * bool(options.level)
            place += f" --scale {options.scale}" * (options.scale != 1)
            print(f"FAULT, seen again with{place} --replay {outcome.seed}.{index}\n{message}\n", flush=True)
        if options.log:
            with options.log.open("a") as log:
                print(json.dumps(outcome), file=log)
        if outcome.faults and options.stop_at_a_fault:
            break
    print(summary(done), f"{time.monotonic() - began:12,.0f} seconds", sep="\n")
    return int(any(outcome.faults for outcome in done) or not any(x.counts.get("problems") for x in done))


def summary(done):
    totals = sum((Counter(outcome.counts) for outcome in done), Counter())
    algorithms = [name for name in totals if name.startswith("runs of") and ":" in name]
    kinds = Counter()
    for name in algorithms:
        engine, kernel = re.match(r"(.*?):([a-z]*)", name).groups()
        kinds.update(dict.fromkeys([engine, f"{engine}:{kernel}"] if kernel else [engine], totals[name]))
    rows = {
        "seeds": len(done),
        **{name: totals[name] for name in ("problems", "elements", "undecided elements", "kernels compiled")},
        "distinct algorithms": len(algorithms),
        **dict(sorted(kinds.items())),
        "faults": sum(len(outcome.faults) for outcome in done),
    }
    return "\n".join(f"{count:12,} {name}" for name, count in rows.items())
