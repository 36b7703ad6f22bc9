"""What NVIDIA's and AMD's drivers both offer, for the code that serves either."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from .._core.problem import Device
from .._core.protocols import Launch
from . import forking

if TYPE_CHECKING:
    from .cuda.fields import Field

_MODULES = {"cuda": "cuda.portable", "hip": "hip"}
HOPPER = (9, 0)
_TIMED_CARDS = ("H100", "H200")  # an H20 is a Hopper too, but multiplies several times more slowly


class LaunchGeometry(NamedTuple):
    grid: int | tuple[int, ...]
    block: int | tuple[int, ...]
    shared_bytes: int  # dynamic
    is_dependent: bool  # whether the kernel may start before the previous one ends
    cluster: int = 1  # blocks along x

    @property
    def sizes(self) -> tuple[int, ...]:
        """The three of the grid, and the three of a block."""
        given = [(sizes,) if isinstance(sizes, int) else sizes for sizes in (self.grid, self.block)]
        return tuple(size for sizes in given for size in (*sizes, 1, 1)[:3])


class Runtime(Protocol):
    """A module with these functions. Stream 0 is the default stream."""

    def device_count(self) -> int: ...

    def device(self, ordinal: int) -> Device: ...

    def load_function(self, ordinal: int, image: bytes, entry: str) -> int: ...

    def prepare_launch(
        self, ordinal: int, function: int, geometry: LaunchGeometry, fields: Sequence[Field]
    ) -> Launch:
        """For a kernel that takes each field as a parameter."""

    def allocate(self, ordinal: int, size: int, in_order: bool) -> int:
        """Memory taken `in_order` is for the default stream alone, and the host never waits for it."""

    def free(self, ordinal: int, address: int, in_order: bool) -> None: ...

    def copy(self, ordinal: int, target: int, source: int, size: int) -> None:
        """To or from the host, after the default stream's work. Waits for the copy."""

    def record(self, ordinal: int, stream: int) -> int:
        """An event after all that the stream holds now."""

    def make_wait(self, ordinal: int, stream: int, event: int) -> None:
        """The stream waits for the event, which is used up. The host does not wait."""

    def has_passed(self, ordinal: int, event: int) -> bool:
        """If so, the event is used up."""


def runtime(kind: str) -> Runtime:
    return cast(Runtime, forking.imported(f"{__package__}.{_MODULES[kind]}"))


def was_timed(device: Device) -> bool:
    """Whether our cost models were fitted on this kind of GPU. Elsewhere their estimates are guesses."""
    return device.capability == HOPPER and any(card in device.name for card in _TIMED_CARDS)
