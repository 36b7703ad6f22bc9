"""Where an array's elements lie in memory."""

from typing import NamedTuple

from .._core.dtypes import DType
from .._core.problem import Device
from .._core.view import VECTOR_ALIGNMENT


class Layout(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    alignment: int  # of the address, as far as `inspect` tells layouts apart
    device: Device

    def transposed(self) -> "Layout":
        """With its last two axes swapped."""
        shape, strides = ((*axes[:-2], *axes[:-3:-1]) for axes in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)


def gpu_layout(
    name: str, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], address: int, device: Device
) -> Layout:
    """For frameworks that count in bytes, and so can describe memory that a GPU cannot load."""
    used = [stride for size, stride in zip(shape, strides, strict=True) if size > 1]
    if 0 not in shape and any(offset % dtype.size for offset in (address, *used)):
        raise ValueError(
            f"{name} is not aligned to its {dtype} elements, as a GPU needs: "
            f"its address is {address:#x} and its strides in bytes {strides}"
        )
    alignment = address | VECTOR_ALIGNMENT
    return Layout(dtype, shape, strides, alignment & -alignment, device)
