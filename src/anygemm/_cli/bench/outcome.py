"""What a worker is told about a run, and what it answers about a case."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from ..case import Case
from . import timing


class Settings(NamedTuple):
    device: str
    threads: int = 1
    rounds: int | None = None
    torch_compile: bool = False
    against_tuned: bool = False
    seed: int = 0  # of the sweep

    def patience(self, case: Case) -> float:
        """The seconds after which a case is taken to hang: a day at most."""
        seconds = 120 + case.operations / 1e8 if self.device == "cpu" else 20 + case.operations / 1e11
        seconds += 120 * (case.method != "repeated")  # these compile as they go
        seconds *= max(1, (self.rounds or 0) / 30) * (5 if self.against_tuned else 1)
        return min(seconds + 600 * self.torch_compile, 24 * 3600)


@dataclass
class Outcome:
    fault: str | None = None  # why the case failed; the figures may then be missing
    algorithm: str = ""
    seconds: float | None = None
    peer: str | None = None  # the fastest
    ratio: float | None = None
    peer_seconds: dict[str, float] = field(default_factory=dict)
    share_of_peak: float | None = None
    relative_error: float | None = None
    best_algorithm: str | None = None
    tuning_gain: float | None = None  # the default algorithm's time over the best one's
    algorithm_seconds: dict[str, float] = field(default_factory=dict)  # roughly
    notes: list[str] = field(default_factory=list)
    first_of_range_seconds: float | None = None  # in `fresh`
    peak_bytes: int | None = None  # where the group shows memory
    peer_peak_bytes: dict[str, int] = field(default_factory=dict)

    def set_peaks(self, peaks: dict[str, int | None]) -> None:
        """Records each contender's peak memory. Ours comes first."""
        (_, self.peak_bytes), *others = peaks.items()
        self.peer_peak_bytes = {name: peak for name, peak in others if peak is not None}

    def set_times(self, ours: list[float], peers: dict[str, list[float]]) -> None:
        """Records the medians and the ratio, from each contender's seconds in each round."""
        self.seconds = statistics.median(ours)
        self.peer_seconds = {name: statistics.median(seconds) for name, seconds in peers.items()}
        if peers:
            self.peer = min(peers, key=self.peer_seconds.__getitem__)
            self.ratio = timing.paired_ratio(peers[self.peer], ours)
