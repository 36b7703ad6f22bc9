"""Lists the configurations that suit a problem, and offers the quickest."""

from __future__ import annotations

from collections.abc import Iterator

from ...._core.blocks import Blocks
from ...._core.problem import Problem, product_of
from ...._core.protocols import Algorithm, Copy, Declined, Needs
from .. import tma
from ..heuristics.grid import STREAM
from .cost_model import seconds_of
from .forms import ROUNDED_BLOCK, Form, forms_of
from .grid import Config, Grid, grid_of
from .variants import Tile, Variant

_ROWS = (8, 16, 32, 64, 96, 128, 192, 256)
_SPLITS = (1, 2, 3, 4, 6, 8, 16, STREAM)
_OFFERED: int | None = 6


def algorithms(problem: Problem, encoding: Blocks) -> list[Algorithm] | Declined:
    forms = forms_of(problem, encoding)
    if isinstance(forms, Declined):
        return forms
    is_readable = tma.can_address(product_of(problem).a)
    copies = [] if is_readable else [Copy("a is not aligned along K"), *[None] * len(problem.factors[1:])]
    unfused = "the epilogue has a reduction, which follows quantised weights in a pass of its own"
    needs = Needs(copies=copies, unfused=unfused if problem.reduces else None)
    timed = [(seconds_of(config), config) for form in forms for config in _configs(form)]
    timed.sort(key=lambda entry: entry[0])
    return [Algorithm(name_of(config), seconds, config, needs) for seconds, config in timed[:_OFFERED]]


def name_of(config: Config) -> str:
    (form, tile), cluster, split = config
    fields = [
        f"hopper:{form.problem.precision if form.rounds else 'decoding'}",
        f"tile={tile.rows}x{tile.columns}",
    ]
    if cluster != (1, 1):
        fields.append("cluster={}x{}".format(*cluster))
    if split != 1:
        fields.append("stream-k" if split == STREAM else f"split-k={split}")
    return ",".join(fields)


def _tiles(form: Form) -> Iterator[Tile]:
    if form.rounds:
        yield from (Tile(rows, ROUNDED_BLOCK) for rows in (32, 64, 128))
        # A third warpgroup keeps the tensor cores busy while two scale. 8-bit codes must be read in place.
        if form.encoding.bits == 4 or len(form.parts.segments) == 1:
            yield Tile(128, ROUNDED_BLOCK, warpgroups=3)
        elif len(form.parts.segments) == 2:
            yield Tile(128, ROUNDED_BLOCK, slabs=2)
        return
    for rows in _ROWS:
        depth = min(256 if rows <= 32 else 128 if rows <= 128 else 64, 128 * form.encoding.codes_in_a_byte)
        while form.block_size % depth and depth % form.block_size:
            depth //= 2
        if rows <= 32:
            yield Tile(rows, depth, warpgroups=1, resident=2)
        if rows >= 32:
            yield Tile(rows, depth)


def _configs(form: Form) -> Iterator[Config]:
    problem = form.problem
    splits = (1,) if problem.groups or problem.invariant else _SPLITS
    rows = problem.typical_rows
    for tile in _tiles(form):
        if (tile.rows > 2 * rows + 16 or 4 * tile.rows < min(rows, 256)) and not form.rounds:
            continue
        cluster = (1, 2) if tile.rows > 128 and problem.n > tile.columns else (1, 1)
        configs = (Config(Variant(form, tile), cluster, split) for split in splits)
        distinct: dict[Grid, Config] = {}
        for config in configs:
            distinct.setdefault(grid_of(config), config)
        yield from distinct.values()
