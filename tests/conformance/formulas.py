"""The contract as direct NumPy formulas. Nothing here comes from the library.

A float is carried in float64 with a bound on how far a conforming engine may be from it. An integer is
carried in the accumulator's type, exactly.
"""

import math
import operator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from .scenario import kind_of, numpy_dtype

FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
BYTES = ("int8", "uint8")
HALVES = ("float16", "bfloat16")


def eps_of(name):
    return float(ml_dtypes.finfo(numpy_dtype(name)).eps) if kind_of(name) in ("float", "complex") else 0.0


def product_types(a, b):
    """The accumulator, the default result, and the type of a value that has met a float."""
    if a in FLOAT8 and b in FLOAT8:
        return "float32", None, "float32"
    if a in BYTES and b in BYTES:
        return "int32", "int32", "float32"
    if a == b or (kind_of(a) == "float" and b in (*BYTES, *FLOAT8)):
        result = a
    else:
        result = "float32" if {a, b} == set(HALVES) else np.result_type(a, b).name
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
    reduced: bool = False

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
        return Value(self.ops, -self.exact, self.error)

    def __invert__(self):
        return Value(self.ops, ~self.exact, self.error)

    def __pow__(self, exponent):
        if isinstance(exponent, int) and exponent > 0:
            return self if exponent == 1 else self * self ** (exponent - 1)
        return self.ops.monotonic(self, lambda x: x**exponent)

    @property
    def is_float(self):
        return self.exact.dtype.kind in "fc"

    @property
    def errors(self):
        return np.broadcast_to(self.error, self.exact.shape)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _gated(x, gate):
    return np.where(gate == 0, 0.0, x * gate)  # the limit at minus infinity


