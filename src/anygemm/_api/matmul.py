"""The product itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Unpack, overload

from numpy import ndarray

from .._arrays import transposed
from .._core.imported import is_compiling
from .._core.problem import Precision
from .._core.trace import IDENTITY
from .._planner.select import Choice
from .dispatch import Dispatcher
from .epilogue import trace_of
from .options import plain_options
from .pack import Packed
from .request import Options
from .upper_layers import while_compiling

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .signatures import (
        Array,
        LinearKeywords,
        MatmulKeywords,
        NumPyOperand,
        OneResult,
        Result,
        SeveralResults,
    )

default_dispatcher = Dispatcher(Choice())
_shortcuts = default_dispatcher.shortcuts
_NONE_GIVEN = ()


@overload
def matmul(
    a: NumPyOperand,
    b: Any,
    /,
    *,
    epilogue: OneResult | None = None,
    out: None = None,
    **keywords: Unpack[MatmulKeywords],
) -> NDArray[Any]: ...
@overload
def matmul(
    a: Array[Result],
    b: Any,
    /,
    *,
    epilogue: OneResult | None = None,
    out: None = None,
    **keywords: Unpack[MatmulKeywords],
) -> Result: ...
@overload
def matmul(
    a: Any, b: Any, /, *, epilogue: SeveralResults, out: Any = None, **keywords: Unpack[MatmulKeywords]
) -> tuple[Any, ...]: ...
@overload
def matmul(
    a: Any,
    b: Any,
    /,
    *,
    epilogue: Callable[..., Any] | None = None,
    out: Any = None,
    **keywords: Unpack[MatmulKeywords],
) -> Any: ...
def matmul(
    a: Any,
    b: Any,
    /,
    *,
    c: Any = None,
    alpha: Any = None,
    beta: Any = None,
    bias: Any = None,
    epilogue: Callable[..., Any] | None = None,
    args: Sequence[Any] = (),
    out: Any = None,
    out_dtype: Any = None,
    sum_batch: int | Sequence[int] = (),
    precision: Precision = "ieee",
    invariant: bool = False,
) -> Any:
    """Compute `epilogue(alpha * (a @ b) + beta * c + bias, *args)`, rounding once, at the store.

    Shapes follow `numpy.matmul`, and any strides work. The result has the array type and device of `a`.

    Args:
        c, bias: arrays that broadcast against the product.
        alpha, beta: numbers or 0-d arrays; both default to 1. With a number `beta` of 0, `c` is not read.
        epilogue: a function of the sum and of `args`, written with operators and `anygemm.ops`.
            If it returns a tuple, so does `matmul`, and `out` and `out_dtype` take tuples.
        args: arrays and numbers for the epilogue.
        out: where to store the result. It may overlap any input.
        out_dtype: a type's name, or any framework's dtype.
        sum_batch: batch axes to sum over and drop, before `alpha`.
        precision: "split" and "tf32" permit faster ways to multiply float32. "int8" and "fp8" permit
            rounding `a` to that type, beside a quantised `b`.
        invariant: make a row's bits independent of M, of its position and of the batch.
    """
    is_bare = (
        c is alpha is beta is bias is epilogue is out_dtype is None
        and args is sum_batch is _NONE_GIVEN
        and invariant is False
        and type(precision) is str
        and precision == "ieee"
    )
    # First of all, as the rest would take longer than a tiny product does.
    if is_bare and type(a) is ndarray and (result := _shortcuts.find(None, a, b, out)) is not None:
        return result
    if is_compiling():
        given = Options(IDENTITY, out_dtype, sum_batch, precision, invariant)  # type: ignore[arg-type]
        return while_compiling((a, b, c, alpha, beta, bias), args, None, out, epilogue, given)
    if is_bare and type(a) is not ndarray and (result := _shortcuts.find(None, a, b, out)) is not None:
        return result
    if type(args) is not tuple:
        args = checked_args(args)
    recorded = IDENTITY if epilogue is None and not args else trace_of(epilogue, len(args))
    options = (recorded, out_dtype, sum_batch, precision, invariant, False, None)
    if not (
        (out_dtype is None or type(out_dtype) is str)
        and sum_batch is _NONE_GIVEN
        and type(precision) is str
        and type(invariant) is bool
    ):
        options = plain_options(*options)
    operands = (a, b, c, alpha, beta, bias, *args)
    if not is_bare and (result := _shortcuts.find(options, *operands, out)) is not None:
        return result
    return default_dispatcher.run(operands, out, options, True)


@overload
def linear(
    x: NumPyOperand,
    weight: Any,
    bias: Any = None,
    *,
    epilogue: OneResult | None = None,
    out: None = None,
    **keywords: Unpack[LinearKeywords],
) -> NDArray[Any]: ...
@overload
def linear(
    x: Array[Result],
    weight: Any,
    bias: Any = None,
    *,
    epilogue: OneResult | None = None,
    out: None = None,
    **keywords: Unpack[LinearKeywords],
) -> Result: ...
@overload
def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    epilogue: SeveralResults,
    out: Any = None,
    **keywords: Unpack[LinearKeywords],
) -> tuple[Any, ...]: ...
@overload
def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    epilogue: Callable[..., Any] | None = None,
    out: Any = None,
    **keywords: Unpack[LinearKeywords],
) -> Any: ...
def linear(x: Any, weight: Any, bias: Any = None, **keywords: Any) -> Any:
    """Compute `matmul(x, weight.T, bias=bias, **keywords)` for an (N, K) weight, or for `pack(weight.T)`."""
    if is_compiling() and getattr(weight, "ndim", None) == 2:
        b = weight.T
    else:
        b = weight if type(weight) is Packed else transposed(weight, "weight")
    try:
        return matmul(x, b, bias=bias, **keywords)
    except ValueError:
        _check_inner_sizes(x, weight)
        raise


def _check_inner_sizes(x: Any, weight: Any) -> None:
    """Report a mismatch of K with the shapes that the caller of `linear` passed, not their transposes."""
    of_x, of_weight = (tuple(getattr(array, "shape", ())) for array in (x, weight))
    if of_x and of_weight and of_x[-1] != of_weight[-2 if type(weight) is Packed else -1]:
        raise ValueError(
            "linear takes x as (..., K), and weight as (N, K) or pack(weight.T), but x has shape "
            f"{of_x} and {'the packed ' * (type(weight) is Packed)}weight {of_weight}"
        ) from None


def forget_prepared_calls() -> None:
    """Make `matmul` plan afresh, as it must once tuning has stored a winner."""
    default_dispatcher.forget()


def checked_args(args: Any) -> tuple[Any, ...]:
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple, as in args=(x,), not {type(args).__name__}")
    return tuple(args)
