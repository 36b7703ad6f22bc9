"""The host's side of codes.cuh."""

from __future__ import annotations

from ..._core.blocks import PLANES, SUPER_BLOCK, Blocks
from ..._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, UINT8, DType
from .fields import Constant

RUN = 16  # bytes that hold one slice of 8-bit codes, or two of 4-bit ones
WHOLE_ROW = 1 << 30  # as the size of a block. Kernels count terms in 32 bits, so K is less.


def block_size(encoding: Blocks, k: int) -> int:
    """The same for every row that is one block, so that they share a kernel."""
    return WHOLE_ROW if encoding.size >= k else encoding.size


def has_offsets(encoding: Blocks) -> bool:
    return bool(encoding.zero) or "zeros" in encoding.names or "minimums" in encoding.names


def decodes_in_pairs(encoding: Blocks, dtype: DType) -> bool:
    """Whether arithmetic in this 16-bit type keeps each weight within two of its own ulps."""
    planes = dict(encoding.planes)
    if encoding.bits != 4 or encoding.table is not None or dtype not in (FLOAT16, BFLOAT16):
        return False
    # A code less its zero must be exact, and bfloat16 counts only to 256.
    whole_types = (INT8,) if dtype is BFLOAT16 else (INT8, UINT8)
    if planes.pop("zeros", INT8) not in whole_types or encoding.zero not in range(-128, 128):
        return False
    # A rounded scale would show where a minimum cancels it, or where float16 holds it as a subnormal.
    is_exact = planes in ({"scales": dtype}, {"scales": dtype, "minimums": dtype})
    return is_exact or (dtype is BFLOAT16 and "minimums" not in planes)


def constants(encoding: Blocks, k: int, dtype: DType) -> dict[str, int | DType]:
    """For decoding to `dtype`. A plane has a position, as SCALES, and a type, as ScalesType."""
    values: dict[str, int | DType] = {
        "Code": encoding.code_type,
        "HALVES": encoding.codes_in_a_byte,
        "BLOCK": block_size(encoding, k),
        "SUPER_BLOCK": SUPER_BLOCK,
        "WHOLE_ROW": WHOLE_ROW,
        "PLANES": len(encoding.planes),
        "HAS_TABLE": encoding.table is not None,
        "HAS_OFFSETS": has_offsets(encoding),
        "DECODES_IN_PAIRS": decodes_in_pairs(encoding, dtype),
    }
    types = dict(encoding.planes)
    for name in PLANES:
        values[name.upper()] = list(types).index(name) if name in types else -1
        values[name.title().replace("_", "") + "Type"] = types.get(name, FLOAT32)
    return values


def levels(encoding: Blocks) -> Constant:
    """The members of `Levels`."""
    return Constant("f", (*(encoding.table or [0.0] * 16), encoding.zero, 0.0))
