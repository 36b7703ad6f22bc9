"""Works out which calls compute a call's gradients. It reads no values, so the result is cached."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from .._api.request import ALPHA, ARGS, BETA, BIAS, USUAL, A, B, C, Options
from .._core import dtypes
from .._core.dtypes import FLOAT16, FLOAT32, FLOAT64, DType
from .._core.trace import IDENTITY, record, trace
from . import derivative
from .shapes import Shape, Shaped, arguments, padded

Z = -1  # stands for the sums among the positions of the operands
_INNER_PRODUCT = trace(lambda z, dz: record("sum", z * dz), 1)


class Signature(NamedTuple):
    """The cache key of a `Derivation`. Its shapes are reduced by `shapes.outline`."""

    options: Options
    forms: tuple[Shaped, ...]
    sums: Shape
    needs: tuple[bool, ...]
    by_columns: tuple[bool, bool]  # whether the gradients of a and b are to be stored as `weight.T` is
    has_beta: bool
    cotangent_types: tuple[str | None, ...]  # None for a result that has no cotangent
    is_compiled: bool
    is_a_band: bool


class FactorGradient(NamedTuple):
    position: int
    is_turned: bool  # the product gives the gradient's transpose
    options: Options


class Derivation:
    """The options of the backward calls: a map through the epilogue, if any, and a product per factor."""

    def __init__(self, signature: Signature) -> None:
        self.signature, options, needs = signature, signature.options, signature.needs
        self.types = [form.dtype and dtypes.parse(form.dtype, "an operand") for form in signature.forms]
        factor_types = options.factor_types(self.types[A], self.types[B])
        typing = dtypes.product_typing(*factor_types)
        self.is_complex = typing.accumulator.kind == "complex"
        self.dz_type = _type_of_dz(typing, signature.cotangent_types)
        self.groups_rows = options.is_grouped and len(signature.sums) == 2
        self.bias_by_group = needs[BIAS] and self.groups_rows and len(signature.forms[BIAS].shape) == 2
        # The gradient of an addend is dz, summed to its own shape. A map's input is one.
        added = {A: needs[A] and options.is_map, C: needs[C] or needs[BETA]}
        added[BIAS] = needs[BIAS] and not self.bias_by_group
        self.addends = [position for position, is_needed in added.items() if is_needed]
        factors = [] if options.is_map else [position for position in (A, B) if needs[position]]
        self.needs_dz = bool(factors) or needs[ALPHA] or self.bias_by_group
        self.plain = options._replace(epilogue=IDENTITY, out_dtype=None, sum_batch=())
        self.factors = [self._factor(position) for position in factors]
        self.has_integer_sums = typing.accumulator.kind in ("bool", "int")
        self.working_type = typing.floating if self.has_integer_sums else typing.accumulator
        self.alpha_options = options._replace(epilogue=_INNER_PRODUCT, out_dtype=self.working_type.name)
        self.map_options: Options | None = None
        self.reads_z = False
        is_identity = options.epilogue._replace(several=False) == IDENTITY
        if not is_identity or (self.addends and (self.groups_rows or signature.is_compiled)):
            # Integer factors lend their types, so that the epilogue's arithmetic is repeated as it was.
            self._derive_map(factor_types if self.has_integer_sums else (self.dz_type, self.dz_type))

    def _derive_map(self, factor_types: Sequence[DType]) -> None:
        options, forms, sums, needs, *_ = signature = self.signature
        args = range(ARGS, ARGS + len(arguments(forms, options)))
        shapes = [sums, *(forms[position].shape for position in args)]
        wanted = [self.needs_dz, *(needs[position] for position in args)]
        given = [name is not None for name in signature.cotangent_types]
        addends = [forms[position].shape for position in self.addends]
        derived = derivative.backward(options.epilogue, shapes, wanted, given, addends)
        self.reads_z = 0 in derived.reads
        self.owners = [[Z, *args, *self.addends][owner] for owner in derived.owners]  # one for each term
        self.result_shapes = derivative.result_shapes(options.epilogue, shapes)
        base = self.plain if self.groups_rows else USUAL
        self.map_options = base._replace(
            epilogue=derived.trace,
            out_dtype=tuple(self._type_of_term(owner).name for owner in self.owners),
            map_types=tuple(dtype.name for dtype in factor_types),
        )

    def _type_of_term(self, owner: int) -> DType:
        """The type of a gradient term: its operand's, or a wider one if it is still to be added or scaled."""
        if owner == Z or self.is_complex:
            return self.dz_type
        if self.signature.is_compiled:
            return self.working_type
        own: DType = self.types[owner]
        if own.kind != "float":  # an integer c, whose gradient only beta's needs
            return wide(self.dz_type)
        is_final = self.owners.count(owner) == 1 and not (owner == C and self.signature.has_beta)
        return (
            own
            if is_final and not self.signature.is_a_band
            else max(wide(own), self.dz_type, key=lambda dtype: dtype.size)
        )

    def _factor(self, position: int) -> FactorGradient:
        options, forms = self.signature.options, self.signature.forms
        is_turned, summed = self.signature.by_columns[position], list[int]()
        if options.is_grouped:  # groups of rows and of K are each other's gradients; matrices go on the right
            is_turned = not self.groups_rows if position == A else is_turned and self.groups_rows
        else:
            own, other = (forms[each].shape[:-2] for each in (position, B - position))
            rank = max(len(own), len(other))
            own, other = (padded(batch, rank) for batch in (own, other))
            summed = [axis for axis in range(rank) if own[axis] < other[axis]]
            missing = [axis % rank for axis in options.sum_batch]
            missing += [rank + each for each in (A, B) if len(forms[each].shape) == 1]
            self.dz_as_matrices = new_axes(missing, rank + 2)
        own_type = wide(self.types[position]) if self.signature.is_a_band else self.types[position]
        out_dtype = None if self.is_complex else own_type.name
        return FactorGradient(
            position, is_turned, self.plain._replace(out_dtype=out_dtype, sum_batch=tuple(summed))
        )


def _type_of_dz(typing: dtypes.Typing, cotangent_types: Sequence[str | None]) -> DType:
    """The type of z's gradient. It is the factors' own, for speed, if that has the cotangents' range.

    With float8 factors it is float32, which the gradients of their scales need.
    """
    given = [dtypes.parse(name, "a cotangent").real for name in cotangent_types if name]
    if typing.result is None or typing.result.kind in ("bool", "int"):
        return FLOAT64 if FLOAT64 in given else typing.floating
    may_overflow = typing.result is FLOAT16 and any(x.size > 1 and x is not FLOAT16 for x in given)
    return FLOAT32 if may_overflow else typing.result


def wide(dtype: DType) -> DType:
    """A type for sums and scaled values, which may overflow a narrow one."""
    return FLOAT32 if dtype.size < 4 else dtype


def new_axes(axes: Collection[int], rank: int) -> tuple[Any, ...]:
    """The index that gives an array these axes, and so this rank. It is empty if there are none."""
    return tuple(None if axis in axes else slice(None) for axis in range(rank)) if axes else ()
