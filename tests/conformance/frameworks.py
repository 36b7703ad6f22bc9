"""Backends for CuPy, JAX and a bare DLPack producer. `--arrays` runs the suite on them."""

import numpy as np
import pytest

from .backends import CUDA, NUMPY, TORCH, Backend, CudaBackend, TorchBackend


class CupyBackend(Backend):
    has_negative_strides = is_gpu = True

    @property
    def cupy(self):
        return pytest.importorskip("cupy")

    def holds(self, dtype):
        return "float8" not in dtype.name

    def block(self, initial):
        return self.cupy.asarray(initial)

    def overwrite(self, block, initial):
        block.set(initial)

    def window(self, placed):
        size = placed.dtype.itemsize
        pointer, strides = placed.block.data + placed.start * size, [step * size for step in placed.strides]
        return self.cupy.ndarray(placed.shape, placed.dtype, pointer, strides)

    def to_numpy(self, array):
        assert isinstance(array, self.cupy.ndarray), f"the result is a {type(array)}"
        self.wait()
        return array.get() if array.itemsize > 8 else array.view(f"u{array.itemsize}").get().view(array.dtype)

    def wait(self):
        CUDA.wait()


class JaxBackend(Backend):
    """JAX arrays are dense and immutable, so layouts and `out` are left out."""

    takes_out = False

    def __init__(self, name, platform):
        super().__init__(name)
        self.platform, self.is_gpu = platform, platform == "gpu"

    @property
    def jax(self):
        jax = pytest.importorskip("jax")
        jax.config.update("jax_enable_x64", True)
        return jax

    def block(self, initial):
        return initial

    def window(self, placed):
        return self.jax.device_put(placed._window(placed.block).copy(), self.jax.devices(self.platform)[0])

    def to_numpy(self, array):
        if getattr(array, "dtype", None) != np.uint8 or array.ndim != 1:  # not a block
            assert isinstance(array, self.jax.Array), f"the result is a {type(array)}"
            assert array.device.platform == self.platform
        return np.asarray(array)


class Foreign:
    """An array that shows only DLPack and a namespace. A tensor holds its memory."""

    def __init__(self, tensor):
        self.tensor, self.device, self.ndim = tensor, tensor.device, tensor.ndim
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __array_namespace__(self):
        return _Namespace()

    def __getitem__(self, index):
        return Foreign(self.tensor[index])

    def reshape(self, *shape):
        return Foreign(self.tensor.reshape(shape))

    @property
    def mT(self):
        return Foreign(self.tensor.mT)

    T = mT


class _Namespace:
    def __getattr__(self, name):
        return getattr(TORCH.torch, name)

    def empty(self, shape, **options):
        return Foreign(TORCH.torch.empty(shape, **options))


class _Hiding:
    def window(self, placed):
        return Foreign(super().window(placed))

    def to_numpy(self, array):
        return super().to_numpy(array.tensor if isinstance(array, Foreign) else array)


class ForeignBackend(_Hiding, TorchBackend):
    pass


class ForeignGpuBackend(_Hiding, CudaBackend):
    pass


CUPY = CupyBackend("cupy")
JAX, JAX_GPU = JaxBackend("jax", "cpu"), JaxBackend("jax_gpu", "gpu")
DLPACK, DLPACK_GPU = ForeignBackend("dlpack"), ForeignGpuBackend("dlpack_gpu")

STAND_INS = {
    "cupy": {CUDA: CUPY},
    "jax": {NUMPY: JAX, CUDA: JAX_GPU},
    "dlpack": {NUMPY: DLPACK, CUDA: DLPACK_GPU},
}
