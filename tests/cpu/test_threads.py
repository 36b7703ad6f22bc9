"""The thread count, and the pool under fork, signals, many callers, exit and a lack of memory."""

import ctypes
import os
import platform
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anygemm
from anygemm import ops
from anygemm._core.protocols import OWN_THREADS
from anygemm._engines.cpu import grid
from anygemm._runtime.pool import NativeLaunch, Work
from anygemm._runtime.threads import available_processors

from .support import draw, every_algorithm, exact_product

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PRELUDE = """
import os, signal, threading, time
import numpy as np
import anygemm

def check(make=np.ones):
    assert (anygemm.matmul(make((300, 200)), make((200, 400))) == 200).all()

def thread_count():
    return len(os.listdir("/proc/self/task"))
"""


def run(script, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(script)]
    variables = {"OPENBLAS_NUM_THREADS": "1", **variables}
    return subprocess.check_output(command, env=environment | variables, text=True, timeout=120).strip()


@pytest.mark.parametrize(
    ("shape", "epilogue"),
    [
        ((300, 500, 900), None),
        ((3, 2000, 700), None),
        ((5, 6, 200_000), None),
        ((4000, 5, 5, 5), None),
        ((700, 600, 40), lambda z: (ops.sum(z), ops.sum(z, axis=-2))),
    ],
)
def test_bits_do_not_depend_on_the_count(threads, shape, epilogue):
    *batch, m, n, k = shape
    random = np.random.default_rng(0)
    a, b = random.standard_normal((*batch, m, k), "f"), random.standard_normal((*batch, n, k), "f").mT
    results = []
    for count in (1, 2, 7, 16):
        threads(count)
        results.append({name: np.hstack(y).tobytes() for name, y in every_algorithm(a, b, epilogue=epilogue)})
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("count", [2, 16, 64])
@pytest.mark.parametrize("shape", [(1, 1024, 1024), (1, 8, 4096), (1, 5000, 40), (3, 700, 700), (999, 6, 16)])
def test_every_thread_gets_an_even_share(shape, count):
    cut = grid.divide(shape, count, (2048, 256), (6, 16), grid.Costs(element=64, row=100, column=400))
    busiest = -(-cut.tasks // count) * cut.items * min(cut.rows, shape[1]) * min(cut.columns, shape[2])
    assert busiest <= 1.35 * np.prod(shape) / count


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the constant is x86's")
def test_workers_round_as_the_caller_does(threads):
    a = np.random.default_rng(0).standard_normal((700, 700), "f")
    threads(4)
    nearest, upward = anygemm.matmul(a, a), []
    ctypes.CDLL(None).fesetround(0x800)
    try:
        for count in (1, 4):
            threads(count)
            upward.append(anygemm.matmul(a, a))
    finally:
        ctypes.CDLL(None).fesetround(0)
    assert not np.array_equal(upward[0], nearest)
    np.testing.assert_array_equal(*upward)


def test_many_callers_at_once(threads):
    threads(4)

    def call(seed):
        a, b = draw((90 + seed, 300), "float32", seed), draw((300, 200), "float32", seed)
        expected = exact_product(a, b)
        return all(np.array_equal(anygemm.matmul(a, b), expected) for _ in range(30))

    with ThreadPoolExecutor(16) as executor:
        assert all(executor.map(call, range(16)))


@linux_only
def test_the_count_is_read_at_each_call_and_the_pool_survives_fork():
    script = """
        anygemm.set_num_threads(1)
        check()
        assert thread_count() == 1
        anygemm.set_num_threads(3)
        check()
        assert thread_count() == 3
        child = os.fork()
        check()
        assert thread_count() == 3
        if not child:
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert run(script) == "0"


@linux_only
def test_tensors_borrow_the_openmp_team_except_after_fork():
    pytest.importorskip("torch")
    script = """
        import torch
        torch.set_num_threads(2)
        torch.ones(1000, 1000).exp()
        before = thread_count()
        tensor = lambda shape: torch.from_numpy(np.ones(shape))
        product = lambda: anygemm.matmul(tensor((300, 200)), tensor((200, 400))).numpy()
        assert (product() == 200).all()
        print(thread_count() - before, flush=True)
        child = os.fork()
        if not child:
            signal.alarm(60)
            os._exit(int((product() != 200).any()))
        print(os.waitpid(child, 0)[1])
    """
    assert run(script, ANYGEMM_NUM_THREADS="2").split() == ["0", "0"]


def test_a_signal_interrupts_a_long_product():
    script = """
        a, b = (np.broadcast_to(np.float32(1), shape) for shape in ((8000, 200_000), (200_000, 1000)))
        long_product = anygemm.plan(a, b)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        start = time.thread_time()
        try:
            long_product(a, b)
        except KeyboardInterrupt:
            print(time.thread_time() - start)
        check()
    """
    assert float(run(script, ANYGEMM_NUM_THREADS="2")) < 2


def test_python_can_exit_during_products():
    script = """
        def forever():
            while True:
                check()
        check()
        for _ in range(4):
            threading.Thread(target=forever, daemon=True).start()
        time.sleep(0.1)
        print("leaving")
    """
    assert run(script, ANYGEMM_NUM_THREADS="3") == "leaving"


def test_a_failed_allocation_is_a_memory_error():
    launch = NativeLaunch(0, lambda count: Work(1, (), workspace_bytes=1 << 60), 1.0, (), "")
    with pytest.raises(MemoryError):
        launch((), (), OWN_THREADS)
    assert anygemm.matmul(np.ones((99, 99)), np.ones((99, 99))).min() == 99


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"ANYGEMM_NUM_THREADS": "5", "OMP_NUM_THREADS": "7"}, "5"),
        ({"ANYGEMM_NUM_THREADS": "many", "OMP_NUM_THREADS": "7,2"}, "7"),
        pytest.param({}, "1", marks=linux_only),
    ],
)
def test_the_default_count(variables, expected):
    script = """
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(anygemm.get_num_threads())
    """
    assert run(script, **variables) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "800000 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cgroup_quotas(monkeypatch, tmp_path, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": "0::/pod/job"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_processors(tmp_path) == expected


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (10**6, ValueError), (2.0, TypeError)])
def test_a_bad_count(count, error):
    with pytest.raises(error, match="n must be"):
        anygemm.set_num_threads(count)
