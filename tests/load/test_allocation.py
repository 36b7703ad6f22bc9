"""When memory runs out the call raises, `out` is untouched, and the next call works."""

import numpy as np
import pytest
from conformance.backends import CUDA, every_backend
from conformance.frameworks import CUPY

import anygemm

from .support import Product, every_gpu_engine, linux_only, run

LIMITED = """
        import contextlib, resource

        @contextlib.contextmanager
        def spare(size):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            before = resource.getrlimit(resource.RLIMIT_AS)
            resource.setrlimit(resource.RLIMIT_AS, (used + size, before[1]))
            try:
                yield
            finally:
                resource.setrlimit(resource.RLIMIT_AS, before)
"""
# So that glibc takes each large block from the system, and hands it back.
NO_RESERVES = {"MALLOC_ARENA_MAX": 1, "MALLOC_MMAP_THRESHOLD_": 1 << 16}


@every_backend
def test_a_result_too_large_to_allocate(backend):
    product = Product(backend, 1, 1 << 14, 8)
    shape = (1 << (6 if backend.is_gpu else 16), 1 << 18, 8)  # a host may promise more than it has
    tall = product.a.expand(shape) if hasattr(product.a, "expand") else np.broadcast_to(product.a, shape)
    with pytest.raises((MemoryError, RuntimeError), match="allocate"):
        anygemm.matmul(tall, product.b)
    product.assert_right(product.run(product.plan()))


@linux_only
def test_each_allocation_of_a_cpu_call_fails_in_turn():
    script = """
        from concurrent.futures import ThreadPoolExecutor
        a, b, ends = np.ones((600, 600), "f"), np.ones((2, 600, 600), "f"), np.array([1, 600])
        out, sums = np.empty_like(a), np.empty(600, "f")
        with_sums = anygemm.epilogue(lambda z: (z, anygemm.ops.sum(z, axis=-1)))
        calls = {  # each stores 600 in every element
            "scratch": lambda: anygemm.matmul(a, b[0], out=out),
            "staging": lambda: anygemm.matmul(out, b[0], out=out),
            "reduction": lambda: anygemm.matmul(a, b[0], epilogue=with_sums, out=(out, sums)),
            "groups": lambda: anygemm.grouped_matmul(a, b.mT, ends, out=out),
        }

        def fails(call, size):
            out[:] = 1
            try:
                with spare(size):
                    call()
            except MemoryError:
                assert (out == 1).all(), "out was written"
                call()
                return True
            finally:
                assert (out == 600).all()

        for name, call in calls.items():
            out[:] = 1
            call()
            for size in range(0, 64 << 20, 1 << 19):
                with ThreadPoolExecutor(1) as thread:  # a new one has no scratch memory yet
                    if not thread.submit(fails, call, size).result():
                        break
            print(0 < size < 32 << 20)
    """
    assert run(LIMITED + script, ANYGEMM_NUM_THREADS=1, **NO_RESERVES).split() == ["True"] * 4


@linux_only
def test_the_caller_works_alone_until_threads_can_be_had():
    script = """
        a, out = np.ones((600, 600), "f"), np.empty((600, 600), "f")
        anygemm.matmul(a, a, out=out)
        anygemm.set_num_threads(3)
        stack = resource.getrlimit(resource.RLIMIT_STACK)[0]
        one_stack = max(stack, 2 << 20) + (1 << 20)  # but no scratch memory for its thread
        for size in (1 << 20, one_stack, 1 << 32):
            out[:] = 0
            with spare(size):
                anygemm.matmul(a, a, out=out)
            print(thread_count(), (out == 600).all())
    """
    assert run(LIMITED + script, ANYGEMM_NUM_THREADS=1, **NO_RESERVES) == "1 True\n2 True\n3 True"


@pytest.mark.gpu
@every_gpu_engine
def test_no_room_for_workspace_on_the_gpu(engine):
    torch, product = CUDA.torch, Product(CUDA, 256, 256, 256)
    plan = product.plan(engine=engine)
    out = torch.zeros(256, 256, device="cuda")
    product.a = out.view(torch.bfloat16)[:, :256].copy_(product.a)  # so the result is staged, on any engine
    before = out.clone()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):  # no other test has left it blocks
        torch.cuda.set_per_process_memory_fraction(0.0)
        try:
            with pytest.raises(torch.OutOfMemoryError):
                product.run(plan, out=out)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert out.view(torch.int32).equal(before.view(torch.int32))
        product.assert_right(product.run(plan, out=out))


@pytest.mark.gpu
def test_no_room_in_the_pool_of_cupy_or_of_the_driver():
    from anygemm._runtime import gpus

    cupy, x = CUPY.cupy, CUPY.array(np.ones((256, 256), np.float32))
    pool = cupy.cuda.MemoryPool()
    pool.set_limit(size=512)
    with cupy.cuda.using_allocator(pool.malloc), pytest.raises(MemoryError):
        anygemm.matmul(x, x, out=x)
    for in_order in (False, True):
        with pytest.raises(MemoryError):
            gpus.runtime("cuda").allocate(0, 1 << 40, in_order)
    assert (anygemm.matmul(x, x, out=x).get() == 256).all()
