"""Producers that anygemm knows only through DLPack."""

import ctypes
import struct

import numpy as np
import pytest
from conformance.frameworks import DLPACK, DLPACK_GPU, Foreign
from conformance.harness import check
from conformance.scenario import Array, product

import anygemm
from anygemm._arrays import dlpack

VALUES = np.random.default_rng(0).integers(-3, 4, (6, 6)).astype(np.float32)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Legacy:
    """Writes its own capsule for a row-major array: null strides, and a byte offset."""

    NAME, header, device, type, offset = b"dltensor", b"", (1, 0), (2, 32, 1), 24

    def __init__(self, array, **changes):
        self.array, self.sizes = array, np.array(array.shape)
        vars(self).update(changes)

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream=None):
        described = *self.device, self.array.ndim, *self.type, self.sizes.ctypes.data, 0, self.offset
        tensor = struct.pack("PiiiBBHPPQ", self.array.ctypes.data - self.offset, *described)
        self.memory = ctypes.create_string_buffer(self.header + tensor + bytes(16))
        return _new_capsule(self.memory, self.NAME, None)


class Versioned(Legacy):
    NAME, major, flags = b"dltensor_versioned", 1, 0

    def __dlpack__(self, stream=None, max_version=None):
        assert max_version[0] == 1
        self.header = struct.pack("IIPPQ", self.major, 0, 0, 0, self.flags)
        return super().__dlpack__(stream)


@pytest.mark.parametrize("producer", [Legacy, Versioned])
def test_null_strides_and_a_byte_offset(producer):
    a, out = producer(VALUES), producer(np.zeros_like(VALUES))
    assert anygemm.linear(a, a, producer(VALUES[0]), out=out) is out
    np.testing.assert_array_equal(out.array, VALUES @ VALUES.T + VALUES[0])
    np.testing.assert_array_equal(anygemm.matmul(VALUES, anygemm.pack(a)), VALUES @ VALUES)
    anygemm.matmul(out, a, out=out)
    np.testing.assert_array_equal(out.array, (VALUES @ VALUES.T + VALUES[0]) @ VALUES)


@pytest.mark.parametrize("backend", [DLPACK, pytest.param(DLPACK_GPU, marks=pytest.mark.gpu)], ids=repr)
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "complex64", "bool"])
def test_results_come_from_the_namespace(backend, dtype):
    out_dtype = "float32" if "float8" in dtype else None
    check(
        product(40, 24, 33, dtype, bias=Array((24,), dtype), out_dtype=out_dtype, out=None), backend, most=1
    )
    a = backend.array(VALUES)
    assert type(anygemm.matmul(a, anygemm.pack(a))) is Foreign


def test_a_plan_takes_its_results_from_each_calls_namespace():
    class Other(Foreign):
        def __array_namespace__(self):
            return np

        device = property(lambda self: "cpu", lambda self, device: None)

    a = DLPACK.array(VALUES)
    planned = anygemm.plan(a, a)
    assert type(planned(a, a)) is Foreign and type(planned(Other(a.tensor), a)) is np.ndarray


@pytest.mark.gpu
@pytest.mark.parametrize("has_out", [False, True])
def test_a_result_is_held_until_its_kernel_is_done(has_out, monkeypatch):
    a, out = (
        DLPACK_GPU.array(np.ones((2048, 2048)), "float32"),
        DLPACK_GPU.array(np.zeros((2048, 2048)), "float32"),
    )
    keywords, corners = {"out": out} if has_out else {}, {}
    anygemm.matmul(a, a, alpha=0.0, **keywords)

    def lend(device, keeper):
        """Reads the array at the point in the stream where its event would be."""
        corners[keeper[1]] = keeper[1].tensor[-1, -1].item()

    monkeypatch.setattr(dlpack, "_lend", lend)
    result = anygemm.matmul(a, a, alpha=1.0, **keywords)
    assert corners[result] == 2048


def test_an_export_that_is_a_temporary_lives_through_the_call():
    class Lazy:
        def __dlpack_device__(self):
            return 1, 0

        def __dlpack__(self, **options):
            return np.full((300, 300), 2.0, np.float32).__dlpack__(**options)

    assert (anygemm.matmul(np.ones((300, 300), np.float32), Lazy(), c=Lazy()) == 602).all()


@pytest.mark.parametrize(
    ("a", "out", "error", "message"),
    [
        (Legacy(VALUES), None, TypeError, "Legacy.*no __array_namespace__.*pass out"),
        (VALUES, Versioned(VALUES, flags=1), ValueError, "read-only"),
        (VALUES, Versioned(VALUES, flags=2), ValueError, "a copy"),
        (Versioned(VALUES, major=2), None, TypeError, "a exports DLPack 2.0"),
        (Legacy(VALUES, type=(2, 32, 4)), None, TypeError, "a has .* 4 lanes"),
        (Legacy(VALUES, offset=VALUES.ctypes.data), None, TypeError, "a exports no memory"),
        (Legacy(VALUES, type=(17, 4, 1)), None, TypeError, "code 17"),
        (Legacy(VALUES, NAME=b"used_dltensor"), None, TypeError, "not an unused DLPack capsule"),
        (Legacy(VALUES, device=(8, 1)), None, anygemm.UnsupportedError, "a is on the device Metal:1"),
    ],
)
def test_errors(a, out, error, message):
    before = VALUES.copy()
    with pytest.raises(error, match=message):
        anygemm.matmul(a, VALUES, out=out)
    np.testing.assert_array_equal(VALUES, before)
