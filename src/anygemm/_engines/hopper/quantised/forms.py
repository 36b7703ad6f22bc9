"""Which problems with quantised weights the kernel can run, and with which main loop."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from ...._core.blocks import Blocks
from ...._core.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32, INT8, UINT8, DType
from ...._core.problem import Problem, product_of
from ...._core.protocols import Declined
from ...._core.view import VECTOR_BYTES
from ...._runtime.cuda import codes
from ...._runtime.gpus import HOPPER

ROUNDED_BLOCK = 128  # terms of `a` that share a scale
_MOST_ROUNDED_MATRICES = 65535  # the rounding kernel counts them along a grid's y axis
_PART_COUNTS = (1, 2, 4)


class Parts(NamedTuple):
    """Where the parts of b lie among the matrix's columns, counted from the leftmost one's first."""

    starts: tuple[int, ...]
    spacing: int  # between a part's columns: 1, or the number of parts where they are interleaved

    @property
    def segments(self) -> tuple[int, ...]:
        """The first column of each run of columns that a tile loads."""
        return self.starts if self.spacing == 1 else (0,)


class Form(NamedTuple):
    problem: Problem
    encoding: Blocks
    parts: Parts
    term: DType  # in which the tensor cores read `a`

    @property
    def rounds(self) -> bool:
        return self.term.size == 1

    @property
    def block_size(self) -> int:
        return codes.block_size(self.encoding, product_of(self.problem).k)


def forms_of(problem: Problem, encoding: Blocks) -> list[Form] | Declined:
    product = product_of(problem)
    if problem.device.capability != HOPPER:
        return Declined("it needs compute capability 9.0, as on the H100 and H200")
    if product.summed or problem.grouped_axis == "k" or encoding.is_transposed or encoding.is_permuted:
        return Declined("it decodes weights in registers only for a forward product")
    if len(problem.batch) > 1 or max(*problem.shape, product.k) >= codes.WHOLE_ROW // max(_PART_COUNTS):
        return Declined("it decodes weights in registers for one batch axis, and sizes under 2^28")
    size = codes.block_size(encoding, product.k)
    if not encoding.is_for_tensor_cores or (size % 64 and 64 % size):
        return Declined("it decodes weights in registers only for blocks of 16, 32 or a multiple of 64")
    if not (parts := _parts_of(problem, encoding)):
        return Declined("it needs 1, 2 or 4 parts of b, interleaved or starting on multiples of 16 columns")
    terms = [product.a.dtype] if product.a.dtype in (FLOAT16, BFLOAT16) else []
    rounded = _rounded_type(problem, encoding) if size % ROUNDED_BLOCK == 0 else None
    if rounded and not (terms and problem.invariant):  # M must not choose between the two loops
        terms.append(rounded)
    if not terms:
        return Declined("it decodes weights in registers only to 16 bits, or to 8 if `a` may be rounded")
    return [Form(problem, encoding, parts, term) for term in terms]


def _rounded_type(problem: Problem, encoding: Blocks) -> DType | None:
    """The 8-bit type to which `precision` lets `a` be rounded, if it also holds b's codes exactly."""
    if encoding.table is not None or product_of(problem).accumulator is not FLOAT32:
        return None
    if prod(product_of(problem).a.stored_shape[:-2]) > _MOST_ROUNDED_MATRICES:
        return None
    if problem.precision == "int8" and encoding.code_type is UINT8:
        return INT8
    if problem.precision == "fp8" and (encoding.bits == 4 or encoding.code_type is FLOAT8_E4M3):
        return FLOAT8_E4M3
    return None


def _parts_of(problem: Problem, encoding: Blocks) -> Parts | None:
    factors = problem.factors[1:]
    scales = [factor.side_views[0] for factor in factors]
    leftmost = min(factors, key=lambda factor: factor.view.offset)
    size = scales[0].dtype.size
    starts = tuple((view.offset - leftmost.side_views[0].offset) // size for view in scales)
    # A single column has no stride.
    spacing = scales[0].strides[-1] // size or (len(starts) if max(starts) < len(starts) else 1)
    if len(starts) not in _PART_COUNTS or any(view.alignment < VECTOR_BYTES for view in leftmost.views):
        return None
    if spacing == 1:  # a box of a plane starts on 16 bytes
        return None if any(start % VECTOR_BYTES for start in starts) else Parts(starts, 1)
    return Parts(starts, spacing) if sorted(starts) == list(range(spacing)) else None
