"""The native functions that repeat a warm call must own what they use, and give it back.

Only a free-threaded Python can free a borrowed entry: under the interpreter lock, no other thread runs
between the look-up and its use. So on other builds it is the first test that can fail.
"""

import gc
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from anygemm import matmul, ops
from anygemm._api.matmul import forget_prepared_calls
from anygemm._arrays.numpy import check
from anygemm._runtime import entry_code, pool_code, shortcuts
from anygemm._runtime.cuda import launcher_code

A = np.arange(16.0).reshape(4, 4)
# These lend a reference that the container can drop. A tuple cannot, so PyTuple_GetItem is safe.
LENDERS = {
    *(
        "PyDict_GetItem",
        "PyDict_GetItemString",
        "PyDict_GetItemWithError",
        "PyDict_SetDefault",
        "PyDict_Next",
    ),
    *("PyList_GetItem", "PyWeakref_GetObject"),
}


def test_generated_code_borrows_from_nothing_that_can_change():
    for module in (entry_code, pool_code, launcher_code, shortcuts):
        assert not LENDERS & set(module.PYTHON_IMPORTS)


@pytest.mark.parametrize("tag", [None, ("any", "tag")])
def test_finding_leaves_the_reference_counts_as_they_were(tag):
    entry = (lambda a, b: None, lambda a, b: "result")
    find = shortcuts.finder({shortcuts.key(tag, (A, A)): entry})
    before = sys.getrefcount(entry), sys.getrefcount(A), tag and sys.getrefcount(tag)
    assert [(find(tag, A, A), find(tag, A, A.T), find(tag, A, "A")) for _ in range(9)] == [
        ("result", None, None)
    ] * 9
    assert (sys.getrefcount(entry), sys.getrefcount(A), tag and sys.getrefcount(tag)) == before


def with_sum(z):
    return z, ops.sum(z, axis=0)


def test_repeated_calls_leak_nothing():
    a, b, out, alpha = np.ones((200, 64)), np.ones((64, 64)), np.empty((4, 4)), 1.5
    calls = [
        lambda: matmul(A, A),
        lambda: matmul(A, A, out=out),
        lambda: matmul(A[0], A[0]),
        lambda: matmul(A, A, alpha=alpha, out=out),
        lambda: matmul(A, A, epilogue=with_sum),
        lambda: matmul(a, b, alpha=alpha),
    ]

    def after(rounds):
        for call in calls * rounds:
            call()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], [sys.getrefcount(x) for x in (A, out, alpha, A.dtype)]

    after(3)
    tracemalloc.start()
    try:
        (first_bytes, first_counts), (last_bytes, last_counts) = after(100), after(1000)
    finally:
        tracemalloc.stop()
    assert last_counts == first_counts
    assert last_bytes - first_bytes < 8000  # one object a call would be 32,000


@pytest.mark.parametrize("failing", ["allocator", "stream", "launch", "finish"])
def test_an_error_in_a_step_is_raised_and_frees_the_result(failing):
    result = np.empty(3)

    def step(name, value=None):
        def run(*arguments):
            if name == failing:
                raise OSError(name)
            return value

        return run

    steps = shortcuts.Steps([step("launch")], [step("allocator", result)], step("stream", 0))
    attempt = shortcuts.repeat(shortcuts.Checks([check(A)]), steps._replace(finish=step("finish")))
    before = sys.getrefcount(result)
    with pytest.raises(OSError, match=failing):
        attempt(A)
    gc.collect()
    assert sys.getrefcount(result) == before


def test_an_entry_outlives_its_table():
    table, done, results = {}, threading.Event(), set()
    key, find = shortcuts.key(None, (A, A)), shortcuts.finder(table)

    def use():
        while not done.is_set():
            results.add(find(None, A, A))

    with ThreadPoolExecutor(3) as threads:
        users = [threads.submit(use) for _ in range(3)]
        for turn in range(50_000_000):
            if turn >= 200_000 and "result" in results:  # so far the readers may have met only an empty table
                break
            table.clear()
            table[key] = (lambda a, b: "result",)
        done.set()
    for user in users:
        user.result()
    assert results - {None} == {"result"}


def test_products_are_right_while_other_threads_forget_them():
    def multiply(factor):
        for turn in range(1000):
            assert (matmul(A * factor, A) == A @ A * factor).all()
            if turn % 50 == 0:
                forget_prepared_calls()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(multiply, range(1, 4)))
