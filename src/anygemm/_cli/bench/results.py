"""Reads back the figures that `--json` saves."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from ..._core import dtypes
from ..._runtime import files
from ..case import Case
from ..shapes import MAX_SIZE

FORMAT = 1
MAX_FILE_BYTES = 64 << 20
# Fields of a case that older files lack.
_ADDED = (
    "on_tensors",
    "vectors",
    "with_out",
    "method",
    "format",
    "neighbours",
    "symmetric",
    "subscripts",
    "sizes",
)


class Point(NamedTuple):
    """A case that gave the right result."""

    case: Case
    seconds: float
    ratio: float | None  # None where there was no peer
    share_of_peak: float | None


class Series(NamedTuple):
    """The cases of one group."""

    target: float
    host_time: bool
    points: list[Point]


Machines = dict[str, dict[str, Series]]  # by the machine's description, then by group


def read(paths: list[str]) -> Machines:
    """Runs on one machine are joined. Where two have the same group, the later file's counts."""
    machines: Machines = {}
    for path in paths:
        try:
            found = parse(files.read(Path(path), MAX_FILE_BYTES))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        for machine, groups in found.items():
            machines.setdefault(machine, {}).update(groups)
    return machines


def parse(content: bytes) -> Machines:
    """Raises ValueError, and nothing else, for anything but a sound file."""
    try:
        record = json.loads(content)
        if (found := record["format"]) == FORMAT:
            return of_record(record)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"it is not what `anygemm bench --json` writes ({error!r:.100})") from None
    raise ValueError(f"its format is {found!r:.40}, and this release reads format {FORMAT}")


def of_record(record: dict[str, Any]) -> Machines:
    return {
        str(entry["machine"]): {name: _series(group) for name, group in entry["groups"].items()}
        for entry in record["devices"].values()
    }


def _series(group: dict[str, Any]) -> Series:
    exempt = group.get("exempt_types", ())
    points = [
        _point(entry) for entry in group["cases"] if not entry["fault"] and entry["dtype"] not in exempt
    ]
    return Series(_positive(group["target"]), bool(group["host_time"]), points)


def _point(entry: dict[str, Any]) -> Point:
    case = Case(**{name: entry[name] for name in Case._fields if name in entry or name not in _ADDED})
    case = case._replace(sizes=tuple(case.sizes))  # JSON has only lists
    sizes = case.m, case.n, case.k, case.batch, 1 if case.groups == 0 else case.groups
    if case.dtype not in dtypes.BY_NAME or not all(type(x) is int and 0 < x <= MAX_SIZE for x in sizes):
        raise ValueError("a case has no sound type and sizes")
    ratio, share = (
        None if entry[name] is None else _positive(entry[name]) for name in ("ratio", "share_of_peak")
    )
    return Point(case, _positive(entry["seconds"]), ratio, share)


def _positive(value: Any) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{value} is not a positive number")
    return float(value)
