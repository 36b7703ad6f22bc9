"""GGUF's tensor types. A row is a series of records, each with the codes and scales of a run of weights."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from .._core import dtypes
from .._core.blocks import E2M1
from .encodings import fields, held_bits, narrowest
from .namespace import Array, bands, empty, is_array, joined, looked_up
from .weights import Weights

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

_Parts = dict[str, Any]  # fields of `Weights`


class _Records:
    """Reads one field of every record at a time, in the order of their bytes."""

    def __init__(self, records: Array) -> None:
        self._rest = records

    def bytes(self, size: int) -> Array:
        field, self._rest = self._rest[..., :size], self._rest[..., size:]
        return field

    def half(self) -> Array:
        return self.bytes(2).copy().view("<f2").astype(np.float16, copy=False)

    def negated_half(self) -> Array:
        return (self.half().view(np.int16) ^ -0x8000).view(np.float16)  # a GPU's negation changes a NaN

    def fields(self, count: int, bits: int, run: int) -> Array:
        return fields(self.bytes(count * bits // 8), bits, run)


def _q4_0(read: _Records) -> _Parts:
    return dict(scales=read.half(), codes=read.fields(32, 4, 16), zeros=8.0)


def _q4_1(read: _Records) -> _Parts:
    return dict(scales=read.half(), minimums=read.half(), codes=read.fields(32, 4, 16))


def _five_bit_codes(read: _Records) -> Array:
    codes: Array = read.fields(32, 1, 1) << 4 | read.fields(32, 4, 16)
    return codes


def _q5_0(read: _Records) -> _Parts:
    return dict(scales=read.half(), codes=_five_bit_codes(read), zeros=16.0)


def _q5_1(read: _Records) -> _Parts:
    return dict(scales=read.half(), minimums=read.half(), codes=_five_bit_codes(read))


def _q8_0(read: _Records) -> _Parts:
    return dict(scales=read.half(), codes=read.bytes(32) ^ 0x80, zeros=128.0)


def _q2_k(read: _Records) -> _Parts:
    pairs, codes = read.bytes(16), read.fields(256, 2, 32)
    return dict(
        codes=codes,
        scales=pairs & 15,
        minimums=pairs >> 4,
        super_scales=read.half(),
        super_minimums=read.negated_half(),
    )


def _q3_k(read: _Records) -> _Parts:
    codes = read.fields(256, 1, 32) << 2 | read.fields(256, 2, 32)
    scales = read.fields(16, 4, 8) | read.fields(16, 2, 4) << 4
    return dict(codes=codes, zeros=4.0, scales=scales.view(np.int8) - 32, super_scales=read.half())


def _six_bit_scales(read: _Records) -> _Parts:
    """Reads the header of Q4_K and Q5_K. The last four blocks' top bits are stored in the first four's."""
    parts = dict(super_scales=read.half(), super_minimums=read.negated_half())
    scales, minimums, nibbles = read.bytes(4), read.bytes(4), read.bytes(4)
    parts["scales"] = joined(scales & 63, scales >> 6 << 4 | nibbles & 15)
    parts["minimums"] = joined(minimums & 63, minimums >> 6 << 4 | nibbles >> 4)
    return parts


def _q4_k(read: _Records) -> _Parts:
    return dict(_six_bit_scales(read), codes=read.fields(256, 4, 32))


def _q5_k(read: _Records) -> _Parts:
    return dict(_six_bit_scales(read), codes=read.fields(256, 1, 32) << 4 | read.fields(256, 4, 32))


def _q6_k(read: _Records) -> _Parts:
    codes = read.fields(256, 4, 64) | read.fields(256, 2, 32) << 4
    return dict(codes=codes, zeros=32.0, scales=read.bytes(16).view(np.int8), super_scales=read.half())


def _iq4_nl(read: _Records) -> _Parts:
    return dict(scales=read.half(), codes=read.fields(32, 4, 16))


def _iq4_xs(read: _Records) -> _Parts:
    super_scales, scales = read.half(), read.fields(8, 2, 1) << 4 | read.fields(8, 4, 1)
    return dict(super_scales=super_scales, scales=scales.view(np.int8) - 32, codes=read.fields(256, 4, 16))


def _mxfp4(read: _Records) -> _Parts:
    # Here 255 means 2 ** 128, which no plane can hold. So the scales are halved, and the table is doubled.
    halves = np.ldexp(1.0, np.arange(256) - 128).astype(dtypes.BFLOAT16.numpy)
    return dict(scales=looked_up(halves, read.bytes(1)), codes=read.fields(32, 4, 16))


def _nvfp4(read: _Records) -> _Parts:
    # These scales have no sign and no NaN: 0x7F reads as zero, and 0xFF as the 480 that its fields spell.
    values = (np.arange(256, dtype=np.uint8) & 0x7F).view(dtypes.FLOAT8_E4M3.numpy).astype(np.float32)
    values[0x7F], values[0xFF] = 0, 480
    return dict(scales=looked_up(values, read.bytes(4)), codes=read.fields(64, 4, 8))


class _Type(NamedTuple):
    number: int
    record_bytes: int
    bits: int
    block_size: int
    parse: Callable[[_Records], _Parts]
    table: tuple[float, ...] | None = None


_TYPES = {
    "q4_0": _Type(2, 18, 4, 32, _q4_0),
    "q4_1": _Type(3, 20, 4, 32, _q4_1),
    "q5_0": _Type(6, 22, 5, 32, _q5_0),
    "q5_1": _Type(7, 24, 5, 32, _q5_1),
    "q8_0": _Type(8, 34, 8, 32, _q8_0),
    "q2_k": _Type(10, 84, 2, 16, _q2_k),
    "q3_k": _Type(11, 110, 3, 16, _q3_k),
    "q4_k": _Type(12, 144, 4, 32, _q4_k),
    "q5_k": _Type(13, 176, 5, 32, _q5_k),
    "q6_k": _Type(14, 210, 6, 16, _q6_k),
    "iq4_nl": _Type(20, 18, 4, 32, _iq4_nl, _IQ4),
    "iq4_xs": _Type(23, 136, 4, 32, _iq4_xs, _IQ4),
    "mxfp4": _Type(39, 17, 4, 32, _mxfp4, tuple(2 * value for value in E2M1)),
    "nvfp4": _Type(40, 36, 4, 16, _nvfp4, E2M1),
}


def from_gguf(data: Array, type: object) -> Weights:
    name = _type_name(type)
    kind = _TYPES[name]
    if data.dtype not in (np.uint8, np.int8) or data.ndim not in (2, 3):
        raise ValueError(
            f"data must be bytes of shape (N, bytes a row) or (G, N, bytes a row), "
            f"not {data.dtype} of shape {data.shape}"
        )
    size = data.shape[-1]
    if size % kind.record_bytes:
        raise ValueError(
            f"data has rows of {size} bytes, but {name.upper()} needs a multiple of {kind.record_bytes}"
        )
    parts = _parsed(data.view(np.uint8), kind)
    if parts["scales"].dtype == np.float32:  # NVFP4's, whose type depends on all of them
        parts["scales"] = narrowest(parts["scales"], dtypes.FLOAT8_E4M3, dtypes.FLOAT16)
    table = None if kind.table is None else np.array(kind.table, np.float32)
    return Weights(name, bits=held_bits(kind.bits), block_size=kind.block_size, table=table, **parts)


def _parsed(data: Array, kind: _Type) -> _Parts:
    *rows, size = data.shape
    count = size // kind.record_bytes
    parts: _Parts = {}
    for band in bands(data):
        some = data[band].shape[:-1]
        for field, part in kind.parse(_Records(data[band].reshape(*some, count, kind.record_bytes))).items():
            if not is_array(part):
                parts[field] = part
                continue
            width = count * part.shape[-1]
            if field not in parts:
                parts[field] = empty((*rows, width), part.dtype, data)
            parts[field][band] = part.reshape(*some, width)
    return parts


def _type_name(type: object) -> str:
    for name, kind in _TYPES.items():
        if (
            type.lower() == name
            if isinstance(type, str)
            else isinstance(type, Integral) and type == kind.number
        ):
            return name
    known = ", ".join(f"{name.upper()} ({kind.number})" for name, kind in _TYPES.items())
    raise ValueError(f"type must be one of {known}, not {type!r}")
