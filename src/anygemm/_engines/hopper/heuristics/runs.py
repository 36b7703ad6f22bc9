"""Cuts each row of tiles into runs, for a kernel that reduces rows. kernel/runs.cuh walks them."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from ...._core.sizes import ceil_div
from .grid import Config, TileGrid, grid_of, resident_clusters
from .workload import Workload

_MOST_WAVES = 32  # beyond this, the idle blocks of the last wave hardly count
_MOST_BYTES = 24 << 20  # of partial results; runs are made longer to stay below it
_COST_OF_A_RUN = 0.1  # in tiles. A topk takes about one more for each candidate, as its threshold starts low.


class Runs(NamedTuple):
    grid: TileGrid  # in which a run counts as a tile
    tiles: int  # of a whole run
    slots: int  # partial results of a row


@lru_cache(maxsize=1024)
def runs_of(work: Workload, config: Config) -> Runs:
    """Picks the length of run that finishes soonest. A kernel that reduces no rows has runs of one tile."""
    grid, kernel = grid_of(work, config), config.kernel
    # The order of a sum follows the runs, and only whole tiles can form them.
    if not kernel.family.reduces_rows or work.invariant or grid.streamed_tiles:
        return Runs(grid, 1, ceil_div(work.n, kernel.width))
    resident, rows = resident_clusters(work.device.multiprocessors, config.blocks), grid.tiles // grid.tiles_n
    ports = [port for port in kernel.family.ports if port.reduces_rows]
    slot_bytes = work.matrices * work.m * sum(max(2 * port.candidates, 1) * port.value.size for port in ports)
    cost = _COST_OF_A_RUN + sum(port.candidates for port in ports if port.kind == "TopOfRow")

    def slots(tiles: int) -> int:
        states = min(1 + kernel.tile.ping_pong, tiles) * config.cluster[1]
        whole, rest = divmod(work.n, tiles * config.cluster[1] * kernel.width)
        return whole * states + min(ceil_div(rest, kernel.width), states)

    def duration(tiles: int) -> float:
        return ceil_div(rows * ceil_div(grid.tiles_n, tiles), resident) * (tiles + cost)

    counts = {max(waves * resident // rows, 1) for waves in range(1, _MOST_WAVES + 1)}
    lengths = sorted({ceil_div(grid.tiles_n, count) for count in counts}, reverse=True)
    tiles = min(
        (x for x in lengths if slots(x) * slot_bytes <= _MOST_BYTES), key=duration, default=grid.tiles_n
    )
    across = ceil_div(grid.tiles_n, tiles)
    grid = grid._replace(tiles_n=across, tiles=rows * across, clusters=min(rows * across, resident))
    return Runs(grid, tiles, slots(tiles))
