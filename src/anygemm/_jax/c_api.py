"""The structs of XLA's foreign function interface, in ctypes."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any


def _struct(**members: Any) -> Any:
    """A struct of xla/ffi/api/c_api.h, as far as its last member that we use. All start alike."""
    fields = [("struct_size", c_size_t), ("extension", c_void_p), *members.items()]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


Function = ctypes.CFUNCTYPE(c_void_p, c_void_p)
Version = _struct(major=c_int, minor=c_int)
_Buffer = _struct(dtype=c_int, data=c_size_t)
_Buffers = _struct(count=c_int64, types=c_void_p, buffers=POINTER(POINTER(_Buffer)))
Query = _struct(context=c_void_p, answer=c_size_t)
NewError = _struct(message=c_char_p, code=c_int)
_Api = _struct(
    version=Version,
    internal=c_void_p,
    create_error=Function,
    before_stream=c_void_p * 3,
    get_stream=Function,
    before_ordinal=c_void_p * 12,
    get_ordinal=Function,
)


class _Scalar(ctypes.Structure):
    _fields_ = (("dtype", c_int), ("value", POINTER(c_int64)))


class _Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("version", Version), ("traits", c_uint32))


class Extension(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("type", c_int),
        ("next", c_void_p),
        ("metadata", POINTER(_Metadata)),
    )


_Attributes = _struct(count=c_int64, types=c_void_p, names=c_void_p, values=POINTER(POINTER(_Scalar)))
Frame = _struct(
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    inputs=_Buffers,
    results=_Buffers,
    attributes=_Attributes,
)
