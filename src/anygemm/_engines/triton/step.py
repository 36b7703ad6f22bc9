"""Launches a Triton binary through the driver: Triton's own launcher is slower, and needs a C compiler."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from ..._core.problem import Device
from ..._core.protocols import Launch
from ..._runtime import gpus
from ..._runtime.cuda.fields import Constant, Field, TensorMap
from ..._runtime.drivers import LaunchGeometry
from . import compiler
from .targets import Target
from .writer import KernelSource

MAX_PROGRAMS = 1 << 22  # HIP counts a grid's threads in 32 bits
_SCRATCH_POINTERS = (Constant("Q", 0),) * 2  # Triton appends them to every kernel's parameters


class TritonStep(NamedTuple):
    description: str
    device: Device
    target: Target
    source: KernelSource
    fields: tuple[Field, ...]
    programs: int

    def load(self) -> Launch:
        binary, function = _function(self.source, self.target, self.device)
        boxes = iter(binary.boxes)

        def as_compiled(field: TensorMap) -> TensorMap:
            box, swizzle = next(boxes)
            return field._replace(box=tuple(reversed(box)), swizzle=swizzle)

        fields = [as_compiled(field) if isinstance(field, TensorMap) else field for field in self.fields]
        threads = binary.warps * self.target.warp_size
        geometry = LaunchGeometry(self.programs, threads, binary.shared_bytes, self.target.has_tma)
        runtime = gpus.runtime(self.device.kind)
        return runtime.prepare_launch(self.device.ordinal, function, geometry, [*fields, *_SCRATCH_POINTERS])


@cache
def _function(source: KernelSource, target: Target, device: Device) -> tuple[compiler.Binary, int]:
    binary = compiler.binary(source, target)
    return binary, gpus.runtime(device.kind).load_function(device.ordinal, binary.image, source.name)
