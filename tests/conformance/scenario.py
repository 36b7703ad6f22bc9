"""A call, as plain data whose repr rebuilds it."""

from dataclasses import dataclass, fields

import ml_dtypes
import numpy as np


class Compact:
    def __repr__(self):
        changed = [
            field.name for field in fields(self) if repr(getattr(self, field.name)) != repr(field.default)
        ]
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"


@dataclass(frozen=True, repr=False)
class Layout(Compact):
    """Where an array's elements lie. All counts are in elements."""

    order: str = "rows"  # or "columns", "fortran", or "heads": the rows of a batch's matrices interleave
    steps: tuple = ()  # for the last axes; negative runs backwards, and 0 repeats one element
    pad: int = 0  # after each run of the innermost axis
    offset: int = 0  # from an address aligned to 256 bytes

    def strides(self, shape):
        axes = list(range(len(shape)))
        if self.order == "fortran":
            axes.reverse()
        elif self.order == "columns":
            axes[-2:] = axes[:-3:-1]
        elif self.order == "heads" and len(shape) > 2:
            axes.insert(0, axes.pop(-2))
        steps = ((1,) * len(shape) + self.steps)[len(self.steps) :]
        strides, span = [0] * len(shape), 1
        for axis in reversed(axes):
            strides[axis] = span * steps[axis]
            span *= max(1, shape[axis] * abs(steps[axis]))
            span += self.pad if axis == axes[-1] else 0
        return tuple(strides)


ROWS, COLUMNS = Layout(), Layout("columns")


@dataclass(frozen=True, repr=False)
class Array(Compact):
    shape: tuple
    dtype: str
    layout: Layout = ROWS
    fill: float | tuple | None = None  # None: random


@dataclass(frozen=True, repr=False)
class Scenario(Compact):
    a: Array
    b: Array
    c: Array | None = None
    bias: Array | None = None
    alpha: Array | complex | None = None
    beta: Array | complex | None = None
    offsets: Array | None = None  # filled with the ends of groups
    epilogue: str | None = None  # a key of `epilogues.EPILOGUES`, or a function's source
    args: tuple = ()
    out: Layout | str | None = ROWS  # "c" passes `c` itself; None has the library allocate
    overlap: tuple = ()  # (i, shift): the first output starts that many of its elements after input array i
    out_dtype: str | tuple | None = None
    sum_batch: tuple = ()
    precision: str = "ieee"
    invariant: bool = False
    packed: bool = False
    quantised: str | None = None  # one of `weights.KINDS`; `b` then gives the shape, and its type is uint8
    block_size: int | None = None  # if not the kind's own
    symmetric: bool = False  # `b` is the transpose of `a` itself, and gives only its shape and type
    whole: bool = False  # small whole numbers in `a` and `b`, whose sum is exact in any order
    special: bool = False  # a few NaNs, infinities and other extremes in each float array
    seed: int = 0


def product(m, n, k, dtype, b_dtype=None, *, layout="nt", batch=(), **fields):
    """A scenario with dense operands. `layout` has a "t" for each that is stored transposed."""
    a_layout, b_layout = (COLUMNS if letter == "t" else ROWS for letter in layout)
    return Scenario(
        Array((*batch, m, k), dtype, a_layout), Array((*batch, k, n), b_dtype or dtype, b_layout), **fields
    )


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def kind_of(name):
    return next(kind for kind in ("bool", "int", "float", "complex") if kind in name)


def random_values(array, generator, *, whole=False, scale=1.0, specials=()):
    """The logical contents of `array`. A float array gets up to three of `specials`."""
    stored = tuple(
        size if stride else min(size, 1)
        for size, stride in zip(array.shape, array.layout.strides(array.shape), strict=True)
    )
    dtype, kind = numpy_dtype(array.dtype), kind_of(array.dtype)
    if array.fill is not None:
        values = np.full(array.shape if isinstance(array.fill, tuple) else stored, array.fill)
    elif kind == "bool":
        values = generator.random(stored) < 0.15
    elif kind == "int":
        limits = np.iinfo(dtype)
        low, high = (max(limits.min, -2), 2) if whole else (limits.min, limits.max)
        values = generator.integers(low, high, stored, dtype, endpoint=True)
    else:
        shape = (1 + (kind == "complex"), *stored)
        parts = (
            generator.integers(-2, 3, shape).astype(float)
            if whole
            else generator.standard_normal(shape) * scale
        )
        if specials and kind == "float" and parts.size:
            places = generator.integers(parts.size, size=generator.integers(4))
            parts.flat[places] = generator.choice(specials, len(places))
        values = parts[0] + 1j * parts[1] if kind == "complex" else parts[0]
    with np.errstate(over="ignore"):
        return np.broadcast_to(np.asarray(values).astype(dtype), array.shape)
