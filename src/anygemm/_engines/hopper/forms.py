"""Ways to present a problem to the tensor cores: in which types, which way round, after what copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..._core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, UINT8, DType
from ..._core.mirroring import with_mirror_image
from ..._core.problem import Problem, Product, product_of
from ..._core.protocols import Declined
from ..._core.view import View
from . import tma

MAX_PARTS = 4
SPLIT_PRODUCTS = 6  # of the nine products of three pieces, those above float32's rounding
_MIN_SPLIT_TERMS = 256  # in a shorter sum, the tensor cores' truncation outweighs float32's rounding
_MOST_OPTIONAL_COPY = 16 << 20  # bytes of workspace
_SMALLEST_SQUARE = 64  # the side of the smallest square that a cluster's tiles cover
_LINE = 64  # elements of a 16-bit factor in a line of a box

MainLoop = Literal["direct", "promoted", "converted"]


class FactorAccess(NamedTuple):
    """How the kernel reads a, or the parts of b."""

    dtype: DType
    k_major: bool
    copy_reason: str | None


class Form(NamedTuple):
    """One way to run a problem: the types and orientation of its factors, and the main loop."""

    problem: Problem
    product: Product
    a: FactorAccess
    b: FactorAccess
    loop: MainLoop
    is_split: bool  # float32 as bfloat16 pieces
    label: str | None  # tells it from the problem's other forms
    is_transposed: bool
    folds: bool = False  # only the lower triangle is computed; the later half of the outputs mirror it


def forms_of(problem: Problem) -> list[Form] | Declined:
    product = problem.product
    if problem.device.capability != (9, 0):
        return Declined("it needs compute capability 9.0, as on the H100 and H200")
    if product is None:
        return Declined("there is no product")
    types = _tensor_core_types(problem, product)
    if isinstance(types, Declined):
        return types
    is_split = product.a.dtype is FLOAT32 and types[0][0] is BFLOAT16
    if problem.groups and (is_split or (problem.groups.axis == "k" and types[0][1].size != 2)):
        return Declined("it groups K only for 16-bit floats, and never with split precision")
    summed_axes = len(product.summed) + is_split
    if summed_axes > 1 or len(problem.batch) + summed_axes > tma.MAX_OUTER_AXES:
        return Declined("more batch or summed axes remain than a tensor map has")
    if max(*problem.shape, product.terms * (SPLIT_PRODUCTS if is_split else 1)) > tma.MAX_SIZE:
        return Declined("a size is beyond TMA's 32-bit coordinates")
    if len(product.b) > MAX_PARTS:
        return Declined(f"the epilogue splits the product into more than {MAX_PARTS} parts")

    if problem.invariant and problem.reduces:
        # The order of a reduction follows the form, which must then not depend on M.
        return [_form(problem, *types[0], False, is_split)]
    found = []
    for a, b in types:
        # wgmma takes only its first operand from registers, so that is where 8-bit weights must go.
        transposes = a.size > b.size if a.size != b.size else _is_column_major(problem)
        if problem.groups and a.size != b.size:
            continue
        if transposes and len(product.b) == 1 and not problem.groups:
            found.append(_form(problem.transposed(), b, a, True, is_split))
        elif a.size <= b.size:
            found.append(_form(problem, a, b, False, is_split))
    return found + [other for form in found for other in (*_without_short_lines(form), *_folded(form))]


def _folded(form: Form) -> list[Form]:
    """For a symmetric product, the form that computes the lower triangle's tiles and mirrors each."""
    problem = form.problem
    if not problem.is_symmetric or problem.n <= _SMALLEST_SQUARE:
        return []
    both = with_mirror_image(problem, problem.transposed())
    return [form._replace(problem=both, label="triangle", folds=True)] if both else []


def _without_short_lines(form: Form) -> list[Form]:
    """The form with a narrow factor copied to lie along K, as TMA is slow to fill short lines with zeros."""
    if form.loop != "direct" or form.problem.groups:
        return []
    copied = FactorAccess(form.a.dtype, True, "a narrow factor is transposed, which loads faster")

    def gains(factor: FactorAccess, size: int, views: Sequence[View]) -> bool:
        is_small = sum(view.stored_bytes for view in views) <= _MOST_OPTIONAL_COPY
        return size < _LINE and not factor.k_major and is_small

    if gains(form.a, form.problem.m, [form.product.a]):
        return [form._replace(a=copied, label="transposing")]
    if gains(form.b, form.problem.n, form.product.b):
        return [form._replace(b=copied, label="transposing")]
    return []


