"""The members of a kernel's one argument, a struct, and where C's rules put them."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from ..._core.dtypes import DType
from ..._core.sizes import round_up
from ..._core.view import View

TENSOR_MAP_BYTES = 128


class Pointer(NamedTuple):
    """The address of the view's first element."""

    view: View


class Number(NamedTuple):
    """One of the launch's numbers, as a `double` or an `i64`."""

    position: int
    dtype: DType

    @property
    def format(self) -> str:
        return "d" if self.dtype.kind == "float" else "q"


class Constant(NamedTuple):
    """A value in one of the `struct` module's formats, or an array of them."""

    format: str
    value: float | tuple[float, ...]

    @property
    def packed(self) -> bytes:
        values = self.value if isinstance(self.value, tuple) else (self.value,)
        return struct.pack(f"={len(values)}{self.format}", *values)


class TensorMap(NamedTuple):
    """A tiled TMA descriptor that starts at the view's first element. Reads out of bounds give zeros.

    Axes come innermost first, as in the driver. `strides` count bytes and leave out the innermost axis.
    """

    view: View
    element_size: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int = 128  # bytes: 0, 32, 64 or 128
    l2_promotion: int = 256  # bytes: 0, 64, 128 or 256
    rounds_to_tf32: bool = False  # wgmma would truncate float32


Field = Pointer | Number | Constant | TensorMap


class RowsField(NamedTuple):
    """A place in a kernel's argument that holds the caller's M."""

    field: int  # its position
    entry: int  # among a constant's values, or a tensor map's dims

    def changed(self, fields: Sequence[Field], m: int) -> Constant | TensorMap:
        old, at = fields[self.field], self.entry
        if isinstance(old, TensorMap):
            return TensorMap(old.view, old.element_size, (*old.dims[:at], m, *old.dims[at + 1 :]), *old[3:])
        assert isinstance(old, Constant) and isinstance(old.value, tuple)
        return Constant(old.format, (*old.value[:at], m, *old.value[at + 1 :]))


def layout(fields: Sequence[Field]) -> tuple[list[int], int]:
    """Each field's offset, and the struct's size."""
    offsets, end, widest = [], 0, 1
    for field in fields:
        if isinstance(field, Constant):
            alignment, size = struct.calcsize("=" + field.format), len(field.packed)
        else:
            alignment = size = TENSOR_MAP_BYTES if isinstance(field, TensorMap) else 8
        end = round_up(end, alignment)
        offsets.append(end)
        end += size
        widest = max(widest, alignment)
    return offsets, round_up(end, widest)
