"""A call at each limit runs, and one just past it is refused before anything is compiled."""

import functools
import operator

import numpy as np
import pytest
from hopper import offline

import anygemm
from anygemm import ops
from anygemm._core import limits
from anygemm._runtime import cache

from .backends import every_device
from .test_shapes import whole_numbers

A, B = whole_numbers(5, 8), whole_numbers(8, 256, seed=1)
Z = A @ B


def repeated(step, count):
    return lambda z: functools.reduce(lambda value, _: step(value), range(count), z)


def operations(count):
    """Each is a sum with the product, which is an operation too."""
    return lambda z: repeated(lambda value: value + z, count - 1)(z), (), Z * count


def functions(count):
    return lambda z: repeated(lambda value: value / -1.0, count)(z), (), Z * (-1) ** count


def arguments(count):
    args = tuple(np.full(256, index, np.float32) for index in range(count))
    return lambda z, *args: sum(args, z), args, Z + sum(range(count))


def results(count):
    return lambda z: tuple(z + index for index in range(count)), (), [Z + index for index in range(count)]


def folded(z, spans):
    return repeated(lambda value: operator.add(*ops.split(value)), (spans - 1).bit_length())(z)


def spans_of_the_product(count):
    return lambda z: folded(z, count), (), Z.reshape(5, -1, 256 // limits.MAX_SPANS).sum(1)


def spans_of_a_result(count):
    return repeated(lambda value: ops.join(value, value), (count - 1).bit_length()), (), np.tile(Z, count)


def windows(count):
    """Eight spans of the product and of 17 arguments, and as many results as make up the count."""
    args, outputs = (np.ones(256, np.float32),) * 17, count - 8 * 18
    expected = [(Z + 17).reshape(5, 8, 32).sum(1)] * outputs
    return lambda z, *args: (folded(sum(args, z), 8),) * outputs, args, expected


LIMITS = {
    operations: limits.MAX_OPERATIONS,
    functions: limits.MAX_FUNCTIONS,
    arguments: limits.MAX_ARGUMENTS,
    results: limits.MAX_RESULTS,
    spans_of_the_product: limits.MAX_SPANS,
    spans_of_a_result: limits.MAX_SPANS,
    windows: limits.MAX_WINDOWS,
}
every_limit = pytest.mark.parametrize("make", LIMITS, ids=lambda make: make.__name__)


@every_device
@every_limit
def test_an_epilogue_at_the_limit_runs(backend, make):
    epilogue, args, expected = make(LIMITS[make])
    a, b, *args = map(backend.array, (A, B, *args))
    result = anygemm.matmul(a, b, epilogue=epilogue, args=args)
    values = list(map(backend.to_numpy, result)) if isinstance(result, tuple) else backend.to_numpy(result)
    np.testing.assert_array_equal(values, expected)


@every_limit
def test_an_epilogue_past_the_limit_is_refused(make):
    epilogue, args, _ = make(LIMITS[make] + 1)
    compiled = cache.compiled.total()
    with pytest.raises(ValueError, match=f"more than {LIMITS[make]} "):
        anygemm.matmul(A, B, epilogue=epilogue, args=args)
    assert cache.compiled.total() == compiled


@pytest.mark.parametrize(
    ("dtype", "epilogue"),
    [
        ("complex64", repeated(lambda z: z * z, 500)),
        ("float32", lambda z: folded(repeated(operator.neg, 900)(z), 64)),
        ("float32", repeated(operator.neg, 10**12)),
    ],
    ids=["complex", "in spans", "endless"],
)
def test_operations_are_counted_as_they_will_be_compiled(dtype, epilogue):
    with pytest.raises(ValueError, match=f"more than {limits.MAX_OPERATIONS} operations"):
        anygemm.matmul(A.astype(dtype), B, epilogue=epilogue)


def test_the_deepest_epilogue_is_planned_for_a_gpu():
    # A walk of this graph that is recursive, or that visits a shared value twice, does not end.
    problem = offline.problem(512, 512, 512, epilogue=repeated(lambda z: z + z, limits.MAX_OPERATIONS - 1))
    assert offline.kernel(problem, engine=None).steps


@every_device
def test_the_highest_rank_runs(backend):
    # Six axes alternate between the factors, so that they cannot merge.
    padding = (1,) * (limits.MAX_RANK - 8)
    a, b = whole_numbers(2, 1, 2, 1, *padding, 2, 1, 3, 4), whole_numbers(1, 2, 1, 2, *padding, 1, 2, 4, 5)
    result = anygemm.matmul(backend.array(a), backend.array(b))
    assert result.shape == (a @ b).shape
    np.testing.assert_array_equal(backend.to_numpy(result.reshape(-1)), (a @ b).reshape(-1))


def test_a_higher_rank_is_refused():
    too_deep = np.ones((1,) * (limits.MAX_RANK + 1))
    for a in (too_deep, too_deep.tolist()):
        with pytest.raises(ValueError, match=f"1 to {limits.MAX_RANK} axes"):
            anygemm.matmul(a, [[1.0]])


def ones(*shape):
    return np.broadcast_to(np.float32(1), shape)


@pytest.mark.parametrize(
    ("a", "b", "keywords"),
    [
        ((2**40, 1), (1, 2**40), {"epilogue": ops.sum}),
        ((2**40, 0), (0, 2**40), {"epilogue": lambda z: ops.max(z, axis=-1)}),
        ((2**31, 1), (1, 2**31), {"epilogue": ops.sum}),
        ((2**40, 1), (1, 2**40), {}),
        ((2**40, 1, 1, 1), (2**40, 1, 1), {"epilogue": ops.sum}),
        ((2**40, 1, 1, 1), (2**40, 1, 1), {"sum_batch": (0, 1)}),
        ((2**8, 2**50), (2**50, 2**8), {}),
    ],
)
def test_a_product_whose_counts_overflow_is_refused(a, b, keywords):
    for function in (anygemm.matmul, anygemm.plan):
        with pytest.raises(ValueError, match="the product is too large"):
            function(ones(*a), ones(*b), **keywords)


def test_a_grouped_product_whose_counts_overflow_is_refused():
    with pytest.raises(ValueError, match="the product is too large"):
        anygemm.grouped_matmul(ones(2**40, 1), ones(1, 1, 2**40), [1], epilogue=ops.sum)
