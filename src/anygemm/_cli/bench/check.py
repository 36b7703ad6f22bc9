"""Compares results, element by element, with a float64 product made on the same device."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..._core import dtypes
from ..case import Case
from ..fusions import FUSIONS
from ..operands import Operands

# A peer may round between its steps, so it need only show that it computes the same function.
PEER_RELATIVE_ERROR = 0.02
FLOAT8_RELATIVE_ERROR = 0.03  # more, where it may round `a` to float8


class Verdict(NamedTuple):
    fault: str | None  # what is out of bounds, if anything
    relative_error: float  # in norm, of the worst output


class Reference:
    def __init__(self, case: Case, operands: Operands) -> None:
        a, b, *extras = map(widest, operands)
        exact, magnitude = _exact_product(a, b[0] if case.groups else b)
        if case.groups:
            ends = [int(end) for end in extras.pop().tolist()]
            for begin, end, matrix in zip([0, *ends], ends, b, strict=False):
                exact[begin:end], magnitude[begin:end] = _exact_product(a[begin:end], matrix)
        exact = _as_summed(exact, _accumulator(case))
        self._outputs = FUSIONS[case.fusion].exact(exact, magnitude * sum_error(case), *extras)
        if case.vectors:
            kept = tuple(0 if name in case.vectors else slice(None) for name in "ab")
            self._outputs = [(exact[(*kept, ...)], bound[(*kept, ...)]) for exact, bound in self._outputs]
        self._activated = case.fusion not in ("none", "bias", "scaled")

    def judge(self, results: Any) -> Verdict:
        faults, errors = [], []
        results = results if isinstance(results, tuple) else (results,)
        for result, (exact, bound) in zip(results, self._outputs, strict=True):
            if tuple(result.shape) != tuple(exact.shape):
                return Verdict(f"the shape is {tuple(result.shape)}, not {tuple(exact.shape)}", math.inf)
            dtype = dtypes.parse(result.dtype, "the result")
            rounding = max(dtype.eps, 8 * dtypes.FLOAT32.eps * self._activated)
            underflow = 2.0**-24 if dtype is dtypes.FLOAT16 else 0.0
            bound = bound + rounding * abs(exact).clip(min=float(self._activated)) + underflow
            difference = abs(widest(result, on_host=isinstance(exact, np.ndarray)) - exact)
            wrong = int((~(difference <= bound)).sum())  # written so that NaN is wrong
            if wrong:
                faults.append(f"{wrong} of {math.prod(exact.shape)} elements are out of bounds")
            error = math.sqrt(float(_squares(difference).sum()) / (float(_squares(exact).sum()) or 1.0))
            errors.append(math.inf if math.isnan(error) else error)
        return Verdict("; ".join(faults) or None, max(errors))


def _exact_product(a: Any, b: Any) -> tuple[Any, Any]:
    # By Cauchy-Schwarz, these norms bound the sum of the terms' magnitudes.
    return a @ b, (_squares(a).sum(-1) ** 0.5)[..., :, None] * (_squares(b).sum(-2) ** 0.5)[..., None, :]


def _squares(array: Any) -> Any:
    return (array * array.conj()).real


def _accumulator(case: Case) -> dtypes.DType:
    dtype = dtypes.BY_NAME[case.dtype]
    return dtypes.product_typing(dtype, dtype).accumulator


def _as_summed(exact: Any, accumulator: dtypes.DType) -> Any:
    """Sums of truth values are logical, and those of integers wrap."""
    if accumulator is dtypes.BOOL:
        return exact.clip(max=1)
    if accumulator.kind != "int" or accumulator.size == 8:  # the operands are too small to wrap 64 bits
        return exact
    span = 1 << 8 * accumulator.size
    lowest = -span // 2 if accumulator.signed else 0
    return (exact - lowest) % span + lowest


def sum_error(case: Case) -> float:
    """The error allowed in a sum, as a share of its terms' magnitudes."""
    # On random data errors grow as the root of K. The classical bound, K itself, would hide faults.
    share = (2 * math.sqrt(case.k) + 2) * _accumulator(case).eps
    if case.precision == "tf32" or dtypes.BY_NAME[case.dtype] in dtypes.FLOAT8_MAX:
        share += 2.0**-9 / min(math.sqrt(case.k), 8)
    if case.precision == "int8":  # a term is off by at most a 254th of the largest near it
        share += 2.0**-4 / math.sqrt(case.k)
    if case.precision == "fp8":  # or by a 16th of itself
        share += 2.0**-2 / math.sqrt(case.k)
    if case.format:  # a weight may be decoded in a's type
        share += dtypes.BY_NAME[case.dtype].eps / min(math.sqrt(case.k), 8)
    return share


def widest(array: Any, on_host: bool = False) -> Any:
    """Converts to float64 or complex128."""
    if isinstance(array, np.ndarray | np.generic):
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
    wide = array.cdouble() if array.is_complex() else array.double()
    return wide.numpy() if on_host else wide
