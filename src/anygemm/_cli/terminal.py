"""How the commands print."""

from __future__ import annotations

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


def console() -> Console:
    """Prints text as it is given: no markup, no guessed colours, no wrapping."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def progress_bar(output: Console) -> Progress:
    """Shown on a terminal alone. It redraws seldom, to leave the processor to what is being timed."""
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    return Progress(
        *columns, console=output, transient=True, refresh_per_second=1, disable=not output.is_terminal
    )


def duration(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{significant(seconds * scale)} {unit}"


def size(byte_count: int) -> str:
    scale, unit = (1 << 20, "MiB") if byte_count < 1 << 30 else (1 << 30, "GiB")
    return f"{significant(byte_count / scale)} {unit}"


def significant(value: float) -> str:
    """Three digits, or the whole number where that has more."""
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
