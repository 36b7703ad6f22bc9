"""The two passes of the loss as PyTorch's operators, which a compiler does not look into."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._api.pack import Packed
from ..._arrays import torch as adapter
from ..._engines.cuda import steep_rows
from ..._loss import exponentials, gradients, value
from ..._loss.call import Call, Settings, Shard, check_targets, check_types
from ..._loss.gradients import Route
from .._autograd.slicing import TENSOR_BANDS
from .._calls import passes
from .._calls.handoff import is_ordinary
from .._operator import packed
from . import collectives

# `text` describes a packed weight, whose bytes `weight` then holds. `shard` has the numbers of a `Shard`, and
# `groups` the names of its process groups.
_CALL = (
    "Tensor x, Tensor weight, Tensor target, Tensor? bias, Tensor? class_weight, str text, str reduction, "
    "int ignore_index, float label_smoothing, float temperature, float? softcap, float z_loss, "
    "SymInt[] shard, str groups, int version, bool[] needs"
)
_TENSORS = 5
# Raise it when the forward pass keeps other tensors. A compiler's disk cache would replay the old ones.
VERSION = 2


def _room(call: Call) -> Tensor:
    shape, dtype = (call.x.shape[0], call.width), getattr(torch, call.logit_type.name)
    return call.x.new_empty_strided(shape, (gradients.pitch(call, call.width), 1), dtype=dtype)


def _transposed(matrix: Packed) -> Any:
    return matrix._transposed() if matrix.format else packed.values_of(matrix).T


def _with_targets(call: Call, slopes: Tensor, values: Tensor) -> Tensor:
    """Stores each value at its row's target. On the CPU, `scatter_` would copy a 16-bit matrix to float32."""
    columns, values = call.target.long(), values[:, 0].to(slopes.dtype)
    columns = columns - call.shard.first if call.shard else columns
    rows, clamped = torch.arange(len(columns), device=slopes.device), columns.clamp(0, call.width - 1)
    if call.shard:  # the target may be another rank's
        values = torch.where(clamped == columns, values, slopes[rows, clamped])
    return slopes.index_put_((rows, clamped), values)


def _steep_row_pass(call: Call) -> Callable[[Tensor, Tensor], None] | None:
    """The function that mends steep rows, or None. On a GPU it is a kernel, to avoid synchronising."""
    if passes.has_passes(call.x.device):
        return partial(passes.run_pass, steep_rows.step, settings=(exponentials.STEEP,))
    return exponentials.mend_if_steep if call.x.is_cpu else None


_ARRAYS = gradients.Arrays(TENSOR_BANDS, _room, _transposed, _with_targets, _steep_row_pass)


def _call_of(arguments: Sequence[Any]) -> tuple[Call, gradients.Needs]:
    x, weight, target, bias, class_weight, text, *settings, numbers, groups, _, needs = arguments
    weight, shard = packed.unflattened(weight, text) if text else weight, None
    if groups:
        across = (partial(each, groups.split()) for each in (collectives.summed, collectives.logsumexp))
        shard = Shard._make([*numbers, *across])
    return Call(x, weight, target, bias, class_weight, Settings(*settings), shard), tuple(needs)


def _forward(*arguments: Any) -> list[Tensor]:
    call, needs = _call_of(arguments)
    check_types(call)
    with torch.no_grad(), torch.autocast(call.x.device.type, enabled=False):
        if call.target.is_cpu:
            check_targets(call)
        loss, count, kept = gradients.forward(_ARRAYS, call, needs)
    return [loss, count, *kept]


def _empty_results(*arguments: Any) -> list[Tensor]:
    call, needs = _call_of(arguments)
    check_types(call)
    empty = partial(call.x.new_empty, dtype=getattr(torch, call.sum_type.name))
    results = [empty(call.target.shape if call.settings.reduction == "none" else ()) for _ in range(2)]
    route = gradients.route_of(_ARRAYS, call) if any(needs) else Route.NOTHING
    if route is Route.SLOPES:
        results.append(_room(call))
        if gradients.has_a_unit(call):
            results.append(empty(()))
        elif gradients.stores_exponentials(_ARRAYS, call):
            results.append(empty(call.target.shape)[:, None])
    elif route is Route.GRADIENTS:
        results += [empty(x.shape) for x in _needed(call, needs)]
    return results


