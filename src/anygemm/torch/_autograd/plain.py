"""A short way through autograd for real matrices with at most a bias.

The gradient rule still says which products are made. Here they run with no views and no general search.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._api.request import ARGS, BIAS, USUAL, A, B, C, Options, operands_of
from ..._gradients import rule
from ..._gradients.derivation import FactorGradient
from ..._gradients.factors import factors_of_gradient
from .._calls.prepared import direct_apply, run_prepared
from .function import TENSORS, Form


def is_plain(operands: Sequence[Any], options: Options) -> bool:
    """Whether the call is a real product with at most a bias, and no batch axis that needs reshaping."""
    if options._replace(precision="ieee", invariant=False) != USUAL or len(operands) != ARGS:
        return False
    a, b, bias = operands[A], operands[B], operands[BIAS]
    if any(x is not None for x in operands[C:BIAS]) or min(a.ndim, b.ndim) < 2:
        return False
    has_like_batches = a.shape[:-2] == b.shape[:-2] or b.ndim == 2
    return has_like_batches and all(x is None or x.is_floating_point() for x in (a, b, bias))


class _Gradient:
    """The product that gives one factor's gradient. It is a key, and quicker to hash than its options."""

    def __init__(self, factor: FactorGradient, shape: tuple[int, ...]) -> None:
        self.position, self.is_turned, self.options = factor
        self.rank = len(shape)
        self.starts_with_dz = factors_of_gradient(self.position, False, True, bool, self.is_turned)[0]

    def described(self, first: Tensor, second: Tensor) -> tuple[Sequence[Any], Options]:
        dz, other = (first, second) if self.starts_with_dz else (second, first)
        factors = factors_of_gradient(self.position, other, dz, TENSORS.transposed, self.is_turned)
        return operands_of(*factors), self.options

    def of(self, dz: Tensor, other: Tensor) -> Tensor:
        first, second = (dz, other) if self.starts_with_dz else (other, dz)
        result: Tensor = run_prepared(_Gradient.described, (self,), first, second)
        if result.ndim != self.rank:  # batch axes of one, which are not summed
            result = result.view(result.shape[-2:])
        return result.mT if self.is_turned else result


class _Product:
    def __init__(self, operands: Sequence[Any], options: Options, result: Tensor) -> None:
        form = Form(options, operands)
        shapes = [x.shape for x in form.call.forms]
        derived = rule.derivation_of(TENSORS, form.call, [result])
        found = {x.position: _Gradient(x, shapes[x.position]) for x in derived.factors}
        self.options, self.of_a, self.of_b = options, found.get(A), found.get(B)
        self.bias_shape = shapes[BIAS] if form.call.needs[BIAS] else None

    def described(self, a: Tensor, b: Tensor, bias: Any = None) -> tuple[Sequence[Any], Options]:
        return (a, b, None, None, None, bias), self.options


class PlainCall(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, product: _Product, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        ctx.product = product
        ctx.save_for_backward(product.of_b and a, product.of_a and b)
        ctx.set_materialize_grads(False)
        tensors = (a, b) if bias is None else (a, b, bias)
        return run_prepared(_Product.described, (product,), *tensors)

    @staticmethod
    def backward(ctx: Any, dz: Tensor | None) -> tuple[Tensor | None, ...]:
        if dz is None:
            return None, None, None, None
        if torch._C._is_any_autocast_enabled():
            with torch._C._DisableAutocast():
                return PlainCall.backward(ctx, dz)
        product, (a, b) = ctx.product, ctx.saved_tensors
        da = product.of_a and product.of_a.of(dz, b)
        db = product.of_b and product.of_b.of(dz, a)
        dbias = None if product.bias_shape is None else rule.summed(TENSORS, dz, product.bias_shape)
        return None, da, db, dbias


_apply = direct_apply(PlainCall)


def for_these_layouts(operands: Sequence[Any], options: Options, result: Tensor) -> Callable[..., Any]:
    """As `function.for_these_layouts`, for a plain call that has just given this result."""
    product = _Product(operands, options, result)
    return lambda a, b, *rest: _apply(product, a, b, rest[-2] if len(rest) > 1 else None)
