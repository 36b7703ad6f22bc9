"""The operations that an epilogue can use, beside Python's arithmetic and comparison operators.

Each function of one value is an epilogue itself: `matmul(a, b, epilogue=ops.gelu)`.
"""

# Every import has a private name, so that `ops.` completes to the operations alone.
import math as _math
import operator as _operator
import typing as _typing
from collections.abc import Sequence as _Sequence

from ._core.limits import MAX_K as _MAX_K
from ._core.trace import Epilogue as _Epilogue
from ._core.trace import Reduced as _Reduced
from ._core.trace import Traced as _Traced
from ._core.trace import record as _record

__all__ = [
    *("abs", "clip", "elu", "erf", "exp", "gelu", "gelu_tanh", "join", "leaky_relu", "log", "max", "maximum"),
    *("minimum", "relu", "rsqrt", "sigmoid", "silu", "split", "sqrt", "sum", "tanh", "where"),
    *("argmax", "argmin", "cos", "indices", "logsumexp", "min", "sin", "topk"),
]

_Function = _typing.TypeVar("_Function", bound=_typing.Callable[..., object])
_Operand = _Traced | float
_Axes = int | _Sequence[int] | None

# Every gate is exactly 0 below this, so stopping its factor here changes nothing but -inf * 0.
_GATE_CLOSED = -1e4


def _traced_once(function: _Function) -> _Function:
    return _typing.cast(_Function, _Epilogue(function))


@_traced_once
def where(condition: _Operand, x: _Operand, y: _Operand) -> _Traced:
    """`x` where the condition holds, else `y`."""
    return _record("where", condition, x, y)


@_traced_once
def maximum(x: _Operand, y: _Operand) -> _Traced:
    """The larger value, or NaN if either is."""
    return _record("maximum", x, y)


@_traced_once
def minimum(x: _Operand, y: _Operand) -> _Traced:
    """The smaller value, or NaN if either is."""
    return _record("minimum", x, y)


@_traced_once
def abs(x: _Operand) -> _Traced:
    return _record("abs", x)


@_traced_once
def exp(x: _Operand) -> _Traced:
    return _record("exp", x)


@_traced_once
def log(x: _Operand) -> _Traced:
    return _record("log", x)


@_traced_once
def sqrt(x: _Operand) -> _Traced:
    return _record("sqrt", x)


@_traced_once
def rsqrt(x: _Operand) -> _Traced:
    return _record("div", 1.0, sqrt(x))


@_traced_once
def sin(x: _Operand) -> _Traced:
    return _record("sin", x)


@_traced_once
def cos(x: _Operand) -> _Traced:
    return _record("cos", x)


@_traced_once
def tanh(x: _Operand) -> _Traced:
    return _record("tanh", x)


@_traced_once
def erf(x: _Operand) -> _Traced:
    return _record("erf", x)


@_traced_once
def sigmoid(x: _Operand) -> _Traced:
    return _record("sigmoid", x)


@_traced_once
def relu(x: _Operand) -> _Traced:
    return _record("maximum", x, 0)


@_traced_once
def gelu(x: _Operand) -> _Traced:
    """The erf form: x / 2 * (1 + erf(x / sqrt(2)))."""
    return _record("gelu", x)


@_traced_once
def gelu_tanh(x: _Operand) -> _Traced:
    """The tanh form: x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))."""
    x, scale = maximum(x, _GATE_CLOSED), 2 * _math.sqrt(2 / _math.pi)
    return _record("mul", x, sigmoid(x * (x * x * (0.044715 * scale) + scale)))


@_traced_once
def silu(x: _Operand) -> _Traced:
    """x * sigmoid(x)."""
    return _record("mul", maximum(x, _GATE_CLOSED), sigmoid(x))


@_traced_once
def clip(x: _Operand, low: _Operand, high: _Operand) -> _Traced:
    return _record("minimum", maximum(x, low), high)


