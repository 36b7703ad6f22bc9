"""Computes the loss without storing any logits, by calls that a framework can differentiate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._api.matmul import linear
from .._core.dtypes import FLOAT64
from . import formulas
from .call import Call, type_of
from .formulas import bound, mapped


def loss_and_count(call: Call) -> tuple[Any, Any]:
    """The sum of the losses and the divisor of their mean, or with no reduction each token's two."""
    epilogue = bound(formulas.statistics, **logit_arguments(call))
    types = (call.sum_type.name,) * len(statistic_names(call))
    found = linear(call.x, call.weight, call.bias, **epilogue, out_dtype=types)
    return reduced(call, *token_losses(call, named_statistics(call, found)))


def finished(reduction: str, loss: Any, count: Any) -> Any:
    return mapped(formulas.mean, loss, count=count) if reduction == "mean" else loss


def reduced(call: Call, losses: Any, counts: Any) -> tuple[Any, Any]:
    if call.settings.reduction == "none":
        return losses, counts
    loss, count = mapped(formulas.totals, losses, count=counts)
    return loss, count


def logit_arguments(call: Call) -> dict[str, Any]:
    settings = call.settings
    return {
        "column": _as_column(call.target - call.shard.first if call.shard else call.target),
        "inverse_temperature": None if settings.temperature == 1 else 1 / settings.temperature,
        "cap": settings.softcap,
        "inverse_cap": settings.softcap and 1 / settings.softcap,
        "class_weight": call.class_weight,
        "smoothing": settings.label_smoothing or None,
    }


def statistic_names(call: Call) -> list[str]:
    """The names of the results of `formulas.statistics`, in order."""
    optional = {"own_weight": call.class_weight is not None, "weighted_sum": call.settings.label_smoothing}
    return ["logsumexp", "picked", *(name for name, is_made in optional.items() if is_made)]


def named_statistics(call: Call, results: Sequence[Any]) -> dict[str, Any]:
    """The statistics of whole rows, with the other arguments of `formulas.losses`."""
    settings, shard = call.settings, call.shard
    found = dict(zip(statistic_names(call), results, strict=True))
    if settings.label_smoothing and call.class_weight is not None:
        found["all_weights"] = mapped(
            formulas.total, as_map_input(call, call.class_weight), out_dtype=call.sum_type.name
        )
    if shard:
        found = {
            name: (shard.logsumexp if name == "logsumexp" else shard.summed)(x) for name, x in found.items()
        }
    if settings.label_smoothing:
        found.setdefault("all_weights", float(call.classes))
    return found | {
        "target": call.target,
        "classes": call.classes,
        "ignored": settings.ignore_index,
        "smoothing": settings.label_smoothing or None,
        "z_loss": settings.z_loss or None,
    }


def token_losses(call: Call, statistics: dict[str, Any]) -> tuple[Any, Any]:
    others = {name: x for name, x in statistics.items() if name != "logsumexp"}
    types = (call.sum_type.name,) * 2
    losses, counts = mapped(formulas.losses, statistics["logsumexp"], out_dtype=types, **others)
    return losses, counts


def as_map_input(call: Call, array: Any) -> Any:
    """Widens an array to float64 if the loss is float64, since a map's precision follows its input."""
    is_narrow = call.sum_type is FLOAT64 and type_of(array) is not FLOAT64
    return mapped(formulas.times, array, out_dtype="float64") if is_narrow else array


def _as_column(target: Any) -> Any:
    if hasattr(target, "dtype"):
        return target[..., None]
    shape, strides = target.layout.shape, target.layout.strides  # an opened DLPack array
    return target.viewed(target.layout._replace(shape=(*shape, 1), strides=(*strides, 0)))
