"""The interval in which each element of a scenario's results must lie."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from .epilogues import epilogue_of
from .formulas import FLOAT8, Formulas, eps_of, product_types
from .scenario import kind_of, numpy_dtype
from .weights import ROUNDINGS, rounding_errors, weight_errors


@dataclass
class Expected:
    dtype: np.dtype
    shape: tuple
    low: np.ndarray  # a complex number's parts lie along a last axis
    high: np.ndarray
    undecided: np.ndarray  # where any value will do

    def fault(self, result):
        """What is wrong with `result`, or None."""
        if (result.shape, result.dtype) != (self.shape, self.dtype):
            return f"the result is {result.dtype}{result.shape}, not {self.dtype}{self.shape}"
        values = _comparable(result)
        right = (self.low <= values) & (values <= self.high) | (self.low != self.low) & (values != values)
        right |= self.undecided[..., None] if self.dtype.kind == "c" else self.undecided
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

    live_rows = None
    if scenario.offsets and scenario.b.shape[2:]:
        values, live_rows = _by_rows(scenario, values)

    def evaluate(output_eps):
        ops = Formulas(accumulator, floating, output_eps, live_rows)
        z = _affine(ops.result(*product), values)
        if scenario.epilogue:
            z = epilogue_of(scenario.epilogue).function(ops, z, *map(ops.lift, values["args"]))
        return [x if x.reduced else ops.in_groups(x, 0) for x in (z if isinstance(z, tuple) else (z,))]

    def default_dtype(value):
        if value.is_index:
            return "int64"
        if value.exact.dtype == bool:
            return "bool"
        if kind_of(accumulator) in ("int", "bool"):
            return floating if value.is_float else value.exact.dtype.name
        name = accumulator if value.reduced else default
        return (
            np.finfo(name).dtype.name
            if kind_of(name) == "complex" and not np.iscomplexobj(value.exact)
            else name
        )

    with np.errstate(all="ignore"):
        product = _product(scenario, values, accumulator, on_gpu)
        outputs = evaluate(0.0)
        named = scenario.c.dtype if scenario.out == "c" else scenario.out_dtype
        names = named if isinstance(named, tuple) else (named,) * len(outputs)
        names = [name or default_dtype(value) for name, value in zip(names, outputs, strict=True)]
        coarser = {
            eps: evaluate(eps)
            for eps in set(map(eps_of, names))
            if eps > eps_of(floating) and scenario.epilogue
        }
        return [
            _interval(coarser.get(eps_of(name), outputs)[index], name) for index, name in enumerate(names)
        ]


def group_spans(ends, length):
    """A slice for each group, with its end clamped."""
    spans, begin = [], 0
    for end in ends:
        spans.append(slice(begin, begin := min(max(int(end), begin), length)))
    return spans


def _by_rows(scenario, values):
    """The operands with each group's bias repeated for its rows, and which rows lie in a group."""
    rows, bias = scenario.a.shape[0], values.get("bias")
    spans = group_spans(scenario.offsets.fill, rows)
    if np.ndim(bias) == 2:
        repeated = np.zeros((rows, bias.shape[1]), bias.dtype)
        for group, span in enumerate(spans):
            repeated[span] = bias[group % len(bias)]
        values = values | {"bias": repeated}
    return values, np.arange(rows)[:, None] < (spans[-1].stop if spans else 0)


def _grouped(a, b, ends):
    if b.ndim == 3:
        product = np.zeros((len(a), b.shape[-1]), a.dtype)
        for span, matrix in zip(group_spans(ends, len(a)), b, strict=True):
            product[span] = a[span] @ matrix
    else:
        product = np.zeros((len(ends), len(a), b.shape[-1]), a.dtype)
        for group, span in enumerate(group_spans(ends, len(b))):
            product[group] = a[:, span] @ b[span]
    return product


