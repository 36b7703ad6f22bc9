"""Refits the rates of the Hopper engine's cost model, after a change to its kernel or for another card.

    python tools/fit_hopper_costs.py measure times.jsonl --shapes 200     # on the card; needs PyTorch
    python tools/fit_hopper_costs.py fit times.jsonl                      # anywhere; needs SciPy

`fit` prints the rates for `_engines/hopper/cost.py`. A file of times holds what the model knew of each
configuration, so measure again after changing `cost.Load`.
"""

import argparse
import json
import math
import random
import statistics
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import anygemm
from anygemm._cli.case import Case
from anygemm._cli.operands import call_keywords, operand_sets
from anygemm._engines import hopper
from anygemm._engines.hopper import cost
from anygemm._engines.hopper.grid import grid_of

MOST_CONFIGURATIONS = 24
ROTATED_BYTES = 120e6  # more than L2 holds
KINDS = [
    *[("bfloat16", "none")] * 8,
    *(("bfloat16", fusion) for fusion in ("bias+gelu", "bias+c+tanh", "gelu-gradient")),
    *((dtype, "scaled") for dtype in ("int8", "float8_e4m3fn")),
]


def drawn_cases(count, generator):
    while count:
        unit = generator.choice((16, 256))
        m, n, k = (int(2 ** generator.uniform(low, 14)) for low in (3, 6, 6))
        n, k = (max(64, size // unit * unit) for size in (n, k))
        if m * n * k < 2e11 and 3e5 < m * k + n * k + m * n < 1e8:
            dtype, fusion = generator.choice(KINDS)
            layout = generator.choice(("nt", "nt", "nn", "tn")) if fusion == "none" else "nt"
            yield Case(m // 8 * 8, n, k, dtype, layout, fusion=fusion)
            count -= 1


def measure_case(case, generator):
    """For each likely configuration: its time in microseconds, its tile, and the model's view of it."""
    import torch

    sets = operand_sets(case, "cuda", min(16, 1 + math.ceil(ROTATED_BYTES / case.input_bytes)))
    a, b, *extras = sets[0]
    keywords = call_keywords(case, extras)
    offered = anygemm.plan(a, b, engine="hopper", **keywords)._kernel.selection.candidates
    likely = [entry for entry in offered if entry.seconds < 1.4 * offered[0].seconds]
    others = likely[MOST_CONFIGURATIONS // 2 :]
    chosen = likely[: MOST_CONFIGURATIONS // 2] + generator.sample(
        others, min(len(others), MOST_CONFIGURATIONS // 2)
    )
    with ThreadPoolExecutor(8) as pool:
        plans = list(pool.map(lambda entry: anygemm.plan(a, b, algorithm=entry.name, **keywords), chosen))

    def run(planned):
        for a, b, *extras in sets:
            given = call_keywords(case, extras)
            planned(a, b, **{name: given[name] for name in ("c", "bias", "args") if name in given})

    graphs = [torch.cuda.CUDAGraph() for _ in plans]
    for graph, planned in zip(graphs, plans, strict=True):
        run(planned)
        graph.capture_begin()
        run(planned)
        graph.capture_end()
    times = [[] for _ in graphs]
    for _ in range(4):
        for index in generator.sample(range(len(graphs)), len(graphs)):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graphs[index].replay(), start.record(), graphs[index].replay(), end.record(), end.synchronize()
            times[index].append(1e3 * start.elapsed_time(end) / len(sets))
    for entry, samples in zip(chosen, times, strict=True):
        form, config = entry.config
        tile = config.kernel.tile
        yield {
            "time": statistics.median(samples),
            "preparation": 1e6 * cost.preparation_seconds(form),
            "tile": (tile.m, tile.n, tile.ping_pong),
            "load": cost.Estimator(form).load(config, grid_of(form, config)),
        }


def measure(path, count, seed):
    import torch

    hopper._varied, hopper._HOPELESS = list, 1.4  # every configuration, not the short list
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
    tiles = list(cost.TILE_SLOWDOWNS)
    tile_of = np.array([tiles.index(tuple(row["tile"])) for row in rows])
    start, count = np.log([*cost.RATES, *cost.TILE_SLOWDOWNS.values()]), len(cost.RATES)

    def above_least(values):
        least = np.full(len(cases), np.inf)
        np.minimum.at(least, owner, values)
        return values - least[owner]

    def mean_by_case(values, weights):
        return np.bincount(owner, values * weights) / np.bincount(owner, weights)

    def estimates(logs):
        load = cost.Load(*loads.T)._replace(tile_slowdown=np.exp(logs[count:])[tile_of])
        return np.log(cost.microseconds(load, cost.Rates(*np.exp(logs[:count]))) + preparation)

    regret = above_least(np.log(times))
    weights = np.exp(-2.5 * regret)  # slow configurations need only be known to be slow

    def residuals(logs):
        errors = estimates(logs) - np.log(times)
        errors -= 0.5 * mean_by_case(errors, weights)[owner]  # an error common to a case misleads less
        return np.concatenate(
            [errors * np.sqrt(weights / np.bincount(owner, weights)[owner]), 0.02 * (logs - start)]
        )

    def loss_by_choice(logs, softness):
        return mean_by_case(regret, np.exp(-above_least(estimates(logs)) / softness)).mean()

    logs = least_squares(residuals, start, loss="soft_l1", f_scale=0.02, max_nfev=40).x
    logs = minimize(
        lambda logs: loss_by_choice(logs, 0.012) + 1.2 * (residuals(logs) ** 2).sum() / len(cases),
        logs,
        method="L-BFGS-B",
        bounds=[(value - 2.5, value + 2.5) for value in logs],
        options={"maxiter": 150},
    ).x
    for name, value in zip([*cost.Rates._fields, *tiles], np.exp(logs), strict=True):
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
