"""Launching a generated kernel for the price of one `struct.pack_into` and one driver call."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_size_t, c_void_p
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from ..._core.problem import Device
from ..._core.protocols import Launch
from . import driver, nvrtc, tensor_maps
from .fields import TENSOR_MAP_BYTES, Constant, Field, Number, Pointer, TensorMap, layout

__all__ = ["Constant", "Field", "KernelStep", "Number", "Pointer", "TensorMap"]

_STATIC_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES, _LARGE_CLUSTERS = 1, 8, 14  # CUfunction_attribute
_CLUSTER_DIMENSION, _DEPENDENT_LAUNCH = 4, 6  # CUlaunchAttributeID
_PORTABLE_CLUSTER = 8
_CONFIG = struct.Struct("=3I3II4xQQI4x")  # CUlaunchConfig: grid, block, shared, stream, attributes, count
_STREAM_OFFSET = 32
_ATTRIBUTE = struct.Struct("=I4x3I52x")  # CUlaunchAttribute

# A buffer holds the launch configuration and then the kernel's argument. Each launch in progress takes one
# of its own from the pool, which makes launching safe from any number of threads.
_LAUNCHER = """
def make(constants, pack_into, pool, new_buffer, launch_kernel, function, retry, encode):
    {constants}, = constants
    def launch(pointers, numbers, stream):
        try:
            taken = pool.pop()
        except IndexError:
            taken = new_buffer()
        buffer, config, arguments, _ = taken
        pack_into(buffer, 0, {values})
        if launch_kernel(config, function, arguments, None):
            retry(config, arguments)
        pool.append(taken)
    return launch
