"""Which views TMA can address, and their tensor maps."""

from __future__ import annotations

from ..._core.view import View
from ..._runtime.cuda.fields import TensorMap

MAX_OUTER_AXES = 3  # a map has up to five axes
MAX_SIZE = 2**31 - 1024  # coordinates are 32-bit, and tiles overhang
_GRANULE = 16
_MAX_STRIDE = 2**40
_CLIPPED_LINES = 2**30
_WRAPPING_STRIDE = 2**35  # times that many lines, a multiple of 2^64


def can_address(view: View) -> bool:
    """Whether TMA can walk the view with its last axis innermost. Only outer axes may be broadcast."""
    if view.alignment < _GRANULE or not view.is_contiguous_along(-1):
        return False
    if view.strides[-2] == 0 and view.shape[-2] > 1:
        return False
    return all(0 <= stride < _MAX_STRIDE and stride % _GRANULE == 0 for stride in view.strides[:-1])


def can_store(view: View) -> bool:
    """Whether TMA can store the view. It writes 16 bytes at a time, so a row must be a multiple of that."""
    return can_address(view) and view.shape[-1] * view.dtype.size % _GRANULE == 0


def tensor_map(view: View, box_width: int, box_lines: int, rounds_to_tf32: bool = False) -> TensorMap:
    """The view's tensor map, with boxes swizzled at their own width.

    A broadcast axis has size 1 in the map, and the kernel keeps its index at 0.
    """
    sizes, strides = view.stored_shape, view.strides
    order = (-2, *range(len(sizes) - 2))
    line_bytes = box_width * view.dtype.size
    return TensorMap(
        view,
        view.dtype.size,
        dims=(sizes[-1], *(sizes[axis] for axis in order)),
        strides=tuple(strides[axis] or _GRANULE for axis in order),
        box=(box_width, box_lines, *[1] * (len(sizes) - 2)),
        swizzle=line_bytes if line_bytes > _GRANULE else 0,
        l2_promotion=128,  # more would drag in lines that only another block wants, and at another time
        rounds_to_tf32=rounds_to_tf32,
    )


def clipped(whole: TensorMap) -> TensorMap:
    """The map of a grouped view, in the form that `clipped` of kernel/coordinates.cuh describes."""
    stride = whole.strides[0]
    return whole._replace(
        dims=(whole.dims[0], _CLIPPED_LINES, whole.dims[1] + 1, _CLIPPED_LINES + 1),
        strides=(stride, stride, -stride % _WRAPPING_STRIDE),
        box=(*whole.box, 1),
    )