def _tensor_core_types(problem: Problem, product: Product) -> list[tuple[DType, DType]] | Declined:
    a, b = product.a.dtype, product.b[0].dtype
    narrow, wide = sorted((a, b), key=lambda dtype: dtype.size)
    if a is b is FLOAT32:
        if problem.precision == "tf32":
            return [(a, b)]
        if problem.precision == "split" and product.terms >= _MIN_SPLIT_TERMS:
            return [(BFLOAT16, BFLOAT16)]
        return Declined(f'float32 needs precision="tf32", or "split" and a K of {_MIN_SPLIT_TERMS} or more')
    if wide in (FLOAT16, BFLOAT16) and (a is b or narrow.size == 1):
        converts_in_kernel = narrow.size == 1 and narrow.kind != "bool"
        return [(wide, wide), *([(a, b)] if converts_in_kernel else [])]
    if wide.size == 1 and a.kind == b.kind != "bool":
        return [(a, b)]
    if wide.size == 1 and product.accumulator is FLOAT32:
        return [(FLOAT16, FLOAT16)]  # holds every 8-bit integer and float
    if product.accumulator is BOOL:
        return [(UINT8, UINT8)]  # the sums count the true terms
    if wide.size == 1 and product.accumulator is INT32:
        return [(narrow, narrow) if wide.kind == "bool" else (wide, wide)]
    return Declined(f"the tensor cores cannot multiply {a} by {b} exactly")


def _is_column_major(problem: Problem) -> bool:
    """Whether to run the transposed problem, so that the kernel stores or reduces along its rows.

    Rankings and logsumexp decide if there are any, as they gain the most.
    """
    axes = {x.reduced_axes[-1:] for x in problem.outputs if x.reducer and not x.reducer.is_primitive}
    if axes:
        return axes == {(len(problem.shape) - 2,)}
    stored = [output.view for output in problem.outputs if not output.reducer]
    return bool(stored) and all(0 < abs(view.strides[-2]) < abs(view.strides[-1]) for view in stored)


def _form(problem: Problem, a: DType, b: DType, is_transposed: bool, is_split: bool) -> Form:
    product = product_of(problem)
    is_float8 = a.size == b.size == 1 and a.kind == "float"
    loop: MainLoop = "converted" if a.size < b.size else "promoted" if is_split or is_float8 else "direct"
    names = "ba" if is_transposed else "ab"
    stored = FLOAT32 if is_split else None
    # wgmma transposes only 16-bit operands; we can, for those that pass through registers.
    factor_a = _factor(names[0], [product.a], a, stored or a, any_major=b.size == 2)
    parts = [part.transposed() for part in product.b]
    factor_b = _factor(names[1], parts, b, stored or b, any_major=b.size == 2)
    if problem.groups:
        # A group starts anywhere, which TMA allows only between lines.
        k_major = problem.groups.axis == "rows"
        factor_a = _reoriented(names[0], factor_a, k_major)
        factor_b = factor_b if k_major else _reoriented(names[1], factor_b, k_major)
    label = "converting" if loop == "converted" else None
    return Form(problem, product, factor_a, factor_b, loop, is_split, label, is_transposed)


def _reoriented(name: str, factor: FactorAccess, k_major: bool) -> FactorAccess:
    reason = f"{name} is transposed, as its groups divide its contiguous axis"
    return factor if factor.k_major == k_major else FactorAccess(factor.dtype, k_major, reason)


def _factor(name: str, views: Sequence[View], dtype: DType, stored: DType, any_major: bool) -> FactorAccess:
    """How the kernel reads a factor whose `views` have K last, and why it must be copied, if so.

    `any_major` says whether the kernel can also read a factor that is contiguous across K.
    """
    if views[0].dtype is not stored:
        reason = f"{name} is converted to {stored}"
    elif all(map(tma.can_address, views)):
        return FactorAccess(dtype, True, None)
    elif not all(tma.can_address(view.transposed()) for view in views):
        reason = f"{name} has no axis that is contiguous with the others aligned to 16 bytes"
    elif any_major:
        return FactorAccess(dtype, False, None)
    else:
        reason = f"{name} is transposed, as the tensor cores read {dtype} only along K"
    # TMA is slow to fetch a line that ends inside a sector, and with a short K every line would.
    if any_major and dtype.size == 2 and views[0].shape[-1] < _LINE:
        return FactorAccess(dtype, False, reason)
    across, along = (abs(stride) for stride in views[0].strides[-2:])
    # A narrow b is copied to lie along K, as short lines fill neither boxes nor cache lines. Doing the same
    # for `a` would make the kernel depend on M.
    is_narrow = name == "b" and views[0].shape[-2] < 4 * _LINE
    return FactorAccess(dtype, is_narrow or not (any_major and 0 < across < along), reason)
