"""Writes the manual's tables and picture from the results in docs/results.

    python tools/publish_results.py                      # from the results that are kept
    python tools/publish_results.py h100 first.json ...  # after adding these runs to that machine's file

A table stands between `<!-- table: NAME -->` and `<!-- end -->`. Its columns of prose are written in
the page itself, and stay with their rows.
"""

import argparse
import json
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "src"))

from anygemm._cli import terminal  # noqa: E402
from anygemm._cli.bench.groups import GROUPS  # noqa: E402
from anygemm._cli.bench.models import MODELS  # noqa: E402

RESULTS = ROOT / "docs/results"
PAGES = (ROOT / "README.md", ROOT / "docs/performance.md")
MACHINES = {"h100": "H100", "xeon": "Xeon", "zen3": "Zen 3"}
CPUS = ("xeon", "zen3")
PROSE = {"Work": "", "Against": "", "Cause": "Not known."}  # with what a new row starts with
LOSS = 0.95  # a case below this is listed as a loss, even if its group meets its target
BLANK = {"facecolor": "white", "edgecolor": "none", "pad": 1}  # behind a label that crosses a line
TABLE = re.compile(r"(<!-- table: ([\w-]+) -->\n)(.*?)(<!-- end -->)", re.DOTALL)

# Each job's group or model on the GPU, and on a CPU.
HEADLINES = {
    "Large products": ("dense", "dense"),
    "Real models' shapes": ("shapes-bfloat16", "shapes-float32"),
    "Random shapes and types": ("sweep", "sweep"),
    "4-bit weights": ("int4", "int4"),
    "Nearest neighbours": ("nearest", "nearest"),
    "A language model's loss": ("loss", "loss"),
    "`einsum`": ("contract", "contract"),
    "`X.T @ X`": ("gram", "gram"),
    "A mixture of experts, training": ("qwen3-moe", None),
    "GPT-2, training": ("gpt2-loss", None),
    "Llama, training": ("llama-liger", None),
    "BERT, inference": ("bert-64", "bert"),
    "Llama in 4 bits, generating": (None, "int4-decode"),
}


class Machine:
    def __init__(self, name):
        self.title, self.record = MACHINES[name], json.loads((RESULTS / f"{name}.json").read_text())
        ((self.device, self.run),) = self.record["devices"].items()
        by_label = {entry["label"]: entry for entry in self.run.get("models", ()) if "ratio" in entry}
        self.models = {
            name: by_label[x.label] for name, x in MODELS[self.device].items() if x.label in by_label
        }
        order = [*GROUPS[self.device], *self.run["groups"]]
        found = sorted(self.run["groups"].items(), key=lambda item: order.index(item[0]))
        self.groups = {name: group for name, group in found if "mean" in group}

    def ratio(self, name):
        return self.groups.get(name, {}).get("mean") or self.models.get(name, {}).get("ratio")


def add_runs(name, paths):
    """A later run's group, model or start-up figures replace an earlier one's."""
    target, device = RESULTS / f"{name}.json", "cpu" if name in CPUS else "cuda"
    records = [json.loads(path.read_text()) for path in [target] * target.exists() + paths]
    runs = [record["devices"][device] for record in records]
    models = {entry["label"]: entry for run in runs for entry in run.get("models", ())}
    joined = runs[-1] | {
        "groups": {name: group for run in runs for name, group in run["groups"].items()},
        "models": [models[x.label] for x in MODELS[device].values() if x.label in models],
        "startup": next((run["startup"] for run in reversed(runs) if run["startup"]), []),
    }
    target.write_text(json.dumps(records[-1] | {"devices": {device: joined}}, separators=(",", ":")) + "\n")


def figure(ratio):
    return "" if ratio is None else terminal.significant(ratio)


def duration(seconds):
    return terminal.duration(seconds).replace("us", "µs")


def spread(group):
    if group is None:
        return ""
    return figure(group["mean"]) + f" ({figure(group['lowest'])})" * (len(group["cases"]) > 1)


def cost(seconds, peak_bytes):
    return duration(seconds) + (f", {terminal.size(peak_bytes)}" if peak_bytes else "")


def costs(entry):
    """Ours, and the fastest peer's."""
    peer, peaks = entry["peer"], entry.get("peer_peak_bytes") or {}
    theirs = cost(entry["peer_seconds"][peer], peaks.get(peer))
    return {"anygemm": cost(entry["seconds"], entry.get("peak_bytes")), "Fastest peer": f"{peer}: {theirs}"}


def group_rows(machines):
    for name in dict.fromkeys(name for machine in machines for name in machine.groups):
        ratios = {machine.title: spread(machine.groups.get(name)) for machine in machines}
        yield {"Group": f"`{name}`", "Work": None, **ratios}


