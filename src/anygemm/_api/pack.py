"""Weights rearranged once, for many products."""

from __future__ import annotations

import itertools
import re
import struct
import sys
import warnings
from collections.abc import Hashable, Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _engines
from .._arrays import Layout
from .._core import dtypes
from .._core.blocks import PANEL, Blocks
from .._core.imported import is_compiling, loaded_torch
from .._core.panels import Panels
from .._core.problem import CPU, Device, Encoding
from .._core.view import dense_strides
from .._quantised import layout, storage
from .._quantised.namespace import finished, is_on_device, on_device_of, to_host
from .._quantised.tensors import Place, in_place, on_host, together
from .._quantised.weights import Weights
from .._runtime import forking, gpus

_PLAIN_VERSION, _QUANTISED_VERSION = 1, 2  # of a pickle
_LINE = 128  # panels and GPU rows start on a cache line

_keys: dict[Hashable, int] = {}  # a number for each layout, which is quicker to compare
_serials = itertools.count()


def pack(b: Any) -> Packed:
    """Take a snapshot of `b`, which is (K, N) or (G, K, N), in the layout that its device multiplies fastest.

    The result is accepted wherever `b` is, has no gradient, and can be pickled and loaded on any machine.
    """
    if isinstance(b, Packed):
        return b
    if is_compiling():
        packed: Packed = loaded_torch().compiler.disable(pack)(b)  # it cannot follow work on raw bytes
        return packed
    return Packed(*on_host(b, "b"))


def pack_quantised(weights: Weights, place: Place) -> Packed:
    weights.check()
    return Packed(weights, place)


def pack_scaled(levels: NDArray[Any], scales: NDArray[Any], sums: NDArray[Any]) -> Packed:
    """The float32 matrix `levels * scales`, for products on the CPU that may round each row of `a` to int8.

    It must not be empty, nor be split by an epilogue. `sums` has the sum of each column of `levels`.
    """
    packed = Packed(levels, Place(), trailer=np.array([scales, sums], np.float32))
    panels = packed._encoding
    assert isinstance(panels, Panels)
    packed._describe(packed._layout._replace(dtype=dtypes.FLOAT32), panels._replace(scaled=True))
    return packed


def packed_over(
    memory: Any, address: int, described: Layout, encoding: Encoding | None, format: tuple[str, int] | None
) -> Packed:
    """A matrix that reads bytes which are already arranged, with no copy."""
    packed = object.__new__(Packed)
    packed._plain_copy, packed._format, packed._memory, packed._address = None, format, memory, address
    packed._describe(described, encoding)
    return packed


def from_arrays(arrays: Mapping[str, Any]) -> Packed:
    """The packed matrix whose `to_arrays()` gave these. It is on the device that they are on."""
    if not isinstance(arrays, Mapping):
        raise TypeError(f"arrays must be a dict, as to_arrays gives, not {type(arrays).__name__}")
    small = {name: on_host(x, name) for name, x in arrays.items() if name in storage.READ_ON_HOST}
    large = {name: in_place(x, name) for name, x in arrays.items() if name not in small}
    stored = {name: array for name, (array, _) in small.items()} | together(large)
    with on_device_of(stored.get("codes")):
        matrix = storage.from_arrays(stored)
        return Packed(matrix, (large["codes"] if isinstance(matrix, Weights) else small["elements"])[1])


