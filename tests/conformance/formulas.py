"""The contract as direct NumPy formulas. Nothing here comes from the library.

A float is carried in float64 with a bound on how far a conforming engine may be from it. An integer is
carried in the accumulator's type, exactly. An element is undecided where engines may rightly differ without
bound: after an overflow, or a division by what may be zero.
"""

import math
import operator
from dataclasses import dataclass, replace
from functools import cached_property

import ml_dtypes
import numpy as np
from scipy.special import erf

from .scenario import kind_of, numpy_dtype

FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
BYTES = ("int8", "uint8")
HALVES = ("float16", "bfloat16")


def eps_of(name):
    return float(ml_dtypes.finfo(numpy_dtype(name)).eps) if kind_of(name) in ("float", "complex") else 0.0


def product_types(a, b):
    """The accumulator, the default result, and the type of a value that has met a float."""
    narrow, wide = sorted((a, b), key=lambda name: numpy_dtype(name).itemsize)
    if numpy_dtype(wide).itemsize == 1 and {a, b} != {"bool"}:
        return ("float32", None, "float32") if {a, b} & set(FLOAT8) else ("int32", "int32", "float32")
    if a == b or (kind_of(wide) in ("float", "complex") and numpy_dtype(narrow).itemsize == 1):
        result = wide
    elif {a, b} == set(HALVES):
        result = "float32"
    else:
        result = np.result_type(*("float16" if name in (*HALVES, *FLOAT8) else name for name in (a, b))).name
    accumulator = "float32" if result in HALVES else result
    if kind_of(result) in ("int", "bool"):
        return accumulator, result, "float32" if result == "bool" else "float64"
    return accumulator, result, accumulator


def _binary(name, reflected=False):
    def method(self, other):
        return getattr(self.ops, name)(*((other, self) if reflected else (self, other)))

    return method