def _product(scenario, values, accumulator, on_gpu):
    a, b, is_rounded = values["a"], values["b"], scenario.precision in ROUNDINGS
    batch_rank = max(a.ndim, b.ndim, 2) - 2
    summed = tuple(axis % batch_rank for axis in scenario.sum_batch)

    def multiply(x, y):
        product = _grouped(x, y, scenario.offsets.fill) if scenario.offsets else np.asarray(x @ y)
        return np.asarray(product.sum(summed, dtype=product.dtype))

    if kind_of(accumulator) in ("int", "bool"):
        # Products of 16 bits or fewer are exact in float64, where NumPy is far faster.
        carrier = float if max(a.itemsize, b.itemsize) <= 2 else accumulator
        b = b.mT.astype(carrier, order="C").mT if b.ndim > 1 else b.astype(carrier)  # its loop runs along K
        exact = multiply(a.astype(carrier, order="C"), b)
        return (exact.astype(np.int64) if carrier is float else exact).astype(accumulator), 0.0
    a, b = (operand.astype(complex if kind_of(accumulator) == "complex" else float) for operand in (a, b))
    exact = multiply(a, b)
    if scenario.whole and not is_rounded:
        return exact, 0.0
    terms = a.shape[-1] * np.prod([np.broadcast_shapes(a.shape[:-2], b.shape[:-2])[axis] for axis in summed])
    share = (terms + 2) * eps_of(accumulator) * (2 if kind_of(accumulator) == "complex" else 1)
    if on_gpu and (scenario.precision == "fp8" or {scenario.a.dtype, scenario.b.dtype} <= set(FLOAT8)):
        share += min(terms, 128) * 2.0**-13
    if on_gpu and accumulator in ("float32", "complex64"):
        share += {"split": 2.0**-20, "tf32": 2.0**-9}.get(scenario.precision, 0)
    if not scenario.quantised:
        return exact, share * multiply(abs(a), abs(b))
    # Whole weights are exact in any type, so only the float32 arithmetic of a's scales is left.
    of_b = weight_errors(values["weights"], "float32" if scenario.whole else scenario.a.dtype)
    of_a = rounding_errors(a, scenario.precision) if is_rounded and not scenario.whole else np.zeros_like(a)
    largest_a, largest_b = abs(a) + of_a, abs(b) + of_b
    return exact, multiply(share * largest_a + of_a, largest_b) + multiply(abs(a), of_b)


def _affine(z, values):
    alpha, beta, c, bias = (values.get(name) for name in ("alpha", "beta", "c", "bias"))
    if alpha is not None:
        z = z * alpha
    if c is not None:
        unread = isinstance(beta, int | float) and beta == 0
        c = z.ops.lift(np.zeros_like(c) if unread else c)
        z = z + (c if beta is None else c * beta)
    if bias is None:
        return z
    z = z + bias
    if c is None or not z.is_float:
        return z
    # The three terms may be added in either order.
    c, beta, bias = (abs(z.ops.lift(x).exact * 1.0) for x in (c, 1 if beta is None else beta, bias))
    return z.ops.result(z.exact, z.error + 2 * z.ops.eps * (c * beta + bias), (), z.undecided)


def _interval(value, name):
    """Storing keeps order, so a result rounded once lies between the stored ends of its bound."""
    dtype, exact = numpy_dtype(name), value.exact
    if exact.dtype == bool:
        ends = exact & ~np.asarray(value.error, bool), exact | np.asarray(value.error, bool)
    elif value.is_float:
        error = value.error * (1 + 1j) if exact.dtype.kind == "c" else value.error
        ends = exact - error, exact + error
    else:
        ends = exact, exact
    low, high = (_comparable(_stored(np.asarray(end), dtype)) for end in ends)
    undecided = value.unusable if name in ("float64", "complex64", "complex128") else value.undecided
    return Expected(dtype, exact.shape, low, high, np.broadcast_to(undecided, exact.shape))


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
    if kind_of(dtype.name) == "float" and dtype.itemsize < 4:
        values = _to_odd_float32(values)
    return np.asarray(values).astype(dtype)


def _to_odd_float32(values):
    """ml_dtypes goes through float32. Marking there what is inexact makes the two roundings one."""
    values = np.asarray(values, np.longdouble if values.dtype.name in ("int64", "uint64") else float)
    nearest = values.astype(np.float32)
    bits = nearest.view(np.uint32) - (abs(nearest) > abs(values))
    return np.asarray(bits | (nearest != values)).view(np.float32)
