"""How a (batch, m, n) output is cut into tasks."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from ..._core.sizes import ceil_div, even_block
from ..._runtime.ir import Function, Value
from .kernel import Parameters, unravel

# Signals are only looked for between tasks. Blocks small enough to be slow are kept for the second limit.
_TASK_CYCLES = 2e8
_MAX_TASK_CYCLES = 8e8
_LATENESS = 0.5  # in tasks: for threads that start late or share a core, which small tasks hide


class Block(NamedTuple):
    """The part of one matrix that a task computes."""

    item: Value  # the matrix's flat position in the batch
    row: Value
    column: Value
    rows: Value
    columns: Value


class TaskGrid(NamedTuple):
    """A task is `items` whole matrices of the batch, or a `rows` by `columns` block of one."""

    shape: tuple[int, ...]
    items: int
    rows: int
    columns: int
    narrowed_to: int = 0  # if set, a task takes its columns this many at a time: see `narrowed`

    @property
    def width(self) -> int:
        """The most columns that a kernel works on at once."""
        return self.narrowed_to or self.columns

    @property
    def counts(self) -> tuple[int, int, int]:
        *batch, m, n = self.shape
        return ceil_div(prod(batch), self.items), ceil_div(m, self.rows), ceil_div(n, self.columns)

    @property
    def tasks(self) -> int:
        return prod(self.counts)

    @property
    def words(self) -> tuple[int, ...]:
        """The parameters that `blocks` reads."""
        *batch, m, n = self.shape
        return prod(batch), m, n, self.items, self.rows, self.columns, *self.counts


def blocks(f: Function, parameters: Parameters, task: Value) -> Iterator[Block]:
    """Read the grid now, and give a loop over the task's blocks."""
    total, m, n, items, rows, columns, *counts = parameters.words(9)
    group, down, across = unravel(task, counts)
    row, column = down * rows, across * columns
    rows, columns = (m - row).at_most(rows), (n - column).at_most(columns)
    first = group * items
    return (
        Block(item, row, column, rows, columns) for item in f.range(first, (first + items).at_most(total))
    )


def narrowed(f: Function, parameters: Parameters, task: Value) -> Iterator[Block]:
    """As `blocks`, but each is cut from left to right by one more parameter, the grid's `width`."""
    wide = blocks(f, parameters, task)
    (width,) = parameters.words(1)
    return (
        block._replace(column=block.column + start, columns=(block.columns - start).at_most(width))
        for block in wide
        for start in f.range(0, block.columns, width)
    )


class Costs(NamedTuple):
    """Cycles that a block takes: for each element, for each row and each column besides, and once."""

    element: float
    row: float = 0.0
    column: float = 0.0
    block: float = 200.0

    def of(self, rows: int, columns: int) -> float:
        return self.element * rows * columns + self.row * rows + self.column * columns + self.block


def _largest_block(
    m: int, n: int, limits: tuple[int, int], multiples: tuple[int, int], costs: Costs
) -> tuple[int, int]:
    columns = even_block(n, limits[1], multiples[1])
    prompt_rows = max(int(_TASK_CYCLES / (costs.element * columns)), 32 * multiples[0])
    rows = even_block(m, min(limits[0], prompt_rows), multiples[0])
    while costs.of(min(rows, m), min(columns, n)) > _MAX_TASK_CYCLES and (rows, columns) != multiples:
        if rows > multiples[0] and (rows > columns or columns == multiples[1]):
            rows = even_block(m, rows * 3 // 4, multiples[0])
        else:
            columns = even_block(n, columns * 3 // 4, multiples[1])
    return rows, columns


def divide(
    shape: tuple[int, ...], threads: int, limits: tuple[int, int], multiples: tuple[int, int], costs: Costs
) -> TaskGrid:
    """The grid that should finish first, among those whose blocks are within `limits` (rows, columns)."""
    *batch, m, n = shape
    total = prod(batch)
    largest = TaskGrid(shape, 1, *_largest_block(m, n, limits, multiples, costs))
    _, down, across = largest.counts
    if down == across == 1 and total >= 8 * (threads - 1):
        items = min(total // (8 * threads) if threads > 1 else total, int(_TASK_CYCLES / costs.of(m, n)))
        return largest._replace(items=max(items, 1))
    if threads == 1 or largest.tasks >= 16 * threads:
        return largest

    def finish_time(grid: TaskGrid) -> float:
        return (ceil_div(grid.tasks, threads) + _LATENESS) * costs.of(min(grid.rows, m), min(grid.columns, n))

    def cut(strips: int, tasks: int) -> TaskGrid:
        rows = even_block(m, ceil_div(m, max(tasks // strips, down)) + multiples[0] - 1, multiples[0])
        return TaskGrid(shape, 1, rows, even_block(n, ceil_div(n, strips) + multiples[1] - 1, multiples[1]))

    options = [largest]
    for rounds in (1, 2, 3, 4, 6, 8, 12, 16):
        tasks = ceil_div(rounds * threads, total)
        pairs = ((low, tasks // low) for low in range(1, int(tasks**0.5) + 1))
        options += [cut(strips, tasks) for pair in pairs for strips in pair if strips >= across]
    return min(options, key=finish_time)
