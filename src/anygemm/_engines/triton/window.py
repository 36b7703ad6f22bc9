"""Loads and stores of a tile's operands and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..._core.graph import Node
from ..._core.problem import Problem
from ..._core.view import View
from .render import loaded
from .writer import Writer, is_vectorised


class TileWindow(NamedTuple):
    """A tile of a problem. The kernel defines the masks `in_rows` and `in_columns`."""

    writer: Writer
    batch: Sequence[str]  # the indices of each axis: scalars, then columns of rows, then rows of columns
    rows: Sequence[str]
    columns: Sequence[str]
    vector_axes: Sequence[int] = ()  # those whose size is known to be whole vectors
    is_general: bool = False  # compile in nothing about strides, so that every layout gets the same code

    def operand(self, problem: Problem, node: Node) -> str:
        view = problem.operands[node.value]
        pointers, mask = self._locate(f"operand{node.value}", view, may_repeat=not self.is_general)
        masking = f", mask={mask}, other=0" if mask else ""
        value = f"tl.load({pointers}{masking})" if mask else f"tl.load({pointers})[None, None]"
        return loaded(value, view.dtype, node.dtype)

    def store(self, position: int, view: View, value: str) -> None:
        pointers, mask = self._locate(f"output{position}", view, may_repeat=False)
        self.writer.write(f"tl.store({pointers}, {value}, mask={mask})")

    def _locate(self, name: str, view: View, may_repeat: bool) -> tuple[str, str]:
        indices: list[str | None] = [*self.batch]
        masks, units = [], []
        for side, mask in ((self.rows, "in_rows"), (self.columns, "in_columns")):
            strides = view.strides[len(indices) :][: len(side)]
            if may_repeat and not any(strides):  # so a bias is loaded once, not once a row
                indices += [None] * len(side)
                continue
            indices += side
            masks.append(mask)
            if len(side) == 1 and strides[0] == view.dtype.size and not self.is_general:
                units.append(len(indices) - 1)
        unit = units[-1] if units else None
        is_aligned = unit is not None and unit in self.vector_axes and is_vectorised(view, unit)
        return self.writer.addresses(name, view, indices, unit, is_aligned), " & ".join(masks)
