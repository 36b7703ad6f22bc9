"""Chooses the groups, and drives the workers and the report."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import math
from argparse import Namespace

from rich.console import Console
from rich.progress import Progress

from ... import _engines
from ..._core.errors import UnsupportedError
from ..._runtime.cuda import driver
from .. import shapes, terminal
from ..case import DEFAULT_DTYPES
from . import measure, models, plot, results, startup, timing
from .groups import GROUPS, SHAPE_FILE_TARGETS, Group
from .outcome import Outcome, Settings
from .precompile import compile_in_parallel
from .report import Report
from .worker import Worker, WorkerError


def run(options: Namespace) -> int:
    _check_options(options)
    output = terminal.console()
    if options.from_json:
        machines, failures = results.read(options.from_json), 0
    else:
        report = _measure(options, output)
        machines, failures = results.of_record(report.record), report.failures
    if options.plot:
        plot.draw(machines, options.plot)
        output.print(f"The picture is in {options.plot}.")
    return 1 if failures else 0


def _check_options(options: Namespace) -> None:
    for option, needed in (("dtype", "shapes"), ("max_operations", "shapes"), ("from_json", "plot")):
        if getattr(options, option) and not getattr(options, needed):
            raise ValueError(f"--{option.replace('_', '-')} has a meaning only with --{needed}")
    if options.seed is not None and not {"sweep", "all"} & set(options.group):
        raise ValueError("--seed has a meaning only with --group sweep")
    for option in ("device", "group", "model", "shapes", "json"):
        if options.from_json and getattr(options, option):
            raise ValueError(f"--from-json draws whole files and measures nothing, so it takes no --{option}")
    if options.plot:
        plot.check_possible(options.plot)


def _measure(options: Namespace, output: Console) -> Report:
    devices = [options.device] if options.device else ["cpu", "cuda"] if driver.device_count() else ["cpu"]
    if not options.device and "cuda" in devices and not _is_installed("torch"):
        output.print("The GPU is left out: its arrays and peers come from PyTorch (pip install torch).")
        devices.remove("cuda")
    if "cpu" in devices:
        _engines.load("cpu")  # says so at once if it cannot run here
    known = {"all", "models", "startup", *(name for device in devices for name in GROUPS[device])}
    if unknown := [name for name in options.group if name not in known]:
        where = " or ".join(devices)
        raise ValueError(
            f"there is no group {unknown[0]!r} on {where}; choose from {', '.join(sorted(known))}"
        )
    known = {name for device in devices for name in models.MODELS[device]}
    if unknown := [name for name in options.model if name not in known]:
        where = " or ".join(devices)
        raise ValueError(
            f"there is no model {unknown[0]!r} on {where}; choose from {', '.join(sorted(known))}"
        )
    chosen = {device: _chosen_groups(options, device) for device in devices}

    report = Report(output, options.targets)
    with contextlib.ExitStack() as stack:
        if options.json:
            # Opened first, so that a bad path costs no run; written last, so that Ctrl-C keeps what is done.
            file = stack.enter_context(open(options.json, "w", encoding="utf-8"))
            stack.callback(json.dump, report.record, file, indent=1)
        progress = stack.enter_context(terminal.progress_bar(output))
        for device, groups in chosen.items():
            settings = Settings(
                device,
                options.threads,
                options.rounds,
                options.torch_compile,
                options.against_tuned,
                options.seed or 0,
            )
            chosen_models, with_startup = _chosen_models(options, device), "startup" in options.group
            if groups or chosen_models or with_startup:
                _run_device(settings, groups, chosen_models, report, progress)
            if with_startup:
                report.start_readings()
                for reading in startup.readings(settings.device, settings.threads):
                    report.add_reading(reading)
    return report


def _chosen_groups(options: Namespace, device: str) -> dict[str, Group]:
    groups = GROUPS[device]
    if "all" in options.group:
        chosen = {name: group for name, group in groups.items() if _is_installed(group.needs)}
    elif options.group or options.shapes or options.model:
        chosen = {name: groups[name] for name in options.group if name in groups}
    else:
        chosen = {name: group for name, group in groups.items() if group.headline}
    for name, group in chosen.items():
        if not _is_installed(group.needs):
            raise UnsupportedError(f"the group {name!r} needs {group.needs}, which is not installed")
        if group.without_vnni and not models.has_vnni():
            chosen[name] = group._replace(target=group.without_vnni[0], floor=group.without_vnni[1])
        if group.draw:
            chosen[name] = group._replace(cases=group.draw(options.seed or 0))
        if not _is_installed("torch"):
            chosen[name] = chosen[name]._replace(
                cases=tuple(x for x in chosen[name].cases if not x.on_tensors)
            )
    if options.shapes:
        chosen |= _groups_of_file(options, device)
    return chosen


def _chosen_models(options: Namespace, device: str) -> list[models.Model]:
    everything = "models" in options.group and not options.model
    return [model for name, model in models.MODELS[device].items() if everything or name in options.model]


def _groups_of_file(options: Namespace, device: str) -> dict[str, Group]:
    """The shapes of a file, as one group for each type."""
    listed = shapes.read(options.shapes, options.dtype or [DEFAULT_DTYPES[device]])
    cases = [case for case in listed if case.operations <= (options.max_operations or math.inf)]
    if not cases:
        least = min(case.operations for case in listed)
        raise ValueError(f"--max-operations leaves no shape: the smallest takes {least} operations")
    return {
        f"shapes-{dtype}": Group(
            *SHAPE_FILE_TARGETS[device],
            tuple(case for case in cases if case.dtype == dtype),
            pace=timing.BRISK,
        )
        for dtype in dict.fromkeys(case.dtype for case in cases)
    }


def _is_installed(package: str | None) -> bool:
    return package is None or importlib.util.find_spec(package) is not None


def _run_device(
    settings: Settings,
    groups: dict[str, Group],
    chosen_models: list[models.Model],
    report: Report,
    progress: Progress,
) -> None:
    cases = [case for group in groups.values() for case in group.cases]
    with Worker(settings.threads) as worker:
        if settings.device == "cuda" and cases and driver.device_count():
            # Planning a fresh case's M in this worker would make it a known one.
            repeated = [case for case in cases if case.method == "repeated"]
            compile_in_parallel(repeated, settings, worker, progress)
        try:
            report.start_device(settings, worker.call(measure.describe_machine, settings.device, timeout=60))
        except WorkerError as error:
            raise UnsupportedError(
                f"cannot run on {settings.device}: {str(error).removeprefix('UnsupportedError: ')}"
            ) from None
        task = progress.add_task("", total=len(cases))
        for name, group in groups.items():
            report.start_group(name, group)
            for case in group.cases:
                progress.update(task, description=f"{name}: {case.label}", refresh=True)
                try:
                    timeout = settings.patience(case)
                    outcome = worker.call(
                        measure.measure, case, group._replace(cases=()), settings, timeout=timeout
                    )
                except WorkerError as error:
                    outcome = Outcome(fault=str(error))
                report.add_case(name, case, outcome)
                progress.advance(task)
            report.finish_group(name)
        progress.remove_task(task)
        if chosen_models:
            _run_models(chosen_models, settings, worker, report)


def _run_models(chosen: list[models.Model], settings: Settings, worker: Worker, report: Report) -> None:
    report.start_models()
    for model in chosen:
        if package := models.missing_package(model):
            report.skip_model(model, package)
            continue
        try:
            report.add_model(model, worker.call(models.measure, model, settings, timeout=900))
        except WorkerError as error:
            report.fail_model(model, str(error))
