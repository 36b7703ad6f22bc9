"""How many threads a CPU call may use."""

from __future__ import annotations

import math
import operator
import os

MAX_THREADS = 1024

_count = 0  # not yet decided
_is_chosen = False  # by the user, for anygemm itself
_processors = 0


def get_num_threads() -> int:
    """The most threads that one call on the CPU uses, the caller's included.

    Calls on PyTorch tensors follow `torch.set_num_threads` instead, until anygemm's own count is set.
    """
    global _count, _is_chosen, _processors
    if not _count:
        chosen, _processors = _from_environment("ANYGEMM_NUM_THREADS"), available_processors()
        _is_chosen = bool(chosen)
        _count = min(chosen or _from_environment("OMP_NUM_THREADS") or _processors, MAX_THREADS)
    return _count


def count_beside(team_size: int) -> int:
    """The most threads for arrays whose framework has a team of this size, or 0 if it has none."""
    count = get_num_threads()
    return count if _is_chosen or not team_size else min(team_size, max(count, _processors), MAX_THREADS)


def set_num_threads(n: int) -> None:
    """Set the most threads that later CPU calls use, existing plans included. Results do not change."""
    global _count, _is_chosen
    try:
        count = operator.index(n)
    except TypeError:
        raise TypeError(f"n must be an integer, not {type(n).__name__}") from None
    if not 1 <= count <= MAX_THREADS:
        raise ValueError(f"n must be from 1 to {MAX_THREADS}, not {count}")
    _count, _is_chosen = count, True


def available_processors(root: os.PathLike[str] | str = "") -> int:
    """The affinity mask's size, or the cgroup's quota if that is less."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *(math.ceil(quota) for quota in _quotas(root))])


def _from_environment(name: str) -> int:
    outermost = os.environ.get(name, "").split(",")[0].strip()  # OpenMP lists a count per nesting level
    return int(outermost) if outermost.isdecimal() else 0


def _quotas(root: os.PathLike[str] | str) -> list[float]:
    """In processors, for this process's cgroup and each one above it, in versions 1 and 2."""
    mount, groups = f"{root}/sys/fs/cgroup", {""}
    for line in _read(f"{root}/proc/self/cgroup").splitlines():
        names = line.split(":", 2)[-1].split("/")
        groups.update("/".join(names[: depth + 1]) for depth in range(len(names)))
    quotas = []
    for group in groups:
        old = f"{mount}/cpu{group}"
        for text in (
            _read(f"{mount}{group}/cpu.max"),
            _read(f"{old}/cpu.cfs_quota_us") + " " + _read(f"{old}/cpu.cfs_period_us"),
        ):
            words = text.split()
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                quotas.append(int(words[0]) / int(words[1]))
    return quotas


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""
