"""The constants and arguments of codes.cuh, which decodes quantised weights."""

from __future__ import annotations

from enum import IntEnum

from ..._core.blocks import E2M1, PLANES, SUPER_BLOCK, Blocks
from ..._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, UINT8, DType
from .fields import Constant

RUN = 16  # bytes that hold one slice of 8-bit codes, or two of 4-bit ones
WHOLE_ROW = 1 << 30  # as the size of a block. Kernels count terms in 32 bits, so K is less.


class Method(IntEnum):
    """As in codes.cuh."""

    IN_FLOAT32 = 0
    INTEGER_PAIRS = 1
    CENTRED_PAIRS = 2
    E2M1_PAIRS = 3


def block_size(encoding: Blocks, k: int) -> int:
    """The weights in a block. A block that spans the row counts as WHOLE_ROW, so every K shares a kernel."""
    return WHOLE_ROW if encoding.size >= k else encoding.size


def has_offsets(encoding: Blocks) -> bool:
    return bool(encoding.zero) or "zeros" in encoding.names or "minimums" in encoding.names


def method(encoding: Blocks, dtype: DType) -> Method:
    """The quickest way to this type that keeps each weight within two of its own ulps."""
    planes = dict(encoding.planes)
    if encoding.bits != 4 or dtype not in (FLOAT16, BFLOAT16):
        return Method.IN_FLOAT32
    if encoding.table is not None:
        is_plain_e2m1 = encoding.table == E2M1 and not has_offsets(encoding)
        return Method.E2M1_PAIRS if is_plain_e2m1 and dtype is BFLOAT16 else Method.IN_FLOAT32
    # A code less its zero must be exact, and bfloat16 counts only to 256.
    whole_types = (INT8,) if dtype is BFLOAT16 else (INT8, UINT8)
    is_whole = planes.pop("zeros", INT8) in whole_types and encoding.zero in range(-128, 128)
    if is_whole and planes in ({"scales": dtype}, {"scales": dtype, "minimums": dtype}):
        return Method.INTEGER_PAIRS
    if dtype is FLOAT16:  # a rounded scale could be subnormal
        return Method.IN_FLOAT32
    return Method.INTEGER_PAIRS if is_whole and "minimums" not in planes else Method.CENTRED_PAIRS


def constants(encoding: Blocks, k: int, dtype: DType) -> dict[str, int | DType]:
    """The constants for decoding to `dtype`. A plane has a position and a type: SCALES and ScalesType."""
    values: dict[str, int | DType] = {
        "Code": encoding.code_type,
        "HALVES": encoding.codes_in_a_byte,
        "BLOCK": block_size(encoding, k),
        "SUPER_BLOCK": SUPER_BLOCK,
        "WHOLE_ROW": WHOLE_ROW,
        "PLANES": len(encoding.planes),
        "HAS_TABLE": encoding.table is not None,
        "HAS_OFFSETS": has_offsets(encoding),
        "METHOD": int(method(encoding, dtype)),
    }
    types = dict(encoding.planes)
    for name in PLANES:
        values[name.upper()] = list(types).index(name) if name in types else -1
        values[name.title().replace("_", "") + "Type"] = types.get(name, FLOAT32)
    return values


def levels(encoding: Blocks) -> Constant:
    """The members of `Levels`."""
    return Constant("f", (*(encoding.table or [0.0] * 16), encoding.zero, 0.0))
