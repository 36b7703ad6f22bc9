"""Keeps a GPU call in order with the streams of operands from other frameworks than that of `a`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from .._arrays import Adapter
from .._core.problem import Device
from .._core.protocols import Launch
from .._runtime import gpus


def in_order_with(
    guests: Iterable[Adapter], device: Device, launches: Sequence[Launch]
) -> tuple[Launch, ...]:
    runtime, ordinal = gpus.runtime(device.kind), device.ordinal
    getters = [guest.stream_getter(device) for guest in guests]

    def others(stream: int) -> set[int]:
        return {getter() for getter in getters} - {stream}

    def wait_for_guests(pointers: Sequence[int], numbers: Sequence[Any], stream: int) -> None:
        for other in others(stream):
            runtime.make_wait(ordinal, stream, runtime.record(ordinal, other))

    def make_guests_wait(pointers: Sequence[int], numbers: Sequence[Any], stream: int) -> None:
        for other in others(stream):
            runtime.make_wait(ordinal, other, runtime.record(ordinal, stream))

    return wait_for_guests, *launches, make_guests_wait
