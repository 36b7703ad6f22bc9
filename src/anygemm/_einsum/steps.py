"""The steps that a contraction is made of: a product of two arrays, and a copy or a sum of one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from .. import ops
from .._api.matmul import default_dispatcher, matmul
from .._api.request import MAP, USUAL, Options
from .._core import dtypes
from .._core.limits import MAX_RANK
from .._core.problem import Precision
from .._core.trace import trace
from .subscripts import Shape
from .views import UNIT, Alignment, viewable, without_matrix_axes

Step = Callable[[Sequence[Any], Any], Any]  # of its arrays and `out`

_SHORTEST_SUMMED_ROW = 12
_COPY = trace(lambda z, x: x, 1)  # a map's `z` is its input too, but for the sign of a zero


class Term(NamedTuple):
    """An array, as far as planning knows it."""

    indices: str
    shape: Shape

    def aligned(self, wanted: str) -> Alignment:
        return Alignment.of(self.indices, self.shape, wanted)


@dataclass(frozen=True)
class Direct:
    """One product or map, on views of the arrays. If `of_out` is set, its result has two more axes."""

    alignments: tuple[Alignment, ...]
    options: Options
    shape: Shape
    of_out: Alignment | None = None

    def operands(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        first = self.alignments[0](arrays[0])
        if self.options.is_map:
            return first, None, None, None, None, None, *[first] * (self.options.epilogue is _COPY)
        return first, self.alignments[1](arrays[1]), None, None, None, None

    def __call__(self, arrays: Sequence[Any], out: Any) -> Any:
        operands, target = self.operands(arrays), self.of_out(out) if self.of_out and out is not None else out
        if self.options == USUAL:
            found = matmul(operands[0], operands[1], out=target)
        else:
            found = default_dispatcher.run_by_shortcut(operands, target, self.options)
        return without_matrix_axes(found, self.shape) if self.of_out and out is None else found

    def remember(self, tag: str, arrays: Sequence[Any]) -> None:
        """Add a shortcut from the caller's arrays to the call that has just run on views of them."""
        from .._runtime.shortcuts import repeat

        operands = self.operands(arrays)
        call = default_dispatcher.prepared(operands, self.options)
        given = [arrays[0], arrays[-1]][: sum(x is not None for x in operands)]
        if call is None or not (checks := call.checks(given)):
            return
        dtype, device = call.translation.results[0].dtype, call.translation.problem.device
        steps = call.steps(has_out=False)
        steps = steps._replace(
            allocators=[call.adapter.allocator(self.shape, dtype, device), *steps.allocators[1:]],
            finish=None if self.shape else getattr(call.adapter, "finish", None),
        )
        attempt = repeat(checks, steps)
        twice = len(given) > len(arrays)
        default_dispatcher.shortcuts.add(tag, arrays, (lambda x: attempt(x, x)) if twice else attempt)


def single(x: Term, result: Term, out_dtype: str) -> Step:
    sizes = dict(zip(x.indices, x.shape, strict=True))
    summed = "".join(index for index in sizes if index not in result.indices)
    if not summed:
        return _copy(x, result, out_dtype)
    # A map is fastest along its last axis, if that is contiguous and not very short.
    last = x.indices[-1]
    if last in summed and sizes[last] >= _SHORTEST_SUMMED_ROW:
        wanted = result.indices + summed
    else:
        wanted = summed + "".join(sorted(result.indices, key=lambda index: index == last))
    axes, kept = tuple(map(wanted.index, summed)), wanted.replace(summed, "")
    sums = Term(kept, tuple(sizes[index] for index in kept))
    options = MAP._replace(epilogue=trace(lambda z: ops.sum(z, axes), 0), out_dtype=out_dtype)
    add_up = Direct((x.aligned(wanted),), options, sums.shape)
    if kept == result.indices:
        return add_up
    reorder = _copy(sums, result, out_dtype)
    return lambda arrays, out: reorder([viewable(add_up(arrays, None), "the sums")], out)


def _copy(x: Term, result: Term, out_dtype: str) -> Direct:
    return Direct(
        (x.aligned(result.indices),), MAP._replace(epilogue=_COPY, out_dtype=out_dtype), result.shape
    )


def product(a: Term, b: Term, result: Term, out_dtype: str | None, precision: Precision) -> Step:
    summed = "".join(index for index in dict.fromkeys(a.indices + b.indices) if index not in result.indices)
    options = USUAL._replace(out_dtype=out_dtype, precision=precision)
    if wanted := _as_matrices(a.indices, b.indices, result.indices, summed):
        return Direct((a.aligned(wanted[0]), b.aligned(wanted[1])), options, result.shape)
    if len(result.indices + summed) + 2 > MAX_RANK:
        return _through_matrices(a, b, result, summed, options)
    # Each index is a batch axis of 1 by 1 matrices, and the planner finds the best matrices among them.
    alignments = tuple(x.aligned(result.indices + summed + 2 * UNIT) for x in (a, b))
    options = options._replace(sum_batch=tuple(range(len(result.shape), len(result.shape) + len(summed))))
    return Direct(alignments, options, result.shape, result.aligned(result.indices + 2 * UNIT))


def _as_matrices(a: str, b: str, result: str, summed: str) -> tuple[str, str] | None:
    """The order of each operand's indices if the contraction is a plain `matmul`, and otherwise None.

    Only the last two axes of an operand may be swapped.
    """
    if len(summed) != 1 or summed not in a[-2:] or summed not in b[-2:]:
        return None
    if len(set(a)) < len(a) or len(set(b)) < len(b):
        return None
    m, n = (x[-2:].replace(summed, "") for x in (a, b))
    batch = max(a[:-2], b[:-2], key=len)
    if result != batch + m + n or not (batch.endswith(a[:-2]) and batch.endswith(b[:-2])):
        return None
    return a[:-2] + m + summed, b[:-2] + summed + n


def _through_matrices(a: Term, b: Term, result: Term, summed: str, options: Options) -> Step:
    """For more indices than `matmul` has axes. The framework merges them, which may take a copy."""
    batch = "".join(x for x in result.indices if x in a.indices and x in b.indices)
    m, n = ("".join(x for x in result.indices if x in own.indices and x not in batch) for own in (a, b))
    sizes = dict(zip(a.indices + b.indices, a.shape + b.shape, strict=True))
    of_a, of_b = a.aligned(batch + m + summed), b.aligned(batch + summed + n)
    count, rows, columns, terms = (prod(sizes[x] for x in group) for group in (batch, m, n, summed))
    found = Term(batch + m + n, tuple(sizes[x] for x in batch + m + n))

    def run(arrays: Sequence[Any], out: Any) -> Any:
        x, y = of_a(arrays[0]).reshape(count, rows, terms), of_b(arrays[1]).reshape(count, terms, columns)
        sums = matmul(x, y, out_dtype=options.out_dtype, precision=options.precision).reshape(found.shape)
        return _copy(found, result, dtypes.parse(sums.dtype, "the result").name)([sums], out)

    return run
