"""Computes the gradients of a call on any framework's arrays, by calls that can be differentiated again.

Nothing is conjugated here, as in JAX. PyTorch conjugates what goes in and what comes out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from .._api.request import ALPHA, BETA, BIAS, A, B, C, Options, operands_of
from .._core import dtypes
from .._core.dtypes import BOOL, DType
from .._core.trace import IDENTITY
from .derivation import Derivation, FactorGradient, Signature, Z, new_axes, wide
from .derivative import reduced_axes
from .factors import factors_of_gradient
from .shapes import Shape, Shaped, arguments, outline, padded, sum_shape


class Framework(NamedTuple):
    """What the rule needs of arrays, beside their operators, indexing, `reshape`, `sum` and `real`."""

    run: Callable[[Sequence[Any], Options], Sequence[Any]]
    transposed: Callable[[Any], Any]
    dtype: Callable[[DType], Any]
    cast: Callable[[Any, Any], Any]  # to a type of its own
    broadcast: Callable[[Any, Shape], Any]
    repeated: Callable[[Any, Shape], Any]  # broadcast, with memory for each element
    ones: Callable[[Any, Shape], Any]  # like the given array
    unread: Callable[[Any, Shape, Any], Any]  # a stand-in beside the given array, with a shape and a type
    without_unused_rows: Callable[[Any, Any], Any]  # with zeros in the rows past the last of the offsets
    # Its casts are fused with what follows, so terms may stay wide. And even with no epilogue, dz is rounded
    # to the factors' type and the addends are summed by a map, which would cost an eager framework a call.
    is_compiled: bool


class SavedCall(NamedTuple):
    options: Options  # whose results that have cotangents are reduced by sums at most
    operands: Sequence[Any]  # with None for an array that no gradient reads
    forms: Sequence[Shaped]
    needs: tuple[bool, ...]
    by_columns: tuple[bool, bool]
    z: Any = None
    is_a_band: bool = False  # if so, its gradients are added to others, and come in wide types

    @property
    def typing(self) -> dtypes.Typing:
        factors = (form.dtype and dtypes.parse(form.dtype, "a factor") for form in self.forms[:C])
        return dtypes.product_typing(*self.options.factor_types(*factors))

    @property
    def groups_k(self) -> bool:
        return self.options.is_grouped and len(self.forms[B].shape) == 2


_derivation = lru_cache(maxsize=1024)(Derivation)


def derivation_of(framework: Framework, call: SavedCall, cotangents: Sequence[Any]) -> Derivation:
    options, operands, forms, needs, by_columns, _, is_a_band = call
    exact, shape = options.epilogue.moves_columns, sum_shape(forms, options)
    # A size may be a symbol that cannot be compared, so those that decide nothing are not looked at.
    factors = [Shaped(outline(x.shape[:-2]) + (2,) * len(x.shape[-2:]), x.dtype) for x in forms[:C]]
    is_bare = options.epilogue == IDENTITY and not any(needs[C:])
    sums = (2,) * len(shape) if is_bare and not options.is_map else outline(shape, exact)
    others = [Shaped(outline(x.shape, exact), x.dtype) if x.shape else x for x in forms[C:]]
    outlines = (*([Shaped(sums, forms[A].dtype), Shaped()] if options.is_map else factors), *others)
    types = tuple([None if x is None else str(x.dtype) for x in cotangents])
    has_beta = operands[BETA] is not None
    return _derivation(
        Signature(
            options.unrounded,
            outlines,
            sums,
            needs,
            by_columns,
            has_beta,
            types,
            framework.is_compiled,
            is_a_band,
        )
    )


def gradients(
    framework: Framework, call: SavedCall, cotangents: Sequence[Any], derived: Derivation | None = None
) -> list[Any]:
    """For each operand its gradient, perhaps in a wider type, or None if that is zero or not needed."""
    derived = derived or derivation_of(framework, call, cotangents)
    operands, needs = call.operands, call.needs
    offsets = operands[-1] if call.options.is_grouped else None
    if not derived.is_complex:  # only the store made a result complex
        cotangents = [x if x is None else x.real for x in cotangents]
    if derived.map_options:
        found = _through_epilogue(framework, call, derived, derived.map_options, cotangents)
    else:
        (dz,) = cotangents
        found = {position: summed(framework, dz, call.forms[position].shape) for position in derived.addends}
        found[Z] = framework.cast(dz, framework.dtype(derived.dz_type)) if framework.is_compiled else dz
    if C in found and operands[BETA] is not None:
        dc = widened(framework, found[C])
        found[C] = dc * operands[BETA]
        if needs[BETA]:
            c = widened(framework, operands[C])
            has_rows = derived.groups_rows and c.ndim == 2  # those past the last end may hold anything
            found[BETA] = (dc * (framework.without_unused_rows(c, offsets) if has_rows else c)).sum()
    if (dz := found.get(Z)) is not None:
        for factor in derived.factors:
            found[factor.position] = _of_factor(framework, call, derived, factor, dz, offsets)
        if needs[ALPHA]:
            product = operands_of(operands[A], operands[B], args=[dz], offsets=offsets)
            (found[ALPHA],) = framework.run(product, derived.alpha_options)
        if derived.bias_by_group:
            product = operands_of(framework.ones(dz, (1, dz.shape[0])), dz, offsets=offsets)
            (sums,) = framework.run(product, derived.plain._replace(out_dtype=_wide_type(dz).name))
            found[BIAS] = summed(framework, sums[:, 0], call.forms[BIAS].shape)
    return [found.get(position) if need else None for position, need in enumerate(needs)]


def _wide_type(x: Any) -> DType:
    return wide(dtypes.parse(x.dtype, "a gradient"))


def widened(framework: Framework, x: Any) -> Any:
    return framework.cast(x, framework.dtype(_wide_type(x)))


def summed(framework: Framework, x: Any, shape: Shape) -> Any:
    axes = tuple(axis for axis, size in enumerate(padded(shape, x.ndim)) if size != x.shape[axis])
    return (x.sum(axes, dtype=framework.dtype(_wide_type(x))) if axes else x).reshape(shape)


def _through_epilogue(
    framework: Framework, call: SavedCall, derived: Derivation, options: Options, cotangents: Sequence[Any]
) -> dict[int, Any]:
    """The gradients of z, of the arguments and of the addends, by position."""
    recorded, shape, seeds = call.options.epilogue, sum_shape(call.forms, call.options), []
    for position, seed in enumerate(cotangents):
        if seed is not None and (axes := reduced_axes(recorded, position, len(shape))):
            # A cotangent's width says which columns it meets, so that axis alone is spelt out.
            width = (derived.result_shapes[position] if recorded.moves_columns else shape)[-1]
            seed = seed[new_axes(axes, len(shape))]
            seed = framework.broadcast(seed, (*seed.shape[:-1], width))
        seeds += [] if seed is None else [seed]
    if not derived.owners:
        return {}
    z = call.z if derived.reads_z else framework.unread(seeds[0], shape, framework.dtype(BOOL))
    given = zip(arguments(call.operands, call.options), arguments(call.forms, call.options), strict=True)
    args = [framework.unread(seeds[0], *form) if x is None else x for x, form in given]
    operands = operands_of(z, args=[*args, *seeds], offsets=call.operands[-1] if options.is_grouped else None)
    found: dict[int, Any] = {}
    for owner, term in zip(derived.owners, framework.run(operands, options), strict=True):
        term = term.reshape(shape if owner == Z else call.forms[owner].shape)
        found[owner] = found[owner] + term if owner in found else term
    return found


def _of_factor(
    framework: Framework, call: SavedCall, derived: Derivation, factor: FactorGradient, dz: Any, offsets: Any
) -> Any:
    position, is_turned, options = factor
    shape, other = call.forms[position].shape, call.operands[B - position]
    if offsets is None and derived.dz_as_matrices:
        dz = dz[derived.dz_as_matrices]
        if len(call.forms[B - position].shape) == 1:
            other = other[:, None] if position == A else other[None]
    factors = factors_of_gradient(position, other, dz, framework.transposed, is_turned)
    (result,) = framework.run(operands_of(*factors, alpha=call.operands[ALPHA], offsets=offsets), options)
    matrix = tuple(result.shape[-2:])
    if call.options.sum_batch:  # along a summed axis that only this factor has, each matrix has one gradient
        batch = padded(shape[:-2], dz.ndim - 2)
        kept = [size for axis, size in enumerate(batch) if axis not in options.sum_batch]
        result = framework.repeated(result, (*kept, *matrix))
    if options.sum_batch or result.ndim != len(shape):
        result = result.reshape((*shape[:-2], *matrix) if len(shape) > 1 else shape)
    return framework.transposed(result) if is_turned else result
