"""Ctrl-C. The timer counts processor time, so a busy machine changes nothing."""

import contextlib
import signal
import time

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import anygemm
from anygemm import ops

from .support import Product, every_engine

PROMPT_SECONDS = 0.5  # for each thread; every product here would take ten times that


@contextlib.contextmanager
def ctrl_c_after(seconds):
    before = signal.signal(signal.SIGPROF, signal.default_int_handler)
    try:
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    finally:
        signal.signal(signal.SIGPROF, before)


def ones(*shape):
    """Its rows overlap, so it takes next to no memory."""
    return as_strided(np.ones(sum(shape), np.float32), shape, [4] * len(shape))


LONG_PRODUCTS = {
    "square": lambda: (ones(4000, 30_000), ones(30_000, 4000), {}),
    "one tile": lambda: (ones(200, 8_000_000), ones(8_000_000, 200), {}),
    "one row": lambda: (ones(1, 1_000_000), ones(1_000_000, 200_000), {}),
    "one row, invariant": lambda: (ones(1, 4_000_000), ones(4_000_000, 20_000), {"invariant": True}),
    "a batch": lambda: (ones(3000, 32, 100_000), ones(3000, 100_000, 32), {}),
    "a summed batch": lambda: (ones(50_000, 200, 100), ones(50_000, 100, 200), {"sum_batch": 0}),
    "a reduction": lambda: (ones(2000, 100_000), ones(100_000, 2000), {"epilogue": ops.sum}),
}


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("name", LONG_PRODUCTS)
def test_a_long_product_stops_promptly(name, count, threads):
    threads(count)
    a, b, keywords = LONG_PRODUCTS[name]()
    plan = anygemm.plan(a, b, **keywords)
    start = time.process_time()
    with pytest.raises(KeyboardInterrupt), ctrl_c_after(0.02):
        plan(a, b)
    assert time.process_time() - start < PROMPT_SECONDS * count
    assert (anygemm.matmul(ones(300, 200), ones(200, 400)) == 200).all()


def test_a_handler_can_multiply_in_the_middle_of_a_product(threads):
    threads(2)
    a, b, seen = ones(1000, 20_000), ones(20_000, 1000), []
    plan, small = anygemm.plan(a, b), np.ones((300, 300))
    anygemm.matmul(small, small)
    with ctrl_c_after(0.02):
        signal.signal(signal.SIGPROF, lambda *_: seen.append(anygemm.matmul(small, small)))
        result = plan(a, b)
    assert (result == 20_000).all() and (seen[0] == 300).all()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # it may land in a finaliser
@every_engine
def test_an_interrupt_anywhere_in_planning_or_launching_leaves_all_usable(backend, engine):
    product = Product(backend, 128, 136, 1024)
    plan = product.plan(engine=engine)
    product.run(plan)
    interrupts = 0
    for rows in range(128, 88, -1):
        try:
            with ctrl_c_after(0.001):
                for turn in range(300):
                    product.run(product.plan(engine=engine) if rows % 2 else plan, rows - turn % 2)
        except KeyboardInterrupt:
            interrupts += 1
        product.assert_right(product.run(plan, rows), rows)
    assert interrupts > 20
