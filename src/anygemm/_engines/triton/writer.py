"""Collects a kernel's source and its arguments together, so that the two cannot disagree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ..._core import dtypes
from ..._core.dtypes import DType
from ..._core.sizes import round_up
from ..._core.view import VECTOR_BYTES, View
from ..._runtime.cuda.fields import Constant, Field, Number, Pointer, TensorMap

NARROW_LIMIT = 2**31 - 2**26  # below it, an index plus a tile or a grid still fits 32 bits

_FLOAT_NAMES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


class Parameter(NamedTuple):
    name: str
    type: str
    divisor: int  # of the value, or of an address in bytes: what lets Triton use vectors


class KernelSource(NamedTuple):
    """All that a binary depends on, but for the target."""

    name: str
    text: str
    parameters: tuple[Parameter, ...]
    warps: int
    stages: int
    fuses: bool  # whether the compiler may fuse a product with a sum, as it sees fit


def lanes(dtype: DType) -> int:
    return VECTOR_BYTES // dtype.size


def is_vectorised(view: View, axis: int) -> bool:
    """Whether the view is made of aligned vectors along the axis."""
    others = (stride for index, stride in enumerate(view.strides) if index != axis % len(view.shape))
    return (
        view.strides[axis] == view.dtype.size
        and view.alignment >= VECTOR_BYTES
        and all(stride % VECTOR_BYTES == 0 for stride in others)
    )


def vector_divisor(size: int, views: Sequence[View], axis: int) -> int:
    """What to tell Triton of an axis's size: a mask must not end inside a vector."""
    widest = max((lanes(view.dtype) for view in views if is_vectorised(view, axis)), default=1)
    return widest if size % widest == 0 else 1


def _stored_type(dtype: DType) -> str:
    if dtype.kind == "int":
        return f"{'i' if dtype.signed else 'u'}{8 * dtype.size}"
    return _FLOAT_NAMES.get(dtype.name, "u8")


class Writer:
    def __init__(self, is_wide: bool, is_dependent: bool) -> None:
        """`is_wide` makes sizes and indices 64-bit. Strides and offsets always are."""
        self.is_wide = is_wide
        self.fields: list[Field] = []
        self._parameters: dict[str, Parameter] = {}
        self._lines: list[str] = []
        self._depth = 1
        if is_dependent:  # it may start before the previous kernel ends
            self.write("tl.extra.cuda.gdc_wait()", "tl.extra.cuda.gdc_launch_dependents()")

    def write(self, *lines: str) -> None:
        self._lines += ["    " * self._depth + line for line in lines]

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.write(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def source(self, name: str, warps: int, stages: int, fuses: bool) -> KernelSource:
        text = "\n".join(["@triton.jit", f"def {name}({', '.join(self._parameters)}):", *self._lines, ""])
        return KernelSource(name, text, tuple(self._parameters.values()), warps, stages, fuses)

    def size(self, name: str, value: int, divisor: int = 1) -> str:
        kind, format = ("i64", "q") if self.is_wide else ("i32", "i")
        return self._add(Parameter(name, kind, divisor), Constant(format, value))

    def stride(self, name: str, value: int, divisor: int = 1) -> str:
        return self._add(Parameter(name, "i64", divisor), Constant("q", value))

    def number(self, position: int, dtype: DType) -> str:
        kind = "fp64" if dtype is dtypes.FLOAT64 else "i64"
        return self._add(Parameter(f"number{position}", kind, 1), Number(position, dtype))

    def pointer(self, name: str, view: View, is_aligned: bool = False) -> str:
        divisor = VECTOR_BYTES if is_aligned else 1
        return self._add(Parameter(name, f"*{_stored_type(view.dtype)}", divisor), Pointer(view))

    def descriptor(self, name: str, view: View, block: tuple[int, int]) -> str:
        """TMA's view of a row-major matrix. Triton picks the box and the swizzle as it compiles."""
        (rows, columns), size = view.shape[-2:], view.dtype.size
        pitch = view.strides[-2] or round_up(columns * size, VECTOR_BYTES)
        return self._add(
            Parameter(name, f"tensordesc<{_stored_type(view.dtype)}[{block[0]}, {block[1]}]>", 1),
            TensorMap(view, size, (columns, rows), (pitch,), block[::-1]),
            *(Constant("i", rows), Constant("i", columns), Constant("q", pitch // size), Constant("q", 1)),
        )

    def addresses(
        self, name: str, view: View, indices: Sequence[str | None], unit: int | None, is_aligned: bool
    ) -> str:
        """Pointers to the elements at `indices`, with None for an axis to leave out.

        The stride of the axis `unit` is compiled in as 1. Every other is an argument.
        """
        divisor = lanes(view.dtype) if is_aligned else 1
        terms = [self.pointer(name, view, is_aligned)]
        for axis, (index, stride) in enumerate(zip(indices, view.strides, strict=True)):
            if index and unit is not None and axis == unit % len(indices):
                terms.append(index)
            elif index:
                argument = self.stride(f"{name}_stride{axis}", stride // view.dtype.size, divisor)
                terms.append(f"{index} * {argument}")
        return " + ".join(terms)

    def unravel(self, flat: str, name: str, sizes: Sequence[int]) -> list[str]:
        """Define the index along each axis, from a row-major index over all of them."""
        for axis in range(len(sizes) - 1, 0, -1):
            size = self.size(f"{name}_size{axis}", sizes[axis])
            self.write(f"{name}{axis} = {flat} % {size}")
            flat = f"{flat} // {size}"
        self.write(f"{name}0 = {flat}")
        return [f"{name}{axis}" for axis in range(len(sizes))]

    def _add(self, parameter: Parameter, *fields: Field) -> str:
        if parameter.name not in self._parameters:
            self._parameters[parameter.name] = parameter
            self.fields += fields
        return parameter.name
