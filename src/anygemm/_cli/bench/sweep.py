"""Draws the random problems of the `sweep` group."""

from __future__ import annotations

import math
import random
from typing import NamedTuple

from ..._core import dtypes
from ..case import Case

COUNT = 300

# Every type is drawn, but the usual ones most: weak peers on the others would flatter the mean.
_TYPE_WEIGHTS = dict.fromkeys(dtypes.BY_NAME, 1) | {
    **dict.fromkeys(("float32", "bfloat16"), 14),
    **dict.fromkeys(("float64", "float16"), 8),
    **dict.fromkeys(("int8", "complex64", "complex128"), 3),
}
_BATCHED_SHARE = 0.4
_LARGEST_BATCH = 1024


class _Limits(NamedTuple):
    size: int
    elements: int  # of `a`, `b` and the result together
    operations: float  # a tenth of this for types that some contender multiplies slowly


_LIMITS = {"cpu": _Limits(1 << 14, 1 << 22, 1e9), "cuda": _Limits(1 << 16, 1 << 26, 2e11)}


def draw(device: str, seed: int) -> tuple[Case, ...]:
    generator = random.Random(seed)
    cases: dict[Case, None] = {}
    while len(cases) < COUNT:
        cases[_draw_case(generator, _LIMITS[device])] = None
    return tuple(cases)


def _draw_case(generator: random.Random, limits: _Limits) -> Case:
    (dtype,) = generator.choices(list(_TYPE_WEIGHTS), list(_TYPE_WEIGHTS.values()))
    layout = generator.choice(("nn", "nt", "tn", "tt"))
    is_batched, is_aligned = generator.random() < _BATCHED_SHARE, generator.random() < 0.5
    is_quick = dtypes.BY_NAME[dtype].kind == "float" or dtype == "int8"
    while True:
        sizes = (_log_uniform(generator, 1, limits.size) for _ in range(3))
        m, n, k = map(_aligned, sizes) if is_aligned else sizes
        batch = _log_uniform(generator, 2, _LARGEST_BATCH) if is_batched else 1
        case = Case(m, n, k, dtype, layout, batch)
        fits = batch * (m * k + k * n + m * n) <= limits.elements
        if fits and case.operations <= limits.operations / (1 if is_quick else 10):
            return case


def _log_uniform(generator: random.Random, lowest: int, highest: int) -> int:
    return int(math.exp(generator.uniform(math.log(lowest), math.log(highest + 1))))


def _aligned(size: int) -> int:
    """Rounded as a model's sizes are. Libraries have their best kernels for those."""
    step = 64 if size >= 256 else 8 if size >= 8 else 1
    return size // step * step
