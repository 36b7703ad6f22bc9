"""Packed matrices as JAX arrays, so that XLA keeps their memory for as long as it needs it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import jax

from .._api.pack import Packed, geometry_of
from .._arrays.jax import Transposed
from .._core.errors import UnsupportedError
from .._core.panels import Panels
from .._core.problem import CPU
from .._planner.schedule import Schedule
from .spec import CallSpec, translation_of

_uploaded: WeakKeyDictionary[Packed, Any] = WeakKeyDictionary()


def memory_of(packed: Packed) -> Any:
    if packed not in _uploaded:
        device = packed._layout.device
        devices = jax.local_devices(backend="cpu" if device == CPU else "gpu")
        place = next(each for each in devices if device == CPU or each.local_hardware_id == device.ordinal)
        blocks = packed._content().view(packed._layout.dtype.numpy)
        may_follow_a = device == CPU and jax.default_backend() == "cpu"  # to whichever CPU devices hold it
        with jax.ensure_compile_time_eval():
            _uploaded[packed] = jax.device_put(blocks, None if may_follow_a else place)
    return _uploaded[packed]


def unpacked(spec: CallSpec, memory: Any) -> Any:
    assert spec.packed is not None
    layout, encoding = spec.packed
    return geometry_of(encoding, layout.dtype).matrix(memory, layout.shape)


def transposed(packed: Packed) -> Any:
    """The transposed matrix, as a factor of a gradient. Quantised weights are not decoded or copied."""
    memory = memory_of(packed)
    if not packed.format:
        return Transposed(geometry_of(packed._encoding, packed._layout.dtype).matrix(memory, packed.shape))
    twin = packed._transposed()
    _uploaded[twin] = memory
    return twin


def is_readable(spec: CallSpec, arrays: Sequence[Any]) -> bool:
    """Whether an engine can run the call with b as it is packed."""
    assert spec.packed is not None
    shapes = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)
    return not isinstance(spec.packed[1], Panels) or _reads_panels(spec, shapes)


@lru_cache(maxsize=1024)
def _reads_panels(spec: CallSpec, arrays: tuple[Any, ...]) -> bool:
    translation = translation_of(spec, arrays, CPU)
    if not translation.takes_b_whole:
        return False
    try:
        Schedule(translation.problem, spec.choice)
    except UnsupportedError:
        return False
    return True
