"""The gradients of a call. They are calls themselves, so they can be differentiated again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._api.epilogue import epilogue
from .._api.grouped import grouped_matmul
from .._api.matmul import matmul
from .._api.pack import Packed
from .._api.request import Options
from .._core import grad
from .._core.trace import IDENTITY, Trace
from . import _shapes
from ._op import as_list, compute
from ._shapes import ALPHA, ARGS, BETA, BIAS, A, B, C, Shape


@epilogue
def _inner_product(z: Any, other: Any) -> Any:
    return ops.sum(z * other)


class Product(torch.autograd.Function):  # type: ignore[misc]
    """Takes the options that `with_what_backward_reads` gives."""

    @staticmethod
    def forward(ctx: Any, options: Options, *operands: Any) -> tuple[Tensor, ...]:
        results = results_of(options, *operands)
        save(ctx, options, operands, results)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [x for x in cotangents if x is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        z, *saved = ctx.saved_tensors
        operands = [
            _restored(form, given[0]) if tensor is None else tensor
            for tensor, form in zip(saved, ctx.forms, strict=True)
        ]
        with torch._C._DisableAutocast():
            backward = _Backward(operands, ctx.options, ctx.needs_input_grad[1:], ctx.by_columns)
            return None, *backward.run(z, cotangents)


def results_of(options: Options, *operands: Any) -> tuple[Tensor, ...]:
    return tuple(as_list(compute(operands, None, options)))


def save(ctx: Any, options: Options, operands: Sequence[Any], results: Sequence[Tensor]) -> None:
    reads, needs = _inputs_read(options.epilogue), ctx.needs_input_grad[1:]
    is_read = [needs[B] or needs[ALPHA], needs[A] or needs[ALPHA], needs[BETA], True, True, False]
    is_read += [position + 1 in reads for position in range(len(_shapes.arguments(operands, options)))]
    is_read += [True] * options.is_grouped
    tensors = [
        x if read and isinstance(x, Tensor) else None for x, read in zip(operands, is_read, strict=True)
    ]
    ctx.save_for_backward(results[-1] if 0 in reads else None, *tensors)
    ctx.forms = [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in operands]
    ctx.by_columns = [_is_stored_by_columns(x) for x in operands[:2]]
    ctx.options = options
    ctx.set_materialize_grads(False)


def _inputs_read(recorded: Trace) -> frozenset[int]:
    return frozenset() if recorded is IDENTITY else grad.values_needed(recorded)


def with_what_backward_reads(operands: Sequence[Any], options: Options) -> Options:
    """The call, with the sum `z` as a last result if the backward of the epilogue reads it."""
    recorded = options.epilogue
    if 0 not in _inputs_read(recorded):
        return options
    if options.out_dtype is None:
        return options._replace(epilogue=grad.with_sum(recorded))
    types = _shapes.result_types(operands, options)
    # Someone who asks for other types than the default may need more of z than 16 bits.
    a, b = operands[:2]
    wide = torch.float32 if _is_narrow(a) and _is_narrow(b) and not _are_integers(a, b) else None
    return options._replace(epilogue=grad.with_sum(recorded), out_dtype=(*types, wide))


def _is_stored_by_columns(x: Any) -> bool:
    """As `weight.T` is. Its gradient should be too, or autograd copies it."""
    return isinstance(x, Tensor) and x.ndim > 1 and bool(x.stride(-2) == 1 != x.stride(-1))


def _is_narrow(factor: Any) -> bool:
    """Whether a product of two such factors with a float result sums in float32."""
    return any(name in str(factor.dtype) for name in ("float16", "float8", "int8"))


def _are_integers(*factors: Any) -> bool:
    return all("int" in str(x.dtype) or "bool" in str(x.dtype) for x in factors)


def _restored(form: Any, like: Tensor) -> Any:
    """An operand that was not saved: a number, a packed matrix, or a stand-in whose values are not read."""
    return like.new_empty((), dtype=form[1]).expand(form[0]) if isinstance(form, tuple) else form


def _conjugate(x: Any) -> Any:
    return x.conj() if isinstance(x, Tensor) else x.conjugate() if isinstance(x, complex) else x


def _wide(dtype: torch.dtype) -> torch.dtype:
    """A type for sums and scaled values, which may overflow a narrow one."""
    return torch.float32 if dtype.itemsize < 4 else dtype


def _summed_to(shape: Shape, x: Tensor) -> Tensor:
    padded = (1,) * (x.ndim - len(shape)) + tuple(shape)
    axes = [axis for axis in range(x.ndim) if padded[axis] != x.shape[axis]]
    return (x.sum(axes, dtype=_wide(x.dtype)) if axes else x).reshape(shape)


class _Backward:
    def __init__(
        self, operands: list[Any], options: Options, needs: Sequence[bool], by_columns: list[bool]
    ) -> None:
        if isinstance(packed := operands[B], Packed):
            words = torch.from_numpy(packed._elements().copy().view("u1"))
            operands[B] = words.view(getattr(torch, packed.dtype)).to(operands[A].device)
        self.operands, self.options, self.needs = operands, options, needs
        self.a, self.b = operands[:2]
        self.by_columns = by_columns
        self.offsets = operands[-1] if options.is_grouped else None
        self.groups_rows = options.is_grouped and self.b.ndim == 3
        self.shape = _shapes.sum_shape(operands, options)
        self.gradients: list[Tensor | None] = [None] * len(operands)

    def run(self, z: Tensor | None, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        operands, needs, gradients = self.operands, self.needs, self.gradients
        if not (self.a.is_complex() or self.b.is_complex()):  # only the store made a result complex
            cotangents = [x if x is None else x.real for x in cotangents]
        bias_by_group = needs[BIAS] and self.groups_rows and operands[BIAS].ndim == 2
        addends = [C] * (needs[C] or needs[BETA]) + [BIAS] * (needs[BIAS] and not bias_by_group)
        needs_dz = needs[A] or needs[B] or needs[ALPHA] or bias_by_group
        dz = self._through_epilogue(z, cotangents, needs_dz, addends)
        if (dc := gradients[C]) is not None and operands[BETA] is not None:
            dc = dc.to(_wide(dc.dtype))
            if needs[BETA]:
                gradients[BETA] = (dc * self._c_as_read().conj()).sum()
            gradients[C] = dc * _conjugate(operands[BETA])
        if dz is not None:
            gradients[:2] = self._of_grouped_factors(dz) if self.options.is_grouped else self._of_factors(dz)
            if needs[ALPHA]:
                summed = {} if self.options.is_grouped else {"sum_batch": self.options.sum_batch}
                total = self._product(self.a, self.b, epilogue=_inner_product, args=(dz.conj(),), **summed)
                gradients[ALPHA] = total.conj()
            if bias_by_group:
                sums = self._product(dz.new_ones(1, dz.shape[0]), dz, out_dtype=_wide(dz.dtype))[:, 0]
                gradients[BIAS] = sums.sum_to_size(operands[BIAS].shape)
        return [
            None if gradient is None or not need else gradient if operand.is_complex() else gradient.real
            for gradient, operand, need in zip(gradients, operands, needs, strict=True)
        ]

    def _c_as_read(self) -> Tensor:
        """Rows past the last end may hold anything."""
        c = self.operands[C].to(_wide(self.operands[C].dtype))
        has_rows = self.groups_rows and c.ndim == 2
        return c.masked_fill(_shapes.unused_rows(len(c), self.offsets), 0) if has_rows else c

    def _through_epilogue(
        self, z: Tensor | None, cotangents: Sequence[Tensor | None], needs_dz: bool, addends: list[int]
    ) -> Tensor | None:
        """Fills in the gradients of the arguments and the addends, and returns that of z."""
        recorded, args = self.options.epilogue, _shapes.arguments(self.operands, self.options)
        if recorded == IDENTITY and cotangents[0] is not None and not (self.groups_rows and addends):
            for position in addends:
                self.gradients[position] = _summed_to(self.operands[position].shape, cotangents[0])
            return cotangents[0] if needs_dz else None
        positions = [A, *range(ARGS, ARGS + len(args)), *addends]  # of each owner; A stands for z
        shapes = [self.shape, *(_shapes.shape_of(self.operands[position]) for position in positions[1:])]
        stand_ins, count = _shapes.width_stand_ins(recorded, shapes), 1 + len(args)
        wanted = [needs_dz, *(self.needs[position] for position in positions[1:count])]
        given = [x is not None for x in cotangents]
        derived = grad.backward(recorded, stand_ins[:count], wanted, given, stand_ins[count:])
        if not derived.owners:
            return None
        seeds = _broadcast_cotangents(recorded, shapes[:count], cotangents)
        working = self._working_type(seeds)
        types = [
            self._type_of_term(positions[owner], derived.owners.count(owner), working) if owner else working
            for owner in derived.owners
        ]
        rows, columns = _shapes.empty_factors(seeds[0], self.shape, working)
        if _are_integers(self.a, self.b):  # so that the epilogue's integer arithmetic is repeated as it was
            rows, columns = rows.to(self.a.dtype), columns.to(self.b.dtype)
        empty = rows, columns.new_empty(len(self.b), *columns.shape) if self.groups_rows else columns
        keywords: dict[str, Any] = {
            "c": z,
            "epilogue": grad.as_epilogue(derived.trace),
            "args": (*args, *seeds),
        }
        multiply = self._product if self.groups_rows else matmul
        totals: dict[int, Tensor] = {}
        for owner, term in zip(derived.owners, multiply(*empty, out_dtype=types, **keywords), strict=True):
            term = term.reshape(shapes[owner]).conj()
            totals[owner] = totals[owner] + term if owner in totals else term
        for owner, total in totals.items():
            if owner:
                self.gradients[positions[owner]] = total
        return totals.get(0)

    def _type_of_term(self, position: int, terms: int, working: torch.dtype) -> torch.dtype:
        """An operand's own, unless the term is still to be added to others or scaled."""
        own = self.operands[position].dtype
        if working.is_complex:
            return working
        is_final = terms == 1 and (position != C or self.operands[BETA] is None)
        if not own.is_floating_point:  # an integer c, whose gradient only beta's needs
            return _wide(working)
        return own if is_final else _wide(own)

    def _working_type(self, seeds: Sequence[Tensor]) -> torch.dtype:
        """The type of z's gradient: that of the factors, for full speed, if it has the cotangents' range."""
        wide = [x.dtype for x in (self.a, self.b) if x.element_size() > 1]
        wide = [x for x in wide if x.is_floating_point or x.is_complex]
        if not wide:
            return torch.float64 if any(x.dtype is torch.float64 for x in seeds) else torch.float32
        common = torch.promote_types(wide[0], wide[-1])
        may_overflow = common is torch.float16 and any(
            x.element_size() > 1 and x.dtype is not common for x in seeds
        )
        return torch.float32 if may_overflow else common

    def _product(self, a: Tensor, b: Tensor, **keywords: Any) -> Any:
        keywords.update(precision=self.options.precision, invariant=self.options.invariant)
        return (
            matmul(a, b, **keywords)
            if self.offsets is None
            else grouped_matmul(a, b, self.offsets, **keywords)
        )

    def _gradient(self, like: Tensor, left: Tensor, right: Tensor, **keywords: Any) -> Tensor:
        dtype = None if left.is_complex() or right.is_complex() else like.dtype
        return self._product(left, right, alpha=_conjugate(self.operands[ALPHA]), out_dtype=dtype, **keywords)

    def _of_factors(self, dz: Tensor) -> list[Tensor | None]:
        a, b = self.a[None] if self.a.ndim == 1 else self.a, self.b[:, None] if self.b.ndim == 1 else self.b
        batch = _shapes.batch_shape(tuple(a.shape), tuple(b.shape))
        summed = [axis % len(batch) for axis in self.options.sum_batch]
        matrix = (a.shape[-2], b.shape[-1])
        dz = dz.reshape(*(1 if axis in summed else size for axis, size in enumerate(batch)), *matrix)
        dz = dz.expand(*batch, *matrix)

        def gradient(factor: Tensor, left: Tensor, right: Tensor, by_columns: bool) -> Tensor:
            own = (1,) * (len(batch) + 2 - factor.ndim) + tuple(factor.shape[:-2])
            axes = tuple(axis for axis, size in enumerate(batch) if own[axis] != size)
            if by_columns:
                return self._gradient(factor, right.mT, left.mT, sum_batch=axes).mT
            return self._gradient(factor, left, right, sum_batch=axes)

        return [
            gradient(a, dz, b.mH, self.by_columns[A]).reshape(self.a.shape) if self.needs[A] else None,
            gradient(b, a.mH, dz, self.by_columns[B]).reshape(self.b.shape) if self.needs[B] else None,
        ]

    def _of_grouped_factors(self, dz: Tensor) -> list[Tensor | None]:
        """Groups of rows and groups of K are each other's gradients."""
        a, b = self.a, self.b
        da = None
        if self.needs[A]:
            da = self._gradient(a, dz, b.mH) if self.groups_rows else self._gradient(a, b.conj(), dz.mT).T
        return [da, self._gradient(b, a.mH, dz) if self.needs[B] else None]


def _broadcast_cotangents(
    recorded: Trace, shapes: Sequence[Shape], cotangents: Sequence[Tensor | None]
) -> list[Tensor]:
    seeds = []
    for position, shape in enumerate(_shapes.unreduced_shapes(recorded, shapes)):
        if (seed := cotangents[position]) is not None:
            for axis in grad.reduced_axes(recorded, position, len(shape)):
                seed = seed.unsqueeze(axis)
            seeds.append(seed.conj().expand(shape))
    return seeds
