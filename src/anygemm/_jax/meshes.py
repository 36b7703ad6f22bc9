"""Operands on a mesh of devices. There is no partitioning rule: each device multiplies what it is given."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec


def alike(arrays: Sequence[Any]) -> list[Any]:
    """The arrays gathered along explicit axes, and all varying along the same axes of a `shard_map`.

    These casts are what makes JAX scatter, or add up, the gradients of the devices.
    """
    types = [jax.typeof(array) for array in arrays]
    varying = frozenset().union(*(each.manual_axis_type.varying for each in types))
    cast = []
    for array, own in zip(arrays, types, strict=True):
        if any(own.sharding.spec):
            array = jax.sharding.reshard(array, _whole(own))
        missing = varying - own.manual_axis_type.varying
        cast.append(jax.lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array)
    return cast


def result_type(operand_type: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """The abstract type of a result, for operands that have been through `alike`."""
    return operand_type.update(shape=shape, dtype=dtype, weak_type=False, sharding=_whole(operand_type))


def _whole(array_type: Any) -> Any:
    return array_type.sharding.update(spec=PartitionSpec())
