"""Puts NumPy values into each kind of array, under any layout, with guard bands round them."""

import time

import numpy as np
import pytest

from .scenario import ROWS, numpy_dtype

GUARD_BYTES = 4096
POISON = 0xFF  # a NaN in every float type, so that a stray read spoils the result
SENTINEL = 0xA5  # round an output, where a stray NaN must show too


class Placed:
    """`array` is a window on a larger block, whose every other byte is `filler`."""

    def __init__(self, backend, values, layout=ROWS, filler=POISON):
        self.backend, self.shape, self.dtype = backend, values.shape, values.dtype
        if not backend.holds(self.dtype):
            pytest.skip(f"{backend.name} has no {self.dtype}")
        self.strides = layout.strides(self.shape)
        if not backend.has_negative_strides:
            self.strides = tuple(map(abs, self.strides))
        reach = [max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        guard = GUARD_BYTES // self.dtype.itemsize
        self.start = guard + layout.offset - sum(step for step in reach if step < 0)
        elements = self.start + sum(step for step in reach if step > 0) + 1 + guard
        self.initial = np.full(elements * self.dtype.itemsize, filler, np.uint8)
        self._window(self.initial)[...] = values
        self.block = backend.block(self.initial)
        self.array = backend.window(self)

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
