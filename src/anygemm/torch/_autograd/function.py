"""A call as a node of autograd's graph. Its backward is the shared gradient rule, on tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._api.matmul import default_dispatcher
from ..._api.pack import Packed
from ..._api.request import ALPHA, BETA, A, B, Options
from ..._arrays import torch as adapter
from ..._core import dtypes
from ..._core.trace import IDENTITY
from ..._gradients import derivative, reductions, rule
from ..._gradients.derivation import Derivation
from ..._gradients.shapes import Shaped, arguments
from .._calls.prepared import direct_apply
from .._operator.packed import values_of
from .._operator.product import as_list, compute
from .._operator.shapes import result_types, unused_rows
from . import batching, opaque_backward
from .slicing import TENSOR_BANDS

_NO_ARRAY = Shaped()
_shortcuts = default_dispatcher.shortcuts


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    """Whether the call needs an autograd node. Under `torch.func` it does, as an outer transform may."""
    if torch._C._are_functorch_transforms_active() and any(map(adapter.is_transformed, tensors)):
        return True
    return bool(torch.is_grad_enabled() and any(x.requires_grad for x in tensors))


def differentiable(operands: Sequence[Any], options: Options) -> tuple[Tensor, ...]:
    """The results of a call, with its node. Autocast must be off."""
    with_z = _with_what_backward_reads(operands, options)
    if torch._C._are_functorch_transforms_active():
        results = TransformedCall.apply(with_z, *operands)
    else:
        results = DifferentiableCall.apply(Form(with_z, operands), *operands)
    return tuple(results[: len(options.epilogue.results)])


def for_these_layouts(operands: Sequence[Any], options: Options) -> Callable[..., Any]:
    """`differentiable` as a function of operands like these, which returns what `matmul` does.

    They come as a shortcut gets them: all of them or `a` and `b` alone, and then an `out` of None.
    """
    form, count = Form(_with_what_backward_reads(operands, options), operands), len(options.epilogue.results)

    def repeat(*given: Any) -> Any:
        results = _apply(form, *given[:-1], *[None] * (len(form.is_saved) + 1 - len(given)))
        return results[:count] if options.epilogue.several else results[0]

    return repeat


def _with_what_backward_reads(operands: Sequence[Any], options: Options) -> Options:
    """The call, with the sum `z` as a last result if the backward of the epilogue reads it."""
    if reductions.recomputes(options):
        recorded = reductions.with_statistics(options.epilogue, options.out_dtype is None)
        added = [None] * (len(recorded.results) - len(options.epilogue.results))
        types = None if options.out_dtype is None else (*result_types(operands, options), *added)
        return options._replace(epilogue=recorded, out_dtype=types)
    if 0 not in _inputs_read(options):
        return options
    out_dtype = None
    if options.out_dtype is not None:  # someone who asks for other types may need more of z than 16 bits
        own = (None if x is None else dtypes.parse(x.dtype, "a factor") for x in operands[: B + 1])
        sums = dtypes.product_typing(*options.factor_types(*own)).accumulator
        out_dtype = (*result_types(operands, options), torch.float32 if sums is dtypes.FLOAT32 else None)
    return options._replace(epilogue=derivative.with_sum(options.epilogue), out_dtype=out_dtype)


def _inputs_read(options: Options) -> frozenset[int]:
    return frozenset() if options.epilogue is IDENTITY else derivative.values_needed(options.epilogue)


def _results(options: Options, *operands: Any) -> tuple[Tensor, ...]:
    tag, given = _shortcuts.form(operands, None, options)
    if (results := _shortcuts.find(tag, *given)) is not None:
        return results if options.epilogue.several else (results,)
    return tuple(as_list(compute(operands, None, options, wants_shortcut=True)))


class Form:
    """What a node knows of its call beside the tensors. Calls with the same layouts share one."""

    def __init__(self, options: Options, operands: Sequence[Any], needs: Sequence[bool] = ()) -> None:
        needs = needs or [isinstance(x, Tensor) and x.requires_grad for x in operands]
        reads = _inputs_read(options)
        is_read = [needs[B] or needs[ALPHA], needs[A] or needs[ALPHA], needs[BETA], True, True, False]
        is_read += [position + 1 in reads for position in range(len(arguments(operands, options)))]
        is_read += [True] * options.is_grouped
        self.recomputes = reductions.recomputes(options)
        if self.recomputes:
            is_read = [True] * len(operands)
        self.reads_z = 0 in reads and not self.recomputes
        self.results_read = set(reductions.results_read(options.epilogue).values()) if self.recomputes else ()
        self.is_saved = [read and isinstance(x, Tensor) for x, read in zip(operands, is_read, strict=True)]
        self.call = rule.SavedCall(
            options,
            [None if isinstance(x, Tensor) else x for x in operands],
            [
                Shaped(tuple(x.shape), x.dtype) if isinstance(x, Tensor | Packed) else _NO_ARRAY
                for x in operands
            ],
            tuple(needs),
            (
                # Only b can be packed, and the transposed gradient would have it first.
                _is_stored_by_columns(operands[A]) and type(operands[B]) is not Packed,
                _is_stored_by_columns(operands[B]),
            ),
        )
        self._derived: dict[tuple[Any, ...], Derivation] = {}  # by the cotangents' types

    def save(self, ctx: Any, operands: Sequence[Any], results: Sequence[Tensor]) -> None:
        tensors = [x if is_saved else None for x, is_saved in zip(operands, self.is_saved, strict=True)]
        if self.recomputes:
            tensors += [x if position in self.results_read else None for position, x in enumerate(results)]
        ctx.save_for_backward(results[-1] if self.reads_z else None, *tensors)
        ctx.form = self
        ctx.set_materialize_grads(False)

    def derivation(self, call: rule.SavedCall, cotangents: Sequence[Any]) -> Derivation:
        types = tuple([x if x is None else x.dtype for x in cotangents])
        if types not in self._derived:
            self._derived[types] = rule.derivation_of(TENSORS, call, cotangents)
        return self._derived[types]


def _save(ctx: Any, inputs: Sequence[Any], results: Sequence[Tensor]) -> None:
    options, *operands = inputs
    Form(options, operands, ctx.needs_input_grad[1:]).save(ctx, operands, results)


def _is_stored_by_columns(x: Any) -> bool:
    """Whether x is column-major, as `weight.T` is. Its gradient should be too, or autograd copies it."""
    return isinstance(x, Tensor) and x.ndim > 1 and bool(x.stride(-2) == 1 != x.stride(-1))


def _backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
    if all(x is None for x in cotangents):
        return (None,) * len(ctx.needs_input_grad)
    call, (z, *saved) = ctx.form.call, ctx.saved_tensors
    operands = [other if x is None else x for x, other in zip(saved, call.operands, strict=False)]
    # With groups of K, the weight is the first factor of the gradient, which cannot be quantised.
    if isinstance(packed := operands[B], Packed) and (not packed.format or call.groups_k):
        operands[B] = values_of(packed)
    with torch._C._DisableAutocast():
        seeds = [x.conj() if x is not None and x.is_complex() else x for x in cotangents]
        call = rule.SavedCall(call.options, operands, call.forms, call.needs, call.by_columns, z)
        if not ctx.form.recomputes:
            found = rule.gradients(TENSORS, call, seeds, ctx.form.derivation(call, seeds))
        elif opaque_backward.is_needed(call):
            found = opaque_backward.gradients(call, saved[len(operands) :], seeds)
        else:
            found = reductions.gradients(TENSORS, TENSOR_BANDS, call, saved[len(operands) :], seeds)
        return None, *map(_in_pytorchs_convention, found, call.forms)


def _gradients_in_bands(options: Options, operands: Sequence[Any], needs: Sequence[bool], *rest: Any) -> Any:
    call = Form(options, operands, needs).call._replace(operands=operands)
    return reductions.gradients(TENSORS, TENSOR_BANDS, call, *rest)


opaque_backward.define(_gradients_in_bands)


def _in_pytorchs_convention(gradient: Tensor | None, form: Shaped) -> Tensor | None:
    if gradient is None or not gradient.is_complex():
        return gradient
    return gradient.conj().resolve_conj() if form.dtype.is_complex else gradient.real


class DifferentiableCall(torch.autograd.Function):  # type: ignore[misc]
    """The autograd function of a call. It takes a `Form` and then the operands."""

    backward = staticmethod(_backward)

    @staticmethod
    def forward(ctx: Any, form: Form, *operands: Any) -> tuple[Tensor, ...]:
        form.save(ctx, operands, results := _results(form.call.options, *operands))
        return results


_apply = direct_apply(DifferentiableCall)


class TransformedCall(torch.autograd.Function):  # type: ignore[misc]
    """`DifferentiableCall` in the slower style that `torch.func` needs. It takes `Options` for the `Form`."""

    forward, setup_context = staticmethod(_results), staticmethod(_save)
    backward, vmap = staticmethod(_backward), staticmethod(batching.vmap)


def _run(operands: Sequence[Any], options: Options) -> Sequence[Tensor]:
    """A call of the backward pass, which needs a node only if that pass is itself differentiated."""
    if needs_gradient([x for x in operands if isinstance(x, Tensor)]):
        return differentiable(operands, options)
    return _results(options, *operands)


TENSORS = rule.Framework(
    run=_run,
    transposed=lambda x: x._transposed() if type(x) is Packed else x.mT,
    dtype=lambda dtype: getattr(torch, dtype.name),
    cast=Tensor.to,
    broadcast=Tensor.expand,
    repeated=lambda x, shape: x.expand(shape).contiguous(),
    ones=Tensor.new_ones,
    unread=lambda like, shape, dtype: like.new_empty((), dtype=dtype).expand(shape),
    without_unused_rows=lambda x, offsets: x.masked_fill(unused_rows(len(x), offsets), 0),
    is_compiled=False,
)
