"""The float32 primitives meet the contract's bound, at each accuracy, over the whole range."""

import math
import re

import numpy as np
import pytest
from conformance.backends import CUDA

from anygemm._core import dtypes
from anygemm._core.graph import GraphBuilder, Node
from anygemm._runtime.cuda import nvrtc, render

from .support import run_map

erfc = np.vectorize(math.erfc)
EXACT = {
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "erf": lambda x: 1 - erfc(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "gelu": lambda x: np.maximum(x, -100) * erfc(-x / math.sqrt(2)) / 2,
}


def polynomials(function):
    text = nvrtc.CudaSource("").headers()["activations.cuh"]
    body = re.search(rf"DEVICE float {function}\(.*?\n}}", text, re.DOTALL)[0]
    lists = re.findall(r"polynomial\(\w+, (.*?)\);", body, re.DOTALL)
    return [[float(text.strip().removesuffix("f")) for text in found.split(",")] for found in lists]


def test_fitted_polynomials():
    x = np.linspace(0, 40, 8001)
    for coefficients, clamp, bound in zip(
        polynomials("gelu"), (16, 12, 16), (1.1e-4, 1.1e-5, 1.4e-7), strict=True
    ):
        size = np.minimum(x, clamp)
        assert np.abs(size * 2 ** np.polyval(coefficients, size) + EXACT["gelu"](-x)).max() < bound
    (fine_erf, erf), (tanh,) = polynomials("erf"), polynomials("tanh")
    assert np.abs(2 ** (x * np.polyval(fine_erf, x)) - erfc(x)).max() < 5e-8
    assert np.abs(2 ** (x * np.polyval(erf, x)) - erfc(x)).max() < 7e-7
    x = np.linspace(1e-3, 0.55, 999)
    assert np.abs((x + x**3 * np.polyval(tanh, x * x)) / np.tanh(x) - 1).max() < 5e-8


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16], ids=str)
def test_whole_range(dtype, monkeypatch):
    # The approximations for a narrow output, stored as float32 so that rounding hides nothing.
    monkeypatch.setattr(render, "node_eps", lambda problem: [dtype.eps] * len(problem.graph.nodes))
    sizes = np.concatenate([np.linspace(0, 20, 20001), np.geomspace(1e-44, 3e38, 4000), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    builder = GraphBuilder()
    operand = builder.add(Node("operand", dtypes.FLOAT32))
    outs = [CUDA.array(x) for _ in EXACT]
    run_map(builder.finish([builder.apply(op, operand) for op in EXACT]), [CUDA.array(x)], outs)
    tolerance = max(8 * dtypes.FLOAT32.eps, dtype.eps / 4)
    for (name, function), out in zip(EXACT.items(), outs, strict=True):
        with np.errstate(all="ignore"):
            exact, actual = function(x.astype(np.float64)), CUDA.to_numpy(out)
            is_near = np.abs(actual - exact) <= tolerance * np.maximum(np.abs(exact), 1)
            is_near &= np.isfinite(exact)
            is_right = is_near | (actual == exact.astype(np.float32)) | (np.isnan(actual) & np.isnan(exact))
        assert is_right.all(), (name, x[~is_right][:5], actual[~is_right][:5])


@pytest.mark.gpu
def test_exact_quotients_and_roots_are_exact():
    whole = np.arange(1.0, 4096)
    x = np.concatenate([whole**2, [0, 1, np.inf, 1, 2.0**-140, 2.0**126]])
    y = np.concatenate([whole, [5, 0, 2, np.inf, 2.0**-142, 2.0**127]])
    builder = GraphBuilder()
    first, second = (builder.add(Node("operand", dtypes.FLOAT32, value=index)) for index in range(2))
    graph = builder.finish([builder.apply("div", first, second), builder.apply("sqrt", first)])
    operands, outs = ([CUDA.array(values, "float32") for values in (x, y)] for _ in range(2))
    run_map(graph, operands, outs)
    with np.errstate(divide="ignore"):
        np.testing.assert_array_equal(CUDA.to_numpy(outs[0]), x / y)
    np.testing.assert_array_equal(CUDA.to_numpy(outs[1]), np.sqrt(x))
