"""The rates that this engine's estimates rest on."""

from __future__ import annotations

from ..._core import dtypes
from ..._core.dtypes import DType
from ..._core.problem import Device

LAUNCH_SECONDS = 1.3e-6  # a kernel that loads once and stores once
ROUND_TRIP_SECONDS = 1e-6  # a load from a busy memory
RESIDENT_THREADS = 1024  # on one multiprocessor, at 64 registers each
_CLOCK_HERTZ = 1.7e9
_ATTAINABLE_BANDWIDTH = 0.9


def memory_seconds(device: Device, traffic: float) -> float:
    return traffic / (_ATTAINABLE_BANDWIDTH * device.bandwidth)


def multiply_add_rate(device: Device, accumulator: DType) -> float:
    """Multiply-adds a second on one multiprocessor, without tensor cores."""
    lanes = 64 if device.capability <= (8, 0) else 128
    if accumulator.real is dtypes.FLOAT64:
        lanes = lanes // 2 if device.capability in ((8, 0), (9, 0), (10, 0)) else 2
    elif accumulator.real is not dtypes.FLOAT32:
        lanes = 24 if accumulator.size == 8 else 64
    return _CLOCK_HERTZ * lanes / (4 if accumulator.kind == "complex" else 1)


def overlapped(*times: float) -> float:
    """The time of work that goes on side by side: somewhat more than the longest part's."""
    total: float = sum(time**3 for time in times) ** (1 / 3)
    return total
