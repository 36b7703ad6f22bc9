"""How a problem reaches the library: in which types, through which copies, with how much of its epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from ..._core import dtypes
from ..._core.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, DType
from ..._core.problem import Problem, Product, product_of
from ..._core.protocols import Copy, Needs
from ..._core.view import View
from . import affine, integers
from .affine import Affine
from .matrices import alignment, as_stored, is_row_major

_MOST_CALLS = 32  # a call has one batch axis; the others are loops of calls
_MOST_BATCH = 65535
_MOST_LINES = 1 << 22
_MOST_TERMS = 1 << 26  # so that a copy of any type has a pitch that the library takes
_MOST_INT8_TERMS = 1 << 17  # from here a sum can overflow, which the library saturates and we wrap
_FAST_ALIGNMENT = 16


class Route(NamedTuple):
    problem: Problem  # transposed, if that makes its output row-major
    is_transposed: bool
    types: tuple[DType, DType]  # of a and b, as the library gets them
    copies: list[Copy | None]  # for each factor
    fused: Affine | None  # None: the epilogue is a pass of its own


def refusal(problem: Problem) -> str | None:
    product = problem.product
    if product is None:
        return "there is no product"
    if problem.invariant:
        return "its order of summation depends on M"
    if product.summed:
        return "the summed batch axes do not merge into K"
    if any(view.stored_shape[-2:] != view.shape[-2:] for view in (product.a, *product.b)):
        return "a factor repeats a row or column, and would have to be copied out in full"
    if max(problem.m, problem.n) > _MOST_LINES or product.k > _MOST_TERMS:
        return "a size is beyond what its kernels are known to handle"
    largest = max(problem.batch, default=1)
    if largest > _MOST_BATCH or prod(problem.batch) // largest * len(product.b) > _MOST_CALLS:
        return "the batch would take too many calls"
    if product.accumulator.kind in ("float", "complex") or integers.suit_float64(problem):
        return None
    if not product.a.dtype is product.b[0].dtype is INT8:
        return f"it has no product of {product.a.dtype} by {product.b[0].dtype}"
    if problem.m % 4 or problem.n % 4 or product.k % 4 or product.k >= _MOST_INT8_TERMS:
        return f"int8 sizes must be multiples of 4, and K below {_MOST_INT8_TERMS}"
    return None


def uses_tensor_cores(route: Route) -> bool:
    """Whether the product runs many times faster when it is aligned."""
    return route.types[0].size <= 2 or uses_tf32(route.problem, route.types[0])


def uses_tf32(problem: Problem, dtype: DType) -> bool:
    return problem.precision == "tf32" and dtype is FLOAT32 and problem.device.capability >= (8, 0)


def is_aligned(*views: View) -> bool:
    return all(alignment(as_stored(view)) >= _FAST_ALIGNMENT for view in views)


def is_in_vectors(route: Route) -> bool:
    """Whether each row that the library gets is whole, aligned vectors. Padding the pitch is not enough."""
    problem, fused = route.problem, route.fused
    in_place = [fused.out, fused.c or fused.out] if fused else []
    row_bytes = [problem.n * route.types[0].size]
    for factor, copy in zip(problem.factors, route.copies, strict=True):
        if copy:
            row_bytes.append(factor.view.shape[copy.inner_axis] * (copy.dtype or factor.dtype).size)
        else:
            in_place.append(factor.view)
    row_bytes += [as_stored(view).shape[-1] * view.dtype.size for view in in_place]
    return is_aligned(*in_place) and all(size % _FAST_ALIGNMENT == 0 for size in row_bytes)


def route_for(problem: Problem) -> Route:
    out = problem.outputs[0].view
    is_column = problem.n == 1 and out.is_contiguous_along(-2)
    is_column_major = is_column or 0 < abs(out.strides[-2]) < abs(out.strides[-1])
    is_transposed = is_column_major and len(product_of(problem).b) == 1
    problem = problem.transposed() if is_transposed else problem
    product = product_of(problem)
    types = _types(problem, product)
    copies = [*_copies("a", [product.a], types[0]), *_copies("b", product.b, types[1])]
    fused = affine.match(problem)
    route = Route(problem, is_transposed, types, copies, fused)
    if fused and _can_store(fused, types[0], product.accumulator) and _rounds_once(route, fused):
        return route
    return route._replace(fused=None)


def needs_of(route: Route) -> Needs:
    needs = Needs(route.is_transposed, route.copies if any(route.copies) else ())
    if route.fused:
        return needs
    reason = "cuBLASLt cannot apply this epilogue, or store to this output"
    return needs._replace(unfused=reason, sums_in=_output_that_holds_sums(route))


def _output_that_holds_sums(route: Route) -> View | None:
    """An output in which the epilogue can run in place."""
    problem, product = route.problem, product_of(route.problem)
    for view, reducer in problem.outputs:
        fits = not reducer and product.accumulators == 1 and view.dtype is product.accumulator
        may_be_an_operand = any(operand.strides == view.strides for operand in problem.operands)
        is_fast = is_aligned(view) or not uses_tensor_cores(route)
        if fits and is_row_major(view) and is_fast and not may_be_an_operand:
            return view
    return None


def _types(problem: Problem, product: Product) -> tuple[DType, DType]:
    a, b = product.a.dtype, product.b[0].dtype
    capability = problem.device.capability
    if product.accumulator is INT32:
        return INT8, INT8
    if product.accumulator is FLOAT64:
        return FLOAT64, FLOAT64
    if a.size == b.size == 1:
        is_native = {a, b} in ({FLOAT8_E4M3}, {FLOAT8_E4M3, FLOAT8_E5M2}) and capability >= (8, 9)
        is_whole = problem.m % 16 == problem.n % 16 == product.k % 16 == 0
        return (a, b) if is_native and is_whole else (FLOAT16, FLOAT16)
    # Either 16-bit float holds every one-byte value exactly.
    common = dtypes.product_typing(a, b).result
    if common is None or (common is BFLOAT16 and capability < (8, 0)):
        common = FLOAT32
    return common, common


def _copies(name: str, views: Sequence[View], dtype: DType) -> list[Copy | None]:
    """The copy that `a`, or each part of b, needs. If one part must be copied, they all are."""
    reasons = (_copy_reason(name, view if name == "a" else view.transposed(), dtype) for view in views)
    reason, k_axis = next(filter(None, reasons), None), -1 if name == "a" else -2
    down, right = map(abs, views[0].strides[-2:])  # the parts have equal strides
    inner_axis = k_axis if dtype.size == 1 else -2 if 0 < down < right else -1
    return [Copy(reason, dtype, inner_axis) if reason else None] * len(views)


def _copy_reason(name: str, view: View, dtype: DType) -> str | None:
    """Why the library needs a copy of this factor, if it does. K is the last axis of `view`."""
    if view.dtype is not dtype:
        return f"{name} is converted from {view.dtype} to {dtype}"
    if dtype.size == 1 and not is_row_major(view):
        return f"{name} has 8-bit elements, so it must be contiguous along K"
    if not is_row_major(as_stored(view)):
        return f"{name} has strides that cuBLASLt does not take"
    if dtype.size == 1 and not is_aligned(view):
        return f"the rows of {name} are not aligned to {_FAST_ALIGNMENT} bytes"
    return None


def _rounds_once(route: Route, fused: Affine) -> bool:
    """Whether the result is rounded only once. Some kernels add a term to sums they have already rounded."""
    if fused.out.dtype is product_of(route.problem).accumulator:
        return True
    if fused.c:  # they round first when c is the output, which it may be
        return False
    # They also round before adding a bias, if rows are not aligned.
    return not fused.bias or (is_in_vectors(route) and alignment(fused.bias) >= _FAST_ALIGNMENT)


def _can_store(fused: Affine, factor: DType, accumulator: DType) -> bool:
    if factor.size == 1:
        narrow = accumulator is FLOAT32 and fused.out.dtype in (FLOAT16, BFLOAT16)
        is_plain = fused.bias is None and is_aligned(fused.out, fused.c or fused.out)
        return is_plain and (narrow or fused.out.dtype is accumulator)
    return fused.out.dtype in (factor, accumulator) and (fused.bias is None or fused.out.dtype is factor)
