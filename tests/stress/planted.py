"""Show that the stress run can fail: plant each fault in a copy of the library, and see it caught."""

import argparse
import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from conformance.epilogues import epilogue_of
from conformance.formulas import HALVES

import anygemm

from . import problems

PACKAGE = Path(anygemm.__file__).parent
_WRONG = r"\d+ of \d+ wrong"
_STRAY = "written outside|was written to"
_CRASH = "died of SIGSEGV"


def _is_plain(recipe):
    return recipe.a == recipe.b and recipe.a in HALVES and not (recipe.epilogue or recipe.groups)


def _sums(axis):
    """Whether a recipe has a sum over that axis which a lane of padding would change."""

    def suits(recipe):
        is_summed = recipe.epilogue in ("row statistics", "column statistics", "totals") or (
            recipe.epilogue and "bias" in recipe.terms and re.search(rf"sum\(\w+, {axis}\)", recipe.epilogue)
        )
        is_simple = is_summed and not (recipe.groups or epilogue_of(recipe.epilogue).splits)
        return is_simple and recipe.a == recipe.b and recipe.a in HALVES

    return suits


class Fault(NamedTuple):
    algorithms: str  # how their names start
    path: str
    sound: str
    broken: str
    symptom: str = _WRONG
    suits: Callable = _is_plain  # picks the seeds whose recipes reach the code
    arguments: tuple = ()  # of the stress run
    further: tuple = ()  # edits, each a path, a sound text and a broken one

    @property
    def edits(self):
        return [(self.path, self.sound, self.broken), *self.further]

    @property
    def on_gpu(self):
        return not self.algorithms.startswith("cpu")


FAULTS = {
    "cpu-load-mask": Fault(
        "cpu",
        "_engines/cpu/codegen/runs.py",
        'if count is None and self.spacing == "contiguous":\n            return',
        'if self.spacing == "contiguous":\n            return',
        f"{_WRONG}|{_CRASH}",
    ),
    "cpu-store-mask": Fault(
        "cpu",
        "_engines/cpu/codegen/runs.py",
        'if count is None and self.spacing == "contiguous":\n            first',
        'if self.spacing == "contiguous":\n            first',
        f"{_STRAY}|{_CRASH}",
    ),
    "cpu-sums-not-zeroed": Fault(
        "cpu:blocked",
        "_engines/cpu/blocked/nest.py",
        "this.is_first.where(self.null, sums)",
        "sums",
    ),
    "cpu-padding-reduced": Fault(
        "cpu",
        "_engines/cpu/elementwise/reductions.py",
        "< count.to(I32)",
        "<= count.to(I32)",
        suits=_sums(-1),
    ),
    "cpu-padding-fused": Fault(
        "cpu",
        "_engines/cpu/elementwise/reducing_epilogue.py",
        "< rest.to(I32)",
        "<= rest.to(I32)",
        suits=_sums(-1),
    ),
    "overlap-not-staged": Fault("cpu", "_api/call.py", "if self._overlaps_an_input(pointers):", "if False:"),
    "workspace-too-small": Fault(
        "cpu",
        "_planner/schedule.py",
        "prod(shape[:-1]) * row_bytes",
        "(prod(shape[:-1]) - 1) * row_bytes",
        _CRASH,
        _sums(-1),
    ),
    "offsets-not-clamped": Fault(
        "cpu",
        "_planner/rewrites/host_groups.py",
        "begin if end < begin else end",
        "0 if end < 0 else end",
        suits=lambda recipe: recipe.groups,
    ),
    "hang": Fault(
        "cpu",
        "_planner/rewrites/simplify.py",
        "if problem.groups:",
        "if __import__('time').sleep(1e6):",
        "hung",
        arguments=("--patience", "3"),
    ),
    "hopper-store-mask": Fault(
        "hopper",
        "_engines/hopper/kernel/ports.cuh",
        "column < c.p.n - first_column",
        "column <= c.p.n - first_column",
        f"{_STRAY}|{_WRONG}",
    ),
    "hopper-sums-not-zeroed": Fault(
        "hopper",
        "_engines/hopper/kernel/loop_direct.cuh",
        "step > 0 || slice > 0",
        "true",
        suits=lambda recipe: _is_plain(recipe) and "many" in recipe.shapes,
        arguments=("--scale", "100", "--algorithms", "1"),  # only a block with several tiles shows it
        # Zeroed only before a block's first tile. The compiler is free to zero what is never written.
        further=(
            ("_engines/hopper/kernel/gemm.cuh", "Sums sums = {};", ""),
            ("_engines/hopper/kernel/gemm.cuh", "int turn = 0;", "int turn = 0; Sums sums = {};"),
        ),
    ),
    "hopper-padding-reduced": Fault(
        "hopper",
        "_engines/hopper/kernel/reductions.cuh",
        "distance(i / 2) >= left",
        "distance(i / 2) > left",
        suits=_sums(-1),
    ),
    "cuda-load-mask": Fault("cuda:tiled", "_engines/cuda/tiled.cuh", "term() < terms", "term() <= terms"),
    "cuda-store-mask": Fault(
        "cuda:tiled",
        "_engines/cuda/tiled.cuh",
        "column < width &&",
        "column <= width &&",
        f"{_STRAY}|{_WRONG}",
    ),
    "cuda-padding-reduced": Fault(
        "cuda",
        "_engines/cuda/reduce.cuh",
        "if (i < chunk.end) total",
        "total",
        suits=_sums(-1),
    ),
    "gpu-overlap-not-staged": Fault(
        "cuda", "_api/call.py", "if self._overlaps_an_input(pointers):", "if False:"
    ),
}


