"""Which changes leave a result's bits alone."""

import numpy as np
import pytest

import anygemm
from anygemm import ops

from . import harness
from .backends import CUDA, NUMPY, ON_GPU
from .harness import every_algorithm
from .scenario import COLUMNS, ROWS


def random(backend, dtype, *shape, layout=ROWS):
    return backend.array(np.random.default_rng(shape).standard_normal(shape), dtype, layout)


def bits(backend, result):
    return backend.to_numpy(result).tobytes()


@pytest.mark.parametrize("backend", [NUMPY, ON_GPU], ids=repr)
@pytest.mark.parametrize(
    ("dtype", "layout"), [("bfloat16", COLUMNS), ("float32", COLUMNS), ("float32", ROWS)]
)
def test_an_invariant_row_ignores_m_its_position_and_the_batch(backend, dtype, layout):
    k, n = (2056, 264) if backend.is_gpu else (1100, 40)
    a, b = random(backend, dtype, 4096, k), random(backend, dtype, k, n, layout=layout)
    # A float32 result shows differences that rounding to the input type would hide.
    keywords = dict(bias=random(backend, dtype, n), epilogue=ops.silu, out_dtype="float32", invariant=True)
    whole = backend.to_numpy(anygemm.matmul(a, b, **keywords))

    def assert_same(result, expected, what):
        assert np.array_equal(backend.to_numpy(result), expected), what

    sizes = [*range(1, 131), *range(131, 4096, 97 if backend.is_gpu else 397), 255, 256, 257, 4095]
    for m in sizes[:: 20 if harness.only_the_best else 1]:
        start = m * 37 % (4097 - m)
        rows = slice(start, start + m)
        assert_same(anygemm.matmul(a[rows], b, **keywords), whole[rows], f"M={m}")
    assert_same(anygemm.matmul(a[7], b, **keywords), whole[7], "a vector")
    batched = anygemm.matmul(a.reshape(64, 64, k)[:5, :3], b, **keywords)
    assert_same(batched, whole.reshape(64, 64, n)[:5, :3], "a batch")
    for m in (2, 200):
        for plan in every_algorithm(a[:m], b, most=4, **keywords):
            assert_same(plan(a[:m], b, bias=keywords["bias"]), whole[:m], plan.algorithm)


@pytest.mark.parametrize("backend", [NUMPY, ON_GPU], ids=repr)
def test_an_invariant_matrix_ignores_the_rest_of_its_batch(backend):
    a, b = random(backend, "float32", 300, 8, 8), random(backend, "float32", 300, 8, 8).mT
    whole = anygemm.matmul(a, b, invariant=True)
    for part in (5, slice(2, 5)):
        assert bits(backend, anygemm.matmul(a[part], b[part], invariant=True)) == bits(backend, whole[part])
    assert bits(backend, anygemm.matmul(a[5, :1], b[5], invariant=True)) == bits(backend, whole[5, :1])


@pytest.fixture
def thread_count():
    before = anygemm.get_num_threads()
    yield anygemm.set_num_threads
    anygemm.set_num_threads(before)


@pytest.mark.parametrize(
    ("batch", "m", "n", "k"),
    [((), 500, 700, 900), ((), 3, 3000, 1500), ((), 4, 4, 300_000), ((3000,), 8, 8, 8)],
)
@pytest.mark.parametrize(
    "epilogue", [None, lambda z: (ops.sum(z, axis=-2), ops.sum(z))], ids=["plain", "sums"]
)
def test_bits_ignore_the_thread_count(thread_count, batch, m, n, k, epilogue):
    a, b = random(NUMPY, "float32", *batch, m, k), random(NUMPY, "float32", *batch, k, n, layout=COLUMNS)
    seen = set()
    for threads in (1, 2, 3, 7):
        thread_count(threads)
        # A new plan, so that the choice of algorithm is made under this count too.
        results = anygemm.plan(a, b, epilogue=epilogue)(a, b)
        seen.add(tuple(bits(NUMPY, result) for result in (results if epilogue else [results])))
    assert len(seen) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(1536, 2048, 512), (128, 256, 16384), (8, 1024, 4096)])
def test_a_thousand_launches_give_the_same_bits(m, n, k):
    a, b = random(CUDA, "bfloat16", m, k), random(CUDA, "bfloat16", k, n, layout=COLUMNS)
    for position, plan in enumerate(every_algorithm(a, b, most=6)):
        first, differences = plan(a, b), 0
        for _ in range(100 if position else 1000):
            differences = differences + (plan(a, b) != first).any()
        CUDA.wait()
        assert not differences, plan.algorithm
