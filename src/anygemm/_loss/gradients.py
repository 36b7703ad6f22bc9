"""The loss with its gradients, in three products where that can be done.

The forward product stores the logits, and one map turns them into their slopes: the gradient of each token's
own loss. `exponentials` saves that map where it can. Cotangents are applied later, by the two other products.
So the backward pass changes nothing that was kept, and can be repeated.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from .._api.matmul import linear, matmul
from .._api.pack import Packed
from .._arrays import transposed
from .._core import dtypes
from .._core.sizes import ceil_div
from .._gradients import bands
from . import exponentials, formulas, value
from .call import Call, type_of
from .formulas import bound, mapped

CPU_BYTES, GPU_BYTES = 256 << 20, 2 << 30  # of the logits that exist at one time
_LINE = 128  # rows of logits start on a cache line, so that no product copies them
_TILE = 128  # bands are whole tiles high
_SAMPLED_CLASSES = 128
_FLOAT16_PEAK = 4096.0  # values are scaled up to this, so that the small ones do not underflow

Needs = tuple[bool, ...]  # whether x, weight and bias get gradients


class Arrays(NamedTuple):
    """The array operations that PyTorch and JAX each supply."""

    slicing: bands.Slicing
    room: Callable[[Call], Any] | None  # for the logits, with `pitch`; None where arrays are immutable
    transposed_packed: Callable[[Packed], Any]
    # (call, slopes, a column of values): with each value at its row's target, perhaps in place. A target that
    # is no class may be clamped, since its value is that of its whole row: zero or NaN.
    with_targets: Callable[[Call, Any, Any], Any]
    # Gives a function (stored, excess) that turns steep rows into their softmax in place, or None.
    steep_row_pass: Callable[[Call], Callable[[Any, Any], None] | None] = lambda call: None


class Route(Enum):
    """What the forward pass keeps for the backward pass."""

    SLOPES = auto()  # and perhaps a factor that they still lack
    GRADIENTS = auto()  # in the sums' type, for a cotangent of 1
    NOTHING = auto()  # as each token has a cotangent of its own; this takes a fourth product


def pitch(call: Call, width: int) -> int:
    """The elements from one row of logits to the next."""
    step = _LINE // call.logit_type.size
    return (width + step - 1) // step * step


def has_a_unit(call: Call) -> bool:
    return call.logit_type is dtypes.FLOAT16 and call.x.shape[0] != 0 and call.width != 0


def stores_exponentials(arrays: Arrays, call: Call) -> bool:
    return exponentials.suit(call) and arrays.steep_row_pass(call) is not None


def _most_rows(arrays: Arrays, call: Call) -> int:
    limit = GPU_BYTES if arrays.slicing.is_on_a_gpu(call.x) else CPU_BYTES
    row_bytes = pitch(call, call.shard.widest if call.shard else call.width) * call.logit_type.size
    return limit // row_bytes if row_bytes <= limit else 1


def route_of(arrays: Arrays, call: Call) -> Route:
    if call.x.shape[0] <= _most_rows(arrays, call):
        return Route.SLOPES
    return Route.NOTHING if call.settings.reduction == "none" else Route.GRADIENTS


def forward(arrays: Arrays, call: Call, needs: Needs) -> tuple[Any, Any, list[Any]]:
    """`value.loss_and_count` for a matrix x, and the arrays that `backward` takes."""
    route = route_of(arrays, call)
    if route is Route.NOTHING or not any(needs):
        return *value.loss_and_count(call), []
    if route is Route.SLOPES:
        losses, counts, *kept = _losses_and_slopes(arrays, call)
    else:
        losses, counts, *kept = _in_bands(arrays, call, needs, None)
    return *value.reduced(call, losses, counts), [x for x in kept if x is not None]


def backward(arrays: Arrays, call: Call, needs: Needs, kept: Sequence[Any], cotangent: Any) -> list[Any]:
    """The gradients of x, weight and bias in their own types, with None for those that are not needed."""
    route = route_of(arrays, call)
    types = [type_of(x).name if need else None for x, need in zip(_inputs(call), needs, strict=True)]
    x_type = types[0]
    if call.shard and needs[0]:
        types[0] = call.sum_type.name
    if call.settings.reduction == "none":
        ignored = call.settings.ignore_index
        cotangent = mapped(formulas.where_counted, cotangent, target=call.target, ignored=ignored)[:, None]
    if route is Route.SLOPES:
        factor = cotangent * kept[1] if len(kept) > 1 else cotangent
        found = _products(arrays, call, _weight_by_rows(arrays, call, needs), kept[0], factor, types)
    else:
        if route is Route.NOTHING:
            kept, cotangent = (
                [x for x in _in_bands(arrays, call, needs, cotangent)[2:] if x is not None],
                None,
            )
        wide = iter(kept)
        found = [
            name and mapped(formulas.times, next(wide), factor=cotangent, out_dtype=name) for name in types
        ]
    if call.shard and needs[0]:
        found[0] = mapped(formulas.times, call.shard.summed(found[0]), out_dtype=x_type)
    return found


def _inputs(call: Call) -> tuple[Any, Any, Any]:
    return call.x, call.weight, call.bias


def _weight_by_rows(arrays: Arrays, call: Call, needs: Needs) -> Any:
    is_packed = isinstance(call.weight, Packed)
    return arrays.transposed_packed(call.weight) if is_packed and needs[0] else call.weight


def _losses_and_slopes(arrays: Arrays, call: Call) -> tuple[Any, Any, Any, Any]:
    """Each token's loss and count, the slopes, and a factor still to be applied to the slopes.

    The factor is a column, a 0-d array or None.
    """
    named, wide = value.logit_arguments(call), call.sum_type.name
    shift, count = _shift(call, named["inverse_temperature"]), len(value.statistic_names(call))
    room = arrays.room(call) if arrays.room else None
    mend = arrays.steep_row_pass(call) if exponentials.suit(call) else None
    logits, *results = linear(
        *_inputs(call),
        **bound(
            exponentials.with_statistics if mend else formulas.logits_and_statistics, shift=shift, **named
        ),
        out=None if room is None else (room, *[None] * count),
        out_dtype=(call.logit_type.name, *[wide] * count),
    )
    statistics = value.named_statistics(call, results)
    losses, counts = value.token_losses(call, statistics)
    if mend:
        logsumexp = statistics.pop("logsumexp")
        excess, factor, at_target = mapped(
            exponentials.coefficients,
            logsumexp,
            shift=shift[:, 0],
            inverse_temperature=named["inverse_temperature"],
            **statistics,
        )
        mend(logits, excess)
        return losses, counts, arrays.with_targets(call, logits, at_target[:, None]), factor[:, None]

    logsumexp, cap, inverse_cap = statistics.pop("logsumexp"), named["cap"], named["inverse_cap"]
    statistics.pop("weighted_sum", None)
    statistics |= {"inverse_temperature": named["inverse_temperature"], "inverse_cap": inverse_cap}
    *rows, bounds = mapped(formulas.coefficients, logsumexp, **statistics)
    unit = _unit(bounds) if has_a_unit(call) else None
    of_softmax, of_classes, at_target = ((x if unit is None else x / unit)[:, None] for x in rows)
    smoothing = {"of_classes": of_classes, "class_weight": call.class_weight} if named["smoothing"] else {}
    slopes = mapped(
        formulas.slopes,
        logits,
        out=room,
        logsumexp=logsumexp[:, None],
        of_softmax=of_softmax,
        shift=shift,
        cap=cap,
        inverse_cap=inverse_cap,
        **smoothing,
    )
    return losses, counts, arrays.with_targets(call, slopes, at_target) if call.width else slopes, unit


def _shift(call: Call, inverse_temperature: float | None) -> Any:
    """A typical large logit of each row. Stored as differences from it, 16-bit logits lose fewer digits.

    The bias is left out, since it may mask the sampled classes.
    """
    if call.logit_type is call.sum_type or isinstance(call.weight, Packed) or not call.width:
        return None
    maxima = bound(formulas.row_maxima, factor=inverse_temperature)
    return linear(call.x, call.weight[:_SAMPLED_CLASSES], **maxima, out_dtype="float32")[:, None]


def _unit(x: Any, factor: Any = None) -> Any:
    """What `x * factor` is divided by to fill the range of float16. It is never zero."""
    return mapped(formulas.largest_finite, x, factor=factor, out_dtype="float32") / _FLOAT16_PEAK + 1e-30


def _products(
    arrays: Arrays,
    call: Call,
    weight: Any,
    slopes: Any,
    factor: Any,
    types: Sequence[str | None],
    earlier_dweight: Any = None,
) -> list[Any]:
    """dx, dweight and dbias, from the slopes times `factor`. A gradient whose type is None is skipped."""
    dx = dweight = dbias = None
    is_by_row = factor is not None and factor.ndim > 0
    if types[1]:
        x, alpha = call.x, factor
        if is_by_row:  # x is far smaller than the slopes
            alpha = _unit(x, factor) if has_a_unit(call) and x.shape[1] else None
            scaled = factor if alpha is None else factor / alpha
            x = mapped(
                formulas.times, value.as_map_input(call, x), factor=scaled, out_dtype=call.logit_type.name
            )
        out = earlier_dweight if arrays.room else None
        columns = transposed(slopes, "the slopes")
        dweight = matmul(columns, x, alpha=alpha, c=earlier_dweight, out=out, out_dtype=types[1])
        del x  # so that dx can take the memory of the scaled copy
    if types[0]:
        scaling = bound(formulas.times, factor=factor) if is_by_row else {"alpha": factor}
        dx = matmul(slopes, weight, **scaling, out_dtype=types[0])
    if types[2]:
        dbias = mapped(formulas.column_totals, slopes, factor=factor, out_dtype=types[2])
    return [dx, dweight, dbias]


def _in_bands(arrays: Arrays, call: Call, needs: Needs, cotangents: Any) -> list[Any]:
    """Each token's loss and count, and the three gradients in the sums' type, a band of tokens at a time.

    `cotangents` is a column with one for each token, or None for all ones.
    """
    slicing, tokens, most = arrays.slicing, call.x.shape[0], _most_rows(arrays, call)
    most = most - most % _TILE or most
    height = min(ceil_div(tokens, ceil_div(tokens, most) * _TILE) * _TILE, most)
    weight = _weight_by_rows(arrays, call, needs)
    types = [call.sum_type.name if need else None for need in needs]

    def visit(band: bands.Band, state: Any) -> list[Any]:
        def window(array: Any) -> bands.Band:
            return {-array.ndim: band[-1]}

        def own(array: Any) -> Any:
            return slicing.sliced(array, window(array))

        def placed(whole: Any, part: Any) -> Any:
            if part is None:
                return None
            whole = slicing.zeros(part, (tokens, *part.shape[1:])) if whole is None else whole
            return slicing.replaced(whole, window(part), part)

        *by_row, earlier_dweight, earlier_dbias = state or [None] * 5
        part = call._replace(x=own(call.x), target=own(call.target))
        losses, counts, slopes, factor = _losses_and_slopes(arrays, part)
        if cotangents is not None:
            factor = formulas.times(own(cotangents), factor)
        dx, dweight, dbias = _products(arrays, part, weight, slopes, factor, types, earlier_dweight)
        dbias = dbias if earlier_dbias is None else earlier_dbias + dbias
        return [*map(placed, by_row, (losses, counts, dx)), dweight, dbias]

    return list(bands.fold(slicing, (tokens,), {-1: height}, visit))