@_traced_once
def leaky_relu(x: _Operand, slope: _Operand = 0.01) -> _Traced:
    # A slope of 0 must not meet minus infinity. Only a slope that is traced pays for the test.
    if isinstance(slope, _Traced):
        return _record("where", x > 0, x, where((x == -_math.inf) & (slope == 0), 0, x) * slope)
    return _record("maximum", x, slope) if slope == 0 else _record("where", x > 0, x, x * slope)


@_traced_once
def elu(x: _Operand, alpha: _Operand = 1.0) -> _Traced:
    return _record("where", x > 0, x, alpha * (exp(x) - 1.0))


@_traced_once
def sum(x: _Operand, axis: _Axes = None) -> _Traced:
    """The sum over some axes of the result, or all. It can only be returned."""
    return _reduce("sum", x, axis)


@_traced_once
def max(x: _Operand, axis: _Axes = None) -> _Traced:
    """The largest value over some axes of the result, or all. It can only be returned."""
    return _reduce("max", x, axis)


@_traced_once
def min(x: _Operand, axis: _Axes = None) -> _Traced:
    """The smallest value over some axes of the result, or all. It can only be returned."""
    return _reduce("min", x, axis)


@_traced_once
def logsumexp(x: _Operand, axis: _Axes = None) -> _Traced:
    """log(sum(exp(x))) over some axes of the result, or all, with no overflow. It can only be returned."""
    return _reduce("logsumexp", x, axis)


@_traced_once
def argmax(x: _Operand, axis: int) -> _Traced:
    """The index of the first NaN, or else of the first largest value, along axis -1 or -2."""
    return _reduce("argmax", x, _matrix_axis("argmax", axis))


@_traced_once
def argmin(x: _Operand, axis: int) -> _Traced:
    """The index of the first NaN, or else of the first smallest value, along axis -1 or -2."""
    return _reduce("argmin", x, _matrix_axis("argmin", axis))


@_traced_once
def topk(x: _Operand, k: int, *, largest: bool = True) -> tuple[_Traced, _Traced]:
    """The k best values of each row, in order, and their columns. NaN comes first, and ties go by column."""
    k = _integer(k, "the k of ops.topk")
    if not 1 <= k <= _MAX_K:
        raise ValueError(f"the k of ops.topk must be from 1 to {_MAX_K}, not {k}")
    values, columns = (_record(op, x, attribute=(k, bool(largest))) for op in ("topk", "topk_indices"))
    return _Reduced(values.tape, values.index), _Reduced(columns.tape, columns.index)


@_traced_once
def indices(x: _Operand) -> tuple[_Traced, _Traced]:
    """The row and the column of each element of `x`, as integers."""
    return _record("index", x, attribute=-2), _record("index", x, attribute=-1)


@_traced_once
def split(x: _Operand, *, interleaved: bool = False) -> tuple[_Traced, _Traced]:
    """The two halves of the last axis, or its even and odd columns."""
    first, second = (_record("split", x, attribute=(half, bool(interleaved))) for half in (0, 1))
    return first, second


@_traced_once
def join(x: _Operand, y: _Operand, *, interleaved: bool = False) -> _Traced:
    """The inverse of `split`."""
    return _record("join", x, y, attribute=bool(interleaved))


def _integer(number: int, name: str) -> int:
    try:
        return _operator.index(number)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(number).__name__}") from None


def _matrix_axis(op: str, axis: int) -> int:
    if _integer(axis, f"the axis of ops.{op}") not in (-1, -2):
        raise ValueError(f"the axis of ops.{op} must be -1 or -2, not {axis}")
    return axis


def _reduce(op: str, x: _Operand, axis: _Axes) -> _Traced:
    try:
        axes = axis if isinstance(axis, _Sequence) else [axis]
        attribute = None if axis is None else tuple(map(_operator.index, axes))  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"the axis of ops.{op} must be None, an integer or a tuple of them") from None
    value = _record(op, x, attribute=attribute)
    return _Reduced(value.tape, value.index)
