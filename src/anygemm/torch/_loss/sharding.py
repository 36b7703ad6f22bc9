"""The loss on DTensors. Each rank makes the logits of its own tokens and classes, and they stay there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ..._core.sizes import ceil_div
from ..._loss.call import Settings
from . import local


def run(operands: Sequence[Any], settings: Settings) -> Any:
    meshes = [x.device_mesh for x in operands if isinstance(x, DTensor)]
    mesh = meshes[0]
    if any(other != mesh for other in meshes):
        raise ValueError("the operands are DTensors on different meshes")
    whole = [Replicate()] * mesh.ndim
    x, weight, target, bias, class_weight = (
        DTensor.from_local(each, mesh, whole)
        if isinstance(each, Tensor) and not isinstance(each, DTensor)
        else each
        for each in operands
    )
    # An axis of the mesh divides the classes, or else the tokens, or nothing.
    by_class = [each if _cuts(each, 1) else Replicate() for each in getattr(weight, "placements", whole)]
    by_token = [
        each if _cuts(each, x.ndim - 1) and not other.is_shard() else Replicate()
        for each, other in zip(x.placements, by_class, strict=True)
    ]

    def summed_over_tokens(placements: Sequence[Any]) -> list[Any]:
        return [Partial() if cut.is_shard() else each for each, cut in zip(placements, by_token, strict=True)]

    def own_classes(array: Any) -> Any:
        if not isinstance(array, DTensor):
            return array
        return array.redistribute(mesh, by_class).to_local(grad_placements=summed_over_tokens(by_class))

    own_x, own_target = (each.redistribute(mesh, by_token).to_local() for each in (x, target))
    axes = [axis for axis, each in enumerate(by_class) if each.is_shard()]
    if axes and not own_target.is_floating_point():
        own_target = own_target.long()  # the rank's first class is subtracted
    loss, count = local.loss_and_count(
        (own_x, own_classes(weight), own_target, own_classes(bias), own_classes(class_weight)),
        settings,
        _shard(mesh, axes, weight.shape[0]) if axes else (),
        " ".join([mesh.get_group(axis).group_name for axis in axes]),
    )
    if settings.reduction == "none":
        strides = target.contiguous().stride()
        return DTensor.from_local(loss, mesh, by_token, shape=target.shape, stride=strides)
    loss, count = (
        DTensor.from_local(each, mesh, summed_over_tokens(whole)).full_tensor() for each in (loss, count)
    )
    return DTensor.from_local(local.finished(settings.reduction, loss, count), mesh, whole)


def _cuts(placement: Any, leading_axes: int) -> bool:
    return type(placement) is Shard and placement.dim < leading_axes


def _shard(mesh: Any, axes: Sequence[int], classes: int) -> list[int]:
    """The numbers of a `call.Shard`. Each axis cuts what the last one left, as `torch.chunk` does."""
    first, own, widest = 0, classes, classes
    for axis in axes:
        step = ceil_div(own, mesh.size(axis))
        start = min(mesh.get_local_rank(axis) * step, own)
        first, own, widest = first + start, min(step, own - start), ceil_div(widest, mesh.size(axis))
    return [first, classes, widest]
