"""The one model of quantised weights, which every format maps to without loss."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core import dtypes
from .._core.blocks import PLANES, SUPER_BLOCK
from .._core.sizes import ceil_div
from .namespace import is_array

_PLANE_TYPES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "uint8", "int8")


class Weights(NamedTuple):
    """An (N, K) or (G, N, K) matrix. Each row is cut into blocks, and the last may be short.

        row_scales * (super_scales * scales * (table[codes] - zeros) + super_minimums * minimums)

    A term that is None is left out. The arrays beside the codes have any of `_PLANE_TYPES`.
    On their way into a `Packed`, the codes may be a `DeviceArray`, and then so may any plane.
    """

    format: str
    codes: NDArray[Any]  # one in each element: uint8, or float8_e4m3fn
    bits: int  # in which a code is held, 4 or 8
    block_size: int
    scales: NDArray[Any]  # (..., N, blocks), as are the next two
    zeros: NDArray[Any] | float = 0.0
    minimums: NDArray[Any] | None = None
    super_scales: NDArray[Any] | None = None  # one for each SUPER_BLOCK weights of a row, as is the next
    super_minimums: NDArray[Any] | None = None
    row_scales: NDArray[Any] | None = None  # one for each row that is not empty
    table: NDArray[np.float32] | None = None  # of 16 values
    permutation: NDArray[np.int32] | None = None  # (..., K): the true column of each of the codes' columns

    @property
    def planes(self) -> dict[str, NDArray[Any]]:
        """The arrays that hold a number for each run of weights."""
        return {name: x for name in PLANES if is_array(x := getattr(self, name))}

    def span(self, plane: str) -> int:
        """How many weights of a row share a number of this plane."""
        k = self.codes.shape[-1]
        return max(k, 1) if plane == "row_scales" else SUPER_BLOCK if "super" in plane else self.block_size

    def values(self) -> NDArray[np.float32]:
        k, one = self.codes.shape[-1], np.float32(1)
        spread = {
            name: plane.astype(np.float32).repeat(min(self.span(name), k), -1)[..., :k]
            for name, plane in self.planes.items()
        }
        values = self.codes.astype(np.float32) if self.table is None else self.table[self.codes]
        with np.errstate(all="ignore"):  # a checkpoint may hold scales that are not finite
            values -= spread.get("zeros", self.zeros)
            values *= spread.get("super_scales", one) * spread["scales"]
            if "minimums" in spread:
                values += spread.get("super_minimums", one) * spread["minimums"]
            values *= spread.get("row_scales", one)
        if self.permutation is None:
            return values
        return np.take_along_axis(values, np.argsort(self.permutation)[..., None, :], -1)

    def check(self) -> None:
        """Raises a ValueError that names the part which does not fit the others."""
        codes, is_float = self.codes, self.codes.dtype == dtypes.FLOAT8_E4M3.numpy
        if codes.ndim not in (2, 3) or not (is_float or codes.dtype == np.uint8):
            raise ValueError(
                f"codes must be (N, K) or (G, N, K) bytes, not {codes.dtype} of shape {codes.shape}"
            )
        if self.bits not in (4, 8) or (self.bits == 4 and (is_float or codes.max(initial=0) > 15)):
            raise ValueError(f"the codes cannot be held in {self.bits} bits")
        if not (isinstance(self.format, str) and self.format):
            raise ValueError(f"format must be a name, not {self.format!r}")
        if type(self.block_size) is not int or self.block_size < 1:
            raise ValueError(f"block_size must be a positive integer, not {self.block_size!r}")
        *rows, k = codes.shape
        for name, plane in self.planes.items():
            if plane.shape != (shape := (*rows, ceil_div(k, self.span(name)))):
                raise ValueError(
                    f"{name} has shape {plane.shape}, but codes of shape {codes.shape} need {shape}"
                )
            if plane.dtype.name not in _PLANE_TYPES:
                raise ValueError(f"{name} is {plane.dtype}, but must be one of {', '.join(_PLANE_TYPES)}")
            if "super" in name and (SUPER_BLOCK // 2 % self.block_size or k % SUPER_BLOCK):
                raise ValueError(
                    f"{name} needs rows of whole runs of {SUPER_BLOCK}, each of two blocks or more"
                )
        if self.table is not None and (self.bits != 4 or self.table.shape != (16,)):
            raise ValueError("table must hold 16 values, for codes of 4 bits")
        if (order := self.permutation) is not None and (
            order.shape != (*rows[:-1], k) or (np.sort(order) != np.arange(k)).any()
        ):
            raise ValueError(f"permutation must name each of the {k} columns once")
