"""Products in groups, as in a mixture of experts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Unpack, overload

from .._arrays import adapter_for, to_array
from .._core.imported import is_compiling
from .._core.problem import Precision
from .._core.trace import IDENTITY
from .epilogue import trace_of
from .matmul import checked_args, default_dispatcher
from .options import plain_options
from .request import Options
from .upper_layers import while_compiling

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .signatures import Array, GroupedKeywords, NumPyOperand, OneNewResult, Result, SeveralResults


@overload
def grouped_matmul(
    a: NumPyOperand, b: Any, offsets: Any, /, **keywords: Unpack[OneNewResult]
) -> NDArray[Any]: ...
@overload
def grouped_matmul(a: Array[Result], b: Any, offsets: Any, /, **keywords: Unpack[OneNewResult]) -> Result: ...
@overload
def grouped_matmul(
    a: Any, b: Any, offsets: Any, /, *, epilogue: SeveralResults, **keywords: Unpack[GroupedKeywords]
) -> tuple[Any, ...]: ...
@overload
def grouped_matmul(
    a: Any,
    b: Any,
    offsets: Any,
    /,
    *,
    epilogue: Callable[..., Any] | None = None,
    **keywords: Unpack[GroupedKeywords],
) -> Any: ...
def grouped_matmul(
    a: Any,
    b: Any,
    offsets: Any,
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
    precision: Precision = "ieee",
    invariant: bool = False,
) -> Any:
    """`matmul` in groups whose cumulative ends, `offsets`, are read on the device with no synchronisation.

    (M, K) by (G, K, N) multiplies each group of rows by its own matrix and gives (M, N). A 2-D `bias` is
    then (G, N), and rows past the last end are stored as zero and left out of reductions.
    (M, K) by (K, N) sums each group of K apart and gives (G, M, N).

    `offsets` holds G int32 or int64. Each is clamped between the one before and the axis length.
    """
    if is_compiling():
        given = Options(IDENTITY, out_dtype, (), precision, invariant, is_grouped=True)
        return while_compiling((a, b, c, alpha, beta, bias), args, offsets, out, epilogue, given)
    args = checked_args(args)
    options = plain_options(trace_of(epilogue, len(args)), out_dtype, (), precision, invariant, True, None)
    operands = a, b, c, alpha, beta, bias, *args, checked_offsets(offsets)
    return default_dispatcher.run_by_shortcut(operands, out, options)


def checked_offsets(offsets: Any) -> Any:
    return offsets if adapter_for(offsets) else to_array(offsets, "offsets")[0]
