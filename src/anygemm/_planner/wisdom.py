"""The stored winners of tuning.

The file is plain data. A winner is only ever compared with the names that the engines offer, so nothing in
the file can reach generated code, and a name that is no longer offered is passed over.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from .._core.problem import Device, Problem, product_of
from .._core.sizes import bucket
from .._core.version import VERSION
from .._core.view import View
from .._runtime import cache as disk
from .._runtime import files
from .._runtime.cache import warn as warn

FORMAT = 1
MAX_FILE_BYTES = 32 << 20


class Winner(NamedTuple):
    algorithm: str
    shape: tuple[int, ...]  # (*batch, m, n) when it was timed
    seconds: float


Machines = dict[str, dict[str, Winner]]  # by machine, then by the problem's key

_loaded: dict[Path, Machines] = {}
_raced: list[tuple[tuple[Path, str, str], Winner]] = []  # by this process, in order: file, machine and key


class _LaterFormatError(ValueError):
    """A file that another release needs, and so must not be overwritten."""


def path() -> Path:
    return disk.directory() / "tuning.json"


def lookup(problem: Problem, engine: str | None, races: int | None = None) -> Winner | None:
    """`races` leaves out what this process has found since `race_count()` gave that number."""
    machines, raced = loaded(), _raced[:races]
    kind = f"{problem.device.kind}: "
    alike = [name for name in machines if name.startswith(kind)]
    if not alike and not raced:
        return None
    here, name = machine(problem.device), key(problem, engine)
    if winner := dict(raced).get((path(), here, name)):
        return winner
    if alike and here not in machines:
        warn(f"{path()} is ignored: it was made for {alike[0][:200]!r}, and this is {here!r}")
    return machines.get(here, {}).get(name)


def race_count() -> int:
    return len(_raced)


def store(problem: Problem, engine: str | None, winner: Winner) -> None:
    """Keep the winner for this process, and add it to the file beside what others have stored."""
    here, name, target = machine(problem.device), key(problem, engine), path()
    loaded()  # before the file changes
    _raced.append(((target, here, name), winner))
    try:
        files.make_folder(target.parent)
        with _locked(target.with_suffix(".lock")):
            try:
                machines = _read(target)
            except _LaterFormatError:
                raise
            except ValueError:
                machines = {}
            machines.setdefault(here, {})[name] = winner
            content = serialised(machines)
            if len(content) > MAX_FILE_BYTES:
                raise OSError(f"it would be larger than {MAX_FILE_BYTES >> 20} MiB")
            files.write_atomically(target, content)
    except (OSError, _LaterFormatError) as error:
        warn(f"tuning results last only as long as this process, since {target} cannot be written: {error}")


def loaded() -> Machines:
    """The file as this process first saw it."""
    source = path()
    if source not in _loaded:
        try:
            machines = _read(source)
        except (OSError, ValueError) as error:
            machines = {}
            warn(f"{source} is ignored: {error}")
        _loaded.setdefault(source, machines)
    return _loaded[source]


@cache
def machine(device: Device) -> str:
    """What must be equal for a winner to carry over. The thread count is not: bits must not depend on it."""
    if device.kind == "cpu":
        from .._engines.cpu import isa
        from .._runtime import llvm

        hardware = f"{llvm.host_name()}, {isa.host().name} kernels"
    elif device.kind == "hip":
        hardware = f"{device.name}, {device.architecture}, {device.multiprocessors} compute units"
    else:
        from .._runtime.cuda import libraries

        library = libraries.versions()["cuBLASLt"]
        hardware = f"{device.name}, {device.multiprocessors} multiprocessors, cuBLASLt {library}"
    return f"{device.kind}: {hardware}; anygemm {VERSION}"


def key(problem: Problem, engine: str | None) -> str:
    """Names the simplified problems that share a winner."""
    product = product_of(problem)

    def layout(view: View) -> str:
        order = "n" if view.is_contiguous_along(-1) else "t" if view.is_contiguous_along(-2) else "s"
        if problem.device.kind == "cpu":  # its kernels take any alignment
            return f"{view.dtype}:{order}"
        pitches = (stride for stride in view.strides if stride != view.dtype.size)
        return f"{view.dtype}:{order}{math.gcd(16, view.alignment, *pitches)}"

    words = [
        f"batch={bucket(math.prod(problem.batch))} m={bucket(problem.m)} n={problem.n} k={product.k}",
        f"a={layout(product.a)}",
        f"b={product.b[0].dtype}:packed" if problem.encoding else f"b={layout(product.b[0])}",
        f"out={','.join(layout(output.view) for output in problem.outputs)}",
    ]
    if problem.groups:
        words.append(f"groups={problem.groups.axis}")
    if problem.is_symmetric:
        words.append("symmetric")
    if product.summed:
        words.append(f"summed={bucket(math.prod(product.summed))}")
    if problem.reduces or not problem.graph.is_identity:
        # Strides along M are left out: where M is 1 they are 0 whether or not the array has rows.
        operands = [(layout(view), view.strides[-1] == 0) for view in problem.operands]
        reducers = [reducer and reducer.name for _, reducer in problem.outputs]
        described = repr((problem.graph, operands, reducers))
        words.append(f"epilogue={hashlib.sha256(described.encode()).hexdigest()[:12]}")
    if problem.precision != "ieee":
        words.append(f"precision={problem.precision}")
    if engine:
        words.append(f"engine={engine}")
    return " ".join(words)


def _read(source: Path) -> Machines:
    try:
        return parse(files.read(source, MAX_FILE_BYTES))
    except (FileNotFoundError, NotADirectoryError):
        return {}


def parse(content: bytes) -> Machines:
    """Raises ValueError, and nothing else, for anything but a sound file."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    found = _mapping(document, "the file").get("format")
    if type(found) is not int or found != FORMAT:
        kind = _LaterFormatError if type(found) is int and found > FORMAT else ValueError
        raise kind(f"its format is {str(found)[:40]}, and this release reads format {FORMAT}")
    return {
        name: {problem: _winner(problem, entry) for problem, entry in _mapping(winners, "a machine").items()}
        for name, winners in _mapping(document.get("machines"), '"machines"').items()
    }


def _mapping(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not a JSON object")
    return value


def _winner(problem: str, entry: Any) -> Winner:
    match entry:
        case {"algorithm": str(algorithm), "shape": list(shape), "seconds": float(seconds) | int(seconds)}:
            if all(type(size) is int for size in shape):
                return Winner(algorithm, tuple(shape), seconds)
    raise ValueError(f"the entry {problem[:200]!r} lacks a sound algorithm, shape or seconds")


def serialised(machines: Machines) -> bytes:
    plain = {
        name: {problem: winner._asdict() for problem, winner in winners.items()}
        for name, winners in machines.items()
    }
    return json.dumps({"format": FORMAT, "machines": plain}, indent=1, sort_keys=True).encode() + b"\n"


@contextlib.contextmanager
def _locked(lock: Path) -> Iterator[None]:
    """Keeps two writers from losing each other's winners. Readers need no lock: writes are atomic."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with open(os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb", buffering=0) as file:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
