"""Quantised weights with each combination of terms that a format has, made from random numbers."""

import ml_dtypes
import numpy as np
from conformance.backends import NUMPY

import anygemm
from anygemm._api.dispatch import describe
from anygemm._api.epilogue import trace_of
from anygemm._api.pack import pack_quantised
from anygemm._api.request import USUAL, operands_of, translate
from anygemm._core.blocks import E2M1
from anygemm._core.problem import CPU
from anygemm._quantised.layout import encoding_of
from anygemm._quantised.tensors import on_host
from anygemm._quantised.weights import Weights

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16

# For each kind: bits, the size of a block, a constant zero, and the types of its planes.
KINDS = {
    "symmetric": (4, 32, 8.0, {"scales": "f2"}),
    "zeros": (4, 128, 0.0, {"scales": BF16, "zeros": "u1"}),
    "minimums": (8, 32, 0.0, {"scales": "f4", "minimums": "f2"}),
    "int4": (4, 128, 0.0, {"scales": BF16, "minimums": BF16}),
    "signed zeros": (4, 256, 0.0, {"scales": "f2", "zeros": "i1"}),
    "int8": (8, 128, 128.0, {"scales": "f4"}),
    "super": (4, 32, 0.0, {"scales": "u1", "minimums": "u1", "super_scales": "f2", "super_minimums": "f2"}),
    "signed super": (8, 16, 32.0, {"scales": "i1", "super_scales": "f2"}),
    "table": (4, 16, 0.0, {"scales": E4M3, "row_scales": "f4"}),
    "e2m1": (4, 32, 0.0, {"scales": BF16}),
    "float8": (8, 128, 0.0, {"scales": "f4"}),
    "ordered": (4, 64, 0.0, {"scales": "f2", "zeros": "u1"}),
    "odd blocks": (4, 7, 0.0, {"scales": "f4", "zeros": "f4"}),
    "small blocks": (4, 16, 4.0, {"scales": "i1", "row_scales": "f4"}),
    "by row": (4, 10**6, 8.0, {"scales": "f2"}),
}


def weights_of(kind, k, n, experts=()):
    """K is rounded up where the kind has super-blocks."""
    bits, block_size, zero, planes = KINDS[kind]
    generator, k = np.random.default_rng([k, n]), k + -k % 256 * ("super" in kind)
    codes = generator.integers(0, 1 << bits, (*experts, n, k), np.uint8)
    codes = generator.normal(0, 30, codes.shape).astype(E4M3) if kind == "float8" else codes
    weights = Weights(kind, codes, bits, block_size, None, zero)
    for name, dtype in planes.items():
        shape = (*experts, n, -(-k // weights.span(name)))
        is_whole = np.dtype(dtype).kind in "iu"
        numbers = (
            generator.integers(-8, 8, shape) + 8 * (dtype == "u1")
            if is_whole
            else generator.normal(size=shape) / 16
        )
        weights = weights._replace(**{name: numbers.astype(dtype)})
    if kind == "table":
        weights = weights._replace(table=generator.normal(0, 4, 16).astype(np.float32))
    if kind == "e2m1":
        weights = weights._replace(table=np.array(E2M1, np.float32))
    if kind == "ordered":
        order = generator.permuted(np.broadcast_to(np.arange(k, dtype=np.int32), (*experts, k)), axis=-1)
        weights = weights._replace(permutation=order)
    return weights


def quantised(backend, kind, k, n, experts=()):
    """The packed matrix on the backend's device, and its values in float64."""
    weights = weights_of(kind, k, n, experts)
    place = on_host(backend.array(np.ones(1), "float32"), "a")[1]
    return pack_quantised(weights, place), weights.values().mT.astype(np.float64)


def problem_of(kind, m, n, k, dtype="float32", experts=(), device=CPU, epilogue=None, **options):
    """Its weights are arranged for the device, and its arrays are aligned as a GPU's are."""
    a, b = NUMPY.array(np.zeros((m, k)), dtype), quantised(NUMPY, kind, k, n, experts)[0]
    b._encoding = encoding_of(weights_of(kind, k, n, experts), device)
    operands = operands_of(a, b, offsets=np.zeros(experts, np.int32) if experts else None)
    request = describe(
        operands, None, USUAL._replace(is_grouped=bool(experts), epilogue=trace_of(epilogue, 0), **options)
    )
    aligned = {name: layout._replace(alignment=16) for name, layout in request.operands.items()}
    return translate(request._replace(operands=aligned, result_alignment=16)).problem._replace(device=device)


def draw(backend, dtype, *shape):
    """An array, and its values in float64."""
    array = backend.array(np.random.default_rng(shape).normal(size=shape), dtype)
    return array, backend.to_numpy(array).astype(np.float64)


def error_bound(a, b, dtype):
    """Of `a @ b`, where each weight and the result may be rounded to `dtype`, and the sums are float32."""
    eps = float(ml_dtypes.finfo(BF16 if dtype == "bfloat16" else dtype).eps)
    return (eps + 16 * 2.0**-23) * (abs(a) @ abs(b)) + 1e-6


def assert_within(found, expected, bound):
    assert found.shape == expected.shape
    assert (abs(found.astype(np.float64) - expected) <= bound).all()


def check(backend, kind, m, n, k, dtype="float32", **choice):
    """Returns the plan."""
    b, values = quantised(backend, kind, k, n)
    a, known = draw(backend, dtype, m, len(values))
    plan = anygemm.plan(a, b, **choice)
    for _ in range(2):
        found = backend.to_numpy(plan(a, b))
        assert found.dtype.name == dtype
        assert_within(found, known @ values, error_bound(known, values, dtype))
    return plan
