"""Reads any framework's arrays for work in NumPy's terms, and remembers where they were."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from .._arrays import Adapter, Layout, to_array
from .._core.problem import CPU, Device
from .namespace import Array, is_on_device, to_host

if TYPE_CHECKING:
    from .libraries import Library


class Place(NamedTuple):
    device: Device = CPU
    lender: Adapter | None = None  # of memory on a GPU; with None it comes from the driver


def on_host(operand: Any, name: str) -> tuple[Array, Place]:
    """The operand as a NumPy array, and its place. It may be a view, so must not be written to or kept."""
    array, adapter, layout = _opened(operand, name)
    return _read(array, adapter, layout), Place(layout.device, adapter)


def in_place(operand: Any, name: str) -> tuple[Array, Place]:
    """As `on_host`, but an array of PyTorch or CuPy stays on its GPU, unless it is empty or one number."""
    array, adapter, layout = _opened(operand, name)
    place = Place(layout.device, adapter)
    library = _library_of(array, layout.device) if layout.shape and 0 not in layout.shape else None
    if library is None:
        return _read(array, adapter, layout), place
    from .device_array import DeviceArray  # not at the top, where it would slow `import anygemm`

    return cast(Array, DeviceArray.of(array, layout.dtype.numpy, library)), place


def together(found: Mapping[str, tuple[Array, Place]]) -> dict[str, Array]:
    """The arrays that `in_place` gave. All come to the host, unless one framework has them on one GPU."""
    homes = {place if is_on_device(array) else None for array, place in found.values() if array.ndim}
    return {name: array if len(homes) == 1 else to_host(array) for name, (array, _) in found.items()}


def _library_of(array: Any, device: Device) -> Library | None:
    if device == CPU:
        return None
    from .libraries import CuPy, PyTorch

    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return PyTorch(torch, array.device)
    if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        return CuPy(cupy, device.ordinal)
    return None


def _opened(operand: Any, name: str) -> tuple[Any, Adapter, Layout]:
    array, adapter = to_array(operand, name)
    array = adapter.detached(array) if hasattr(adapter, "detached") else array
    return array, adapter, adapter.layout(array, name)


def _read(array: Any, adapter: Adapter, layout: Layout) -> Array:
    if type(array) is np.ndarray:
        return array
    return np.frombuffer(adapter.to_bytes(array), layout.dtype.numpy).reshape(layout.shape)
