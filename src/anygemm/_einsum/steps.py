"""The steps that a contraction is made of: a product of two arrays, and a copy or a sum of one."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from .. import ops
from .._api.epilogue import epilogue
from .._api.maps import run_map
from .._api.matmul import default_dispatcher, matmul
from .._api.request import USUAL
from .._core.limits import MAX_RANK
from .._core.problem import Precision
from .subscripts import Shape
from .views import UNIT, Alignment, viewable, without_matrix_axes

Step = Callable[..., Any]  # of its arrays, and then `out`

_SHORTEST_SUMMED_ROW = 12


class Term(NamedTuple):
    """An array, as far as planning knows it."""

    indices: str
    shape: Shape

    def aligned(self, wanted: str) -> Alignment:
        return Alignment.of(self.indices, self.shape, wanted)


@epilogue
def _unchanged(z: Any, x: Any) -> Any:
    return x  # `z` is the same, but for the sign of a zero


def single(x: Term, result: Term, out_dtype: str) -> Step:
    sizes = dict(zip(x.indices, x.shape, strict=True))
    summed = "".join(index for index in sizes if index not in result.indices)
    if not summed:
        ordered = x.aligned(result.indices)
        return lambda array, out: _copy(ordered(array), out, out_dtype)
    # A map is fastest along its last axis, if that is contiguous and not very short.
    last = x.indices[-1]
    if last in summed and sizes[last] >= _SHORTEST_SUMMED_ROW:
        wanted = result.indices + summed
    else:
        wanted = summed + "".join(sorted(result.indices, key=lambda index: index == last))
    align, axes = x.aligned(wanted), tuple(map(wanted.index, summed))
    total = epilogue(lambda z: ops.sum(z, axes))
    if result.indices in wanted:
        return lambda array, out: run_map(align(array), total, out=out, out_dtype=out_dtype)
    kept = wanted[len(summed) :]
    ordered = Term(kept, tuple(sizes[index] for index in kept)).aligned(result.indices)

    def run(array: Any, out: Any) -> Any:
        sums = viewable(run_map(align(array), total, out_dtype=out_dtype), "the sums")
        return _copy(ordered(sums), out, out_dtype)

    return run


def _copy(view: Any, out: Any, out_dtype: Any) -> Any:
    return run_map(view, _unchanged, (view,), out=out, out_dtype=out_dtype)


def product(a: Term, b: Term, result: Term, out_dtype: str | None, precision: Precision) -> Step:
    summed = "".join(index for index in dict.fromkeys(a.indices + b.indices) if index not in result.indices)
    if wanted := _as_matrices(a.indices, b.indices, result.indices, summed):
        of_a, of_b = a.aligned(wanted[0]), b.aligned(wanted[1])
        return lambda x, y, out: matmul(of_a(x), of_b(y), out=out, out_dtype=out_dtype, precision=precision)
    if len(result.indices + summed) + 2 > MAX_RANK:
        return _through_matrices(a, b, result, summed, out_dtype, precision)

    # Each index is a batch axis of 1 by 1 matrices, and the planner finds the best matrices among them.
    of_a, of_b = (x.aligned(result.indices + summed + 2 * UNIT) for x in (a, b))
    of_out, shape = result.aligned(result.indices + 2 * UNIT), result.shape
    sum_batch = tuple(range(len(shape), len(shape) + len(summed)))
    options = USUAL._replace(out_dtype=out_dtype, sum_batch=sum_batch, precision=precision)
    is_bare = options == USUAL

    def run(x: Any, y: Any, out: Any) -> Any:
        x, y, target = of_a(x), of_b(y), None if out is None else of_out(out)
        if is_bare:
            found = matmul(x, y, out=target)
        else:
            found = default_dispatcher.run_by_shortcut((x, y, None, None, None, None), target, options)
        return without_matrix_axes(found, shape) if out is None else out

    return run


def _as_matrices(a: str, b: str, result: str, summed: str) -> tuple[str, str] | None:
    """The indices with which `matmul` takes the two, if it is no more than their last two axes swapped."""
    if len(summed) != 1 or summed not in a[-2:] or summed not in b[-2:]:
        return None
    if len(set(a)) < len(a) or len(set(b)) < len(b):
        return None
    m, n = (x[-2:].replace(summed, "") for x in (a, b))
    batch = max(a[:-2], b[:-2], key=len)
    if result != batch + m + n or not (batch.endswith(a[:-2]) and batch.endswith(b[:-2])):
        return None
    return a[:-2] + m + summed, b[:-2] + summed + n


def _through_matrices(
    a: Term, b: Term, result: Term, summed: str, out_dtype: str | None, precision: Precision
) -> Step:
    """For more indices than `matmul` has axes. The framework merges them, which may take a copy."""
    batch = "".join(x for x in result.indices if x in a.indices and x in b.indices)
    m, n = ("".join(x for x in result.indices if x in own.indices and x not in batch) for own in (a, b))
    sizes = dict(zip(a.indices + b.indices, a.shape + b.shape, strict=True))
    of_a, of_b = a.aligned(batch + m + summed), b.aligned(batch + summed + n)
    count, rows, columns, terms = (prod(sizes[x] for x in group) for group in (batch, m, n, summed))
    found = Term(batch + m + n, tuple(sizes[x] for x in batch + m + n))
    ordered = found.aligned(result.indices)

    def run(x: Any, y: Any, out: Any) -> Any:
        x, y = of_a(x).reshape(count, rows, terms), of_b(y).reshape(count, terms, columns)
        view = ordered(matmul(x, y, out_dtype=out_dtype, precision=precision).reshape(found.shape))
        return _copy(view, out, view.dtype)

    return run
