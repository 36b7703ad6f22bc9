"""The most memory that one call holds at once, with its results and without its operands."""

from __future__ import annotations

import ctypes
import re
from pathlib import Path

from ..operands import gpu_torch
from .timing import Entry


def peak_bytes(entry: Entry, device: str) -> int | None:
    """The peak memory of one call, or None where the system cannot tell."""
    if device != "cuda":
        return _resident_peak(entry)
    cuda = gpu_torch().cuda  # our workspace comes from PyTorch's allocator too
    cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated()
    entry.function(*entry.arguments[0])
    return int(cuda.max_memory_allocated() - before)


def _resident_peak(entry: Entry) -> int | None:
    """Measures a call by Linux's record of this process's most resident memory."""
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse freed pages unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the record
        before = _most_resident()
    except (OSError, AttributeError, TypeError, IndexError):
        return None
    entry.function(*entry.arguments[0])
    return max(_most_resident() - before, 0)


def _most_resident() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10
