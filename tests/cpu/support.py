"""Operands whose products are exact in any order, placed so that a stray access faults."""

import ctypes
import mmap

import numpy as np
from quantised.support import assert_within, error_bound

import anygemm
from anygemm._core import dtypes

_libc = ctypes.CDLL(None)


def numpy_type(name):
    return dtypes.BY_NAME[name].numpy


def draw(shape, name, seed=0):
    """Any value of an integer type; small whole numbers of a float type."""
    random, dtype = np.random.default_rng([seed, *shape]), dtypes.BY_NAME[name]
    if dtype.kind == "bool":
        return random.random(shape) < 0.1
    if dtype.kind == "int":
        return random.integers(*dtype.limits, shape, dtype.numpy, endpoint=True)
    real, imaginary = random.integers(-4, 5, (2, *shape))
    return (real + 1j * imaginary if dtype.kind == "complex" else real).astype(dtype.numpy)


def guarded(values, order="C"):
    """A copy that ends where an unreadable page begins. Order "S" has a gap after every element."""
    stored = (
        np.repeat(values, 2, axis=-1) if order == "S" else values.swapaxes(-1, -2) if order == "F" else values
    )
    content = stored.tobytes()[: stored.nbytes - stored.itemsize * (order == "S")]
    size = len(content) + -len(content) % mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    memory[size - len(content) : size] = content
    guard = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + size
    assert not _libc.mprotect(ctypes.c_void_p(guard), mmap.PAGESIZE, 0)
    *outer, down, across = np.empty(stored.shape, stored.dtype).strides
    inner = {"C": (down, across), "F": (across, down), "S": (down, 2 * across)}[order]
    return np.ndarray(values.shape, values.dtype, memory, size - len(content), (*outer, *inner))


def exact_product(a, b):
    """In the accumulator's type."""
    accumulator = dtypes.product_typing(*(dtypes.parse(x.dtype, "operand") for x in (a, b))).accumulator
    if accumulator.kind == "int" and a.itemsize > 1:
        return a.astype(accumulator.numpy) @ b.astype(accumulator.numpy)
    wide = complex if accumulator.kind == "complex" else float
    return (a.astype(wide) @ b.astype(wide)).astype(accumulator.numpy)


def every_algorithm(a, b, limit=None, **keywords):
    """The name and result of each algorithm, or of the first `limit`."""
    for name in anygemm.plan(a, b, **keywords).algorithms[:limit]:
        arrays = {key: keywords[key] for key in ("c", "bias", "args", "out") if key in keywords}
        if "out" in keywords:
            keywords["out"][...] = 1
        yield name, anygemm.plan(a, b, algorithm=name, **keywords)(a, b, **arrays)


def check_product(shape, a_type, b_type, orders, limit=None):
    """`orders` has a letter for `a`, `b` and the output, as `guarded` takes them; "P" packs b."""
    *batch, m, n, k = shape
    a, b = draw((*batch, m, k), a_type, 1), draw((*batch, k, n), b_type, 2)
    expected = exact_product(a, b)
    b = anygemm.pack(b) if orders[1] == "P" else guarded(b, orders[1])
    for name, result in every_algorithm(guarded(a, orders[0]), b, limit, out=guarded(expected, orders[2])):
        np.testing.assert_array_equal(
            result, expected, err_msg=f"{name} on {shape} {a_type} {b_type} {orders}"
        )


def on_a_grid(*shape):
    """Rows that rounding to int8 leaves as they are: every 16 terms hold 127 of their steps."""
    generator = np.random.default_rng(shape)
    levels = generator.integers(-127, 128, shape)
    levels[..., ::16] = 127
    steps = 2.0 ** generator.integers(-9, -3, (*shape[:-1], -(-shape[-1] // 128)))
    return (levels * steps.repeat(128, -1)[..., : shape[-1]]).astype(np.float32)


def check_on_a_grid(b, m):
    """With `precision="int8"`, so that only float32's rounding is left. Returns the plan."""
    a, values = on_a_grid(m, b.shape[0]), b.unpack().astype(np.float64)
    plan = anygemm.plan(a, b, precision="int8")
    assert_within(plan(guarded(a), b), a @ values, 4 * error_bound(a, values, "float32"))
    return plan
