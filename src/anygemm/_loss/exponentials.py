"""The slopes of a plain loss in bfloat16, with no pass over the logits after their product.

The product stores `exp(logit - shift)`. That is the softmax but for a factor in each row, which the two
products of the gradient apply. bfloat16 has the range for it, and keeps more of its digits than of a logit's.

The shift is only a guess at the row's largest logit. So a logit that is too far above it is stored as the
negative number `STEEP - (logit - shift)`, and such a steep row is turned into its softmax afterwards.
"""

from __future__ import annotations

import math
from typing import Any

from .. import ops
from .._api.pack import Packed
from .._core import dtypes
from . import formulas
from .call import Call

STEEP = 40  # a row is steep if its excess, which is its logsumexp less its shift, is above this


def suit(call: Call) -> bool:
    """Whether the call can store exponentials.

    With smoothing, a cap or a z-loss, the slopes are not just a multiple of the softmax. The shift leaves out
    the bias, differs between ranks, and cannot be sampled from a packed weight.
    """
    settings = call.settings
    if settings.label_smoothing or settings.softcap or settings.z_loss:
        return False
    if call.bias is not None or call.shard or isinstance(call.weight, Packed):
        return False
    return call.logit_type is dtypes.BFLOAT16 and call.x.shape[0] != 0 and call.width != 0


def with_statistics(z: Any, shift: Any, **named: Any) -> tuple[Any, ...]:
    above = formulas.times(z, named.get("inverse_temperature")) - shift
    # With a margin, so that no rounding can leave a negative number in a row that is not steep.
    stored = ops.where(above > STEEP + 1, STEEP - above, ops.exp(above))
    return stored, *formulas.statistics(z, **named)


def coefficients(
    logsumexp: Any,
    shift: Any,
    picked: Any,
    target: Any,
    classes: Any,
    ignored: Any,
    own_weight: Any = None,
    inverse_temperature: Any = None,
) -> tuple[Any, Any, Any]:
    """For each row: its excess, the factor that makes it the slopes, and what to store at its target."""
    excess = logsumexp - shift
    total = ops.where(excess > STEEP, 1.0, ops.exp(excess))
    factor = formulas.times(formulas.times(1.0, own_weight), inverse_temperature) / total
    factor = ops.where(formulas.is_a_class(target, classes), factor, math.nan)
    at_target = (ops.exp(picked - logsumexp) - 1) * total
    return excess, *(formulas.where_counted(x, target, ignored) for x in (factor, at_target))


def mend_if_steep(stored: Any, excess: Any) -> None:
    """Turns each steep row into its softmax, in place. It reads `excess` on the host."""
    if (excess > STEEP).any():
        formulas.mapped(_mended, stored, out=stored, excess=excess[:, None])


def _mended(stored: Any, excess: Any) -> Any:
    of_large = ops.exp(ops.minimum(STEEP - stored - excess, 0.0))  # it may have been rounded up
    return ops.where(excess > STEEP, ops.where(stored < 0, of_large, stored * ops.exp(-excess)), stored)
