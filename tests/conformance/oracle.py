"""The interval in which each element of a scenario's results must lie."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from .epilogues import EPILOGUES
from .formulas import FLOAT8, Formulas, Value, eps_of, product_types
from .scenario import kind_of, numpy_dtype


@dataclass
class Expected:
    dtype: np.dtype
    shape: tuple
    low: np.ndarray  # a complex number's parts lie along a last axis
    high: np.ndarray

    def fault(self, result):
        """What is wrong with `result`, or None."""
        if (result.shape, result.dtype) != (self.shape, self.dtype):
            return f"the result is {result.dtype}{result.shape}, not {self.dtype}{self.shape}"
        values = _comparable(result)
        right = (self.low <= values) & (values <= self.high) | (self.low != self.low) & (values != values)
        if right.all():
            return None
        wrong = np.argwhere(~right)
        first = tuple(wrong[0].tolist())
        return (
            f"{len(wrong)} of {right.size} wrong, within {wrong.min(0).tolist()}..{wrong.max(0).tolist()}; "
            f"{first} is {values[first]}, not in [{self.low[first]}, {self.high[first]}]"
        )


def _comparable(array):
    array = np.asarray(array)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1)
    return array.astype(np.float32) if kind_of(array.dtype.name) == "float" and array.itemsize < 4 else array


def expectations(scenario, values, on_gpu):
    """An `Expected` for each output. `values` holds the operands by keyword, as NumPy arrays and numbers."""
    accumulator, default, floating = product_types(scenario.a.dtype, scenario.b.dtype)

    def evaluate(output_eps):
        ops = Formulas(accumulator, floating, output_eps)
        z = _affine(Value(ops, *product), values)
        if scenario.epilogue:
            z = EPILOGUES[scenario.epilogue].function(ops, z, *map(ops.lift, values["args"]))
        return z if isinstance(z, tuple) else (z,)

    def default_dtype(value):
        if value.exact.dtype == bool:
            return "bool"
        if value.is_float and kind_of(accumulator) in ("int", "bool"):
            return floating
        return accumulator if value.reduced else default

    with np.errstate(all="ignore"):
        product = _product(scenario, values["a"], values["b"], accumulator, on_gpu)
        outputs = evaluate(0.0)
        named = scenario.c.dtype if scenario.out == "c" else scenario.out_dtype
        names = named if isinstance(named, tuple) else (named,) * len(outputs)
        names = [name or default_dtype(value) for name, value in zip(names, outputs, strict=True)]
        return [
            _interval(
                evaluate(eps_of(name))[index] if eps_of(name) > eps_of(floating) else outputs[index], name
            )
            for index, name in enumerate(names)
        ]


def _product(scenario, a, b, accumulator, on_gpu):
    batch_rank = max(a.ndim, b.ndim, 2) - 2
    summed = tuple(axis % batch_rank for axis in scenario.sum_batch)

    def multiply(x, y):
        product = np.asarray(x @ y)
        return np.asarray(product.sum(summed, dtype=product.dtype))

    if kind_of(accumulator) in ("int", "bool"):
        # Products of bytes are exact in float64, where NumPy is far faster.
        carrier = float if a.itemsize == b.itemsize == 1 else accumulator
        b = b.mT.astype(carrier, order="C").mT if b.ndim > 1 else b.astype(carrier)  # its loop runs along K
        exact = multiply(a.astype(carrier, order="C"), b)
        return (exact.astype(np.int64) if carrier is float else exact).astype(accumulator), 0.0
    a, b = (operand.astype(complex if kind_of(accumulator) == "complex" else float) for operand in (a, b))
    exact = multiply(a, b)
    if scenario.whole:
        return exact, 0.0
    terms = a.shape[-1] * np.prod([np.broadcast_shapes(a.shape[:-2], b.shape[:-2])[axis] for axis in summed])
    share = (terms + 2) * eps_of(accumulator) * (2 if kind_of(accumulator) == "complex" else 1)
    if on_gpu and scenario.a.dtype in FLOAT8:
        share += min(terms, 128) * 2.0**-13
    if on_gpu and accumulator in ("float32", "complex64"):
        share += {"ieee": 0, "split": 2.0**-20, "tf32": 2.0**-9}[scenario.precision]
    return exact, share * multiply(abs(a), abs(b))


def _affine(z, values):
    alpha, beta, c, bias = (values.get(name) for name in ("alpha", "beta", "c", "bias"))
    if alpha is not None:
        z = z * alpha
    if c is not None:
        unread = isinstance(beta, int | float) and beta == 0
        c = z.ops.lift(np.zeros_like(c) if unread else c)
        z = z + (c if beta is None else c * beta)
        if bias is not None and z.is_float:  # the three terms may be added in either order
            z.error = z.error + 2 * z.ops.eps * (
                abs(c.exact) * abs(z.ops.lift(1 if beta is None else beta).exact)
                + abs(z.ops.lift(bias).exact)
            )
    return z if bias is None else z + bias


def _interval(value, name):
    """Storing keeps order, so a result rounded once lies between the stored ends of its bound."""
    dtype, exact = numpy_dtype(name), value.exact
    if exact.dtype == bool:
        ends = exact & ~np.asarray(value.error, bool), exact | np.asarray(value.error, bool)
    elif value.is_float:
        error = np.where(np.isfinite(exact), np.nan_to_num(value.errors, nan=np.inf, posinf=np.inf), 0)
        if exact.dtype.kind == "c":
            error = error * (1 + 1j)
        ends = exact - error, exact + error
    else:
        ends = exact, exact
    return Expected(dtype, exact.shape, *(_comparable(_stored(np.asarray(end), dtype)) for end in ends))


def _stored(values, dtype):
    if dtype.name in FLOAT8:
        largest = float(ml_dtypes.finfo(dtype).max)
        values = np.clip(values, -largest, largest)
    elif dtype.kind in "iu" and values.dtype.kind != "b":
        limits = np.iinfo(dtype)
        if values.dtype.kind == "f":
            values = np.rint(np.nan_to_num(values))
        kept = np.where((values > limits.min) & (values < limits.max), values, 0).astype(dtype)
        ends = [dtype.type(limits.min), dtype.type(limits.max)]
        values = np.select([values <= limits.min, values >= limits.max], ends, kept)
    return np.asarray(values).astype(dtype)
