"""The command line's arguments. Each command is imported only when it runs."""

from __future__ import annotations

import contextlib
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from .. import __version__
from .._core import dtypes
from .._core.errors import UnsupportedError
from .._runtime.threads import MAX_THREADS
from .bench.groups import GROUPS
from .bench.models import MODELS
from .case import type_name
from .fusions import FUSIONS

INTERRUPTED = 130
_SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}  # after one flag, or after repeats of it
_SHAPE = re.compile(r"\d+( ?[xX*,\N{MULTIPLICATION SIGN}] ?\d+){2}")


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(_with_sizes_apart(sys.argv[1:] if arguments is None else arguments))
    try:
        status: int = import_module(options.module, __package__).run(options)
    except KeyboardInterrupt:
        print("anygemm: interrupted", file=sys.stderr)
        return INTERRUPTED
    except (ValueError, TypeError, OSError, MemoryError, UnsupportedError) as error:
        print(f"anygemm: {_in_words(error)}", file=sys.stderr)
        return 2
    return status


def _with_sizes_apart(arguments: Sequence[str]) -> list[str]:
    """`explain` takes a shape as the other commands print it, too."""
    if list(arguments[:1]) != ["explain"]:
        return list(arguments)
    return [
        part
        for word in arguments
        for part in (re.findall(r"\d+", word) if _SHAPE.fullmatch(word) else [word])
    ]


def _in_words(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def parser() -> ArgumentParser:
    # Were abbreviations allowed, any new option could break a script.
    top = ArgumentParser(
        prog="anygemm", description="One fused, fast matrix product, on CPU and GPU.", allow_abbrev=False
    )
    top.add_argument("--version", action="version", version=f"anygemm {__version__}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module, add_options, summary in (
        ("bench", ".bench.command", _bench_options, "race anygemm against the installed libraries"),
        ("tune", ".tune", _tune_options, "find and store the fastest algorithm for each shape of a file"),
        ("explain", ".explain", _explain_options, "print the plan for one shape, given as M N K or MxNxK"),
        ("info", ".info", None, "print the devices, engines, library versions and cache"),
    ):
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
        )
        command.set_defaults(module=module)
        if add_options:
            add_options(command)
    return top


def _bench_options(command: ArgumentParser) -> None:
    add = command.add_argument
    names = "; ".join(f"on {device}: {', '.join(groups)}" for device, groups in GROUPS.items())
    add("--device", choices=list(GROUPS), help="default: the CPU, and the GPU where there is one")
    add(
        "--group",
        **_SEVERAL,
        default=[],
        metavar="NAME",
        help=f"{names}; `all` for all of those; `models` for whole models; "
        "`startup` for start-up and memory (default: a few)",
    )
    models = "; ".join(f"on {device}: {', '.join(MODELS[device])}" for device in GROUPS)
    add(
        "--model", nargs="+", action="extend", default=[], metavar="NAME", help=f"only these models; {models}"
    )
    add("--seed", type=int, metavar="N", help="draws the problems of the sweep (default: 0)")
    add("--shapes", metavar="FILE", help="race the shapes that this file lists")
    _dtype_option(command, "for the shapes that name none", **_SEVERAL)
    add(
        "--max-operations",
        type=_positive_number,
        metavar="N",
        help="leave out the file's shapes whose 2*batch*M*N*K is larger, such as 1e11",
    )
    add(
        "--threads",
        type=_thread_count,
        default=1,
        metavar="N",
        help="CPU threads for every library (default: 1)",
    )
    add("--rounds", type=_positive, metavar="N", help="how many times each contender is timed")
    add(
        "--against-tuned",
        action="store_true",
        help="race our other algorithms too, and say what tuning would gain; stores nothing",
    )
    add(
        "--torch-compile",
        action="store_true",
        help="race torch.compile too in fused GPU cases (a minute each)",
    )
    add("--targets", action="store_true", help="show the project's speed targets, and whether each is met")
    add("--json", metavar="FILE", help="write every figure to this file")
    add(
        "--plot",
        nargs="?",
        const="anygemm-bench.png",
        metavar="FILE",
        help="draw the ratios and a roofline, with matplotlib (default: anygemm-bench.png)",
    )
    add("--from-json", **_SEVERAL, metavar="FILE", help="measure nothing, and plot what these runs saved")


def _tune_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--shapes", metavar="FILE", required=True, help="a table with the columns m, n and k")
    _dtype_option(command, "for the shapes that name none", **_SEVERAL)
    _call_options(command)
    add(
        "--budget",
        type=_positive_number,
        default=300.0,
        metavar="SECONDS",
        help="start no shape later (default: 300)",
    )
    add("--again", action="store_true", help="also race the shapes that have a stored winner")


def _explain_options(command: ArgumentParser) -> None:
    add = command.add_argument
    for size, meaning in (("m", "rows of a"), ("n", "columns of b"), ("k", "terms of each sum")):
        add(size, type=_positive, metavar=size.upper(), help=meaning)
    add("--batch", type=_positive, default=1, metavar="N", help="how many products (default: 1)")
    add(
        "--layout",
        choices=["nn", "nt", "tn", "tt"],
        default="nt",
        help="a letter each for a and b, t where it is stored transposed (default: nt, a linear layer)",
    )
    _dtype_option(command, "of a and b")
    _call_options(command)
    add("--invariant", action="store_true", help="plan with invariant=True")
    add("--engine", metavar="NAME", help="keep to this engine")
    add("--algorithm", metavar="NAME", help="use this algorithm")


def _call_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--device", choices=list(GROUPS), help="default: the GPU where there is one")
    add("--epilogue", choices=list(FUSIONS), default="none", help="default: none")
    add("--precision", choices=["ieee", "split", "tf32"], default="ieee", help="default: ieee")
    add("--pack", action="store_true", help="pass b through anygemm.pack")


def _dtype_option(command: ArgumentParser, meaning: str, **more: Any) -> None:
    text = f"{meaning} (default: float32 on the CPU, bfloat16 on a GPU)"
    command.add_argument(
        "--dtype", type=type_name, choices=list(dtypes.BY_NAME), metavar="TYPE", help=text, **more
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _thread_count(text: str) -> int:
    if (count := _positive(text)) > MAX_THREADS:
        raise ArgumentTypeError(f"{count} is more than the limit of {MAX_THREADS} threads")
    return count


def _positive_number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a positive number")
