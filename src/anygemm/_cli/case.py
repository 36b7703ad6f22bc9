"""One product, described as plain data."""

from __future__ import annotations

from math import prod
from typing import Literal, NamedTuple

from .._core import dtypes

DEFAULT_DTYPES = {"cpu": "float32", "cuda": "bfloat16"}

_OTHER_NAMES = {
    "float64": "fp64 f64 double",
    "float32": "fp32 f32 single",
    "float16": "fp16 f16 half",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8 float8 e4m3 e4m3fn fp8_e4m3 fp8_e4m3fn float8_e4m3",
    "float8_e5m2": "e5m2 fp8_e5m2",
    "complex64": "c64 cfloat",
    "complex128": "c128 cdouble",
    **{f"int{bits}": f"i{bits} s{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
}


def type_name(text: str) -> str:
    """Our name for a type that is written in any usual way. Other text comes back as it is."""
    word = text.lower().removeprefix("torch.").replace("-", "_")
    return next(
        (name for name in dtypes.BY_NAME if word in (name, *_OTHER_NAMES.get(name, "").split())), text
    )


class Case(NamedTuple):
    m: int
    n: int
    k: int
    dtype: str
    layout: str = "nt"  # a letter for `a` and one for `b`: "t" where the operand is stored transposed
    batch: int = 1
    fusion: str = "none"  # a key of `fusions.FUSIONS`
    precision: str = "ieee"
    packed: bool = False
    invariant: bool = False
    engine: str | None = None
    groups: int = 0  # of the M rows, each with its own `b`
    ragged: bool = False  # whether the groups differ in size
    on_cupy: bool = False  # both contenders get CuPy arrays
    on_tensors: bool = False  # on the CPU, everybody gets PyTorch's tensors
    vectors: str = ""  # which of "a" and "b" have one axis; M or N is then 1
    with_out: bool = False  # everybody writes into an array that is given
    method: Literal["repeated", "fresh", "autograd", "loss"] = "repeated"  # how it is timed
    format: str = ""  # in which b is quantised
    neighbours: int = 0  # if any, the result is this many of the nearest columns of b to each row of a
    symmetric: bool = False  # b is the transpose of `a`, in the same memory
    subscripts: str = ""  # if any, it is this `einsum`, and M, N and K each count several indices
    sizes: tuple[int, ...] = ()  # of those indices, in alphabetical order

    @staticmethod
    def contraction(subscripts: str, sizes: tuple[int, ...], dtype: str) -> Case:
        case = Case(1, 1, 1, dtype, "nn", subscripts=subscripts, sizes=sizes)
        a, b, result = map(set, case.terms)
        m, n, k = (prod(case.index_sizes[index] for index in own) for own in (a & result, b & result, a & b))
        return case._replace(m=m, n=n, k=k)

    @property
    def terms(self) -> list[str]:
        """The indices of `a`, of `b` and of the result."""
        return self.subscripts.replace("->", ",").split(",")

    @property
    def index_sizes(self) -> dict[str, int]:
        return dict(zip(sorted(set("".join(self.terms))), self.sizes, strict=True))

    @property
    def label(self) -> str:
        rows = f"(1..{self.m})" if self.method == "fresh" else self.m
        words = [f"{rows}x{self.n}x{self.k}", self.subscripts or self.layout, self.dtype]
        if self.format:
            words.append(f"by {self.format}")
        if self.neighbours:
            words.append("argmax" if self.neighbours == 1 else f"top {self.neighbours}")
        if self.batch > 1:
            words.insert(0, f"{self.batch} of")
        if self.groups:
            words.append(f"in {self.groups} {'ragged' if self.ragged else 'even'} groups")
        words += [word for word in (self.fusion, self.precision) if word not in ("none", "ieee")]
        marks = {
            "vectors" if self.vectors == "ab" else f"vector {self.vectors}": self.vectors,
            "symmetric": self.symmetric,
            "out=": self.with_out,
            "tensors": self.on_tensors,
            "with backward": self.method == "autograd",
            "loss with backward": self.method == "loss",
        }
        words += [word for word, applies in marks.items() if applies]
        return " ".join(words)

    @property
    def operations(self) -> int:
        if self.symmetric:
            return self.batch * self.m * (self.n + 1) * self.k
        products = 3 if self.method == "loss" else 1
        return 2 * products * self.batch * self.m * self.n * self.k

    @property
    def input_bytes(self) -> int:
        """Quantised weights count as their codes alone."""
        size = dtypes.BY_NAME[self.dtype].size
        if self.symmetric:
            return self.batch * self.m * self.k * size
        weight_size = (
            size if not self.format else 1 if self.format in ("q6_k", "q8_0", "int8", "fp8") else 0.5
        )
        return int(self.batch * (self.m * size + max(self.groups, 1) * self.n * weight_size) * self.k)

    @property
    def result_dtype(self) -> str:
        """Of the plain product. float8 has no default, so the commands ask for bfloat16."""
        if self.dtype.startswith("float8"):
            return "bfloat16"
        return "int32" if self.dtype in ("int8", "uint8") else self.dtype

    @property
    def moved_bytes(self) -> int:
        """Of `a`, `b` and the plain product, each moved once."""
        if self.neighbours:
            return self.input_bytes + 8 * self.m * self.neighbours
        return self.input_bytes + self.batch * self.m * self.n * dtypes.BY_NAME[self.result_dtype].size
