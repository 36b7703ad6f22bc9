"""Reverse-mode derivatives: one pass for the epilogue's backward, and a product for each factor."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from .._api.request import Options
from .._core import dtypes, grad
from .._core.dtypes import DType
from .._core.trace import IDENTITY, Trace, record, trace
from .._planner.select import Choice
from . import meshes, packed
from .primitive import product, results_of
from .spec import Spec

_INNER_PRODUCT = trace(lambda z, dz: record("sum", z * dz), 1)


@partial(jax.jit, static_argnums=0, inline=True)  # an eager `shard_map` takes no rule with symbolic zeros
def differentiable(spec: Spec, *arrays: Any) -> list[Any]:
    return list(_with_our_rule(spec, *meshes.alike(arrays)))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_our_rule(spec: Spec, *arrays: Any) -> list[Any]:
    return list(product(*arrays, spec=spec))


class _Factor(NamedTuple):
    array: Any
    is_transposed: bool = False

    @property
    def T(self) -> _Factor:
        return _Factor(self.array, not self.is_transposed)


def _multiply(
    spec: Spec, a: _Factor, b: _Factor, recorded: Trace, types: Sequence[Any], summed: Any = (), **others: Any
) -> list[Any]:
    """A further product, with the precision of the call. `others` come in the order of a Request's."""
    arrays = {"a": a.array, "b": b.array} | {name: x for name, x in others.items() if x is not None}
    names = tuple(str(dtype) for dtype in types)
    out_dtype = names if recorded.several else names[0]
    options = Options(recorded, out_dtype, summed, spec.options.precision, False, "offsets" in arrays)
    transposed = frozenset(name for name, factor in (("a", a), ("b", b)) if factor.is_transposed)
    return list(differentiable(Spec(tuple(arrays), options, Choice(), False, transposed), *arrays.values()))


def _arguments(spec: Spec) -> list[str]:
    return [name for name in spec.names if name.startswith("args")]


def _typing(arrays: dict[str, Any]) -> dtypes.Typing:
    return dtypes.product_typing(*(dtypes.parse(arrays[name].dtype, name) for name in "ab"))


def _has_integer_sums(arrays: dict[str, Any]) -> bool:
    return _typing(arrays).accumulator.kind in ("bool", "int")


def _sum_types(arrays: dict[str, Any]) -> tuple[DType, DType]:
    """The type that gradients are computed in, and that `dz` is multiplied in."""
    typing = _typing(arrays)
    if not _has_integer_sums(arrays):
        return typing.accumulator, typing.result or dtypes.BFLOAT16
    floating = dtypes.parse(jax.dtypes.canonicalize_dtype(typing.floating.numpy), "the result")
    return floating, floating


def _forward(spec: Spec, *primals: Any) -> tuple[list[Any], Any]:
    """Also returns `z` if the backward reads it, and for each `ops.max` its operand and its exact value."""
    arrays = [primal.value for primal in primals]
    named = dict(zip(spec.names, arrays, strict=True))
    wanted = {name: () for name, primal in zip(spec.names, primals, strict=True) if primal.perturbed}
    recorded = spec.options.epilogue
    unreduced, maxima = grad.without_maxima(recorded)
    working, _ = _sum_types(named)
    extra = [each.results[position] for position in maxima for each in (unreduced, recorded)]
    types: list[str | None] = [view.dtype.name for view in results_of(spec, arrays)]
    types += [working.name] * len(extra)
    if 0 in _derived(spec, named, wanted, [True] * len(recorded.results)).reads:
        extra, types = [*extra, 0], [*types, None if _has_integer_sums(named) else working.name]
    whole = Trace(recorded.instructions, (*recorded.results, *extra), True)
    options = spec.options._replace(epilogue=whole, out_dtype=tuple(types))
    results = differentiable(spec._replace(options=options), *arrays)
    count = len(recorded.results)
    return results[:count], (named, wanted, results[count:])


def _sum_shape(spec: Spec, named: dict[str, Any]) -> tuple[int, ...]:
    names = tuple(name for name in spec.names if name in ("a", "b", "offsets"))
    bare = spec._replace(
        names=names,
        options=spec.options._replace(epilogue=IDENTITY, out_dtype="complex64"),
        beta_is_zero=False,
    )
    return results_of(bare, [named[name] for name in names])[0].shape


