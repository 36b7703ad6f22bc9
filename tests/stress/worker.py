"""Runs the problems of one seed after another, in a process that may not survive them."""

import contextlib
import faulthandler
import importlib.util
import re
import time
from collections import Counter
from random import Random
from unittest import mock

import pytest
from conformance.backends import CUDA
from conformance.frameworks import CUPY
from conformance.harness import Call, operand_values
from conformance.oracle import expectations
from conformance.triangles import triangles
from cpu import emulation

import anygemm
from anygemm._api import dispatch
from anygemm._api.request import translate
from anygemm._engines.cpu import isa
from anygemm._planner.schedule import Schedule
from anygemm._runtime import cache

from . import invariance, problems
from .memory import GUARD_AFTER, GUARD_BEFORE, ODD, Workspaces, guard_packed_matrices

_REFERENCE = "reference:numpy"
_FEW_MULTIPROCESSORS = 6
_MOST_FAULTS = 2  # of one seed: the rest are likely to be the same


class PassedOver(BaseException):
    """An algorithm needs a kernel that there is no time to compile. No handler of errors catches this."""


class CompileBudget:
    """Keeps compiling, which would otherwise be nearly all of a run, to a share of the time."""

    def __init__(self, monkeypatch, share):
        self.share, self.began, self.spent, self.is_open = share, time.monotonic(), 0.0, True
        binary = cache.binary
        monkeypatch.setattr(
            cache, "binary", lambda kind, key, make: binary(kind, key, lambda: self._compile(make))
        )

    def review(self, is_needed=False):
        self.is_open = is_needed or self.spent <= self.share * (time.monotonic() - self.began)

    def _compile(self, make):
        if not self.is_open:
            raise PassedOver
        began = time.monotonic()
        try:
            return make()
        finally:
            self.spent += time.monotonic() - began


@contextlib.contextmanager
def _on_part_of_the_gpu():
    """Plans for a few multiprocessors, so that problems that are quick to check fill several waves."""

    def translate_for_fewer(request):
        whole = translate(request)
        device = whole.problem.device._replace(multiprocessors=_FEW_MULTIPROCESSORS)
        return whole._replace(problem=whole.problem._replace(device=device))

    with mock.patch.object(dispatch, "translate", translate_for_fewer):
        yield


class Worker:
    def __init__(self, options, announce):
        """`announce(index)` is called before each problem."""
        self.options, self.announce = options, announce
        monkeypatch = pytest.MonkeyPatch()
        self.workspaces = Workspaces(monkeypatch)
        guard_packed_matrices(monkeypatch)
        self.budget = CompileBudget(monkeypatch, options.compile_share)
        if options.level:
            (row,) = (row for row in isa.TABLE if row.name == options.level)
            row = row if row in isa.runnable() else emulation.emulated(monkeypatch, row)
            monkeypatch.setattr(isa, "host", lambda: row)

    def run_seed(self, seed):
        """Its counts, and a message for each fault."""
        options, counts, found = self.options, Counter(), []
        recipe = problems.recipe(seed, options.gpu)
        anygemm.set_num_threads(Random(seed).choice([1, 1, 1, 2, 3]))
        compiled = cache.compiled.total()
        for index in range(options.problems) if options.index is None else [options.index]:
            if time.time() > options.deadline:
                break
            self.announce(index)
            scenario = problems.problem(recipe, seed, index, options.scale)
            random = Random(f"run {seed} {index}")
            backend = self._backend(scenario, random)
            try:
                with (
                    _on_part_of_the_gpu() if options.gpu and index % 2 else contextlib.nullcontext(),
                    triangles(cut=index % 3 == 0)
                    if scenario.symmetric and index % 4
                    else contextlib.nullcontext(),
                ):
                    report = self._check(scenario, backend, _named_engine(seed, options), random, counts)
            except Exception as error:
                report = [f"{type(error).__name__}: {error}"[:1500]]
            if report:
                found.append((index, "\n".join([*report, f"on {backend!r}: {scenario!r}"])))
            if len(found) == _MOST_FAULTS or (report and not backend.is_usable()):
                break
        counts["kernels compiled"] = cache.compiled.total() - compiled
        return counts, found

    def _backend(self, scenario, random):
        if not self.options.gpu:
            return random.choice([GUARD_AFTER, GUARD_BEFORE] * 4 + [ODD])
        # Only CuPy has negative strides, and only PyTorch float8. The repr shows those of every array.
        text = repr(scenario)
        needs_cupy = re.search(r"steps=[^)]*-", text)
        return CUPY if needs_cupy and "float8" not in text and importlib.util.find_spec("cupy") else CUDA

    def _check(self, scenario, backend, engine, random, counts):
        values = operand_values(scenario)
        expected = expectations(scenario, values, backend.is_gpu)
        call = Call(scenario, values, expected, backend)
        # A CPU kernel costs less than the problems that would be drawn in vain for want of it.
        self.budget.review(is_needed=not (backend.is_gpu and counts["problems"]))
        report, ran = [], []
        for name, choice in _choices(call, engine, random).items():
            if not name.startswith(self.options.only):
                continue
            if choice and not (self.budget.is_open or counts[f"runs of {name}"]):
                continue  # spares planning it
            try:
                fault = call.fault(**choice) or self.workspaces.fault()
                if scenario.invariant and name != _REFERENCE and not fault:
                    fault = invariance.fault(scenario, values, call, choice, engine, random)
            except PassedOver:
                continue
            ran.append(name)
            report += [f"{name}: {fault}"] if fault else []
            if len(ran) == self.options.algorithms or (fault and not backend.is_usable()):
                break
            self.budget.review()
        if not report and not all(placed.is_unchanged() for placed in call.inputs):
            report.append(f"an input was written to by one of {ran}")
        if set(ran) - {_REFERENCE}:
            counts["problems"] += 1
            counts["elements"] += sum(output.undecided.size for output in expected)
            counts["undecided elements"] += sum(int(output.undecided.sum()) for output in expected)
            counts.update(f"runs of {name}" for name in ran)
        return report


def _choices(call, engine, random):
    """How to ask for each algorithm, by name: the default first, and the others shuffled."""
    try:
        with mock.patch.object(Schedule, "load", lambda kernel: ()):  # lists them without most compiling
            default = call.plan(engine=engine)
    except PassedOver:  # a plan for a range of M compiles even so
        return {}
    except anygemm.UnsupportedError:
        if engine is None:
            raise
        return {}
    others = [name for name in default.algorithms if name != default.algorithm]
    if not call.backend.is_gpu and random.random() < 0.1:
        others.append(_REFERENCE)
    choices = {default.algorithm: {"engine": engine} if engine else {}}
    return choices | {name: {"algorithm": name} for name in random.sample(others, len(others))}


def _named_engine(seed, options):
    """On Hopper, Triton runs only when it is named."""
    is_due = options.only.startswith("triton") if options.only else seed % 16 == 15
    return "triton" if options.gpu and is_due else None


def serve(options, connection, progress):
    """Answers each seed that arrives. `progress` is shared memory: the problem's index, and a pulse."""

    def announce(index):
        progress[:] = index, progress[1] + 1

    faulthandler.enable()
    worker = Worker(options, announce)
    while (seed := connection.recv()) is not None:
        counts, found = worker.run_seed(seed)
        is_sound = not (found and options.gpu) or CUDA.is_usable()
        connection.send((dict(counts), found, is_sound))
