"""Forking, spawning and exiting, whatever other threads are doing in the library."""

import multiprocessing
import operator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from conformance.backends import NUMPY

import anygemm

from .support import Product, linux_only, run

pytestmark = linux_only


def test_both_sides_of_a_fork_use_their_threads():
    script = """
        def work():
            check()
            assert thread_count() == 3
        work()
        print(status_of_a_child(lambda: (work(), os._exit(status_of_a_child(work)))))
        work()
    """
    assert run(script, ANYGEMM_NUM_THREADS=3) == "0"


def test_fork_while_other_threads_are_inside_products():
    script = """
        def forever():
            while True:
                check()
        check()
        for _ in range(2):
            threading.Thread(target=forever, daemon=True).start()
        print({status_of_a_child() for _ in range(20)})
    """
    assert run(script, ANYGEMM_NUM_THREADS=3) == "{0}"


@pytest.mark.parametrize(
    ("before", "function", "file"),
    [
        ("", "<module>", "anygemm/_arrays/numpy.py"),
        ("", "<module>", "anygemm/_engines/cpu/isa.py"),
        ("", "<module>", "llvmlite/binding/targets.py"),
        ("", "finalize_object", "llvmlite/binding/executionengine.py"),
        ("anygemm.plan(x, x, out=x)", "staged", "anygemm/_planner/rewrites/staging.py"),
    ],
)
def test_fork_while_another_thread_makes_a_first_call(before, function, file):
    script = f"""
        def square():
            x = np.ones((99, 99))
            assert (anygemm.matmul(x, x, out=x) == 99).all()

        def linger(frame, event, argument):
            code = frame.f_code
            if code.co_name == {function!r} and code.co_filename.endswith({file!r}) and not reached.is_set():
                reached.set()
                time.sleep(0.2)

        x, reached = np.ones((99, 99)), threading.Event()
        {before}
        threading.settrace(linger)
        threading.Thread(target=square).start()
        assert reached.wait(100)
        print(status_of_a_child(square))
    """
    assert run(script) == "0"


def test_tensors_borrow_the_openmp_team_except_after_fork():
    pytest.importorskip("torch")
    script = """
        import torch
        torch.set_num_threads(2)
        torch.ones(1000, 1000).exp()

        def product():
            a, b = (torch.from_numpy(np.ones(shape)) for shape in ((300, 200), (200, 400)))
            assert (anygemm.matmul(a, b).numpy() == 200).all()

        def as_if_first_imported_here():
            for name in [name for name in sys.modules if name.startswith("anygemm")]:
                del sys.modules[name]
            globals()["anygemm"] = __import__("anygemm")
            product()

        print(status_of_a_child(as_if_first_imported_here))
        before = thread_count()
        product()
        print(thread_count() - before, status_of_a_child(product))
    """
    assert run(script, ANYGEMM_NUM_THREADS=2).split() == ["0", "0", "0"]


@pytest.mark.gpu
def test_a_forked_child_gets_an_error_from_the_gpu_and_has_the_cpu():
    script = """
        import torch
        a = torch.ones(256, 256, dtype=torch.float16, device="cuda")
        out = anygemm.matmul(a, a)
        calls = [anygemm.matmul, anygemm.plan(a, a, engine="cublaslt")]

        def child():
            for call in calls:
                try:
                    call(a, a, out=out)
                except RuntimeError:
                    continue
                raise AssertionError("the call seemed to work")
            check()

        for call in calls:
            call(a, a, out=out)
        print(status_of_a_child(child), *{call(a, a).min().item() for call in calls})
    """
    assert run(script) == "0 256.0"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_take_packed_weights_and_activations(method):
    product = Product(NUMPY, 90, 200, 300)
    keywords = {"bias": product.bias, "epilogue": anygemm.ops.relu}
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as workers:
        result = workers.submit(operator.call, anygemm.matmul, product.a, anygemm.pack(product.b), **keywords)
        np.testing.assert_array_equal(result.result(300), product.expected.clip(0))


EXIT = """
    import atexit, itertools
    {arrays}
    atexit.register(lambda: (call(0), print("left")))  # it runs after any handler that the calls register

    def forever():
        for turn in itertools.count():
            call(turn)
            busy.set()

    busy = threading.Event()
    for _ in range({threads}):
        threading.Thread(target=forever, daemon=True).start()
    assert busy.wait(200)
    time.sleep(0.1)
"""


@pytest.mark.parametrize(
    ("arrays", "threads"),
    [
        ("call = lambda turn: check()", 4),
        ("call = lambda turn: check(epilogue=lambda z: z + 0 * anygemm.ops.erf(z - turn))", 1),
    ],
    ids=["multiplying", "compiling"],
)
def test_exit_while_daemon_threads_work(arrays, threads):
    assert run(EXIT.format(arrays=arrays, threads=threads), ANYGEMM_NUM_THREADS=3) == "left"


@pytest.mark.gpu
def test_exit_while_daemon_threads_launch():
    # CuPy, since PyTorch itself may abort when a daemon thread is inside it at exit.
    pytest.importorskip("cupy")
    arrays = """import cupy
    a, out = cupy.ones((256, 256), "float16"), cupy.empty((256, 256), "float16")
    plans = []
    def call(turn):
        if not plans:
            plans.extend([anygemm.plan(a, a, engine=engine) for engine in (None, "cublaslt")])
        for plan in plans:
            plan(a, a, out=out)
        assert turn or (out.get() == 256).all()
    """
    assert run(EXIT.format(arrays=arrays, threads=4)) == "left"


def test_fork_while_a_loader_needs_the_lock_of_logging():
    script = """
        import logging
        from anygemm._runtime import forking

        @forking.once
        def load():
            reached.set()
            time.sleep(0.2)
            logging.getLogger("a library")

        signal.alarm(100)
        reached = threading.Event()
        threading.Thread(target=load).start()
        reached.wait()
        print(status_of_a_child(load))
    """
    assert run(script) == "0"
