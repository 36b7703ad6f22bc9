"""The gradients of a call that reduces. Its product is not kept, but computed again a band at a time.

In each band, the cotangent of a maximum, minimum, logsumexp or topk is spread over the values that it
reduced. What is left is an epilogue with sums at most, whose gradients `rule` gives.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from .._api.request import MAP, A, B, Options, operands_of
from .._core.reducers import BY_NAME, GIVE_INDICES, REDUCTIONS
from .._core.trace import IDENTITY, Trace, Traced, record, trace
from . import bands, derivative, rule
from .bands import Band, Slicing
from .derivation import new_axes
from .rule import Framework, SavedCall
from .shapes import Shaped, arguments, sum_shape

# For all of a band's arrays. The calls on them have workspace of their own.
_CPU_BYTES, _GPU_BYTES = 10 << 20, 32 << 20
_SPARE_COLUMNS = 8  # enough to keep rows aligned


def recomputes(options: Options) -> bool:
    """Whether the backward pass computes the product again, and so needs every operand but not z."""
    if options.epilogue is IDENTITY:
        return False
    kinds = _kinds(options.epilogue)
    return bool(set(kinds) - {"sum", None}) or (None not in kinds and not options.is_map)


@lru_cache(maxsize=1024)
def _kinds(recorded: Trace) -> tuple[str | None, ...]:
    """The reduction of each result, if it has one."""
    operations = (recorded.instructions[index][0] for index in recorded.results)
    return tuple(op if op in REDUCTIONS else None for op in operations)


def with_statistics(recorded: Trace, has_default_types: bool) -> Trace:
    """Adds the results that the backward pass reads: each logsumexp, and the indices of each topk."""
    wanted = dict.fromkeys(_statistics(recorded).values())
    added = [index for index in wanted if not (has_default_types and index in recorded.results)]
    return Trace(recorded.instructions, (*recorded.results, *added), True)


def _statistics(recorded: Trace) -> dict[int, int]:
    """The instruction that each result's backward reads. `ops.topk` records its indices after its values."""
    results = enumerate(zip(recorded.results, _kinds(recorded), strict=True))
    return {
        position: index + (op == "topk") for position, (index, op) in results if op in ("logsumexp", "topk")
    }


def results_read(recorded: Trace) -> dict[int, int]:
    """For a trace with its statistics: the position of the result that each result's backward reads."""
    last = {index: position for position, index in enumerate(recorded.results)}
    return {position: last[index] for position, index in _statistics(recorded).items()}


def gradients(
    framework: Framework, slicing: Slicing, call: SavedCall, results: Sequence[Any], cotangents: Sequence[Any]
) -> list[Any]:
    """As `rule.gradients`. The call has its statistics, and those of `results_read` are given."""
    return _Backward(framework, slicing, call, results, cotangents).run()


