"""Products of DTensors, sharded by rows, columns or K along each axis of their mesh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ..._api.matmul import default_dispatcher
from ..._api.request import TERMS, Options, operands_of
from ..._core import dtypes
from ..._core.lower import with_affine
from ..._core.trace import IDENTITY
from ..._gradients import derivative
from ..._gradients.shapes import arguments, sum_shape
from .._operator.product import types_of, with_out
from .._operator.shapes import empty_results

# How a mesh axis divides the work: along an axis of z, counted from the end; along K; or not at all.
Division = int | str | None
_K = "k"


def run_sharded(operands: Sequence[Any], out: Any, options: Options) -> Any:
    mesh = next((x.device_mesh for x in operands if isinstance(x, DTensor)), None)
    count = 1 if options.is_map else 2  # of factors
    if mesh is None or not all(isinstance(x, torch.Tensor) for x in operands[:count]):
        raise TypeError("beside a DTensor, a and b must be tensors, and one operand a DTensor")
    if any(x.device_mesh != mesh for x in operands if isinstance(x, DTensor)):
        raise ValueError("the operands are on different device meshes")
    if out is not None and options.out_dtype is None:
        options = options._replace(out_dtype=types_of(out))
    operands = [_distributed(x, mesh) for x in operands]
    a, b = operands[:2]
    shapes = [x.shape for x in empty_results([_on_meta(x) for x in operands], options)]
    can_divide = (
        all(x.ndim > 1 for x in operands[:count]) and not options.sum_batch and not options.is_grouped
    )
    divisions = [_division(a, b, axis) if can_divide else None for axis in range(mesh.ndim)]
    rank = len(sum_shape(operands, options))
    final = [division if _epilogue_is_local(options, division, rank) else None for division in divisions]
    if options.is_map:
        local = [_local(x, final) for x in operands]
    elif final == divisions:
        local = [*_local_factors(a, b, divisions), *(_local(x, divisions) for x in operands[2:])]
    else:
        z = _whole_sums(_local_factors(a, b, divisions), operands, options, divisions, final)
        rest, options = _after_the_product(operands, options)
        options = options._replace(map_types=tuple(dtypes.parse(x.dtype, "a factor").name for x in (a, b)))
        local = operands_of(z, args=[_local(x, final) for x in rest])
    computed = default_dispatcher.run(local, None, options)
    results = []
    for position, result in enumerate(computed if options.epilogue.several else [computed]):
        dropped = derivative.reduced_axes(options.epilogue, position, rank)
        kept = [axis - rank for axis in range(rank) if axis not in dropped]
        placements = [Replicate() if axis is None else Shard(kept.index(axis)) for axis in final]  # type: ignore[arg-type]
        results.append(_assembled(result, mesh, placements, shapes[position]))
    return with_out(results, out, options.epilogue.several)


def _distributed(operand: Any, mesh: Any) -> Any:
    if isinstance(operand, torch.Tensor) and not isinstance(operand, DTensor):
        return DTensor.from_local(operand, mesh, [Replicate()] * mesh.ndim)
    return operand


def _on_meta(x: Any) -> Any:
    return torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, DTensor) else x


def _division(a: DTensor, b: DTensor | None, mesh_axis: int) -> Division:
    """How one axis of the mesh divides the work. If the factors disagree, `a` decides."""
    for factor, k_axis in [(a, None)] if b is None else [(a, -1), (b, -2)]:
        placement = factor.placements[mesh_axis]
        if type(placement) is Shard and factor.shape[placement.dim] > 1:
            axis: int = placement.dim % factor.ndim - factor.ndim
            return _K if axis == k_axis else axis
    return None


def _epilogue_is_local(options: Options, division: Division, rank: int) -> bool:
    """Whether each rank can apply the epilogue to its own part. It cannot if the ranks divide K."""
    recorded = options.epilogue
    if not isinstance(division, int):
        return division is None
    reduced = (derivative.reduced_axes(recorded, i, rank) for i in range(len(recorded.results)))
    is_reduced = any(division + rank in axes for axes in reduced)
    if division >= -2 and recorded.reads_indices:
        return False
    return not is_reduced and not (division == -1 and recorded.moves_columns)


def _local(x: Any, divisions: Sequence[Division], own_axis: int | None = None, k_axis: int = 0) -> Any:
    """This rank's part of an operand. A factor has one of z's last two axes, and K in place of the other."""
    if not isinstance(x, DTensor):
        return x
    placements, gradients = [], []
    for division in divisions:
        if isinstance(division, int):
            is_shared = own_axis is None or division < -2 or division == own_axis
            has_axis = is_shared and -division <= x.ndim and x.shape[division] > 1
            placements.append(Shard(x.ndim + division) if has_axis else Replicate())
            gradients.append(placements[-1] if has_axis else Partial())
        else:
            placements.append(Shard(x.ndim + k_axis) if division == _K else Replicate())
            gradients.append(placements[-1])
    return x.redistribute(placements=placements).to_local(grad_placements=gradients)


def _local_factors(a: DTensor, b: DTensor, divisions: Sequence[Division]) -> list[Any]:
    return [_local(a, divisions, own_axis=-2, k_axis=-1), _local(b, divisions, own_axis=-1, k_axis=-2)]


def _assembled(local: torch.Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> DTensor:
    strides = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=strides)


def _whole_sums(
    factors: Sequence[torch.Tensor],
    operands: Sequence[Any],
    options: Options,
    divisions: Sequence[Division],
    final: Sequence[Division],
) -> torch.Tensor:
    """The bare product in the accumulator's type, reduced or gathered until it is divided as `final` says."""
    typing = dtypes.product_typing(*(dtypes.parse(x.dtype, "a factor") for x in factors))
    bare = options._replace(epilogue=IDENTITY, out_dtype=typing.accumulator.name)
    local = default_dispatcher.run(operands_of(*factors), None, bare)
    shape = sum_shape(operands, options)

    def placements(chosen: Sequence[Division]) -> list[Any]:
        return [
            Shard(len(shape) + x) if isinstance(x, int) else Partial() if x else Replicate() for x in chosen
        ]

    z = _assembled(local, operands[0].device_mesh, placements(divisions), shape)
    return z.redistribute(placements=placements(final)).to_local()


def _after_the_product(operands: Sequence[Any], options: Options) -> tuple[list[Any], Options]:
    """The call's terms as arguments of an epilogue that adds them."""
    terms = {name: x for name, x in zip(TERMS, operands[2:], strict=False) if x is not None}
    if not isinstance(terms.get("beta"), torch.Tensor) and terms.get("beta") == 0:
        del terms["c"], terms["beta"]
    args = arguments(operands, options)
    whole = with_affine(options.epilogue, tuple(terms), len(args))
    return [*terms.values(), *args], options._replace(epilogue=whole)
