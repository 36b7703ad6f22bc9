"""A step that runs one kernel, generated as CUDA C++."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_void_p
from dataclasses import dataclass, field

from ..._core.problem import Device
from ..._core.protocols import Launch, Resizer
from ..drivers import LaunchGeometry
from . import driver, launcher, nvrtc
from .fields import Constant, Field, Number, Pointer, RowsField, TensorMap, layout

__all__ = ["Constant", "CudaStep", "Field", "Number", "Pointer", "TensorMap"]

_LARGE_CLUSTERS = 14  # CUfunction_attribute
_PORTABLE_CLUSTER = 8

_functions: dict[tuple[int, nvrtc.CudaSource, str], int] = {}
_loading: dict[tuple[int, nvrtc.CudaSource, str], threading.Lock] = {}  # so racing threads compile once


@dataclass(frozen=True)
class CudaStep:
    """A kernel whose one parameter is a `const __grid_constant__` struct with the members `fields`.

    The source may call it KERNEL_NAME, which is defined as `entry`.

    From sm_90 it may start before the previous kernel ends, so it must call `wait_for_previous_kernel()`
    before it touches global memory.
    """

    description: str
    device: Device
    source: nvrtc.CudaSource = field(repr=False)
    entry: str
    grid: int | tuple[int, ...]
    block: int | tuple[int, ...]
    shared_bytes: int  # dynamic
    fields: Sequence[Field]
    cluster: int = 1  # blocks along x
    rows_at: Sequence[RowsField] = ()  # where the fields hold M; empty if the launch cannot be resized

    @property
    def named_source(self) -> nvrtc.CudaSource:
        return self.source._replace(text=f"#define KERNEL_NAME {self.entry}\n{self.source.text}")

    @property
    def can_drop_rows(self) -> bool:
        return bool(self.rows_at)

    def load(self) -> Launch:
        return launcher.prepare(*self._loaded(), self.fields, as_one_struct=True)

    def load_resizer(self) -> Resizer:
        return launcher.resizer(*self._loaded(), self.fields, self.rows_at)

    def _loaded(self) -> tuple[int, int, LaunchGeometry]:
        ordinal, function = self.device.ordinal, self._function()
        if self.cluster > _PORTABLE_CLUSTER:
            with driver.loading(ordinal):
                driver.call("cuFuncSetAttribute", c_void_p(function), _LARGE_CLUSTERS, 1)
        is_dependent = self.device.capability >= (9, 0)
        geometry = LaunchGeometry(self.grid, self.block, self.shared_bytes, is_dependent, self.cluster)
        return ordinal, function, geometry

    def _function(self) -> int:
        key = self.device.ordinal, self.source, self.entry
        with _loading.setdefault(key, threading.Lock()):
            if key not in _functions:
                binary = nvrtc.compile(self.named_source, self.device.capability)
                function = driver.load_function(self.device.ordinal, binary, self.entry)
                self._check_argument_size(function)
                _functions[key] = function
        return _functions[key]

    def _check_argument_size(self, function: int) -> None:
        if not hasattr(driver.library(), "cuFuncGetParamInfo"):  # before CUDA 12.4
            return
        size, (_, filled) = c_size_t(), layout(self.fields)
        with driver.loading(self.device.ordinal):
            driver.call("cuFuncGetParamInfo", c_void_p(function), c_size_t(0), byref(c_size_t()), byref(size))
        if size.value != filled:
            raise RuntimeError(f"{self.entry} takes {size.value} bytes, but its fields fill {filled}")