def _needed(call: Call, needs: gradients.Needs) -> list[Tensor]:
    return [x for x, need in zip((call.x, call.weight, call.bias), needs, strict=True) if need]


def _backward(cotangent: Tensor, kept: list[Tensor], *arguments: Any) -> list[Tensor]:
    call, needs = _call_of(arguments)
    with torch.no_grad(), torch.autocast(call.x.device.type, enabled=False):
        return [x for x in gradients.backward(_ARRAYS, call, needs, kept, cotangent) if x is not None]


def _empty_gradients(cotangent: Tensor, kept: list[Tensor], *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in _needed(*_call_of(arguments))]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS], *output[2:])
    ctx.others = inputs[_TENSORS:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    """The gradients of the call's tensors."""
    saved, needs = ctx.saved_tensors, ctx.others[-1]
    arguments = (*saved[:_TENSORS], *ctx.others)
    if cotangents[0] is None:
        found: Sequence[Any] = [None] * sum(needs)
    elif torch.is_grad_enabled():
        found = _with_a_graph(*_call_of(arguments), cotangents[0])
    else:
        run = _backward if _can_bypass(cotangents[:1]) else backward
        found = run(cotangents[0], list(saved[_TENSORS:]), *arguments)
    remaining = iter(found)
    dx, dweight, dbias = (next(remaining) if need else None for need in needs)
    return dx, dweight, None, dbias, None


def _differentiate_operator(ctx: Any, cotangents: list[Any]) -> tuple[Any, ...]:
    return *_differentiate(ctx, cotangents), *map(_no_gradient, ctx.others)


def _no_gradient(argument: Any) -> Any:
    """The gradient of an argument that has none. PyTorch wants an empty list back for an empty list."""
    return [] if isinstance(argument, list) and not argument else None


def _with_a_graph(call: Call, needs: gradients.Needs, cotangent: Tensor) -> Sequence[Tensor]:
    """The gradients with a graph, for second derivatives, by the general rules for a reduced product."""
    if call.shard:
        raise TypeError("linear_cross_entropy has no second derivatives with a sharded vocabulary")
    # Views, so that each gets only its own part where one tensor is both x and weight, or x comes from it.
    names = [name for name, need in zip(("x", "weight", "bias"), needs, strict=True) if need]
    call = call._replace(**{name: getattr(call, name)[...] for name in names})
    with torch.autocast(call.x.device.type, enabled=False):
        loss, _ = value.loss_and_count(call)
        return list(torch.autograd.grad(loss, _needed(call, needs), cotangent, create_graph=True))


def loss_and_count(*arguments: Any) -> Sequence[Tensor]:
    """Runs the operator `forward`, or its function directly if nothing is tracing."""
    results: Sequence[Tensor] = (_Eager.apply if _can_bypass(arguments[:_TENSORS]) else forward)(*arguments)
    return results[:2]


def _can_bypass(tensors: Sequence[Any]) -> bool:
    """Whether nothing needs to see the operators, whose dispatch takes as long as all our own Python."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or adapter.dispatch_modes():
        return False
    return all(x is None or is_ordinary(x) for x in tensors)


class _Eager(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        _save(ctx, arguments, results := _forward(*arguments))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return *_differentiate(ctx, cotangents), *[None] * len(ctx.others)


forward = torch.library.custom_op(
    "anygemm::cross_entropy", _forward, mutates_args=(), schema=f"({_CALL}) -> Tensor[]"
)
backward = torch.library.custom_op(
    "anygemm::cross_entropy_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor cotangent, Tensor[] kept, {_CALL}) -> Tensor[]",
)
forward.register_fake(_empty_results)
backward.register_fake(_empty_gradients)
forward.register_autograd(_differentiate_operator, setup_context=_save)