def _addends(spec: Spec, named: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """The terms whose gradients are `dz` summed to their own shape."""
    is_c_read = "c" in named and not spec.beta_is_zero
    has_group_bias = (
        "offsets" in named and named["b"].ndim == 3 and "bias" in named and named["bias"].ndim == 2
    )
    is_needed = {
        "c": is_c_read and bool({"c", "beta"} & wanted.keys()),
        "bias": "bias" in wanted and not has_group_bias,
    }
    return [name for name, needed in is_needed.items() if needed]


def _derived(spec: Spec, named: dict[str, Any], wanted: dict[str, Any], given: list[bool]) -> grad.Backward:
    arguments, addends = _arguments(spec), _addends(spec, named, wanted)
    needs_dz = bool(wanted.keys() - {*arguments, *addends, "c", "beta"})
    return grad.backward(
        grad.without_maxima(spec.options.epilogue)[0],
        [_sum_shape(spec, named), *(named[name].shape for name in arguments)],
        [needs_dz, *(name in wanted for name in arguments)],
        given,
        [named[name].shape for name in addends],
    )


def _without_unused_rows(x: Any, named: dict[str, Any]) -> Any:
    """With zeros in the rows past the last end, if groups divide the rows and `x` has any."""
    if "offsets" not in named or named["b"].ndim != 3 or x.ndim != 2:
        return x
    is_used = (jnp.arange(len(x))[:, None] < named["offsets"]).any(1, keepdims=True)
    return jnp.where(is_used, x, 0)


def _spread(
    recorded: Trace,
    named: dict[str, Any],
    cotangents: Sequence[Any],
    saved: Sequence[Any],
    rank: int,
    working: DType,
) -> list[Any]:
    """Each cotangent with its reduced axes put back. The elements that tie for a maximum share its own."""
    maxima, spread = list(grad.without_maxima(recorded)[1]), list[Any]()
    for position, cotangent in enumerate(cotangents):
        if isinstance(cotangent, SymbolicZero) or not jnp.issubdtype(cotangent.dtype, jnp.inexact):
            spread.append(None)
            continue
        axes = grad.reduced_axes(recorded, position, rank)
        # A real product's result may have been made complex by the store.
        cotangent = jnp.expand_dims(cotangent if working.kind == "complex" else cotangent.real, axes)
        if position in maxima:
            values, largest = saved[2 * maxima.index(position) :][:2]
            wins = (values == jnp.expand_dims(largest, axes)).astype(values.dtype)
            wins = _without_unused_rows(wins, named) if 0 in axes else wins
            cotangent = cotangent.astype(values.dtype) * wins / wins.sum(axes, keepdims=True)
        spread.append(cotangent)
    return spread


def _epilogue_gradients(
    spec: Spec, named: dict[str, Any], wanted: dict[str, Any], saved: Sequence[Any], cotangents: Sequence[Any]
) -> dict[str, Any]:
    """Those of `z`, of the arguments and of the addends."""
    shape, arguments = _sum_shape(spec, named), _arguments(spec)
    working, narrow = _sum_types(named)
    spread = _spread(spec.options.epilogue, named, cotangents, saved, len(shape), working)
    if narrow is dtypes.FLOAT16 and any(
        x is not None and x.itemsize > 1 and x.dtype != jnp.float16 for x in spread
    ):
        narrow = working  # float16 lacks the cotangents' range
    derived = _derived(spec, named, wanted, [x is not None for x in spread])
    owners = ["z", *arguments, *_addends(spec, named, wanted)]
    if not derived.owners:
        return {}
    full = grad.result_shapes(spec.options.epilogue, [shape, *(named[name].shape for name in arguments)])
    given = [(x, own) for x, own in zip(spread, full, strict=True) if x is not None]
    # A cotangent's width says which columns it meets, so that axis alone is spelt out.
    inputs = [
        *(named[name] for name in arguments),
        *(jnp.broadcast_to(x, (*x.shape[:-1], *own[-1:])) for x, own in given),
    ]
    offsets = named["offsets"] if "offsets" in named and named["b"].ndim == 3 else None
    is_bare = spec.options.epilogue.results == (0,) and derived.owners == (0,) and offsets is None
    if is_bare:
        return {"z": inputs[-1].astype(narrow.numpy)}

    # A product over an empty K is a plain pass, and with groups it leaves out the rows past the last end.
    groups = () if offsets is None else offsets.shape
    # Integer factors keep their types, so that the epilogue's integer arithmetic is repeated as it was.
    of_a, of_b = (named[name].dtype if _has_integer_sums(named) else working.numpy for name in "ab")
    a, b = jnp.zeros((*shape[:-1], 0), of_a), jnp.zeros((*groups, 0, *shape[-1:]), of_b)
    terms = _multiply(
        spec,
        _Factor(a),
        _Factor(b),
        derived.trace,
        [narrow if owner == 0 else working for owner in derived.owners],
        c=saved[-1] if 0 in derived.reads else None,
        **{f"args[{index}]": x for index, x in enumerate(inputs)},
        offsets=offsets,
    )
    gradients: dict[str, Any] = {}
    for owner, term in zip(derived.owners, terms, strict=True):
        name = owners[owner]
        term = term.reshape(named[name].shape if owner else shape)
        gradients[name] = gradients[name] + term if name in gradients else term
    return gradients


def _factor_gradient(spec: Spec, named: dict[str, Any], name: str, dz: Any) -> Any:
    """The gradient of a or b, as it is stored."""
    stored, alpha, offsets = named[name], named.get("alpha"), named.get("offsets")
    a, b = (_Factor(named[each], each in spec.transposed) for each in "ab")
    if b.array.ndim == 1:
        b, dz = _Factor(b.array[:, None]), dz[..., None]
    if a.array.ndim == 1:
        a, dz = _Factor(a.array[None]), dz[..., None, :]
    rank = max(a.array.ndim, b.array.ndim) - 2
    own = a if name == "a" else b
    dz = _Factor(jnp.expand_dims(dz, [axis % rank for axis in spec.options.sum_batch]))
    left, right = (dz, b.T) if name == "a" else (a.T, dz)
    is_turned = own.is_transposed
    if offsets is not None:  # groups of rows need the matrices on the right
        is_turned = left.array.ndim == 3 or (is_turned and right.array.ndim == 2)
    if is_turned:
        left, right = right.T, left.T
    dtype = dtypes.parse(stored.dtype, name)
    is_narrowed = dtype.kind == "float" and "complex" in {x.array.dtype.name[:7] for x in (left, right)}
    result_type = jnp.result_type(left.array, right.array) if is_narrowed else dtype
    batch = (1,) * (rank + 2 - own.array.ndim) + own.array.shape[:-2]
    summed = () if offsets is not None else tuple(axis for axis in range(rank) if batch[axis] == 1)
    (result,) = _multiply(spec, left, right, IDENTITY, [result_type], summed, alpha=alpha, offsets=offsets)
    if is_turned != own.is_transposed:
        result = result.mT
    # Along a summed axis that only this factor has, every matrix has the same gradient.
    if offsets is None:
        result = jnp.broadcast_to(jnp.expand_dims(result, summed), (*batch, *result.shape[-2:]))
    return result.reshape(stored.shape)


def _backward(spec: Spec, residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    named, wanted, saved = residuals
    named = {name: jnp.asarray(x) for name, x in named.items()}  # a Python number comes back as one
    gradients = _epilogue_gradients(spec, named, wanted, saved, cotangents)
    types = {name: array.dtype for name, array in named.items()}
    working, _ = _sum_types(named)
    if spec.packed:
        named, spec = named | {"b": packed.unpacked(spec, named["b"])}, spec._replace(packed=None)
    if "c" in gradients and "beta" in named:
        c = _without_unused_rows(named["c"].astype(working.numpy), named)
        gradients["beta"] = jnp.sum(gradients["c"] * c)
        gradients["c"] = gradients["c"] * named["beta"]
    if (dz := gradients.get("z")) is not None:
        offsets = named.get("offsets")
        gradients |= {name: _factor_gradient(spec, named, name, dz) for name in "ab" if name in wanted}
        if "alpha" in wanted:
            a, b = (_Factor(named[name], name in spec.transposed) for name in "ab")
            others = {"args[0]": dz, "offsets": offsets}
            (gradients["alpha"],) = _multiply(
                spec, a, b, _INNER_PRODUCT, [working], spec.options.sum_batch, **others
            )
        if "bias" in wanted and "bias" not in gradients:  # it has a row for each group
            ones = _Factor(jnp.ones((1, dz.shape[0]), dz.dtype))
            rows = _multiply(spec, ones, _Factor(dz), IDENTITY, [working], offsets=offsets)[0][:, 0]
            gradients["bias"] = rows.sum([i for i in (0, 1) if named["bias"].shape[i] == 1], keepdims=True)
    return tuple(
        _as_type(gradients[name], types[name]) if name in wanted and name in gradients else None
        for name in spec.names
    )


def _as_type(gradient: Any, dtype: Any) -> Any:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return None
    return (gradient if jnp.issubdtype(dtype, jnp.complexfloating) else gradient.real).astype(dtype)


_with_our_rule.defvjp(_forward, _backward, symbolic_zeros=True)
