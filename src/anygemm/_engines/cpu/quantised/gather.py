"""Reorders the columns of a matrix, for quantised weights in activation order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...._core.problem import Device
from ...._core.protocols import Launch
from ...._core.view import View
from ...._runtime.host_arrays import array_at


class Gather(NamedTuple):
    device: Device
    source: View
    indices: View
    target: View
    description: str = "NumPy's gather of columns"

    def load(self) -> Launch:
        return self._run

    def _run(self, pointers: Sequence[int], numbers: Sequence[Any], stream: int) -> None:
        source, indices, target = (array_at(x, pointers) for x in (self.source, self.indices, self.target))
        for matrix in np.ndindex(target.shape[:-2]):
            target[matrix] = source[matrix].take(indices[matrix][0], -1)
