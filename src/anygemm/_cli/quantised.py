"""Quantised weights for a case. A few random columns are repeated, as making each one would take seconds."""

from __future__ import annotations

import functools

import numpy as np

from .._api.pack import Packed, pack_quantised
from .._core.sizes import ceil_div
from .._quantised.tensors import Place
from .._quantised.weights import Weights
from .case import Case

_COLUMNS = 251  # a prime, so that no kernel's tiles repeat with them
_BLOCK_SIZES = {"int4-32": 32, "int4-128": 128}


@functools.lru_cache(maxsize=1)
def weights_of(case: Case) -> Weights:
    """Symmetric codes of 4 bits with float16 scales, as in Q4_0."""
    size = _BLOCK_SIZES[case.format]
    generator, columns = np.random.default_rng(0), np.arange(case.n) % _COLUMNS
    codes = generator.integers(0, 16, (_COLUMNS, case.k), np.uint8)
    scales = (generator.standard_normal((_COLUMNS, ceil_div(case.k, size))) / 256).astype(np.float16)
    return Weights(case.format, codes[columns], 4, size, scales[columns], 8.0)


def packed(case: Case) -> Packed:
    """In new memory."""
    return pack_quantised(weights_of(case), Place())