"""

_functions: dict[tuple[int, str, str], int] = {}
_loading: dict[tuple[int, str, str], threading.Lock] = {}  # so that threads that race compile once
_attribute_lists: dict[tuple[int, bool], Any] = {}  # kept for good, since launches hold their addresses


@dataclass(frozen=True)
class KernelStep:
    """A kernel whose one parameter is a `const __grid_constant__` struct with the members `fields`.

    From sm_90 it may start before the previous kernel ends, so it must call `wait_for_previous_kernel()`
    before it touches global memory.
    """

    description: str
    device: Device
    source: str = field(repr=False)
    entry: str
    grid: int | tuple[int, ...]
    block: int | tuple[int, ...]
    shared_bytes: int  # dynamic
    fields: Sequence[Field]
    cluster: int = 1  # blocks along x

    def load(self) -> Launch:
        ordinal = self.device.ordinal
        offsets, size = layout(self.fields)
        with driver.loading(ordinal):
            function = c_void_p.from_param(self._function(size))
            packing = _Packing()
            config = self._config()
            packing.constant(0, config[:_STREAM_OFFSET])
            packing.variable(_STREAM_OFFSET, "Q", "stream")
            packing.constant(_STREAM_OFFSET + 8, config[_STREAM_OFFSET + 8 :])
            for index, (offset, member) in enumerate(zip(offsets, self.fields, strict=True)):
                packing.add(_CONFIG.size + offset, member, index)
        launch_kernel = driver.library().cuLaunchKernelEx

        def new_buffer() -> tuple[Any, ...]:
            buffer = ctypes.create_string_buffer(_CONFIG.size + size)
            argument = c_void_p(ctypes.addressof(buffer) + _CONFIG.size)
            return buffer, byref(buffer), byref(argument), argument

        def retry(config: Any, arguments: Any) -> None:
            # The function belongs to one context, so the driver refuses it under none or another, even on
            # the null stream. Finding that out by failing keeps the question off the warm path.
            with driver.context(ordinal):
                driver.check(launch_kernel(config, function, arguments, None), f"launching {self.entry}")

        def encode(index: int, pointers: Sequence[int]) -> bytes:
            member = self.fields[index]
            assert isinstance(member, TensorMap)
            with driver.context(ordinal):
                return tensor_maps.encode(member, pointers[member.view.slot] + member.view.offset)

        make = _launcher(len(packing.constants), ", ".join(packing.values))
        pack_into = struct.Struct(packing.format).pack_into
        return make(packing.constants, pack_into, [], new_buffer, launch_kernel, function, retry, encode)

    def _function(self, argument_bytes: int) -> int:
        key = self.device.ordinal, self.source, self.entry
        with _loading.setdefault(key, threading.Lock()):
            if key not in _functions:
                binary = nvrtc.compile(self.source, self.device.capability)
                _functions[key] = _load_function(binary, self.entry, self.device, argument_bytes)
        if self.cluster > _PORTABLE_CLUSTER:
            driver.call("cuFuncSetAttribute", c_void_p(_functions[key]), _LARGE_CLUSTERS, 1)
        return _functions[key]

    def _config(self) -> bytes:
        dependent = self.device.capability >= (9, 0)
        attributes = [_ATTRIBUTE.pack(_DEPENDENT_LAUNCH, 1, 0, 0)] if dependent else []
        if self.cluster > 1:
            attributes.append(_ATTRIBUTE.pack(_CLUSTER_DIMENSION, self.cluster, 1, 1))
        fresh = ctypes.create_string_buffer(b"".join(attributes))
        address = ctypes.addressof(_attribute_lists.setdefault((self.cluster, dependent), fresh))
        sizes = *_three(self.grid), *_three(self.block)
        return _CONFIG.pack(*sizes, self.shared_bytes, 0, address, len(attributes))


class _Packing:
    """The format and values of a `pack_into`, with each run of constant bytes joined into one value."""

    def __init__(self) -> None:
        self.constants: list[Any] = []
        self.values: list[str] = []
        self._formats: list[str] = []
        self._end = 0

    @property
    def format(self) -> str:
        return "=" + "".join(self._formats)

    def add(self, offset: int, member: Field, index: int) -> None:
        if isinstance(member, Constant):
            self.constant(offset, member.packed)
        elif isinstance(member, Number):
            self.variable(offset, member.format, f"numbers[{member.position}]")
        elif isinstance(member, Pointer):
            self._address(offset, member)
        elif (rest := tensor_maps.after_address(member)) is not None:
            self._address(offset, member)
            self.constant(offset + 8, rest)
        else:
            self.variable(offset, f"{TENSOR_MAP_BYTES}s", f"encode({index}, pointers)")

    def constant(self, offset: int, content: bytes) -> None:
        run = bytes(offset - self._end) + content
        if self.values and self.values[-1] == f"c{len(self.constants) - 1}":
            run = self.constants.pop() + run
            del self.values[-1], self._formats[-1]
        self.values.append(self._named(run))
        self._formats.append(f"{len(run)}s")
        self._end = offset + len(content)

    def variable(self, offset: int, format: str, value: str) -> None:
        self._formats.append(f"{offset - self._end}x{format}")
        self.values.append(value)
        self._end = offset + struct.calcsize("=" + format)

    def _address(self, offset: int, member: Pointer | TensorMap) -> None:
        view = member.view
        shift = f" + {self._named(view.offset)}" if view.offset else ""
        self.variable(offset, "Q", f"pointers[{view.slot}]{shift}")

    def _named(self, value: Any) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"


@lru_cache(maxsize=512)
def _launcher(constant_count: int, values: str) -> Callable[..., Launch]:
    constants = ", ".join(f"c{index}" for index in range(constant_count))
    namespace: dict[str, Callable[..., Launch]] = {}
    exec(_LAUNCHER.format(constants=constants, values=values), namespace)
    return namespace["make"]


def _load_function(binary: bytes, entry: str, device: Device, argument_bytes: int) -> int:
    module, function, static = c_void_p(), c_void_p(), c_int()
    driver.call("cuModuleLoadData", byref(module), binary)
    driver.call("cuModuleGetFunction", byref(function), module, entry.encode())
    driver.call("cuFuncGetAttribute", byref(static), _STATIC_SHARED_BYTES, function)
    driver.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, device.shared_bytes - static.value)
    if hasattr(driver.library(), "cuFuncGetParamInfo"):  # since CUDA 12.4
        size = c_size_t()
        driver.call("cuFuncGetParamInfo", function, c_size_t(0), byref(c_size_t()), byref(size))
        if size.value != argument_bytes:
            raise RuntimeError(f"{entry} takes {size.value} bytes, but its fields fill {argument_bytes}")
    assert function.value
    return function.value


def _three(sizes: int | tuple[int, ...]) -> tuple[int, ...]:
    return (sizes, 1, 1) if isinstance(sizes, int) else (*sizes, 1, 1)[:3]
