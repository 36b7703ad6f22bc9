"""Prepares a kernel's launch, so that a call only puts its addresses and numbers in place."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from ..._core.errors import UnsupportedError
from ..._core.protocols import Launch, Resizer
from ..._core.sizes import round_up
from .. import forking, native
from ..drivers import LaunchGeometry, Runtime
from . import driver, launcher_code, tensor_maps
from .fields import TENSOR_MAP_BYTES, Constant, Field, Number, RowsField, TensorMap, layout
from .launcher_code import LINE, BlankSource, LaunchField

_CONFIG = struct.Struct("=3I3II4xQQI4x")  # CUlaunchConfig: grid, block, shared, stream, attributes, count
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
    """The kernel's parameters are the fields, or one struct of them."""
    frame = _DriverFrame(geometry)
    with driver.loading(ordinal):
        places = frame.add_arguments(fields)
    frame.add_parameters(places[:1] if as_one_struct else places)

    def launch_with_new_maps(pointers: Sequence[int], numbers: Sequence[Any], stream: int) -> None:
        content = frame.content.copy()
        with driver.context(ordinal):
            for place, field in frame.maps_to_encode:
                address = pointers[field.view.slot] + field.view.offset
                content[place : place + TENSOR_MAP_BYTES] = tensor_maps.encode(field, address)
        _launch_of(frame.job(ordinal, function, content))(pointers, numbers, stream)

    if frame.maps_to_encode:
        return launch_with_new_maps
    return _launch_of(frame.job(ordinal, function, frame.content))


def resizer(
    ordinal: int,
    function: int,
    geometry: LaunchGeometry,
    fields: Sequence[Field],
    rows_at: Sequence[RowsField],
) -> Resizer:
    """For a kernel that takes one struct. A launch with another M is this one, with a few bytes changed."""
    frame = _DriverFrame(geometry)
    with driver.loading(ordinal):
        places = frame.add_arguments(fields)
    frame.add_parameters(places[:1])
    job, context = frame.job(ordinal, function, frame.content), driver.primary_context(ordinal)

    def prepared_anew(m: int) -> Launch:
        changed = {each.field: each.changed(fields, m) for each in rows_at}
        return prepare(ordinal, function, geometry, [changed.get(*x) for x in enumerate(fields)], True)

    def patched(m: int) -> Launch:
        own = bytearray(job)
        driver.call("cuCtxPushCurrent_v2", context)
        try:
            for each in rows_at:
                new, place = each.changed(fields, m), LaunchField.FRAME + places[each.field]
                if isinstance(new, Constant):
                    packed = new.packed
                    own[place : place + len(packed)] = packed
                elif rest := tensor_maps.after_address(new):
                    own[place + 8 : place + TENSOR_MAP_BYTES] = rest
                else:
                    return prepared_anew(m)
        finally:
            driver.call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
        return _launch_of(bytes(own))

    return prepared_anew if frame.maps_to_encode else patched


RUNTIME = Runtime(
    "cuda", driver.call, driver.context, driver.loading,
    driver.device_count, driver.device, driver.load_function, prepare,
)  # fmt: skip


def _launch_of(job: bytes) -> Launch:
    return _binder()((job, _fail))


def _fail(status: int) -> None:
    driver.check(status, "launching a kernel")


@forking.once
def _binder() -> native.Binder:
    imports = native.addresses(ctypes.pythonapi, *launcher_code.PYTHON_IMPORTS)
    return native.load("launcher", launcher_code.write, [launcher_code.ENTRY], imports)[launcher_code.ENTRY]


class _DriverFrame:
    """All that the driver reads of a launch: its configuration, the arguments, and pointers to them."""

    def __init__(self, geometry: LaunchGeometry) -> None:
        grid = geometry.sizes[:3]
        if any(size > largest for size, largest in zip(grid, _LARGEST_GRID, strict=True)):
            raise UnsupportedError(f"the problem is too large: it takes a grid of {grid} blocks")
        attributes = [_ATTRIBUTE.pack(_DEPENDENT_LAUNCH, 1, 0, 0)] * geometry.is_dependent
        if geometry.cluster > 1:
            attributes.append(_ATTRIBUTE.pack(_CLUSTER_DIMENSION, geometry.cluster, 1, 1))
        config = _CONFIG.pack(*geometry.sizes, geometry.shared_bytes, 0, _CONFIG.size, len(attributes))
        self.content = bytearray(config + b"".join(attributes))
        self.maps_to_encode: list[tuple[int, TensorMap]] = []
        self._blanks = [(_STREAM, BlankSource.STREAM, 0), (_ATTRIBUTES, BlankSource.FRAME, 0)]
        self._parameters = 0

    def add_arguments(self, fields: Sequence[Field]) -> list[int]:
        """Appends the kernel's arguments, and returns the offset of each."""
        offsets, size = layout(fields)
        start = self._grow(size)
        for offset, field in zip(offsets, fields, strict=True):
            known = self._known_bytes(start + offset, field)
            self.content[start + offset : start + offset + len(known)] = known
        return [start + offset for offset in offsets]

    def add_parameters(self, places: Sequence[int]) -> None:
        self._parameters = self._grow(8 * len(places))
        struct.pack_into(f"={len(places)}q", self.content, self._parameters, *places)
        self._blanks += [(self._parameters + 8 * index, BlankSource.FRAME, 0) for index in range(len(places))]

    def job(self, ordinal: int, function: int, content: bytearray) -> bytes:
        """The launch as the native launcher reads it, in the order of `launcher_code.LaunchField`."""
        calls = native.addresses(driver.library(), *launcher_code.DRIVER_CALLS).values()
        context = driver.primary_context(ordinal).value
        sizes = self._parameters, len(content), len(self._blanks)
        head = struct.pack("=9q", *calls, context, function, *sizes)
        return head + content + b"".join(struct.pack("=3q", *blank) for blank in self._blanks)

    def _known_bytes(self, place: int, field: Field) -> bytes:
        """The bytes of a field that are known now. What each launch must fill in is noted as a blank."""
        if isinstance(field, Constant):
            return field.packed
        if isinstance(field, Number):
            self._blanks.append(
                (place, BlankSource.FLOAT if field.format == "d" else BlankSource.INTEGER, field.position)
            )
            return b""
        rest = tensor_maps.after_address(field) if isinstance(field, TensorMap) else b""
        if rest is None:
            assert isinstance(field, TensorMap)
            self.maps_to_encode.append((place, field))
            return b""
        self._blanks.append((place, BlankSource.POINTER, field.view.slot))
        return struct.pack("=q", field.view.offset) + rest

    def _grow(self, size: int) -> int:
        """Returns where the new bytes start. They start and end on a line."""
        start = round_up(len(self.content), LINE)
        self.content += bytes(start + round_up(size, LINE) - len(self.content))
        return start
