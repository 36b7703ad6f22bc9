"""How a product's terms are multiplied, given its types."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ..._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, INT64, DType
from ..._core.problem import Problem, product_of
from .targets import Target

# NVIDIA's integer instructions saturate as Triton emits them, and fewer int8 terms than this cannot overflow.
_SAFE_INT8_TERMS = 2**17


class Arithmetic(NamedTuple):
    """`dot` sums on the matrix units, or as Triton can without them. `exact` sums each step's bytes as
    floats, which hold them exactly, and adds the steps as integers. `outer` takes one term at a time.
    """

    method: Literal["dot", "exact", "outer"]
    factor: DType
    total: DType
    speed: float  # as a share of the 16-bit rate
    precision: str = "ieee"
    is_scalar: bool = False  # Triton unrolls the whole step, so it must be short


def arithmetic_of(problem: Problem, target: Target) -> Arithmetic:
    arithmetic = _for_types(problem, target)
    if target.is_rdna2_or_older and arithmetic.method != "outer":
        return arithmetic._replace(is_scalar=True)
    return arithmetic


def _for_types(problem: Problem, target: Target) -> Arithmetic:
    product = product_of(problem)
    types = {product.a.dtype.real, product.b[0].dtype.real}
    total = product.accumulator.real
    wide = {dtype for dtype in types if dtype.size > 1}
    if total.kind != "float":
        if wide:
            carrier = INT64 if total.size == 8 else INT32
            return Arithmetic("outer", carrier, carrier, 0.002)
        if types == {INT8} and product.terms < _SAFE_INT8_TERMS:
            return Arithmetic("dot", INT8, INT32, 2.0)
        return Arithmetic("exact", FLOAT16, INT32, 0.4)
    flushes = wide == {FLOAT16} and target.architecture == "gfx90a"  # its matrix units drop subnormals
    if total is FLOAT32 and wide in (set(), {FLOAT16}, {BFLOAT16}) and not flushes:
        return Arithmetic("dot", wide.pop() if wide else BFLOAT16, FLOAT32, 1.0 if len(types) == 1 else 0.6)
    has_wide_units = str(target.architecture).startswith("gfx9")
    if total is FLOAT64:
        # For NVIDIA, Triton cannot compile such a `dot` of a factor that it loads in under four bytes.
        is_loaded_wide = all(dtype.size >= 4 for dtype in types)
        if has_wide_units or (target.architecture in (80, 90) and is_loaded_wide):
            return Arithmetic("dot", FLOAT64, FLOAT64, 0.04)
        return Arithmetic("outer", FLOAT64, FLOAT64, 0.004)
    if problem.precision == "tf32" and (target.backend == "cuda" or target.architecture == "gfx942"):
        return Arithmetic("dot", FLOAT32, FLOAT32, 0.35, "tf32")
    return Arithmetic("dot", FLOAT32, FLOAT32, 0.1 if has_wide_units else 0.04, is_scalar=not has_wide_units)