@dataclass(eq=False)
class Value:
    ops: "Formulas"
    exact: np.ndarray
    error: np.ndarray | float = 0.0  # for a condition: whether it could go either way
    undecided: np.ndarray | bool = False
    reduced: bool = False
    is_index: bool = False

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __lt__, __gt__ = _binary("less"), _binary("less", True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", True)
    __eq__, __and__, __or__ = _binary("equal"), _binary("both"), _binary("either")

    def __ne__(self, other):
        return ~(self == other)

    def __neg__(self):
        return self.ops.negative(self)

    def __invert__(self):
        return Value(self.ops, ~self.exact, self.error, self.undecided)

    def __pow__(self, exponent):
        if exponent == 0:
            return self.ops.result(np.ones_like(self.exact), 0.0)
        if isinstance(exponent, int) and exponent > 0:
            return self if exponent == 1 else self * self ** (exponent - 1)
        return self.ops.monotonic(self, lambda x: x**exponent)

    @property
    def is_float(self):
        return self.exact.dtype.kind in "fc"

    @property
    def errors(self):
        return np.broadcast_to(self.error, self.exact.shape)

    @cached_property
    def unusable(self):
        """Undecided, or finite only because float64 has the range. A narrow store is not troubled by that."""
        if not self.is_float:
            return self.undecided
        return self.undecided | (abs(self.exact) + self.error > self.ops.largest) & np.isfinite(self.exact)

    @property
    def may_be_zero(self):
        return abs(self.exact) <= self.error

    def columns(self, part):
        undecided = np.broadcast_to(self.undecided, self.exact.shape)
        return Value(self.ops, self.exact[part], self.errors[part], undecided[part])


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _gated(x, gate):
    return np.where(gate == 0, 0.0, x * gate)  # the limit at minus infinity


_MONOTONIC = {
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "erf": erf,
    "sigmoid": _sigmoid,
}
_GATED = {
    "gelu": lambda x: _gated(x, 0.5 + 0.5 * erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: _gated(x, 0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: _gated(x, _sigmoid(x)),
}
_STEEPEST_GATED = 1.13


class Formulas:
    """Stands in for `anygemm.ops`. `output_eps` is that of the output whose bound is wanted.

    In a grouped product, `live_rows` is a column that is false past the last end.
    """

    def __init__(self, accumulator, floating, output_eps, live_rows=None):
        self.integer = {"int": accumulator, "bool": "int32"}.get(kind_of(accumulator), "int64")
        self.eps = eps_of(floating) * (2 if kind_of(floating) == "complex" else 1)
        self.largest, self.smallest = float(np.finfo(floating).max), float(np.finfo(floating).tiny)
        self.activation_error = max(8 * eps_of(floating), output_eps / 2)
        self.live_rows = live_rows

    def __getattr__(self, name):
        if name in _MONOTONIC:
            return lambda x: self.monotonic(x, _MONOTONIC[name], has_pole=name == "rsqrt")
        if name in _GATED:
            return lambda x: self._gated(self._float(x), _GATED[name])
        raise AttributeError(name)

    def result(self, exact, error, operands=(), undecided=False):
        """The error of a NaN or an infinity is 0: it is either that, or undecided."""
        exact = np.asarray(exact)
        for operand in operands:
            undecided = undecided | operand.unusable
        if exact.dtype.kind in "fc" and not np.isfinite(np.sum(exact) + np.sum(error)):
            error = np.where(np.isfinite(exact), error, 0)
            undecided = undecided | ~np.isfinite(error)
        return Value(self, exact, error, undecided if np.any(undecided) else False)

    def lift(self, operand):
        if isinstance(operand, Value):
            return operand
        array = np.asarray(operand)
        kind = kind_of(array.dtype.name)
        if kind in ("bool", "int"):
            return Value(self, array, False if kind == "bool" else 0.0)
        return self._converted(array)

    def _converted(self, array, undecided=False):
        wide = array.astype(complex if array.dtype.kind == "c" else float)
        fits = array.dtype.kind in "fc" if self.eps < 1e-10 else wide.astype(np.complex64) == wide
        fits |= (abs(wide) < 2**24) & (array.dtype.kind in "biu")
        return self.result(wide, np.where(fits, 0.0, self.eps * abs(wide) + self.smallest), (), undecided)

    def _float(self, operand):
        x = self.lift(operand)
        return x if x.is_float else self._converted(x.exact, x.undecided | np.asarray(x.error, bool))

    def _meet(self, *operands):
        values = [self.lift(operand) for operand in operands]
        if any(x.is_float for x in values):
            return list(map(self._float, values))
        dtype = bool if all(x.exact.dtype == bool for x in values) else self.integer
        return [
            Value(self, x.exact.astype(dtype), 0.0, x.undecided | np.asarray(x.error, bool)) for x in values
        ]

    def _rounded(self, exact, error, x, y, undecided=False):
        if not x.is_float:
            return self.result(exact, 0.0, (x, y))
        if not np.isfinite(exact).all():
            undecided = undecided | ~np.isfinite(exact) & np.isfinite(x.exact) & np.isfinite(y.exact)
        error = error + self.eps * (abs(exact) + error) + self.smallest * (exact != 0)
        return self.result(exact, error, (x, y), undecided)

    def _activation(self, exact, error, x, undecided=False):
        error = error + self.activation_error * np.maximum(1, abs(exact) + error)
        return self.result(exact, error, (x,), undecided)

    def _gated(self, x, function):
        return self._activation(function(x.exact), _STEEPEST_GATED * x.error, x)

    def monotonic(self, x, function, has_pole=False):
        x = self._float(x)
        exact = function(x.exact)
        low, high = (function(x.exact + sign * x.error) for sign in (-1, 1))
        changes_class = (np.isnan(low) != np.isnan(high)) | (np.isinf(low) != np.isinf(high))
        moved = np.maximum(abs(low - exact), abs(high - exact))
        return self._activation(exact, moved, x, changes_class | (has_pole and x.may_be_zero))

    def sin(self, x, function=np.sin):
        x = self._float(x)
        return self._activation(function(x.exact), x.error, x)

    def cos(self, x):
        return self.sin(x, np.cos)

    def indices(self, x):
        positions = np.indices((1, 1, *x.exact.shape))[-2:]
        return tuple(Value(self, each.reshape(x.exact.shape).astype(self.integer)) for each in positions)

    def add(self, x, y):
        x, y = self._meet(x, y)
        # A fused multiply-add rounds less often than this allows, never more.
        return self._rounded(x.exact + y.exact, x.error + y.error, x, y)

    def subtract(self, x, y):
        x, y = self._meet(x, y)
        return self._rounded(x.exact - y.exact, x.error + y.error, x, y)

    def multiply(self, x, y):
        x, y = self._meet(x, y)
        exact, error = x.exact * y.exact, abs(x.exact) * y.error + (abs(y.exact) + y.error) * x.error
        undecided = False
        for factor, other in ((x, y), (y, x)):
            if (infinite := np.isinf(factor.exact)).any():
                undecided = undecided | infinite & other.may_be_zero & (other.errors > 0)
        return self._rounded(exact, error, x, y, undecided)

    def divide(self, x, y):
        x, y = self._float(x), self._float(y)
        exact = x.exact / y.exact
        error = (x.error + abs(exact) * y.error) / (abs(y.exact) - y.error)
        # The sign of a zero is not followed.
        return self._rounded(exact, abs(error) + 2 * self.eps * abs(exact), x, y, y.may_be_zero)

    def negative(self, x):
        (x,) = self._meet(x)
        return self.result(-x.exact, x.error, (x,))

    def _compare(self, x, y, comparison):
        x, y = self._meet(x, y)
        margin = x.error + y.error
        either_way = (margin > 0) & (abs(x.exact - y.exact) <= margin) if x.is_float else False
        return self.result(comparison(x.exact, y.exact), either_way, (x, y))

    def less(self, x, y):
        return self._compare(x, y, operator.lt)

    def less_equal(self, x, y):
        return self._compare(x, y, operator.le)

    def equal(self, x, y):
        return self._compare(x, y, operator.eq)

    def both(self, x, y):
        return self.result(x.exact & y.exact, np.logical_or(x.error, y.error), (x, y))

    def either(self, x, y):
        return self.result(x.exact | y.exact, np.logical_or(x.error, y.error), (x, y))

    def where(self, condition, x, y):
        x, y = self._meet(x, y)
        exact, error = (
            np.where(condition.exact, x.exact, y.exact),
            np.where(condition.exact, x.error, y.error),
        )
        undecided = np.where(condition.exact, x.unusable, y.unusable) | condition.undecided
        either_way = np.asarray(condition.error, bool)
        if not x.is_float:
            return self.result(exact, 0.0, (), undecided | either_way)
        gap = abs(x.exact - y.exact) + np.maximum(x.error, y.error)
        undecided = undecided | either_way & (x.unusable | y.unusable | ~np.isfinite(gap))
        return self.result(exact, np.where(either_way, gap, error), (), undecided)

    def maximum(self, x, y):
        x, y = self._meet(x, y)
        return self.result(np.maximum(x.exact, y.exact), np.maximum(x.error, y.error), (x, y))

    def minimum(self, x, y):
        x, y = self._meet(x, y)
        return self.result(np.minimum(x.exact, y.exact), np.maximum(x.error, y.error), (x, y))

    def abs(self, x):
        (x,) = self._meet(x)
        exact = abs(x.exact)
        return self.result(
            exact, x.error + 2 * self.eps * exact if x.exact.dtype.kind == "c" else x.error, (x,)
        )

    def relu(self, x):
        return self.maximum(x, 0)

    def clip(self, x, low, high):
        return self.minimum(self.maximum(x, low), high)

    def leaky_relu(self, x, slope=0.01):
        x = self._float(x)
        return self._activation(np.where(x.exact < 0, _gated(x.exact, slope), x.exact), x.error, x)

    def elu(self, x, alpha=1.0):
        return self.monotonic(x, lambda x: np.where(x > 0, x, alpha * np.expm1(x)))

    def sum(self, x, axis=None):
        x = self.in_groups(x if x.exact.dtype != bool else self._meet(x, 0)[0], 0)
        exact, error = np.asarray(x.exact.sum(axis, dtype=x.exact.dtype)), 0.0
        undecided = np.broadcast_to(x.unusable, x.exact.shape).any(axis)
        if x.is_float:
            magnitude = np.where(np.isfinite(x.exact), abs(x.exact), 0).sum(axis)
            error = x.errors.sum(axis) + x.exact.size // max(exact.size, 1) * self.eps * magnitude
            undecided = undecided | (magnitude + error > self.largest)
        return replace(self.result(exact, error, (), undecided), reduced=True)

    def _candidates(self, x, axis, largest):
        """Along a row, one that is past the last end holds zeros. Down the columns it never wins."""
        x = x if x.exact.dtype != bool else self._meet(x, 0)[0]
        limits = (
            (-np.inf, np.inf) if x.is_float else (np.iinfo(x.exact.dtype).min, np.iinfo(x.exact.dtype).max)
        )
        x = self.in_groups(x, 0 if axis == -1 else limits[not largest])
        return x, np.broadcast_to(x.unusable, x.exact.shape).any(axis)

    def max(self, x, axis=None, largest=True):
        x, undecided = self._candidates(x, axis, largest)
        exact = x.exact.max(axis) if largest else x.exact.min(axis)
        return replace(self.result(exact, x.errors.max(axis), (), undecided), reduced=True)

    def min(self, x, axis=None):
        return self.max(x, axis, largest=False)

    def logsumexp(self, x, axis=None):
        x, undecided = self._candidates(self._float(x), axis, True)
        exact = np.asarray(np.logaddexp.reduce(x.exact, axis, initial=-np.inf))
        terms = x.exact.size // max(exact.size, 1)
        error = (
            x.errors.max(axis, initial=0) + self.eps * (terms + 8 * abs(exact)) + 4 * self.activation_error
        )
        return replace(self.result(exact, error, (), undecided), reduced=True)

    def topk(self, x, k, *, largest=True, axis=-1):
        """An index is undecided where its value could change places with a neighbour in the order."""
        x, undecided = self._candidates(x, axis, largest)
        exact, error = np.moveaxis(x.exact, axis, -1), np.asarray(x.errors.max(axis))[..., None]
        turned = -exact if x.is_float else ~exact
        order = np.lexsort((turned if largest else exact, exact == exact))[..., : k + 1]
        best, undecided = np.take_along_axis(exact, order, -1), np.asarray(undecided)[..., None]
        is_close = (abs(np.diff(best.astype(float))) <= 2 * error) & (error > 0)
        is_close = np.pad(is_close, [(0, 0)] * (best.ndim - 1) + [(1, 1)])
        may_swap = (is_close[..., :-1] | is_close[..., 1:])[..., :k]
        values = self.result(best[..., :k], np.broadcast_to(error, may_swap.shape), (), undecided)
        return replace(values, reduced=True), Value(
            self, order[..., :k], 0.0, undecided | may_swap, True, True
        )

    def argmax(self, x, axis, largest=True):
        _, best = self.topk(x, 1, largest=largest, axis=axis)
        return replace(best, exact=best.exact[..., 0], undecided=best.undecided[..., 0])

    def argmin(self, x, axis):
        return self.argmax(x, axis, largest=False)

    def in_groups(self, x, filler):
        """`x`, with `filler` in the rows past the last end."""
        if self.live_rows is None:
            return x
        exact = np.where(self.live_rows, x.exact, np.asarray(filler, x.exact.dtype))
        return Value(self, exact, np.where(self.live_rows, x.error, False), self.live_rows & x.undecided)

    def split(self, x, *, interleaved=False):
        half = x.exact.shape[-1] // 2
        parts = (np.s_[..., ::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., :half], np.s_[..., half:])
        return tuple(map(x.columns, parts))

    def join(self, x, y, *, interleaved=False):
        x, y = self._meet(x, y)
        shape = np.broadcast_shapes(x.exact.shape, y.exact.shape)

        def joined(*pair):
            stacked = np.stack([np.broadcast_to(side, shape) for side in pair], -1 if interleaved else -2)
            return stacked.reshape(*shape[:-1], 2 * shape[-1])

        return Value(
            self, joined(x.exact, y.exact), joined(x.error, y.error), joined(x.undecided, y.undecided)
        )
