"""A case's quantised weights: a few hundred random columns, repeated."""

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

_COLUMNS = 251  # a prime, so that no kernel's tiles repeat with them
_SYMMETRIC_BLOCKS = {"int4-32": 32, "int4-128": 128}
# The bytes of a record, and its weights.
_GGUF_RECORDS = {"q4_0": (18, 32), "q8_0": (34, 32), "q4_k": (144, 256), "q6_k": (210, 256)}


@functools.lru_cache(maxsize=1)
def sample(format: str, k: int) -> Weights:
    """The columns that are repeated. "int4-32" and "int4-128" are symmetric, and "act-order" is GPTQ's."""
    generator = np.random.default_rng(0)
    if format in _GGUF_RECORDS:
        size, weights = _GGUF_RECORDS[format]
        records = generator.integers(0, 256, (_COLUMNS, k // weights * size), np.uint8)
        records[:, 1::2] &= 0xAF  # which keeps every float16 small
        return gguf.from_gguf(records, format)
    if format in FORMATS:
        block_size = FORMATS[format].block_size
        rows = 2 * block_size if format == "fp8" else _COLUMNS  # its blocks are square, and must stay whole
        values = generator.standard_normal((rows, k), np.float32) * np.float32(k**-0.5)
        return round_weights(values, format, block_size)
    size = _SYMMETRIC_BLOCKS.get(format, 128)
    codes = generator.integers(0, 16, (_COLUMNS, k), np.uint8)
    scales = (generator.standard_normal((_COLUMNS, ceil_div(k, size))) / 256).astype(np.float16)
    if format in _SYMMETRIC_BLOCKS:
        return Weights(format, codes, 4, size, scales, 8.0)
    zeros, order = generator.integers(0, 16, scales.shape, np.int8), generator.permutation(k).astype(np.int32)
    return Weights("gptq", codes, 4, size, scales, zeros, permutation=order)


def columns_of(case: Case) -> NDArray[Any]:
    """Which of the sample's columns each of b's is: (N,), or (G, N)."""
    shape = (case.groups, case.n) if case.groups else (case.n,)
    return np.arange(np.prod(shape)).reshape(shape) % len(sample(case.format, case.k).codes)


def weights_of(case: Case) -> Weights:
    few, columns = sample(case.format, case.k), columns_of(case)
    planes: dict[str, Any] = {name: plane[columns] for name, plane in few.planes.items()}
    return few._replace(codes=few.codes[columns], **planes)


def packed_like(case: Case, a: Any) -> Packed:
    """The case's weights, in new memory beside `a`."""
    place = on_host(a[:0], "a")[1]
    return _packed(case._replace(m=1, precision="ieee"), place)._copied(place)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1)
def _packed(case: Case, place: Place) -> Packed:
    return Packed(weights_of(case), place)
