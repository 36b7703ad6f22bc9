"""Sixteen Python threads at once."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conformance.backends import CUDA, NUMPY, TORCH

import anygemm
from anygemm._api import dispatch

from .support import Product, every_engine, run

CALLERS = 16


@pytest.fixture(autouse=True)
def restless(monkeypatch):
    """Threads take turns often, and the prepared calls are thrown away under them."""
    monkeypatch.setattr(dispatch, "MAX_CALLS", 12)
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def all_at_once(backend, work):
    """Runs `work(index)` in each thread. On a GPU each has a stream of its own."""
    start = threading.Barrier(CALLERS)

    def caller(index):
        torch = backend.torch if backend.is_gpu else None
        with torch.cuda.stream(torch.cuda.Stream()) if torch else contextlib.nullcontext():
            start.wait()
            work(index)

    backend.wait()
    with ThreadPoolExecutor(CALLERS) as executor:
        list(executor.map(caller, range(CALLERS)))


@every_engine
def test_one_plan_serves_all_while_the_thread_count_changes(backend, engine, threads):
    products = [Product(backend, 128, 136, 1024, seed) for seed in range(CALLERS)]
    plan = products[0].plan(engine=engine)

    def work(index):
        product = products[index]
        for turn in range(24):
            threads(1 + (index + turn) % 5)
            rows = 128 - (index + turn // 3) % 16
            product.assert_right(product.run(plan, rows), rows)

    all_at_once(backend, work)


@pytest.mark.parametrize("backend", [NUMPY, TORCH, pytest.param(CUDA, marks=pytest.mark.gpu)], ids=str)
def test_shortcuts_are_made_and_forgotten_under_their_users(backend):
    products = [Product(backend, 40, 24, 16, seed) for seed in range(CALLERS)]

    def work(index):
        product = products[index]
        expected = product.expected - backend.to_numpy(product.bias).astype(float)
        for turn in range(120):
            rows = 17 + (index + turn // 6) % 20
            result = backend.to_numpy(anygemm.matmul(product.a[:rows], product.b))
            assert np.array_equal(result.astype(float), expected[:rows])

    all_at_once(backend, work)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_first_calls_race_on_an_empty_cache_and_compile_each_kernel_once(device, tmp_path):
    script = f"""
        from concurrent.futures import ThreadPoolExecutor
        make = np.ones
        if {device == "cuda"}:
            import torch
            make = lambda shape: torch.ones(shape, dtype=torch.float16, device="cuda")
        start = threading.Barrier({CALLERS})

        def first_call(index):
            start.wait()
            check(make, epilogue=anygemm.ops.relu if index % 2 else None)

        with ThreadPoolExecutor({CALLERS}) as executor:
            list(executor.map(first_call, range({CALLERS})))
        from anygemm._runtime import cache
        print(cache.compiled.total(), cache.usage()[0])
    """
    compiled, stored = map(int, run(script, ANYGEMM_CACHE_DIR=tmp_path).split())
    assert compiled == stored > 0


def test_threads_race_to_load_nvrtc():
    pytest.importorskip("cuda.pathfinder")
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from anygemm._runtime.cuda import nvrtc
        source = nvrtc.CudaSource('extern "C" __global__ void store(int* p) { *p = 1; }')
        with ThreadPoolExecutor(8) as executor:
            compiled = executor.map(nvrtc.compile_with_log, [source] * 8, [(9, 0)] * 8)
        print(*{cubin[1:4] for cubin, _ in compiled})
    """
    assert run(script) == "b'ELF'"
