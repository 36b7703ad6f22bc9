"""Launches a Triton binary through the driver: Triton's own launcher is slower, and needs a C compiler."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from ..._core.problem import Device
from ..._core.protocols import Launch
from ..._runtime import gpus
from ..._runtime.cuda import driver, tensor_maps
from ..._runtime.cuda.fields import TENSOR_MAP_BYTES, Constant, Field, Number, Pointer, TensorMap, layout
from . import compiler
from .targets import Target
from .writer import ENTRY, Source

MAX_PROGRAMS = 1 << 22  # HIP counts a grid's threads in 32 bits
_SCRATCH_POINTERS = (Constant("Q", 0),) * 2  # Triton appends them to every kernel's parameters

_pack_address = struct.Struct("=Q").pack_into


class TritonStep(NamedTuple):
    description: str
    device: Device
    target: Target
    source: Source
    fields: tuple[Field, ...]
    programs: int

    def load(self) -> Launch:
        binary, function = _function(self.source, self.target, self.device)
        threads = binary.warps * self.target.warp_size
        start = gpus.runtime(self.device.kind).launcher(
            self.device.ordinal, function, self.programs, threads, binary.shared_bytes, self.target.has_tma
        )
        fields = (*self.fields, *_SCRATCH_POINTERS)
        offsets, size = layout(fields)
        template, boxes = bytearray(size), iter(binary.boxes)
        addresses, values, encoded = [], [], []
        for offset, field in zip(offsets, fields, strict=True):
            if isinstance(field, Constant):
                template[offset : offset + len(field.packed)] = field.packed
            elif isinstance(field, Number):
                values.append((struct.Struct("=" + field.format).pack_into, offset, field.position))
            elif isinstance(field, Pointer):
                addresses.append((offset, field.view.slot, field.view.offset))
            else:
                box, swizzle = next(boxes)
                field = field._replace(box=tuple(reversed(box)), swizzle=swizzle)
                with driver.context(self.device.ordinal):
                    rest = tensor_maps.after_address(field)
                if rest is None:
                    encoded.append((offset, field))
                else:
                    template[offset + 8 : offset + TENSOR_MAP_BYTES] = rest
                    addresses.append((offset, field.view.slot, field.view.offset))
        pool: list[tuple[Any, Any]] = []  # each launch in progress has a buffer of its own

        def launch(pointers: Sequence[int], numbers: Sequence[Any], stream: int) -> None:
            try:
                buffer, arguments = pool.pop()
            except IndexError:
                buffer = (ctypes.c_char * size).from_buffer_copy(template)
                arguments = (ctypes.c_void_p * len(offsets))(*(ctypes.addressof(buffer) + x for x in offsets))
            for offset, slot, shift in addresses:
                _pack_address(buffer, offset, pointers[slot] + shift)
            for pack_into, offset, position in values:
                pack_into(buffer, offset, numbers[position])
            for offset, field in encoded:
                buffer[offset : offset + TENSOR_MAP_BYTES] = self._encode(field, pointers)
            start(arguments, stream)
            pool.append((buffer, arguments))

        return launch

    def _encode(self, field: TensorMap, pointers: Sequence[int]) -> bytes:
        with driver.context(self.device.ordinal):
            return tensor_maps.encode(field, pointers[field.view.slot] + field.view.offset)


@cache
def _function(source: Source, target: Target, device: Device) -> tuple[compiler.Binary, int]:
    binary = compiler.binary(source, target)
    return binary, gpus.runtime(device.kind).load_function(device.ordinal, binary.image, ENTRY)