def stress_with(name, *arguments):
    """What a stress run prints, with this fault planted."""
    fault = FAULTS[name]
    seeds = (str(seed) for seed in itertools.count() if fault.suits(problems.recipe(seed, fault.on_gpu)))
    command = [sys.executable, "-m", "stress", "--seeds", ",".join(itertools.islice(seeds, 8))]
    command += ["--only", fault.algorithms, "--processes", "1", "--compile-share", "1", "--stop-at-a-fault"]
    command += ["--gpu"] * fault.on_gpu + list(fault.arguments)
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(PACKAGE, Path(folder, "anygemm"))
        for path, sound, broken in fault.edits:
            (copy / path).write_text((copy / path).read_text().replace(sound, broken))
        paths = os.pathsep.join([folder, str(Path(__file__).parents[1])])
        environment = os.environ | {"PYTHONPATH": paths, "ANYGEMM_CACHE_DIR": f"{folder}/cache"}
        return subprocess.run([*command, *arguments], env=environment, capture_output=True, text=True).stdout


def sighting(name, *arguments):
    """The problem that shows the fault's symptom, and how; or None."""
    printed = stress_with(name, *arguments)
    found = re.search(rf"--replay (\S+)\n(.*(?:{FAULTS[name].symptom}))", printed)
    if not found:
        print(printed[:2000], file=sys.stderr)
    return found and f"problem {found[1]}: {found[2]}"


def main():
    parser = argparse.ArgumentParser("stress.planted", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(FAULTS)}; by default all of a device")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", default="600", help="to search for each fault")
    options = parser.parse_args()
    names = options.names or [name for name, fault in FAULTS.items() if fault.on_gpu == options.gpu]

    def is_caught(name):
        seen = sighting(name, "--seconds", options.seconds)
        print(f"{name}: {f'caught by {seen}' if seen else 'NOT CAUGHT'}", flush=True)
        return bool(seen)

    with ThreadPoolExecutor(options.processes) as pool:
        return int(not all(list(pool.map(is_caught, names))))


if __name__ == "__main__":
    sys.exit(main())
