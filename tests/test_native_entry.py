"""The native function that finds a warm NumPy call must own what it calls.

Only a free-threaded Python can free a borrowed entry: under the interpreter lock, no other thread runs
between the look-up and its use. So on other builds it is the first test that can fail.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from anygemm import matmul
from anygemm._api.matmul import forget_prepared_calls
from anygemm._runtime import entry_code, pool, pool_code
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
    for module in (entry_code, pool_code, launcher_code):
        assert not LENDERS & set(module.PYTHON_IMPORTS)


def test_finding_leaves_the_reference_counts_as_they_were():
    entry = (lambda: "result", lambda a, b, out: None)
    find = pool.finder({pool.layouts_key(A, A): entry})
    before = sys.getrefcount(entry)
    assert [(find(A, A), find(A, A.T)) for _ in range(10)] == [("result", None)] * 10
    assert sys.getrefcount(entry) == before


def test_an_entry_outlives_its_table():
    table, done = {}, threading.Event()
    key, find = pool.layouts_key(A, A), pool.finder(table)

    def use():
        results = set()
        while not done.is_set():
            results.add(find(A, A))
        return results

    with ThreadPoolExecutor(3) as threads:
        users = [threads.submit(use) for _ in range(3)]
        for _ in range(200_000):
            table.clear()
            table[key] = (lambda: "result", lambda a, b, out: None)
        done.set()
    assert set().union(*(user.result() for user in users)) - {None} == {"result"}


def test_products_are_right_while_other_threads_forget_them():
    def multiply(factor):
        for turn in range(1000):
            assert (matmul(A * factor, A) == A @ A * factor).all()
            if turn % 50 == 0:
                forget_prepared_calls()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(multiply, range(1, 4)))
