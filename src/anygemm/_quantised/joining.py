"""Joins the layers of single experts into one stack, with nothing lost."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .weights import Weights


def joined(experts: list[list[Weights]]) -> Weights:
    """Each expert's matrices, such as its gate and its up projection, follow one another along N."""
    every = [part for parts in experts for part in parts]
    if len({_form(part) for part in every}) > 1:
        raise ValueError("its experts differ in shape or in how they are quantised")

    def stacked(name: str) -> NDArray[Any]:
        arrays = [_array(part, name) for part in every]
        if len({array.dtype for array in arrays}) > 1:
            arrays = [array.astype(np.float32) for array in arrays]
        return np.concatenate(arrays).reshape(len(experts), -1, arrays[0].shape[-1])

    names = {"codes", *(name for part in every for name in part.planes)}
    if "zeros" not in names and len({part.zeros for part in every}) > 1:
        names.add("zeros")
    fields: dict[str, Any] = {name: stacked(name) for name in names}
    if any(part.permutation is not None for part in every):
        orders = np.array([[_order(part) for part in parts] for parts in experts])
        if (orders != orders[:, :1]).any():
            raise ValueError("an expert's gate and up projections have different activation orders")
        fields["permutation"] = orders[:, 0]
    return every[0]._replace(**fields)


def _form(part: Weights) -> tuple[Any, ...]:
    table = None if part.table is None else part.table.tobytes()
    planes = frozenset(part.planes) - {"zeros"}
    return part.format, part.codes.shape, part.codes.dtype, part.bits, part.block_size, table, planes


def _array(part: Weights, name: str) -> NDArray[Any]:
    value = getattr(part, name)
    if isinstance(value, np.ndarray):
        return value
    is_small_integer = value in range(128)  # the GPU's fast kernel reads zero points in int8
    return np.full(part.scales.shape, value, np.int8 if is_small_integer else np.float32)


def _order(part: Weights) -> NDArray[np.int32]:
    return np.arange(part.codes.shape[-1], dtype=np.int32) if part.permutation is None else part.permutation