class Packed:
    """What `pack`, `quantize` and the functions of `formats` return. `shape` is (K, N) or (G, K, N)."""

    def __init__(
        self,
        matrix: storage.Matrix,
        place: Place,
        in_panels: bool = True,
        trailer: NDArray[Any] | None = None,
    ) -> None:
        self._plain_copy: Packed | None = None
        self._format: tuple[str, int] | None = None  # its name, and the size of its blocks
        encoding: Encoding | None = None
        if isinstance(matrix, Weights):
            *batch, n, k = matrix.codes.shape
            self._format, encoding = (
                (matrix.format, matrix.block_size),
                layout.encoding_of(matrix, place.device),
            )
            content = layout.arranged(matrix, encoding)
            # As bytes, they leave the type of a product to `a`. The encoding has their strides.
            described = Layout(dtypes.UINT8, (*batch, k, n), (0,) * matrix.codes.ndim, _LINE, place.device)
        else:
            described = _layout_by_columns(matrix, place.device)
            if in_panels and place.device == CPU and matrix.size and matrix.ndim == 2:
                with forking.postponed:
                    encoding = _engines.load("cpu").panels(described.dtype)  # type: ignore[attr-defined]
            words = matrix.view(_word(described.dtype))  # opaque, as NumPy moves those fastest
            content = geometry_of(encoding, described.dtype).arranged(words).reshape(-1).view(np.uint8)
        if trailer is not None:
            content = np.concatenate([content, trailer.reshape(-1).view(np.uint8)])
        self._memory, self._address = _upload(content, place)
        self._describe(described, encoding)

    def _describe(self, described: Layout, encoding: Encoding | None) -> None:
        self._layout, self._encoding = described, encoding
        self._key = _keys.setdefault((described, encoding), next(_serials))
        self._words = struct.pack("2q", self._key, self._address)  # for the native shortcuts

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> str:
        """The name of the element type. A quantised matrix is held in "uint8"."""
        return self._layout.dtype.name

    @property
    def format(self) -> str | None:
        """The name of the quantised format, or None for what `pack` made."""
        return self._format and self._format[0]

    @property
    def nbytes(self) -> int:
        """The memory that it takes on its device."""
        return prod(self._memory.shape) + (self._plain_copy.nbytes if self._plain_copy else 0)

    def unpack(self) -> NDArray[Any]:
        """The values as a NumPy array, in float32 if they are quantised."""
        matrix = self._matrix()
        return matrix.values().mT if isinstance(matrix, Weights) else matrix.copy()

    def to(self, device: Any) -> Packed:
        """The same matrix on "cpu" or a GPU, such as "cuda:0". It is this one if it is there already."""
        found = _named_device(str(device))
        if found is None:
            raise ValueError(f'device must be "cpu" or a GPU that is here, such as "cuda:0", not {device!r}')
        return self if found == self._layout.device else self._copied(Place(found))

    def to_arrays(self) -> dict[str, NDArray[np.uint8]]:
        """NumPy arrays that safetensors can store, and that `formats.from_arrays` reads on any machine."""
        return storage.to_arrays(self._matrix())

    def __repr__(self) -> str:
        return f"<Packed {self.format or self.dtype} {self.shape} on {self._layout.device}>"

    def _inspect(self) -> tuple[Hashable, int]:
        return self._key, self._address

    @property
    def _plain(self) -> Packed:
        """A second copy, for the calls that cannot read panels."""
        if self._plain_copy is None:
            self._plain_copy = Packed(self._matrix(), Place(self._layout.device), in_panels=False)
        return self._plain_copy

    def _for_precision(self, precision: str) -> Packed:
        """This quantised matrix, arranged for products that have this precision and do not split it."""
        encoding, (*batch, k, n) = self._encoding, self.shape
        assert isinstance(encoding, Blocks)
        if self._layout.device != CPU or encoding.is_in_panels or batch or n % PANEL or not k * n:
            return self
        with forking.postponed:
            if not _engines.load("cpu").gains_by_panels(encoding, precision):  # type: ignore[attr-defined]
                return self
        memory = _upload(layout.rearranged(self._content(), encoding, self.shape), Place())
        return packed_over(*memory, self._layout, encoding._replace(is_in_panels=True), self._format)

    def _copied(self, place: Place) -> Packed:
        if not isinstance(self._encoding, Blocks) or place.device.kind != self._layout.device.kind:
            return Packed(self._matrix(), place)  # each kind of device has its own layout
        described = self._layout._replace(device=place.device)
        return packed_over(*_upload(self._content(), place), described, self._encoding, self._format)

    def _transposed(self) -> Packed:
        """The same quantised memory, for the products of a backward pass alone."""
        assert isinstance(self._encoding, Blocks)
        described, encoding = self._layout.transposed(), self._encoding.transposed()
        return packed_over(self._memory, self._address, described, encoding, self._format)

    def _content(self) -> NDArray[np.uint8]:
        return on_host(self._memory, "a packed matrix")[0]

    def _matrix(self) -> storage.Matrix:
        if isinstance(self._encoding, Blocks):
            assert self._format
            return layout.weights_in(self._content(), self._encoding, self.shape, *self._format)
        dtype = self._layout.dtype
        words = geometry_of(self._encoding, dtype).matrix(self._content().view(_word(dtype)), self.shape)
        return words.view(dtype.numpy)

    def __getstate__(self) -> dict[str, Any]:
        """The logical matrix, so that nothing in it depends on this processor."""
        matrix, device = self._matrix(), str(self._layout.device)
        if isinstance(matrix, Weights):
            arrays = {name: array.tobytes() for name, array in storage.to_arrays(matrix).items()}
            return {"version": _QUANTISED_VERSION, "device": device, "arrays": arrays}
        return {
            "version": _PLAIN_VERSION,
            "dtype": self.dtype,
            "shape": self.shape,
            "byteorder": sys.byteorder,
            "device": device,
            "elements": matrix.tobytes(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.get("version")) == _QUANTISED_VERSION:
            matrix = storage.from_arrays(
                {name: np.frombuffer(x, "u1") for name, x in state["arrays"].items()}
            )
        elif version == _PLAIN_VERSION:
            dtype, content = dtypes.parse(state["dtype"], "the packed matrix"), state["elements"]
            if state["byteorder"] != sys.byteorder:
                content = np.frombuffer(content, f"u{dtype.real.size}").byteswap().tobytes()
            matrix = np.frombuffer(content, dtype.numpy).reshape(state["shape"])
        else:
            raise ValueError(f"this packed matrix has format {version!r}, which needs a newer anygemm")
        Packed.__init__(self, matrix, Place(_device_or_another(state["device"])))


Packed.__module__ = "anygemm"  # pickles name the class, so they use the name that cannot move


def geometry_of(encoding: Encoding | None, dtype: dtypes.DType) -> Panels:
    """Without panels, each column is a padded row: the layout that every tensor core reads."""
    return encoding if isinstance(encoding, Panels) else Panels(1, 1, _LINE // dtype.size)


def _layout_by_columns(matrix: NDArray[Any], device: Device) -> Layout:
    if matrix.ndim not in (2, 3):
        raise ValueError(f"pack takes a (K, N) matrix, or (G, K, N), but b has shape {matrix.shape}")
    dtype, shape = dtypes.parse(matrix.dtype, "b"), matrix.mT.shape
    return Layout(dtype, shape, dense_strides(shape, dtype.size, _LINE), _LINE, device).transposed()


def _word(dtype: dtypes.DType) -> str:
    return f"u{dtype.size}" if dtype.size <= 8 else f"V{dtype.size}"


def _upload(content: NDArray[Any], place: Place) -> tuple[Any, int]:
    """The bytes on the device, starting on a cache line, and their address."""
    if place.device == CPU:
        spare = np.empty(content.size + _LINE, np.uint8)
        memory = spare[-spare.ctypes.data % _LINE :][: content.size]
        memory[:] = to_host(content)
        return memory, memory.ctypes.data
    lender: Any = place.lender
    if lender is None:  # no framework is named, so the memory comes from the driver
        from .._arrays import dlpack as lender

    block = finished(content) if is_on_device(content) else lender.from_host(content, place.device)
    return block, lender.address(block)


def _named_device(name: str) -> Device | None:
    if match := re.fullmatch(r"(cuda|hip)(?::(\d+))?", name):
        runtime, ordinal = gpus.runtime(match[1]), int(match[2] or 0)
        return runtime.device(ordinal) if ordinal < runtime.device_count() else None
    return CPU if name == "cpu" else None


def _device_or_another(name: str) -> Device:
    if found := _named_device(name):
        return found
    device = _named_device("cuda") or _named_device("hip") or CPU
    warnings.warn(f"this matrix was packed on {name}, which is not here; it is now on {device}", stacklevel=3)
    return device
