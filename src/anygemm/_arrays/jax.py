"""JAX arrays. A call whose `a` is one, or that has a tracer, is handed to XLA, which then calls our kernels.

As operands of another framework's call, and for `plan` and `pack`, they are read through DLPack.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax

from .._core import dtypes
from .._core.errors import UnsupportedError
from .._core.problem import CPU, Device
from .._core.view import VECTOR_ALIGNMENT, dense_strides
from .._runtime import gpus
from . import dlpack
from .layout import Layout

FRAMEWORK = "jax"


@dataclass(frozen=True)
class Transposed:
    """An array with its last two axes swapped. JAX has no views, so its own transpose would be a copy."""

    array: Any


def claims(operand: Any, is_first: bool) -> bool:
    return is_first or isinstance(operand.array if type(operand) is Transposed else operand, jax.core.Tracer)


def transposed(matrix: Any, name: str) -> Transposed:
    return Transposed(matrix)


def opened(array: Any, name: str) -> dlpack.Opened:
    if type(array) is Transposed:
        return opened(array.array, name).transposed()
    described = dense_layout(array.shape, dtypes.parse(array.dtype, name), device_of(array, name))
    if isinstance(array, jax.core.Tracer):  # enough for `plan`, which reads nothing
        return dlpack.Opened(described, 0, None)
    if len(array.sharding.device_set) > 1:  # DLPack describes one block of memory
        with jax.ensure_compile_time_eval():
            array = jax.device_put(array, _first_device(array))
    return dlpack.opened(array, name)


def dense_layout(shape: Sequence[int], dtype: dtypes.DType, device: Device) -> Layout:
    alignment = 1 if device == CPU else VECTOR_ALIGNMENT
    return Layout(dtype, tuple(shape), dense_strides(shape, dtype.size), alignment, device)


def device_of(array: Any, name: str) -> Device:
    """The device of an array. A tracer has none yet, so it is taken to be on the default one."""
    if isinstance(array, jax.core.Tracer):
        default = jax.config.jax_default_device
        return described(
            jax.local_devices(backend=default)[0] if isinstance(default, str | None) else default, name
        )
    return described(_first_device(array), name)


def _first_device(array: Any) -> Any:
    return min(array.sharding.addressable_devices, key=lambda device: device.id)


def described(device: Any, name: str) -> Device:
    if device.platform == "cpu":
        return CPU
    if device.platform not in ("gpu", "cuda", "rocm"):
        raise UnsupportedError(
            f"{name} is on the device {device}; anygemm drives CPUs, and NVIDIA and AMD GPUs"
        )
    kind = "hip" if "rocm" in device.client.platform_version.lower() else "cuda"
    return gpus.runtime(kind).device(device.local_hardware_id)


def inspect(array: Any) -> NoReturn:
    """Only an `out` gets here: inputs are opened first."""
    raise TypeError("out cannot be a JAX array, which is immutable")


def layout(array: Any, name: str) -> NoReturn:
    inspect(array)
