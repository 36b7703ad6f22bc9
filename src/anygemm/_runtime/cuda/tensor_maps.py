"""Encoding TMA descriptors."""

from __future__ import annotations

import ctypes
import operator
import struct
from collections.abc import Sequence
from ctypes import c_void_p

from . import driver
from .fields import TENSOR_MAP_BYTES, TensorMap

_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # CUtensorMapDataType
_TF32 = 11
_Storage = ctypes.c_char * (2 * TENSOR_MAP_BYTES)  # room to align one
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_PROMOTIONS = {0: 0, 64: 1, 128: 2, 256: 3}
_LARGE_BYTES, _IS_LARGE = 128 << 10, 1 << 85
# They differ in alignment and in nearly every bit, to expose anything else that depends on the address.
_TRIAL_ADDRESSES = (0x7F55_5540_0000, 0x00AA_AAAA_AAB0)
_TRIAL_HEADS = [struct.pack("<Q", address) for address in _TRIAL_ADDRESSES]


def encode(field: TensorMap, address: int) -> bytes:
    """The descriptor. A context must be current."""
    return _encoded_at(field, [address])[0]


def _encoded_at(field: TensorMap, addresses: Sequence[int]) -> list[bytes]:
    rank, storage = len(field.dims), _Storage()
    aligned = ctypes.addressof(storage) + -ctypes.addressof(storage) % TENSOR_MAP_BYTES
    kind = _TF32 if field.rounds_to_tf32 else _UNSIGNED_TYPES[field.element_size]
    no_interleave = zero_fill = 0
    rest = (
        struct.pack(f"{rank}Q", *field.dims),
        struct.pack(f"{rank}Q", *field.strides, 0),
        struct.pack(f"{rank}I", *field.box),
        struct.pack(f"{rank}I", *[1] * rank),
        *(no_interleave, _SWIZZLES[field.swizzle], _PROMOTIONS[field.l2_promotion], zero_fill),
    )
    descriptors = []
    for address in addresses:
        driver.call("cuTensorMapEncodeTiled", c_void_p(aligned), kind, rank, c_void_p(address), *rest)
        descriptors.append(without_false_largeness(field, ctypes.string_at(aligned, TENSOR_MAP_BYTES)))
    return descriptors


def without_false_largeness(field: TensorMap, descriptor: bytes) -> bytes:
    """Clears the descriptor's "large" bit for a small tensor, as NVIDIA advises.

    Drivers up to release 595 at least can set it for a small tensor that is not dense, and Blackwell then
    faults on memory beyond the tensor.
    """
    steps = (field.element_size, *field.strides)
    last_byte = sum(map(operator.mul, field.dims, steps)) - sum(steps)
    if last_byte + field.element_size >= _LARGE_BYTES:
        return descriptor
    return (int.from_bytes(descriptor, "little") & ~_IS_LARGE).to_bytes(TENSOR_MAP_BYTES, "little")


def after_address(field: TensorMap, trials: int = len(_TRIAL_ADDRESSES)) -> bytes | None:
    """The descriptor's bytes after its address, or None if they depend on the address.

    The format is opaque, so this is found by encoding at trial addresses. One trial is enough for a map that
    differs from a tested one only in its sizes.
    """
    try:
        found = _encoded_at(field, _TRIAL_ADDRESSES[:trials])
    except RuntimeError:
        return None  # if the fault is not in the trial address, the launch reports it
    rest = found[0][8:]
    return rest if found == [head + rest for head in _TRIAL_HEADS[:trials]] else None
