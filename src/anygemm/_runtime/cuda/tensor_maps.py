"""Encoding TMA descriptors."""

from __future__ import annotations

import ctypes
from ctypes import c_uint, c_uint64, c_void_p

from . import driver
from .fields import TENSOR_MAP_BYTES, TensorMap

_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # CUtensorMapDataType
_TF32 = 11
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_PROMOTIONS = {0: 0, 64: 1, 128: 2, 256: 3}
_LARGE_BYTES, _IS_LARGE = 128 << 10, 1 << 85
# They differ in alignment and in nearly every bit, to expose anything else that depends on the address.
_TRIAL_ADDRESSES = (0x7F55_5540_0000, 0x00AA_AAAA_AAB0)


def encode(field: TensorMap, address: int) -> bytes:
    """The descriptor. A context must be current."""
    rank = len(field.dims)
    storage = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
    aligned = ctypes.addressof(storage) + -ctypes.addressof(storage) % TENSOR_MAP_BYTES
    no_interleave = zero_fill = 0
    driver.call(
        "cuTensorMapEncodeTiled",
        c_void_p(aligned),
        _TF32 if field.rounds_to_tf32 else _UNSIGNED_TYPES[field.element_size],
        rank,
        c_void_p(address),
        (c_uint64 * rank)(*field.dims),
        (c_uint64 * rank)(*field.strides),
        (c_uint * rank)(*field.box),
        (c_uint * rank)(*[1] * rank),
        no_interleave,
        _SWIZZLES[field.swizzle],
        _PROMOTIONS[field.l2_promotion],
        zero_fill,
    )
    return without_false_largeness(field, ctypes.string_at(aligned, TENSOR_MAP_BYTES))


def without_false_largeness(field: TensorMap, descriptor: bytes) -> bytes:
    """NVIDIA's remedy for a known fault of its drivers, up to release 595 at least.

    They can mark a small tensor that is not dense as large, and Blackwell then faults on memory beyond it.
    """
    steps = (field.element_size, *field.strides)
    last_byte = sum((size - 1) * step for size, step in zip(field.dims, steps, strict=True))
    if last_byte + field.element_size >= _LARGE_BYTES:
        return descriptor
    return (int.from_bytes(descriptor, "little") & ~_IS_LARGE).to_bytes(TENSOR_MAP_BYTES, "little")


def after_address(field: TensorMap) -> bytes | None:
    """The rest of the descriptor, if it is an address followed by bytes that do not depend on it.

    The format is opaque, so this is tried for each map and never assumed.
    """
    try:
        first, second = (encode(field, address) for address in _TRIAL_ADDRESSES)
    except RuntimeError:
        return None  # if the fault is not in the trial address, the launch reports it
    heads = tuple(int.from_bytes(trial[:8], "little") for trial in (first, second))
    return first[8:] if heads == _TRIAL_ADDRESSES and first[8:] == second[8:] else None