_erf = np.vectorize(math.erf, otypes=[float])
_MONOTONIC = {
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "erf": _erf,
    "sigmoid": _sigmoid,
}
_GATED = {
    "gelu": lambda x: _gated(x, 0.5 + 0.5 * _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: _gated(x, 0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: _gated(x, _sigmoid(x)),
}
_STEEPEST_GATED = 1.13


class Formulas:
    """Stands in for `anygemm.ops`. `output_eps` is that of the output whose bound is wanted."""

    def __init__(self, accumulator, floating, output_eps):
        self.integer = np.dtype(accumulator) if kind_of(accumulator) == "int" else None
        self.eps = eps_of(floating) * (2 if kind_of(floating) == "complex" else 1)
        self.activation_error = max(8 * eps_of(floating), output_eps / 2)

    def __getattr__(self, name):
        if name in _MONOTONIC:
            return lambda x: self.monotonic(x, _MONOTONIC[name])
        if name in _GATED:
            return lambda x: self._activation(
                _GATED[name](self._float(x).exact), _STEEPEST_GATED * self._float(x).error
            )
        raise AttributeError(name)

    def lift(self, operand):
        if isinstance(operand, Value):
            return operand
        array = np.asarray(operand)
        kind = kind_of(array.dtype.name)
        if kind == "bool":
            return Value(self, array, False)
        if kind == "int":
            return Value(self, array.astype(self.integer or np.int64))
        return self._converted(array)

    def _converted(self, array):
        wide = array.astype(complex if array.dtype.kind == "c" else float)
        fits = self.eps < 1e-10 or wide.astype(np.complex64) == wide
        return Value(self, wide, np.where(fits, 0.0, self.eps * abs(wide)))

    def _float(self, operand):
        value = self.lift(operand)
        return value if value.is_float else self._converted(value.exact)

    def _meet(self, *operands):
        values = [self.lift(operand) for operand in operands]
        return list(map(self._float, values)) if any(value.is_float for value in values) else values

    def _rounded(self, exact, error):
        exact = np.asarray(exact)
        return Value(
            self, exact, error + self.eps * (abs(exact) + error) if exact.dtype.kind in "fc" else 0.0
        )

    def _activation(self, exact, error):
        return Value(self, exact, error + self.activation_error * np.maximum(1, abs(exact) + error))

    def monotonic(self, x, function):
        x = self._float(x)
        exact = function(x.exact)
        moved = [abs(function(x.exact + sign * x.error) - exact) for sign in (-1, 1)]
        return self._activation(exact, np.nan_to_num(np.fmax(*moved), posinf=np.inf))

    def add(self, x, y):
        x, y = self._meet(x, y)
        # A fused multiply-add rounds less often than this allows, never more.
        return self._rounded(x.exact + y.exact, x.error + y.error)

    def subtract(self, x, y):
        x, y = self._meet(x, y)
        return self._rounded(x.exact - y.exact, x.error + y.error)

    def multiply(self, x, y):
        x, y = self._meet(x, y)
        return self._rounded(x.exact * y.exact, abs(x.exact) * y.error + (abs(y.exact) + y.error) * x.error)

    def divide(self, x, y):
        x, y = self._float(x), self._float(y)
        exact = x.exact / y.exact
        error = (x.error + abs(exact) * y.error) / np.maximum(abs(y.exact) - y.error, 0)
        return self._rounded(exact, error + 2 * self.eps * abs(exact))

    def _compare(self, x, y, comparison):
        x, y = self._meet(x, y)
        margin = x.error + y.error
        return Value(self, comparison(x.exact, y.exact), (margin > 0) & (abs(x.exact - y.exact) <= margin))

    def less(self, x, y):
        return self._compare(x, y, operator.lt)

    def less_equal(self, x, y):
        return self._compare(x, y, operator.le)

    def equal(self, x, y):
        return self._compare(x, y, operator.eq)

    def both(self, x, y):
        return Value(self, x.exact & y.exact, x.error | y.error)

    def either(self, x, y):
        return Value(self, x.exact | y.exact, x.error | y.error)

    def where(self, condition, x, y):
        x, y = self._meet(x, y)
        error = np.where(condition.exact, x.error, y.error)
        either_way = abs(x.exact - y.exact) + np.maximum(x.error, y.error)
        return Value(
            self, np.where(condition.exact, x.exact, y.exact), np.where(condition.error, either_way, error)
        )

    def maximum(self, x, y):
        x, y = self._meet(x, y)
        return Value(self, np.maximum(x.exact, y.exact), np.maximum(x.error, y.error))

    def minimum(self, x, y):
        x, y = self._meet(x, y)
        return Value(self, np.minimum(x.exact, y.exact), np.maximum(x.error, y.error))

    def abs(self, x):
        return Value(self, abs(x.exact), x.error)

    def relu(self, x):
        return self.maximum(x, 0)

    def clip(self, x, low, high):
        return self.minimum(self.maximum(x, low), high)

    def leaky_relu(self, x, slope=0.01):
        x = self._float(x)
        return self._activation(np.where(x.exact > 0, x.exact, slope * x.exact), x.error)

    def elu(self, x, alpha=1.0):
        return self.monotonic(x, lambda x: np.where(x > 0, x, alpha * np.expm1(x)))

    def sum(self, x, axis=None):
        exact = np.asarray(x.exact.sum(axis, dtype=x.exact.dtype))
        terms = x.exact.size // max(exact.size, 1)
        error = x.errors.sum(axis) + terms * self.eps * abs(x.exact).sum(axis) if x.is_float else 0.0
        return Value(self, exact, error, reduced=True)

    def max(self, x, axis=None):
        return Value(self, np.asarray(x.exact.max(axis)), x.errors.max(axis), reduced=True)

    def split(self, x, *, interleaved=False):
        half = x.exact.shape[-1] // 2
        parts = (np.s_[..., ::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., :half], np.s_[..., half:])
        return tuple(Value(self, x.exact[part], x.errors[part]) for part in parts)

    def join(self, x, y, *, interleaved=False):
        def joined(*pair):
            stacked = np.stack(np.broadcast_arrays(*pair), -1 if interleaved else -2)
            return stacked.reshape(*stacked.shape[:-2], -1)

        x, y = self._meet(x, y)
        return Value(self, joined(x.exact, y.exact), joined(x.errors, y.errors))
