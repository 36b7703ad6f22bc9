"""Quantised weights for a case. A few random columns are repeated, as making each one would take seconds."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._api.pack import Packed
from .._core.sizes import ceil_div
from .._quantised import gguf
from .._quantised.rounding import FORMATS, round_weights
from .._quantised.tensors import Place, on_host
from .._quantised.weights import Weights
from .case import Case

COLUMNS = 251  # a prime, so that no kernel's tiles repeat with them

# The bytes of a record, and its weights.
_GGUF_RECORDS = {"q4_0": (18, 32), "q8_0": (34, 32), "q4_k": (144, 256), "q6_k": (210, 256)}


@functools.lru_cache(maxsize=1)
def sample(format: str, k: int) -> Weights:
    """The columns that are repeated. "act-order" is GPTQ's."""
    generator = np.random.default_rng(0)
    if format in _GGUF_RECORDS:
        size, weights = _GGUF_RECORDS[format]
        records = generator.integers(0, 256, (COLUMNS, k // weights * size), np.uint8)
        records[:, 1::2] &= 0xAF  # which keeps every float16 small
        return gguf.from_gguf(records, format)
    if format != "act-order":
        values = generator.standard_normal((COLUMNS, k), np.float32) * np.float32(k**-0.5)
        return round_weights(values, format, FORMATS[format].block_size)
    codes, zeros = (generator.integers(0, 16, (COLUMNS, count), np.uint8) for count in (k, ceil_div(k, 128)))
    scales = (generator.random(zeros.shape) / 64).astype(np.float16)
    return Weights(
        "gptq", codes, 4, 128, scales, zeros, permutation=generator.permutation(k).astype(np.int32)
    )


def columns_of(case: Case) -> NDArray[Any]:
    """Which of the sample's columns each of b's is: (N,), or (G, N)."""
    shape = (case.groups, case.n) if case.groups else (case.n,)
    return np.arange(np.prod(shape)).reshape(shape) % COLUMNS


def weights_of(case: Case) -> Weights:
    few, columns = sample(case.format, case.k), columns_of(case)
    planes: dict[str, Any] = {name: plane[columns] for name, plane in few.planes.items()}
    return few._replace(codes=few.codes[columns], **planes)


def packed_like(case: Case, a: Any) -> Packed:
    """The case's weights, in new memory beside `a`."""
    return _on_the_host(case._replace(m=1))._copied(on_host(a[:0], "a")[1])


@functools.lru_cache(maxsize=1)
def _on_the_host(case: Case) -> Packed:
    return Packed(weights_of(case), Place())