class _Backward:
    """One backward pass in bands.

    Each list has an entry for each result that has a cotangent. Reduced axes are restored with size 1.
    """

    def __init__(
        self,
        framework: Framework,
        slicing: Slicing,
        call: SavedCall,
        results: Sequence[Any],
        given: Sequence[Any],
    ) -> None:
        self.framework, self.slicing, recorded = framework, slicing, call.options.epilogue
        self.shape, kinds, read = (
            sum_shape(call.forms, call.options),
            _kinds(recorded),
            results_read(recorded),
        )
        used = [i for i, x in enumerate(given) if x is not None and kinds[i] not in GIVE_INDICES]
        self.kinds = [kinds[i] for i in used]
        self.axes = [derivative.reduced_axes(recorded, i, len(self.shape)) for i in used]
        self.cotangents = [self._with_every_axis(entry, given[i]) for entry, i in enumerate(used)]
        self.statistics = [
            self._with_every_axis(entry, results[read[i]]) if i in read else None
            for entry, i in enumerate(used)
        ]
        self.spread = [entry for entry, kind in enumerate(self.kinds) if kind not in (None, "sum")]
        indices = [recorded.results[i] for i in used]
        for entry in self.spread:
            (indices[entry],) = recorded.instructions[indices[entry]][1]
        unreduced = Trace(recorded.instructions, tuple(indices), True)
        self.call = call._replace(options=call.options._replace(epilogue=unreduced, out_dtype=None))
        self.typing = call.typing
        self.sizes = self._band_sizes() if used and None not in kinds else {}

    def run(self) -> list[Any]:
        if not self.kinds:
            return [None] * len(self.call.needs)
        # Two kernels may round a value differently, so the maxima of the forward pass will not do.
        rank = len(self.shape)
        self.across_bands = [
            i for i in self._extremes() if any(axis - rank in self.sizes for axis in self.axes[i])
        ]
        if self.across_bands:
            for entry, found in bands.fold(self.slicing, self.shape, self.sizes, self._find_extremes).items():
                self.statistics[entry] = found
        totals = bands.fold(self.slicing, self.shape, self.sizes, self._add_gradients)
        return [totals.get(position) for position in range(len(self.call.needs))]

    def _with_every_axis(self, entry: int, x: Any) -> Any:
        axes = () if self.kinds[entry] == "topk" else self.axes[entry]
        return x[new_axes(axes, len(self.shape))] if axes else x

    def _extremes(self) -> list[int]:
        return [entry for entry in self.spread if self.kinds[entry] in ("max", "min")]

    def _band_sizes(self) -> dict[int, int]:
        call, widening = self.call, 1
        if call.options.epilogue.moves_columns and self.shape and self.shape[-1]:
            shapes = [self.shape, *(form.shape for form in arguments(call.forms, call.options))]
            widest = max(shape[-1] for shape in derivative.result_shapes(call.options.epilogue, shapes))
            widening = max(widest // self.shape[-1], 1)
        # z and its gradient, and for each result that is spread its values and their cotangents.
        size = max(self.typing.accumulator.size, self.typing.floating.size) * (
            2 + 2 * len(self.spread) * widening
        )
        limit = _GPU_BYTES if self.slicing.is_on_a_gpu(call.operands[A]) else _CPU_BYTES
        return bands.sizes_for(call, limit // size, self.slicing.can_slice(call.operands[B]))

    def _recomputed(self, band: Band) -> tuple[SavedCall, dict[int, Any]]:
        """The band's call, with z if its backward reads that, and the values of the spread results."""
        call, floating = bands.call_of(self.slicing, self.call, band), self.typing.floating
        recorded, spread = call.options.epilogue, Shaped((), self.framework.dtype(floating))
        seeds = [spread if entry in self.spread else x for entry, x in enumerate(self.cotangents)]
        derived = rule.derivation_of(self.framework, call, seeds)
        wanted = [(recorded.results[entry], floating.name) for entry in self.spread]
        sums = (0, None if derived.has_integer_sums else derived.working_type.name)
        if not (stored := dict.fromkeys([*wanted, *[sums] * derived.reads_z])):
            return call, {}
        indices, types = zip(*stored, strict=True)
        options = call.options._replace(epilogue=recorded._replace(results=indices), out_dtype=types)
        found = dict(zip(stored, self.framework.run(call.operands, options), strict=True))
        return call._replace(z=found.get(sums)), dict(zip(self.spread, map(found.get, wanted), strict=True))

    def _find_extremes(self, band: Band, state: Any) -> dict[int, Any]:
        """For each maximum or minimum that spans bands: its value so far, and how many elements have it."""
        slicing, (call, values), updated = self.slicing, self._recomputed(band), {}
        for entry in self.across_bands:
            own, shape = self._extreme_of(entry, call, values[entry]), self.cotangents[entry].shape
            reducer, window = BY_NAME[str(self.kinds[entry])], bands.within(band, shape)
            known = (
                state[entry] if state else [slicing.zeros(own[0], shape) + x for x in (reducer.identity, 0)]
            )
            both = self._map(
                _merged_extremes, reducer.operation, *own, *(slicing.sliced(x, window) for x in known)
            )
            updated[entry] = [slicing.replaced(x, window, new) for x, new in zip(known, both, strict=True)]
        return updated

    def _extreme_of(self, entry: int, call: SavedCall, values: Any) -> list[Any]:
        values, axes = self.slicing.detached(values), self.axes[entry]
        skips_rows = call.options.is_grouped and not call.groups_k and 0 in axes  # those past the last end
        offsets = call.operands[-1] if skips_rows else None
        (extreme,) = self._map(_extreme, (self.kinds[entry], axes), values, offsets=offsets)
        extreme = self._with_every_axis(entry, extreme)
        (ties,) = self._map(_ties, axes, values, extreme, offsets=offsets)
        return [extreme, self._with_every_axis(entry, ties)]

    def _add_gradients(self, band: Band, totals: Any) -> dict[int, Any]:
        slicing, (call, values) = self.slicing, self._recomputed(band)
        seeds = [self._seed(entry, band, call, values.pop(entry, None)) for entry in range(len(self.kinds))]
        updated = {}
        for position, term in enumerate(rule.gradients(self.framework, call, seeds)):
            if term is not None and band:
                term, window = (
                    rule.widened(self.framework, slicing.plain(term)),
                    bands.of_operand(self.call, position, band),
                )
                total = totals[position] if totals else slicing.zeros(term, self.call.forms[position].shape)
                updated[position] = slicing.replaced(total, window, slicing.sliced(total, window) + term)
            elif term is not None:
                updated[position] = term
        return updated

    def _seed(self, entry: int, band: Band, call: SavedCall, values: Any) -> Any:
        """The cotangent of a result of the band's epilogue."""
        kind, axes, statistic = self.kinds[entry], self.axes[entry], self.statistics[entry]
        kept = {axis: each for axis, each in band.items() if axis + len(self.shape) not in axes}

        def own(x: Any) -> Any:
            return self.slicing.sliced(x, bands.within(kept, x.shape))

        given = own(self.cotangents[entry])
        if kind is None or kind == "sum":
            return given.reshape([size for axis, size in enumerate(given.shape) if axis not in axes])
        if kind == "logsumexp":
            return self._map(_softmax_times, None, values, own(statistic), given.real)[0]
        if kind == "topk":
            columns, width = own(statistic) - (band[-1].start if -1 in band else 0), values.shape[-1]
            columns = columns.clip(-1, width) % (width + 1)  # those of other bands go past the end
            given = self.framework.cast(given.real, values.dtype)
            return self.slicing.scattered(given, columns, width + _SPARE_COLUMNS)[..., :width]
        extreme = map(own, statistic) if statistic else self._extreme_of(entry, call, values)
        return self._map(_shared_by_ties, None, values, *extreme, given.real)[0]

    def _map(
        self, function: Callable[..., Any], setting: Any, x: Any, *args: Any, offsets: Any = None
    ) -> Any:
        types, recorded = (self.typing.floating.name,) * 2, _traced(function, setting, len(args))
        options = MAP._replace(
            epilogue=recorded,
            out_dtype=types[: len(recorded.results)],
            map_types=types,
            is_grouped=offsets is not None,
        )
        return self.framework.run(operands_of(x, args=args, offsets=offsets), options)


@lru_cache(maxsize=256)
def _traced(function: Callable[..., Any], setting: Any, arguments: int) -> Trace:
    return trace(
        lambda *inputs: function(*inputs) if setting is None else function(setting, *inputs), arguments
    )


def _softmax_times(x: Traced, logsumexp: Traced, cotangent: Traced) -> list[Traced]:
    """The gradient of logsumexp. It is zero for a row of -inf."""
    return [record("exp", x - record("where", logsumexp == -math.inf, 0.0, logsumexp)) * cotangent]


def _extreme(reduction: tuple[str, tuple[int, ...]], x: Traced) -> list[Traced]:
    return [record(reduction[0], x, attribute=reduction[1])]


def _ties(axes: tuple[int, ...], x: Traced, extreme: Traced) -> list[Traced]:
    return [record("sum", x == extreme, attribute=axes)]


def _merged_extremes(operation: str, x: Traced, x_ties: Traced, y: Traced, y_ties: Traced) -> list[Traced]:
    extreme = record(operation, x, y)
    return [extreme, (x == extreme) * x_ties + (y == extreme) * y_ties]


def _shared_by_ties(x: Traced, extreme: Traced, ties: Traced, cotangent: Traced) -> list[Traced]:
    return [(x == extreme) * (cotangent / ties)]
