"""`linear_cross_entropy` on JAX's arrays and tracers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from .._api.pack import Packed
from .._arrays.jax import device_of
from .._core.problem import CPU
from .._loss import gradients, value
from .._loss.call import NAMES, Call, Settings, check_shapes, check_targets, check_types, converted_operands
from . import handoff, meshes, packed
from .slicing import ARRAY_BANDS


def _with_targets(call: Call, slopes: Any, values: Any) -> Any:
    columns = call.target.astype(int).clip(0, call.width - 1)
    return slopes.at[jnp.arange(len(columns)), columns].set(
        values[:, 0].astype(slopes.dtype), unique_indices=True
    )


_ARRAYS = gradients.Arrays(ARRAY_BANDS, None, packed.transposed, _with_targets)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Needs:
    of_inputs: gradients.Needs


def run(operands: Sequence[Any], settings: Settings) -> Any:
    given = converted_operands(operands, _standard)
    check_shapes(given)
    call = Call._make([*given, settings, None])
    check_types(call)
    if _can_be_read(call.target):
        check_targets(call)
    if not any(isinstance(x, jax.core.Tracer) for x in given):
        return value.finished(settings.reduction, *value.loss_and_count(call))
    matrix, shape = call.weight if isinstance(call.weight, Packed) else None, call.target.shape
    named = {
        "x": call.x.reshape(prod(shape), call.x.shape[-1]),
        "weight": None if matrix else call.weight,
        "target": call.target.reshape(prod(shape)),
        "bias": call.bias,
        "class_weight": call.class_weight,
    }
    present = {name: x for name, x in named.items() if x is not None}
    arrays = dict(zip(present, meshes.alike([jnp.asarray(x) for x in present.values()]), strict=True))
    loss, count = _with_our_rule(settings, matrix, arrays)
    return (
        loss.reshape(shape)
        if settings.reduction == "none"
        else value.finished(settings.reduction, loss, count)
    )


def _standard(operand: Any, name: str) -> Any:
    if isinstance(operand, jax.Array):
        return operand
    return handoff.as_array(handoff.standard_operand(operand, name), name)


def _can_be_read(target: Any) -> bool:
    if isinstance(target, jax.core.Tracer):
        return False
    return not isinstance(target, jax.Array) or (
        target.is_fully_addressable and device_of(target, "target") == CPU
    )


def _call_of(settings: Settings, matrix: Packed | None, arrays: dict[str, Any]) -> Call:
    call = Call._make([*map(arrays.get, NAMES), settings, None])
    return call._replace(weight=matrix) if matrix else call


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_our_rule(settings: Settings, matrix: Packed | None, arrays: dict[str, Any]) -> tuple[Any, Any]:
    return value.loss_and_count(_call_of(settings, matrix, arrays))


def _forward(settings: Settings, matrix: Packed | None, primals: dict[str, Any]) -> tuple[Any, Any]:
    wanted = {name for name, primal in primals.items() if primal.perturbed}
    if "class_weight" in wanted:
        raise TypeError("class_weight has no gradient: pass it through jax.lax.stop_gradient")
    arrays = {name: primal.value for name, primal in primals.items()}
    needs = tuple(name in wanted for name in ("x", "weight", "bias"))
    loss, count, kept = gradients.forward(_ARRAYS, _call_of(settings, matrix, arrays), needs)
    return (loss, count), (arrays, _Needs(needs), kept)


def _backward(settings: Settings, matrix: Packed | None, residuals: Any, cotangents: Any) -> tuple[Any]:
    (arrays, needs, kept), (cotangent, _) = residuals, cotangents
    found = {}
    if not isinstance(cotangent, SymbolicZero):
        call = _call_of(settings, matrix, {name: jnp.asarray(x) for name, x in arrays.items()})
        results = gradients.backward(_ARRAYS, call, needs.of_inputs, kept, jnp.asarray(cotangent))
        found = dict(zip(("x", "weight", "bias"), results, strict=True))
    return ({name: found.get(name) for name in arrays},)


_with_our_rule.defvjp(_forward, _backward, symbolic_zeros=True)
