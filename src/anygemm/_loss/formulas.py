"""The arithmetic of the loss and its gradient, as epilogues. A keyword is None where its option is off."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from .. import ops
from .._api.maps import run_map
from .._core.trace import Epilogue


def bound(formula: Callable[..., Any], **named: Any) -> dict[str, Any]:
    """The `epilogue` and `args` keywords that run a formula. Numbers go in `args`, to avoid recompiling."""
    given = {name: x for name, x in named.items() if x is not None}
    return {"epilogue": _epilogue(formula, tuple(given)), "args": tuple(given.values())}


def mapped(
    formula: Callable[..., Any], x: Any, *, out: Any = None, out_dtype: Any = None, **named: Any
) -> Any:
    x = np.asarray(x) if isinstance(x, np.generic) else x  # NumPy's results of rank 0 are no arrays
    return run_map(x, **bound(formula, **named), out=out, out_dtype=out_dtype)


@cache
def _epilogue(formula: Callable[..., Any], names: tuple[str, ...]) -> Epilogue:
    return Epilogue(lambda z, *values: formula(z, **dict(zip(names, values, strict=True))))


def times(x: Any, factor: Any = None) -> Any:
    return x if factor is None else x * factor


def total(x: Any) -> Any:
    return ops.sum(x)


def column_totals(x: Any, factor: Any = None) -> Any:
    return ops.sum(times(x, factor), axis=0)


def row_maxima(z: Any, factor: Any = None) -> Any:
    return ops.max(times(z, factor), axis=-1)


def largest_finite(x: Any, factor: Any = None) -> Any:
    size = abs(times(x, factor))
    return ops.max(ops.where(size < math.inf, size, 0.0))


def mean(loss: Any, count: Any) -> Any:
    """Divides the loss by the count. With no tokens it is NaN with a zero gradient, as in PyTorch."""
    return ops.where(count == 0, math.nan, loss / count)


def is_a_class(target: Any, classes: Any) -> Any:
    return (target >= 0) & (target < classes)


def where_counted(x: Any, target: Any, ignored: Any) -> Any:
    return ops.where(target == ignored, 0.0, x)


def statistics(
    z: Any,
    column: Any,
    inverse_temperature: Any = None,
    cap: Any = None,
    inverse_cap: Any = None,
    class_weight: Any = None,
    smoothing: Any = None,
) -> tuple[Any, ...]:
    """Of each row: logsumexp, the target's logit, and perhaps the target's weight and the weighted sum."""
    logit = times(z, inverse_temperature)
    logit = logit if cap is None else cap * ops.tanh(logit * inverse_cap)
    is_target = ops.indices(z)[1] == column
    terms = [ops.where(is_target, logit, 0.0)]
    if class_weight is not None:
        terms.append(ops.where(is_target, class_weight, 0.0))
    if smoothing is not None:
        terms.append(times(logit, class_weight))
    return ops.logsumexp(logit, -1), *(ops.sum(term, -1) for term in terms)


def logits_and_statistics(z: Any, shift: Any = None, **named: Any) -> tuple[Any, ...]:
    """The logits less `shift`, and then `statistics`.

    They are stored uncapped, since the cap's derivative cannot be recovered from a rounded, capped value.
    """
    stored = times(z, named.get("inverse_temperature"))
    return stored if shift is None else stored - shift, *statistics(z, **named)


def losses(
    logsumexp: Any,
    picked: Any,
    target: Any,
    classes: Any,
    ignored: Any,
    own_weight: Any = None,
    weighted_sum: Any = None,
    all_weights: Any = None,
    smoothing: Any = None,
    z_loss: Any = None,
) -> tuple[Any, Any]:
    """Each token's loss, and what it adds to the divisor of a mean."""
    loss = times(logsumexp - picked, own_weight)
    if smoothing is not None:
        loss = (1 - smoothing) * loss + smoothing / classes * (all_weights * logsumexp - weighted_sum)
    if z_loss is not None:
        loss = loss + z_loss * logsumexp * logsumexp
    loss = ops.where(is_a_class(target, classes), loss, math.nan)
    return where_counted(loss, target, ignored), where_counted(times(1.0, own_weight), target, ignored)


def totals(loss: Any, count: Any) -> tuple[Any, Any]:
    return ops.sum(loss), ops.sum(count)


def coefficients(
    logsumexp: Any,
    picked: Any,
    target: Any,
    classes: Any,
    ignored: Any,
    own_weight: Any = None,
    all_weights: Any = None,
    smoothing: Any = None,
    z_loss: Any = None,
    inverse_temperature: Any = None,
    inverse_cap: Any = None,
) -> tuple[Any, ...]:
    """For each row: `of_softmax` and `of_classes` for `slopes`, the target's slope, and a bound on all."""
    of_target, of_classes = times(1.0, own_weight), 0.0
    terms = [of_target]
    if smoothing is not None:
        of_target, of_classes = (1 - smoothing) * of_target, smoothing / classes
        terms = [of_target, of_classes * all_weights]
    if z_loss is not None:
        terms.append(2 * z_loss * logsumexp)
    # The target's slope is a small difference when the model is right, so it comes from the unrounded logit.
    at_target = sum(terms) * ops.exp(picked - logsumexp) - of_target
    if smoothing is not None:
        at_target = at_target - times(of_classes, own_weight)
    if inverse_cap is not None:
        at_target = at_target * (1 - (picked * inverse_cap) ** 2)
    found = (sum(terms), of_classes, at_target, sum(map(abs, terms)))
    is_valid = is_a_class(target, classes)
    return tuple(
        where_counted(ops.where(is_valid, times(x, inverse_temperature), math.nan), target, ignored)
        for x in found
    )


def slopes(
    stored: Any,
    logsumexp: Any,
    of_softmax: Any,
    of_classes: Any = None,
    class_weight: Any = None,
    shift: Any = None,
    cap: Any = None,
    inverse_cap: Any = None,
) -> Any:
    """The gradient of each token's loss with respect to its row of the product, except at the target.

    Reading each column's index to find the target would move more bytes than the logits do.
    """
    logit, through_cap = stored if shift is None else stored + shift, None
    if cap is not None:
        squashed = ops.tanh(logit * inverse_cap)
        logit, through_cap = cap * squashed, 1 - squashed * squashed
    softmax = ops.exp(ops.minimum(logit - logsumexp, 0.0))  # a logit may have been rounded up
    slope = of_softmax * softmax
    if of_classes is not None:
        slope = slope - times(of_classes, class_weight)
    return times(slope, through_cap)
