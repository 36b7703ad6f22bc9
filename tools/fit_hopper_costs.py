"""Refits the rates of the Hopper engine's cost model, after a change to its kernel or for another card.

    python tools/fit_hopper_costs.py measure times.jsonl --shapes 200     # on the card; needs PyTorch
    python tools/fit_hopper_costs.py fit times.jsonl                      # anywhere; needs SciPy

`fit` prints the rates for `heuristics/estimates.py`. A file of times holds what the model knew of each
configuration, so measure again after changing `Demand`.
"""

import argparse
import json
import math
import random
import statistics
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from anygemm._cli.bench import contenders, timing
from anygemm._cli.case import Case
from anygemm._cli.operands import operand_sets
from anygemm._engines.hopper.heuristics import estimates, ranking
from anygemm._engines.hopper.heuristics.cost_model import Demand, demand_of
from anygemm._engines.hopper.heuristics.grid import grid_of
from anygemm._engines.hopper.heuristics.workload import workload_of

MOST_CONFIGURATIONS = 16
UNLIKELY = 1.45  # times the best estimate
ROTATED_BYTES = 100e6  # more than L2 holds
PACE = timing.Pace(rounds=3, host_seconds=0, graph_seconds=0.004)  # long enough to meet the power limit
KINDS = [
    *[("bfloat16", "none")] * 20,
    *(
        ("bfloat16", fusion)
        for fusion in ("bias+gelu", "bias+gelu", "bias+c+tanh", "gelu-gradient", "swiglu")
    ),
    *((dtype, "scaled") for dtype in ("int8", "float8_e4m3fn")),
]


def drawn_cases(count, generator):
    while count:
        dtype, fusion = generator.choice(KINDS)
        unit = generator.choice((8, 32, 128, 256, 512)) if fusion == "none" else 128
        m = int(2 ** generator.uniform(3, 15.5)) // 8 * 8
        n, k = (max(unit, int(2 ** generator.uniform(7, 14)) // unit * unit) for _ in range(2))
        if m * n * k < 1.5e11 and 1e5 < m * k + n * k + m * n < 2e8:
            layout = generator.choice(("nt", "nt", "nn", "nn", "tn")) if fusion == "none" else "nt"
            yield Case(m, n, k, dtype, layout, fusion=fusion, engine="hopper")
            count -= 1


def measure_case(case, generator):
    """For each likely configuration: its time in microseconds, its tile, and the model's view of it."""
    sets = operand_sets(case, "cuda", min(150, 1 + math.ceil(ROTATED_BYTES / case.input_bytes)))
    offered = contenders.ours(case, sets[0])[1]._schedule.selection.candidates
    likely, half = (
        [one for one in offered if one.seconds < UNLIKELY * offered[0].seconds],
        MOST_CONFIGURATIONS // 2,
    )
    chosen = likely[:half] + generator.sample(likely[half:], min(len(likely[half:]), half))
    with ThreadPoolExecutor(8) as pool:  # they compile
        forced = list(pool.map(lambda one: contenders.ours(case, sets[0], one.name)[0], chosen))
    entries = [timing.Entry(one.function, [one.prepare(*operands) for operands in sets]) for one in forced]
    for algorithm, timed in zip(chosen, timing.race_in_graphs(entries, PACE), strict=True):
        form, config = algorithm.config
        work, tile = workload_of(form).with_round_m(), config.kernel.tile
        yield {
            "time": 1e6 * statistics.median(timed.seconds),
            "preparation": 1e6 * estimates.preparation_seconds(form),
            "tile": (tile.m, tile.n, tile.ping_pong),
            "load": demand_of(work, config, grid_of(work, config)),
        }


def measure(path, count, seed):
    import torch

    ranking.shortlist = lambda work: ranking.ranked(work, UNLIKELY)  # offer every configuration
    torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot capture
    generator = random.Random(seed)
    with open(path, "a") as file:
        for case in drawn_cases(count, generator):
            print(json.dumps(list(measure_case(case, generator))), file=file, flush=True)


def fit(path):
    from scipy.optimize import least_squares, minimize

    with open(path) as file:
        cases = [json.loads(line) for line in file]
    rows = [row for case in cases for row in case]
    owner = np.repeat(np.arange(len(cases)), list(map(len, cases)))
    times, preparation, loads = (
        np.array([row[key] for row in rows], float) for key in ("time", "preparation", "load")
    )
    tiles = list(estimates.TILE_SLOWDOWNS)
    tile_of = np.array([tiles.index(tuple(row["tile"])) for row in rows])
    start, count = np.log([*estimates.RATES, *estimates.TILE_SLOWDOWNS.values()]), len(estimates.RATES)

    stiffness = np.where(np.arange(len(start)) < count, 0.04, 0.5)  # holds what the times say little about

    def above_least(values):
        least = np.full(len(cases), np.inf)
        np.minimum.at(least, owner, values)
        return values - least[owner]

    def mean_by_case(values, weights):
        return np.bincount(owner, values * weights) / np.bincount(owner, weights)

    def estimated(logs):
        slowdowns, rates = np.exp(logs[count:])[tile_of], estimates.Rates(*np.exp(logs[:count]))
        return np.log(estimates.microseconds(Demand(*loads.T), slowdowns, rates) + preparation)

    regret = above_least(np.log(times))
    weights = np.exp(-2.5 * regret)  # slow configurations need only be known to be slow

    def residuals(logs):
        errors = estimated(logs) - np.log(times)
        errors -= 0.3 * mean_by_case(errors, weights)[owner]  # an error common to a case misleads less
        return np.concatenate(
            [errors * np.sqrt(weights / np.bincount(owner, weights)[owner]), stiffness * (logs - start)]
        )

    def loss_by_choice(logs, softness):
        return mean_by_case(regret, np.exp(-above_least(estimated(logs)) / softness)).mean()

    logs = least_squares(residuals, start, loss="soft_l1", f_scale=0.02, max_nfev=40).x
    logs = minimize(
        lambda logs: loss_by_choice(logs, 0.012) + 2 * (residuals(logs) ** 2).sum() / len(cases),
        logs,
        method="L-BFGS-B",
        bounds=[(value - 2.5, value + 2.5) for value in logs],
        options={"maxiter": 150},
    ).x
    for name, value in zip([*estimates.Rates._fields, *tiles], np.exp(logs), strict=True):
        print(f"{name}: {value:.3g}")
    before, after = (loss_by_choice(values, 1e-9) for values in (start, logs))
    print(
        f"The chosen configuration is slower than the best by {before:.1%} now, and {after:.1%} with these."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=("measure", "fit"))
    parser.add_argument("file")
    parser.add_argument("--shapes", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.action == "measure":
        measure(options.file, options.shapes, options.seed)
    else:
        fit(options.file)
