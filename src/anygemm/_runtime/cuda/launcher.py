"""Prepares a kernel's launch, so that a call only puts its addresses and numbers in place."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from ..._core.errors import UnsupportedError
from ..._core.protocols import Launch, Resizer
from ..drivers import LaunchGeometry, Runtime
from . import driver, tensor_maps
from .calls import STREAM, Blank, NativeCalls, launch_of
from .fields import TENSOR_MAP_BYTES, Constant, Field, Number, RowsField, TensorMap, layout
from .launcher_code import BlankSource, LaunchField

_CONFIG = struct.Struct("=3I3II4x16xI4x")  # CUlaunchConfig: grid, block, shared, stream, attributes, count
_STREAM, _ATTRIBUTES = 32, 40  # its offsets
_ATTRIBUTE = struct.Struct("=I4x3I52x")  # CUlaunchAttribute
_CLUSTER_DIMENSION, _DEPENDENT_LAUNCH = 4, 6  # CUlaunchAttributeID
_LARGEST_GRID = (2**31 - 1, 65535, 65535)


def prepare(
    ordinal: int,
    function: int,
    geometry: LaunchGeometry,
    fields: Sequence[Field],
    as_one_struct: bool = False,
) -> Launch:
    """A launch of the kernel, whose parameters are the fields, or one struct of them."""
    call = _KernelCall(ordinal, function, geometry, fields, as_one_struct)

    def launch_with_new_maps(pointers: Sequence[int], numbers: Sequence[Any], stream: int) -> None:
        job = call.job.copy()
        with driver.context(ordinal):
            for place, field in call.maps_to_encode:
                address = pointers[field.view.slot] + field.view.offset
                job[place : place + TENSOR_MAP_BYTES] = tensor_maps.encode(field, address)
        launch_of(job, _fail)(pointers, numbers, stream)

    return launch_with_new_maps if call.maps_to_encode else launch_of(call.job, _fail)


def resizer(
    ordinal: int,
    function: int,
    geometry: LaunchGeometry,
    fields: Sequence[Field],
    rows_at: Sequence[RowsField],
) -> Resizer:
    """Makes launches for smaller values of M, by patching the fields at `rows_at` in a prepared launch."""
    call = _KernelCall(ordinal, function, geometry, fields, True)

    def prepared_anew(m: int) -> Launch:
        changed = {each.field: each.changed(fields, m) for each in rows_at}
        return prepare(ordinal, function, geometry, [changed.get(*x) for x in enumerate(fields)], True)

    def patched(m: int) -> Launch:
        job = call.job.copy()
        with driver.context(ordinal):
            for each in rows_at:
                new, place = each.changed(fields, m), call.places[each.field]
                if isinstance(new, Constant):
                    packed = new.packed
                    job[place : place + len(packed)] = packed
                elif rest := tensor_maps.after_address(new, trials=1):
                    job[place + 8 : place + TENSOR_MAP_BYTES] = rest
                else:
                    return prepared_anew(m)
        return launch_of(job, _fail)

    return prepared_anew if call.maps_to_encode else patched


RUNTIME = Runtime(
    "cuda", driver.call, driver.context, driver.loading,
    driver.device_count, driver.device, driver.load_function, prepare,
)  # fmt: skip


def _fail(status: int) -> None:
    driver.check(status, "launching a kernel")


class _KernelCall:
    """The job of one launch by the driver, and the place of each field in it."""

    def __init__(
        self, ordinal: int, function: int, geometry: LaunchGeometry, fields: Sequence[Field], is_struct: bool
    ) -> None:
        self._calls = calls = NativeCalls()
        self.maps_to_encode: list[tuple[int, TensorMap]] = []
        config, (offsets, size) = self._add_config(geometry), layout(fields)
        start = calls.add_bytes(bytes(size))
        with driver.loading(ordinal):
            for offset, field in zip(offsets, fields, strict=True):
                self._put(start + offset, field)
        parameters = calls.add_words(*(Blank.in_frame(start + x) for x in ([0] if is_struct else offsets)))
        calls.add_call(driver.library(), "cuLaunchKernelEx", config, function, Blank.in_frame(parameters))
        self.job = calls.job(ordinal)
        self.places = [LaunchField.FRAME + start + offset for offset in offsets]

    def _add_config(self, geometry: LaunchGeometry) -> Blank:
        grid, calls = geometry.sizes[:3], self._calls
        if any(size > largest for size, largest in zip(grid, _LARGEST_GRID, strict=True)):
            raise UnsupportedError(f"the problem is too large: it takes a grid of {grid} blocks")
        attributes = [_ATTRIBUTE.pack(_DEPENDENT_LAUNCH, 1, 0, 0)] * geometry.is_dependent
        if geometry.cluster > 1:
            attributes.append(_ATTRIBUTE.pack(_CLUSTER_DIMENSION, geometry.cluster, 1, 1))
        config = _CONFIG.pack(*geometry.sizes, geometry.shared_bytes, len(attributes))
        place = calls.add_bytes(config + b"".join(attributes))
        calls.put(place + _STREAM, STREAM)
        calls.put(place + _ATTRIBUTES, Blank.in_frame(place + len(config)))
        return Blank.in_frame(place)

    def _put(self, place: int, field: Field) -> None:
        calls = self._calls
        if isinstance(field, Constant):
            calls.frame[place : place + len(field.packed)] = field.packed
        elif isinstance(field, Number):
            source = BlankSource.FLOAT if field.format == "d" else BlankSource.INTEGER
            calls.put(place, Blank(source, field.position))
        elif not isinstance(field, TensorMap):
            calls.put(place, Blank.start_of(field.view))
        elif rest := tensor_maps.after_address(field):
            calls.put(place, Blank.start_of(field.view))
            calls.frame[place + 8 : place + TENSOR_MAP_BYTES] = rest
        else:
            self.maps_to_encode.append((LaunchField.FRAME + place, field))
