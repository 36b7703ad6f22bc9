"""Bands of JAX's arrays, for the backward pass of a call that reduces. XLA runs the loop over them."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from .._arrays.jax import Transposed
from .._gradients.bands import Band, Slicing


def _sliced(x: Any, band: Band) -> Any:
    if type(x) is Transposed:
        return Transposed(
            _sliced(x.array, {{-1: -2, -2: -1}.get(axis, axis): own for axis, own in band.items()})
        )
    for axis, (start, size) in band.items():
        x = jax.lax.dynamic_slice_in_dim(x, start, size, x.ndim + axis)
    return x


def _replaced(x: Any, band: Band, values: Any) -> Any:
    starts = [jnp.asarray(band[axis].start if axis in band else 0, int) for axis in range(-x.ndim, 0)]
    return jax.lax.dynamic_update_slice(x, values, starts)


def _scattered(values: Any, columns: Any, width: int) -> Any:
    rows = jnp.indices(columns.shape, sparse=True)[:-1]
    return jnp.zeros_like(values, shape=(*values.shape[:-1], width)).at[(*rows, columns)].set(values)


ARRAY_BANDS = Slicing(
    can_slice=lambda x: isinstance(x, jax.Array | Transposed),
    sliced=_sliced,
    replaced=_replaced,
    plain=lambda x: x.array.mT if type(x) is Transposed else x,
    zeros=lambda like, shape: jnp.zeros_like(like, shape=shape),
    detached=jax.lax.stop_gradient,
    scattered=_scattered,
    integer=lambda start: jnp.asarray(start, int),
    loop=jax.lax.fori_loop,
    is_on_a_gpu=lambda x: jax.default_backend() != "cpu",
)
