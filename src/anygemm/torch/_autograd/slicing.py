"""Bands of tensors, for the backward pass of a call that reduces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._gradients.bands import Band, Slicing


def _sliced(x: Tensor, band: Band) -> Tensor:
    for axis, (start, size) in band.items():
        x = x.narrow(axis, start, size)
    return x


def _replaced(x: Tensor, band: Band, values: Tensor) -> Tensor:
    _sliced(x, band).copy_(values)
    return x


def _scattered(values: Tensor, columns: Tensor, width: int) -> Tensor:
    return values.new_zeros(()).expand(*values.shape[:-1], width).scatter(-1, columns, values)


def _loop(start: int, stop: int, body: Callable[[int, Any], Any], state: Any) -> Any:
    for index in range(start, stop):
        state = body(index, state)
    return state


TENSOR_BANDS = Slicing(
    can_slice=lambda x: isinstance(x, Tensor),
    sliced=_sliced,
    replaced=_replaced,
    plain=lambda x: x,
    zeros=Tensor.new_zeros,
    detached=Tensor.detach,
    scattered=_scattered,
    integer=int,
    loop=_loop,
    is_on_a_gpu=lambda x: x.device.type != "cpu",
)
