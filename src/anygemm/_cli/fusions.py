"""The epilogues that the command line can name: as anygemm is told them, and as float64 formulas."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import epilogue, ops


class Extra(NamedTuple):
    """An operand besides `a` and `b`."""

    axes: str  # a letter for each: "m", "n" or "1"
    dtype: str | None = None  # None: that of `a`
    scale: float = 1.0


class Fusion(NamedTuple):
    extras: tuple[Extra, ...]
    keywords: Callable[..., dict[str, Any]]  # (*extras) -> matmul's keywords
    # (the exact product, a bound on its error, *extras) -> (value, bound on its error) for each output
    exact: Callable[..., list[tuple[Any, Any]]]


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[float])(x) if isinstance(x, np.ndarray) else x.erf()


def _tanh(x: Any) -> Any:
    return np.tanh(x) if isinstance(x, np.ndarray) else x.tanh()


@epilogue
def _gelu_gradient(z: Any, before: Any) -> Any:
    distribution = 0.5 + 0.5 * ops.erf(before * math.sqrt(0.5))
    density = ops.exp(-0.5 * before * before) * (1 / math.sqrt(2 * math.pi))
    gradient = z * (distribution + before * density)
    return gradient, ops.sum(gradient, axis=-2)


@epilogue
def _swiglu(z: Any) -> Any:
    gate, up = ops.split(z)
    return ops.silu(gate) * up


@epilogue
def _scaled(z: Any, row_scales: Any, column_scales: Any) -> Any:
    return z * row_scales * column_scales


_STEEPEST = 1.13  # no slope of GELU or SiLU is greater
_ACTIVATION_ERROR = 2.0**-8  # what the contract allows an activation that ends in a 16-bit output


def _exact_gelu(z: Any, error: Any, bias: Any) -> list[tuple[Any, Any]]:
    z = z + bias
    return [(0.5 * z * (1 + _erf(z * math.sqrt(0.5))), _STEEPEST * error)]


def _exact_gelu_gradient(z: Any, error: Any, before: Any) -> list[tuple[Any, Any]]:
    density = math.e ** (-0.5 * before * before) / math.sqrt(2 * math.pi)
    gradient = z * (0.5 + 0.5 * _erf(before * math.sqrt(0.5)) + before * density)
    error = _STEEPEST * error + _ACTIVATION_ERROR * abs(z)
    # The errors of a column are independent, so they add in quadrature.
    return [(gradient, error), (gradient.sum(-2), 4 * (error * error).sum(-2) ** 0.5)]


def _exact_swiglu(z: Any, error: Any) -> list[tuple[Any, Any]]:
    half = z.shape[-1] // 2
    gate, up = z[..., :half], z[..., half:]
    silu = 0.5 * gate * (1 + _tanh(0.5 * gate))
    silu_error = _STEEPEST * error[..., :half] + _ACTIVATION_ERROR * abs(silu).clip(min=1)
    return [(silu * up, silu_error * abs(up) + abs(silu) * error[..., half:])]


FUSIONS = {
    "none": Fusion((), lambda: {}, lambda z, error: [(z, error)]),
    "bias": Fusion((Extra("n"),), lambda bias: {"bias": bias}, lambda z, error, bias: [(z + bias, error)]),
    "bias+gelu": Fusion((Extra("n"),), lambda bias: {"bias": bias, "epilogue": ops.gelu}, _exact_gelu),
    "bias+c+tanh": Fusion(
        (Extra("n"), Extra("mn")),
        lambda bias, c: {"bias": bias, "c": c, "beta": 0.5, "epilogue": ops.tanh},
        lambda z, error, bias, c: [(_tanh(z + 0.5 * c + bias), error)],
    ),
    "gelu-gradient": Fusion(
        (Extra("mn"),), lambda before: {"epilogue": _gelu_gradient, "args": (before,)}, _exact_gelu_gradient
    ),
    "swiglu": Fusion((), lambda: {"epilogue": _swiglu}, _exact_swiglu),
    "scaled": Fusion(
        (Extra("m1", "float32", 0.1), Extra("1n", "float32", 0.1)),
        lambda *scales: {"epilogue": _scaled, "args": scales, "out_dtype": "bfloat16"},
        lambda z, error, rows, columns: [(z * rows * columns, error * abs(rows * columns))],
    ),
}
