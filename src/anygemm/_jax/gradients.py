"""Reverse-mode derivatives: what the forward pass keeps, and the shared gradient rule on JAX's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from .._api.request import BETA, TERMS, C, Options
from .._arrays import Layout
from .._arrays.jax import Transposed
from .._core import dtypes
from .._core.blocks import Blocks
from .._core.errors import UnsupportedError
from .._core.problem import CPU, Encoding
from .._core.trace import Trace
from .._gradients import derivative, reductions, rule
from .._gradients.shapes import Shaped
from .._planner.select import Choice
from . import meshes, packed
from .primitive import product, results_of
from .slicing import ARRAY_BANDS
from .spec import CallSpec, by_name, request_of


@partial(jax.jit, static_argnums=0, inline=True)  # an eager `shard_map` takes no rule with symbolic zeros
def differentiable(spec: CallSpec, *arrays: Any) -> list[Any]:
    return list(_with_our_rule(spec, *meshes.alike(arrays)))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_our_rule(spec: CallSpec, *arrays: Any) -> list[Any]:
    return list(product(*arrays, spec=spec))


class _Quantised(NamedTuple):
    memory: Any
    packing: tuple[Layout, Encoding | None]


def _run(operands: Sequence[Any], options: Options) -> list[Any]:
    """Runs a call of the backward pass. JAX has no views, so the spec describes transposes and broadcasts."""
    given, transposed = by_name(operands, options)
    out_dtype = jax.tree.map(lambda name: _ARRAYS.dtype(dtypes.BY_NAME[name]).name, options.out_dtype)
    options = options._replace(out_dtype=out_dtype, invariant=False)
    spec = CallSpec(tuple(given), options, Choice(), transposed=transposed)
    if type(b := given.get("b")) is _Quantised:
        given["b"], spec = b.memory, spec._replace(packed=b.packing)
    if type(a := given["a"]) is Shaped:
        given["a"], spec = jnp.zeros((), a.dtype), spec._replace(broadcast_a=a.shape)
    return list(differentiable(spec, *given.values()))


def _without_unused_rows(x: Any, offsets: Any) -> Any:
    return jnp.where((jnp.arange(len(x))[:, None] < offsets).any(1, keepdims=True), x, 0)


_ARRAYS = rule.Framework(
    run=_run,
    transposed=lambda x: x.array if type(x) is Transposed else Transposed(x),
    dtype=lambda dtype: jax.dtypes.canonicalize_dtype(dtype.numpy),
    cast=jnp.astype,
    broadcast=jnp.broadcast_to,
    repeated=jnp.broadcast_to,
    ones=lambda like, shape: jnp.ones(shape, like.dtype),
    unread=lambda like, shape, dtype: Shaped(shape, dtype),
    without_unused_rows=_without_unused_rows,
    is_compiled=True,
)


def _every_name(spec: CallSpec) -> list[str]:
    return list(dict.fromkeys(["a", "b", *TERMS, *spec.names]))


def _saved_call(spec: CallSpec, named: dict[str, Any], wanted: dict[str, Any]) -> rule.SavedCall:
    layouts: Any = request_of(spec, [named[name] for name in spec.names], CPU).operands
    names = _every_name(spec)
    if spec.packed and isinstance(spec.packed[1], Blocks):
        named = named | {"b": _Quantised(named["b"], spec.packed)}
    return rule.SavedCall(
        spec.options,
        [Transposed(named[name]) if name in spec.transposed else named.get(name) for name in names],
        [Shaped(layouts[name].shape, layouts[name].dtype) if name in named else Shaped() for name in names],
        tuple(name in wanted and not (name == "c" and spec.beta_is_zero) for name in names),
        ("a" in spec.transposed and not spec.packed, "b" in spec.transposed),  # only b can be packed
    )


def _forward(spec: CallSpec, *primals: Any) -> tuple[list[Any], Any]:
    """Computes the results and what the backward pass reads: the statistics of reductions, or perhaps `z`."""
    named = {name: primal.value for name, primal in zip(spec.names, primals, strict=True)}
    wanted = {name: () for name, primal in zip(spec.names, primals, strict=True) if primal.perturbed}
    recorded, views = spec.options.epilogue, results_of(spec, list(named.values()))
    types: list[str | None] = [view.dtype.name for view in views]
    if reductions.recomputes(spec.options):
        whole = _with_statistics(spec)
        floating = _ARRAYS.dtype(_saved_call(spec, named, wanted).typing.floating).name
        added = (recorded.instructions[index][0] for index in whole.results[len(views) :])
        types += [floating if op == "logsumexp" else None for op in added]
    else:
        derived = rule.derivation_of(_ARRAYS, _saved_call(spec, named, wanted), views)
        whole = derivative.with_sum(recorded) if derived.reads_z else recorded._replace(several=True)
        if derived.reads_z:
            types.append(None if derived.has_integer_sums else _ARRAYS.dtype(derived.working_type).name)
    options = spec.options._replace(epilogue=whole, out_dtype=tuple(types))
    results = differentiable(spec._replace(options=options), *named.values())
    read = reductions.results_read(whole).values() if reductions.recomputes(spec.options) else [len(views)]
    return results[: len(views)], (named, wanted, [x if i in read else None for i, x in enumerate(results)])


def _with_statistics(spec: CallSpec) -> Trace:
    return reductions.with_statistics(spec.options.epilogue, spec.options.out_dtype is None)


def _backward(spec: CallSpec, residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    named, wanted, saved = residuals
    named = {name: jnp.asarray(x) for name, x in named.items()}  # a Python number comes back as one
    if spec.packed and not isinstance(spec.packed[1], Blocks):
        named, spec = named | {"b": packed.unpacked(spec, named["b"])}, spec._replace(packed=None)
    seeds = [None if isinstance(x, SymbolicZero) or not _is_inexact(x) else x for x in cotangents]
    if all(seed is None for seed in seeds):
        return (None,) * len(spec.names)
    call = _saved_call(spec, named, wanted)
    if spec.packed and call.groups_k:
        raise UnsupportedError("with groups of K, JAX cannot differentiate past a quantised b: unpack it")
    if reductions.recomputes(spec.options):
        call = call._replace(options=call.options._replace(epilogue=_with_statistics(spec)))
        call = _without_c(call) if spec.beta_is_zero else call
        seeds += [None] * (len(saved) - len(seeds))
        gradients = reductions.gradients(_ARRAYS, ARRAY_BANDS, call, saved, seeds)
    else:
        gradients = rule.gradients(_ARRAYS, call._replace(z=saved[-1]), seeds)
    found = dict(zip(_every_name(spec), gradients, strict=True))
    return tuple(_as_stored(found[name], named[name], name in spec.transposed) for name in spec.names)


def _without_c(call: rule.SavedCall) -> rule.SavedCall:
    """Drops c from a call whose beta is zero. It may hold NaN, so the recomputed product must not read it."""
    operands, forms = list(call.operands), list(call.forms)
    for position in (C, BETA):
        operands[position], forms[position] = None, Shaped()
    return call._replace(operands=operands, forms=forms)


def _is_inexact(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _as_stored(gradient: Any, operand: Any, is_transposed: bool) -> Any:
    if gradient is None or not _is_inexact(operand):
        return None
    gradient = _ARRAYS.transposed(gradient) if is_transposed else gradient
    gradient = ARRAY_BANDS.plain(gradient)
    return (gradient if jnp.iscomplexobj(operand) else gradient.real).astype(operand.dtype)


_with_our_rule.defvjp(_forward, _backward, symbolic_zeros=True)
