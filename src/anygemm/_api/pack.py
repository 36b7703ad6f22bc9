"""Weights rearranged once, for many products."""

from __future__ import annotations

import itertools
import struct
import sys
import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _engines
from .._arrays import Adapter, Layout, adapter_for, to_array
from .._core import dtypes
from .._core.panels import Panels
from .._core.problem import CPU, Device
from .._core.view import dense_strides
from .._runtime import forking, gpus

FORMAT_VERSION = 1
_LINE = 128  # panels and GPU rows start on a cache line

_keys: dict[Hashable, int] = {}  # a number for each layout, which is quicker to compare
_serials = itertools.count()


def pack(b: Any) -> Packed:
    """Take a snapshot of the (K, N) matrix `b`, in the layout that its device multiplies fastest.

    The result is accepted wherever `b` is, has no gradient, and can be pickled and loaded on any machine.
    """
    if isinstance(b, Packed):
        return b
    if (compiler := sys.modules.get("torch.compiler")) and getattr(compiler, "is_dynamo_compiling", bool)():
        packed: Packed = compiler.disable(pack)(b)  # the compiler cannot follow work on raw bytes
        return packed
    array, adapter = to_array(b, "b")
    array = adapter.detached(array) if hasattr(adapter, "detached") else array
    layout = adapter.layout(array, "b")
    if len(layout.shape) != 2:
        raise ValueError(f"pack takes one (K, N) matrix, but b has shape {layout.shape}")
    elements = _elements(adapter.to_bytes(array), layout.dtype, layout.shape)
    return Packed(elements, layout.dtype, layout.device, lender=adapter)


def pack_scaled(levels: NDArray[Any], scales: NDArray[Any], sums: NDArray[Any]) -> Packed:
    """The float32 matrix `levels * scales`, for products on the CPU that may round each row of `a` to int8.

    It must not be empty, nor be split by an epilogue. `sums` has the sum of each column of `levels`.
    """
    packed = Packed(levels.view(np.uint8), dtypes.INT8, CPU, trailer=np.array([scales, sums], np.float32))
    assert packed._panels
    packed._panels = packed._panels._replace(scaled=True)
    packed._set_layout(dtypes.FLOAT32, levels.shape, CPU)
    return packed


class Packed:
    """What `pack` returns. `shape` is (K, N), and `dtype` the name of the element type."""

    def __init__(
        self,
        elements: NDArray[Any],
        dtype: dtypes.DType,
        device: Device,
        in_panels: bool = True,
        lender: Adapter | None = None,
        trailer: NDArray[Any] | None = None,
    ) -> None:
        self._panels: Panels | None = None
        if in_panels and device == CPU and elements.size:
            with forking.postponed:
                self._panels = _engines.load("cpu").panels(dtype)  # type: ignore[attr-defined]
        # Without panels, each column is a padded row: the layout that every tensor core reads.
        self._geometry = self._panels or Panels(1, 1, _LINE // dtype.size)
        content = self._geometry.arranged(elements).reshape(-1).view(np.uint8)
        if trailer is not None:
            content = np.concatenate([content, trailer.reshape(-1).view(np.uint8)])
        self._memory, self._address = _upload(content, device, lender)
        self._plain_copy: Packed | None = None
        self._set_layout(dtype, elements.shape, device)

    def _set_layout(self, dtype: dtypes.DType, shape: tuple[int, ...], device: Device) -> None:
        self._layout = Layout(
            dtype, shape, dense_strides(shape[::-1], dtype.size, _LINE)[::-1], _LINE, device
        )
        self._key = _keys.setdefault((self._layout, self._panels), next(_serials))
        self._words = struct.pack("2q", self._key, self._address)  # for the native shortcuts

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> str:
        return self._layout.dtype.name

    def __repr__(self) -> str:
        return f"<Packed {self.dtype} {self.shape} on {self._layout.device}>"

    def _inspect(self) -> tuple[Hashable, int]:
        return self._key, self._address

    @property
    def _plain(self) -> Packed:
        """A second copy, for the calls that cannot read panels."""
        if self._plain_copy is None:
            self._plain_copy = Packed(
                self._elements(), self._layout.dtype, self._layout.device, in_panels=False
            )
        return self._plain_copy

    def _elements(self) -> NDArray[Any]:
        adapter = adapter_for(self._memory)
        assert adapter is not None
        stored = _elements(adapter.to_bytes(self._memory), self._layout.dtype, (-1,))
        return self._geometry.matrix(stored, self.shape)

    def __getstate__(self) -> dict[str, Any]:
        """The logical matrix, row-major, so that nothing in it depends on this processor."""
        return {
            "version": FORMAT_VERSION,
            "dtype": self.dtype,
            "shape": self.shape,
            "byteorder": sys.byteorder,
            "device": str(self._layout.device),
            "elements": self._elements().tobytes(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") != FORMAT_VERSION:
            raise ValueError(
                f"this packed matrix has format {state.get('version')!r}, which needs a newer anygemm"
            )
        dtype, content = dtypes.parse(state["dtype"], "the packed matrix"), state["elements"]
        if state["byteorder"] != sys.byteorder:
            content = np.frombuffer(content, f"u{dtype.real.size}").byteswap().tobytes()
        Packed.__init__(self, _elements(content, dtype, state["shape"]), dtype, _find_device(state["device"]))


Packed.__module__ = "anygemm"  # pickles name the class, so they use the name that cannot move


def _elements(content: bytes, dtype: dtypes.DType, shape: tuple[int, ...]) -> NDArray[Any]:
    """Elements as opaque words, which NumPy moves fastest."""
    word = f"u{dtype.size}" if dtype.size <= 8 else f"V{dtype.size}"
    return np.frombuffer(content, word).reshape(shape)


def _upload(content: NDArray[Any], device: Device, lender: Any) -> tuple[Any, int]:
    """The bytes on the device, starting on a cache line, and their address."""
    if device == CPU:
        spare = np.empty(content.size + _LINE, np.uint8)
        memory = spare[-spare.ctypes.data % _LINE :][: content.size]
        memory[:] = content
        return memory, memory.ctypes.data
    if lender is None:  # a pickle names no framework, so the memory comes from the driver
        from .._arrays import dlpack as lender

    block = lender.from_host(content, device)
    return block, lender.address(block)


def _find_device(name: str) -> Device:
    if name == "cpu":
        return CPU
    kind, _, ordinal = name.partition(":")
    present = [gpus.runtime(each) for each in ("cuda", "hip") if gpus.runtime(each).device_count()]
    if int(ordinal) < gpus.runtime(kind).device_count():
        return gpus.runtime(kind).device(int(ordinal))
    device = present[0].device(0) if present else CPU
    warnings.warn(f"this matrix was packed on {name}, which is not here; it is now on {device}", stacklevel=3)
    return device
