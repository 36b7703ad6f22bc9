"""The few cuBLASLt functions that we use, through ctypes. Every status is checked."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any

from ..._core import dtypes
from ..._runtime.cuda import driver, libraries

DATA_TYPES = {
    dtypes.FLOAT32: 0,
    dtypes.FLOAT64: 1,
    dtypes.FLOAT16: 2,
    dtypes.INT8: 3,
    dtypes.COMPLEX64: 4,
    dtypes.COMPLEX128: 5,
    dtypes.INT32: 10,
    dtypes.BFLOAT16: 14,
    dtypes.FLOAT8_E4M3: 28,
    dtypes.FLOAT8_E5M2: 29,
}
COMPUTE_TYPES = {dtypes.FLOAT32: 68, dtypes.FLOAT64: 70, dtypes.INT32: 72}
COMPUTE_TF32 = 77
EPILOGUE_BIAS = 4
DESCRIPTOR_BYTES = 256  # of cublasLtMatmulDescOpaque_t, and more than a layout takes
REDUCE_NOTHING, REDUCE_IN_COMPUTE_TYPE = 0, 2
TF32_INPUTS, GAUSSIAN_COMPLEX = 1 << 18, 1 << 32  # numerical implementation flags

_ALLOCATION_FAILED, _INVALID_VALUE, _NOT_SUPPORTED = 3, 7, 15


class MatmulAttribute(IntEnum):
    TRANSPOSE_A = 3
    TRANSPOSE_B = 4
    EPILOGUE = 7
    BIAS_POINTER = 8


class LayoutAttribute(IntEnum):
    BATCH_COUNT = 5
    BATCH_STRIDE = 6


class PreferenceAttribute(IntEnum):
    WORKSPACE_BYTES = 1
    REDUCTION_MASK = 3
    ALIGNMENT_A = 5
    ALIGNMENT_B = 6
    ALIGNMENT_C = 7
    ALIGNMENT_D = 8
    IMPLEMENTATION_MASK = 12


class AlgorithmAttribute(IntEnum):
    ID = 0
    SPLITS = 2
    REDUCTION = 3


class Candidate(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t. The algorithm comes first, so one pointer serves for both."""

    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )

    def attribute(self, which: AlgorithmAttribute) -> int:
        value, written = c_int(), c_size_t()
        call("MatmulAlgoConfigGetAttribute", byref(self), which, byref(value), c_size_t(4), byref(written))
        return value.value

    def set(self, which: AlgorithmAttribute, value: int) -> None:
        call("MatmulAlgoConfigSetAttribute", byref(self), which, byref(c_int(value)), c_size_t(4))


class Descriptor:
    """A MatmulDesc, MatrixLayout or MatmulPreference, destroyed with this object."""

    def __init__(self, kind: str, arguments: Sequence[int], attributes: dict[IntEnum, Any]) -> None:
        self._destroy = getattr(library(), f"cublasLt{kind}Destroy")
        self._as_parameter_ = c_void_p()
        call(f"{kind}Create", byref(self._as_parameter_), *map(c_uint64, arguments))
        for name, value in attributes.items():
            call(f"{kind}SetAttribute", self, name, byref(value), c_size_t(ctypes.sizeof(value)))

    def __del__(self) -> None:
        if getattr(self, "_as_parameter_", None):
            self._destroy(self._as_parameter_)


def library() -> ctypes.CDLL:
    return libraries.load("cublasLt")


def call(name: str, *arguments: Any) -> None:
    check(getattr(library(), f"cublasLt{name}")(*arguments), name)


def check(status: int, name: str) -> None:
    if status:
        describe = library().cublasLtGetStatusString
        describe.restype = c_char_p
        kind = MemoryError if status == _ALLOCATION_FAILED else RuntimeError
        raise kind(f"cublasLt{name} failed: {describe(status).decode()} (status {status})")


@cache
def handle(ordinal: int) -> c_void_p:
    created = c_void_p()
    with driver.loading(ordinal):
        call("Create", byref(created))
    return created


def heuristic(ordinal: int, descriptors: list[Descriptor], count: int) -> list[Candidate]:
    """Up to `count` algorithms, best first. The descriptors are the operation, A to D and the preference."""
    results, found = (Candidate * count)(), c_int()
    with driver.loading(ordinal):
        query = library().cublasLtMatmulAlgoGetHeuristic
        status = query(handle(ordinal), *descriptors, count, results, byref(found))
    if status == _NOT_SUPPORTED:
        return []
    check(status, "MatmulAlgoGetHeuristic")
    return [result for result in results[: found.value] if result.status == 0]


def needed_workspace(ordinal: int, descriptors: list[Descriptor], candidate: Candidate) -> int | None:
    """The bytes that an altered algorithm needs for the operation and A to D, or None if it cannot run."""
    result = Candidate()
    with driver.loading(ordinal):  # the library may load the kernel to check it
        status = library().cublasLtMatmulAlgoCheck(
            handle(ordinal), *descriptors, byref(candidate), byref(result)
        )
    if status in (_NOT_SUPPORTED, _INVALID_VALUE):
        return None
    check(status, "MatmulAlgoCheck")
    return int(result.workspace_bytes)
