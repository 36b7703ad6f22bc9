"""A scenario's quantised weights, and how far Numerics lets a product stray from them."""

from unittest import mock

import ml_dtypes
import numpy as np
from quantised import support

import anygemm
from anygemm._api.pack import pack_quantised
from anygemm._quantised.tensors import on_host

from .scenario import numpy_dtype

FORMATS = {f"quantize {name}": name for name in ("int4", "int8", "nf4", "mxfp4", "nvfp4", "fp8")}
KINDS = (*support.KINDS, *FORMATS)
ROUNDINGS = ("int8", "fp8")


def k_multiple(kind):
    return 256 if "super" in kind else 1


def block_sizes(kind):
    """Those that it can have, beside its own."""
    if "super" in kind:
        return (8, 16, 32, 64, 128)
    return (1, 5, 8, 24, 48, 100, 192, *(16, 32, 64, 128, 256, 512) * 2)


def random_weights(scenario, generator):
    kind, (*experts, k, n) = scenario.quantised, scenario.b.shape
    if kind in FORMATS:
        floats = generator.standard_normal(scenario.b.shape, np.float32)
        floats *= np.exp2(generator.integers(-2, 2, (*experts, 1, n)))
        weights = anygemm.quantize(floats, FORMATS[kind], block_size=scenario.block_size)._matrix()
    else:
        bits, own_size, *rest = support.KINDS[kind]
        with mock.patch.dict(support.KINDS, {kind: (bits, scenario.block_size or own_size, *rest)}):
            weights = support.weights_of(kind, k, n, tuple(experts))
    return _made_exact(weights, generator) if scenario.whole else weights


def _made_exact(weights, generator):
    """So that bfloat16 holds every weight, and float32 every sum. A lost term then shows at any K."""
    planes = {}
    for name, plane in weights.planes.items():
        numbers = generator.choice(range(16) if name == "zeros" else (-2, -1, 1, 2) * 4 + (0,), plane.shape)
        planes[name] = (abs(numbers) if plane.dtype.kind == "u" else numbers).astype(plane.dtype)
    codes, table = weights.codes, weights.table
    if codes.dtype != np.uint8:
        codes = np.rint(codes.astype(np.float32)).astype(codes.dtype)
    elif weights.bits == 8 and "minimums" in planes:
        codes = codes // 4
    return weights._replace(codes=codes, table=table if table is None else np.rint(table * 8) / 8, **planes)


def packed_beside(a, weights):
    return pack_quantised(weights, on_host(a, "a")[1])


def weight_errors(weights, dtype):
    """For each weight, as (..., K, N): two ulps in `dtype` of its block's largest weight.

    The terms of a weight meet in float32, in any order, so it may also be off by the rounding of their range.
    """
    in_order, limits = weights._replace(permutation=None), ml_dtypes.finfo(numpy_dtype(dtype))
    values = abs(in_order.values()).astype(float)
    if not values.size:
        return values.mT
    k = values.shape[-1]
    size = min(weights.block_size, k)
    largest = np.maximum.reduceat(values, np.arange(0, k, size), -1).repeat(size, -1)[..., :k]
    errors = 2 * np.maximum(float(limits.eps) * largest, float(limits.smallest_subnormal))
    errors += 2.0**-22 * _ranges(in_order)
    if weights.permutation is not None:
        errors = np.take_along_axis(errors, np.argsort(weights.permutation)[..., None, :], -1)
    return errors.mT


def _ranges(weights):
    """What each weight would be if its code were the largest, and no term cancelled another."""
    sizes = {name: abs(plane.astype(np.float32)) for name, plane in weights.planes.items()}
    sizes["zeros"] = -sizes.get("zeros", abs(weights.zeros))
    if weights.table is not None:
        return weights._replace(table=np.full(16, abs(weights.table).max()), **sizes).values()
    codes = weights.codes.astype(np.float32)
    is_integer = weights.codes.dtype == np.uint8
    largest = np.full_like(codes, 2**weights.bits - 1) if is_integer else abs(codes)
    return weights._replace(codes=largest, **sizes).values()


def rounding_errors(a, precision):
    """For each element of `a`. No block's scale exceeds that of the whole row."""
    largest = abs(a).max(-1, keepdims=True, initial=0)
    if precision == "int8":
        return np.broadcast_to(largest / 254 * (1 + 2.0**-12), a.shape)
    return abs(a) / 16 + largest / 448 * 2.0**-9  # the second term is for subnormal numbers
