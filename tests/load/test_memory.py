"""Memory does not grow with the number of calls, shapes or threads, nor workspace with the size."""

import gc
import sys
import threading
import weakref

import numpy as np
import pytest
from conformance.backends import every_backend
from hopper import offline
from numpy.lib.stride_tricks import as_strided

import anygemm
from anygemm._api import dispatch
from anygemm._api.matmul import forget_prepared_calls
from anygemm._engines.hopper.heuristics import ranking

from . import endurance
from .endurance import MIB
from .support import Product, linux_only

USUAL_SHAPES = [(4096, 4096, 4096), (8192, 768, 768), (16, 4096, 4096), (128, 128, 16384), (1, 14336, 4096)]


@linux_only
@pytest.mark.parametrize("device", [endurance.Host, pytest.param(endurance.Gpu, marks=pytest.mark.gpu)])
def test_calls_and_shapes_leave_no_objects_behind(device, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_CALLS", 16)
    monkeypatch.setattr(endurance.Host, "memory", lambda self: {})  # collecting takes long among the tests
    monkeypatch.setattr(device, "step", 1)
    monkeypatch.setattr(device, "largest_shape", (768, 2, 2))  # so that few kernels serve them all
    device = device()

    def blocks_after(calls, shapes):
        assert endurance.memory(device, calls, shapes)
        forget_prepared_calls()
        ranking.shortlist.cache_clear()  # it is bounded, but may still be filling
        gc.collect()
        return sys.getallocatedblocks()

    few = blocks_after(1000, 1000)
    assert blocks_after(10_000, 2500) - few < 1500  # less than one for each further shape


@linux_only
def test_a_thread_takes_its_scratch_memory_with_it(threads):
    threads(1)
    a = np.ones((300, 600), np.float32)

    def resident_after(count):
        for _ in range(count):
            thread = threading.Thread(target=anygemm.matmul, args=(a, a.T))
            thread.start()
            thread.join()
        return endurance.Host().memory()["host"]

    few = resident_after(10)
    assert resident_after(200) - few < 20 * MIB


@every_backend
def test_no_array_is_kept(backend):
    product = Product(backend, 40, 24, 16)
    plan = product.plan()
    results = [product.run(plan), *(anygemm.matmul(product.a, product.b) for _ in range(3))]
    watched = [weakref.ref(array) for array in (product.a, product.b, product.bias, *results)]
    del product, results
    assert [reference() for reference in watched] == [None] * len(watched)


@pytest.mark.parametrize("scale", [1, 10])
@pytest.mark.parametrize("shape", USUAL_SHAPES)
def test_workspace_on_the_cpu(shape, scale):
    m, n, k = (scale * size for size in shape)
    # A plan reads nothing, so these need no memory.
    a, b = (as_strided(np.empty(1, np.float32), (rows, k), (4 * k, 4)) for rows in (m, n))
    for operand in (b.T, as_strided(b, (k, n), (4 * n, 4))):
        plan = anygemm.plan(a, operand)
        for count in (1, 16):
            scratch = max(step.divide(count).workspace_bytes for step in plan._schedule.steps)
            assert plan.workspace_bytes / count + scratch <= 16 * MIB


@pytest.mark.parametrize("scale", [1, 10])
@pytest.mark.parametrize("shape", USUAL_SHAPES)
def test_workspace_of_every_algorithm_on_an_h100(shape, scale):
    problem = offline.problem(*(scale * size for size in shape))
    for algorithm in offline.kernel(problem, engine=None).selection.candidates:
        assert offline.kernel(problem, None, algorithm.name).workspace_bytes <= 64 * MIB, algorithm.name