def model_rows(machines):
    for machine in machines:
        for name, entry in machine.models.items():
            row = {"Model": f"`{name}`, {machine.title}", "Work": None, **costs(entry)}
            yield row | {"Ratio": figure(entry["ratio"])}


def memory_rows(machines):
    for machine in machines:
        for name in ("nearest", "loss", "loss-long"):
            for case in machine.groups.get(name, {}).get("cases", ()):
                kind = "loss" if case["method"] == "loss" else f"best {case['neighbours']}"
                label = "\N{MULTIPLICATION SIGN}".join(str(case[size]) for size in "mnk")
                yield {"Case": f"{label}, {kind}, {machine.title}", **costs(case)}


def startup_rows(machines):
    rows = {}
    for machine in machines:
        for reading in machine.run["startup"]:
            what = reading["what"].removesuffix(" for each thread")
            row = rows.setdefault(what, {"What": what} | {each.title: "" for each in machines})
            row[machine.title] = f"{reading['value']:.3g} {reading['unit']}"
    return rows.values()


def loss_rows(machines):
    """What is slower than its peer, or misses its target. The CPUs share their rows."""
    rows = {}
    for machine in machines:
        found = [
            (name, spread(x), x["lowest"] < LOSS or x["mean"] < 1, x) for name, x in machine.groups.items()
        ]
        found += [
            (name, figure(x["ratio"]), round(x["ratio"], 2) < 1, x) for name, x in machine.models.items()
        ]
        for name, ratio, is_slower, entry in found:
            if is_slower or not entry["met"]:
                key = f"`{name}`, {'CPU' if machine.device == 'cpu' else 'GPU'}"
                ratio = ratio if entry["met"] else f"**{ratio}**"
                rows.setdefault(key, []).append(
                    ratio if machine.device == "cuda" else f"{machine.title} {ratio}"
                )
    return (
        {"Group or model": key, "Ratio": "; ".join(ratios), "Cause": None} for key, ratios in rows.items()
    )


def headline_ratios(machines):
    for job, (on_a_gpu, on_a_cpu) in HEADLINES.items():
        yield job, {x.title: x.ratio(on_a_cpu if x.device == "cpu" else on_a_gpu) for x in machines}


def headline_rows(machines):
    for job, ratios in headline_ratios(machines):
        yield {"Job": job, "Against": None} | {title: figure(ratio) for title, ratio in ratios.items()}


def rows_of(name, machines):
    gpu, *cpus = machines
    return {
        "headlines": lambda: headline_rows(machines),
        "gpu-groups": lambda: group_rows([gpu]),
        "cpu-groups": lambda: group_rows(cpus),
        "models": lambda: model_rows(machines),
        "memory": lambda: memory_rows(machines),
        "startup": lambda: startup_rows(machines),
        "losses": lambda: loss_rows(machines),
    }[name]()


def table(rows, old_text):
    """A cell of None keeps the text that it has in the old table."""
    old = [[cell.strip() for cell in line.split("|")[1:-1]] for line in old_text.splitlines()]
    kept = {cells[0]: dict(zip(old[0], cells, strict=True)) for cells in old[2:]}
    lines = [" | ".join(rows[0]), " | ".join(["---"] * len(rows[0]))]
    for row in rows:
        before = PROSE | kept.get(next(iter(row.values())), {})
        lines.append(" | ".join(before[column] if cell is None else cell for column, cell in row.items()))
    return "".join(f"| {line} |\n" for line in lines)


def with_tables(text):
    machines = [Machine(name) for name in MACHINES]
    return TABLE.sub(lambda x: x[1] + table(list(rows_of(x[2], machines)), x[3]) + x[4], text)


def draw_headlines(path):
    from matplotlib.figure import Figure

    jobs = dict(headline_ratios([Machine(name) for name in MACHINES]))
    picture = Figure(figsize=(10, 4.6), layout="constrained")
    picture.supxlabel("How many times as fast as the best library that was raced (1 is a tie)")
    for axes, title in zip(picture.subplots(1, len(MACHINES), sharey=True), MACHINES.values(), strict=True):
        ratios = [of_job[title] or 0 for of_job in jobs.values()]
        colours = ["#2a78b5" if round(ratio, 2) >= 1 else "#d9541e" for ratio in ratios]
        bars = axes.barh([job.strip("`") for job in jobs], ratios, color=colours)
        axes.bar_label(bars, [figure(ratio or None) for ratio in ratios], padding=3, bbox=BLANK)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xlim=(0, 1.2 * max(ratios)), ylim=(len(jobs) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    picture.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("machine", nargs="?", choices=MACHINES)
    parser.add_argument("runs", nargs="*", type=Path, help="files from `anygemm bench --json`")
    options = parser.parse_args()
    if options.runs:
        add_runs(options.machine, options.runs)
    for page in PAGES:
        page.write_text(with_tables(page.read_text()))
    draw_headlines(ROOT / "docs/ratios.png")


if __name__ == "__main__":
    main()
