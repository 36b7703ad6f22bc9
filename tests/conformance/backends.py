"""Puts NumPy values into each kind of array, under any layout, with guard bands round them."""

import copy
import time

import numpy as np
import pytest

from .scenario import ROWS, numpy_dtype

GUARD_BYTES = 4096
POISON = 0xFF  # a NaN in every float type, so that a stray read spoils the result
SENTINEL = 0xA5  # round an output, where a stray NaN must show too


class Placed:
    """`array` is a window on a larger block, whose every other byte is `filler`.

    `room` is the bytes to leave on each side for an `overlay`.
    """

    def __init__(self, backend, values, layout=ROWS, filler=POISON, room=0):
        self.backend = backend
        below, above = self._shape_window(values.shape, values.dtype, layout)
        size = self.dtype.itemsize
        before, after = (margin + room + -room % 256 for margin in backend.margins)
        self.start = (before and before // size + layout.offset) + below
        length = (self.start + above) * size + after
        self.initial = np.full(length + -length % (16 if after else 1), filler, np.uint8)
        self._window(self.initial)[...] = values
        self.block = backend.block(self.initial)
        self.array = backend.window(self)

    def overlay(self, shape, dtype, layout, shift):
        """Another window on the same block, which starts `shift` of its own elements after this one."""
        other = copy.copy(self)
        other._shape_window(shape, dtype, layout)
        other.start = self.start * self.dtype.itemsize // dtype.itemsize + shift
        other.array = self.backend.window(other)
        return other

    def _shape_window(self, shape, dtype, layout):
        """Returns how many elements it spans below its first, and from there on."""
        if not self.backend.holds(dtype):
            pytest.skip(f"{self.backend.name} has no {dtype}")
        self.shape, self.dtype, self.strides = shape, dtype, layout.strides(shape)
        if not self.backend.has_negative_strides:
            self.strides = tuple(map(abs, self.strides))
        reach = [max(size - 1, 0) * stride for size, stride in zip(shape, self.strides, strict=True)]
        return -sum(step for step in reach if step < 0), sum(step for step in reach if step > 0) + 1

    def reset(self):
        self.backend.overwrite(self.block, self.initial)

    def read(self):
        """The window's values, and how many bytes outside it have changed."""
        block = self.backend.to_numpy(self.block).copy()
        values = self._window(block).copy()
        self._window(block)[...] = self._window(self.initial)
        return values, np.count_nonzero(block != self.initial)

    def is_unchanged(self):
        return np.array_equal(self.backend.to_numpy(self.block), self.initial)

    def _window(self, block):
        size = self.dtype.itemsize
        return np.ndarray(
            self.shape, self.dtype, block, self.start * size, [step * size for step in self.strides]
        )


def _aligned_copy(block):
    memory = np.empty(block.size + 256, np.uint8)
    copy = memory[-memory.ctypes.data % 256 :][: block.size]
    copy[:] = block
    return copy


class Backend:
    has_negative_strides = False
    is_gpu = False
    takes_out = True
    margins = (GUARD_BYTES, GUARD_BYTES)  # before and after each array

    def __init__(self, name):
        self.name = name

    def __repr__(self):
        return self.name.upper()

    def array(self, values, dtype=None, layout=ROWS):
        values = np.asarray(values)
        return Placed(self, values.astype(numpy_dtype(dtype)) if dtype else values, layout).array

    def holds(self, dtype):
        return True

    def wait(self):
        """Return once the work is done."""

    def is_usable(self):
        return True


class NumpyBackend(Backend):
    has_negative_strides = True

    def block(self, initial):
        return _aligned_copy(initial)

    def overwrite(self, block, initial):
        block[:] = initial

    def window(self, placed):
        return placed._window(placed.block)

    def to_numpy(self, array):
        assert isinstance(array, np.ndarray | np.generic), f"the result is a {type(array)}"
        return np.asarray(array)


class TorchBackend(Backend):
    device = "cpu"

    @property
    def torch(self):
        return pytest.importorskip("torch")

    def block(self, initial):
        return self.torch.from_numpy(_aligned_copy(initial)).to(self.device)

    def overwrite(self, block, initial):
        block.copy_(self.torch.from_numpy(initial))

    def window(self, placed):
        typed = placed.block.view(getattr(self.torch, placed.dtype.name))
        return typed.as_strided(placed.shape, placed.strides, placed.start)

    def to_numpy(self, tensor):
        assert isinstance(tensor, self.torch.Tensor), f"the result is a {type(tensor)}"
        assert tensor.device.type == self.device, f"the result is on {tensor.device}"
        self.wait()
        dense = self.torch.empty(tensor.numel(), dtype=tensor.dtype)
        dense.view(tensor.shape).copy_(tensor)
        dtype = numpy_dtype(str(tensor.dtype).removeprefix("torch."))
        if not dense.numel():
            return np.empty(tuple(tensor.shape), dtype)
        return dense.view(self.torch.uint8).numpy().view(dtype).reshape(tuple(tensor.shape))


class CudaBackend(TorchBackend):
    device = "cuda"
    is_gpu = True
    _hung = False

    def wait(self):
        # Polled, so that a hang fails the test and names its algorithm.
        stream, deadline = self.torch.cuda.current_stream(), time.monotonic() + 20
        while not stream.query():
            self._hung = self._hung or time.monotonic() > deadline
            if self._hung:
                raise TimeoutError("the GPU hangs")
            time.sleep(1e-4)

    def is_usable(self):
        try:
            self.wait()
        except (RuntimeError, TimeoutError):
            return False
        return True


NUMPY, TORCH, CUDA = NumpyBackend("numpy"), TorchBackend("torch"), CudaBackend("cuda")

ON_GPU = pytest.param(CUDA, marks=pytest.mark.gpu)
every_backend = pytest.mark.parametrize("backend", [NUMPY, TORCH, ON_GPU], ids=lambda backend: backend.name)
every_device = pytest.mark.parametrize("backend", [NUMPY, ON_GPU], ids=lambda backend: backend.name)
tensor_backends = pytest.mark.parametrize("backend", [TORCH, ON_GPU], ids=lambda backend: backend.name)
