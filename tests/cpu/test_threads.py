"""The thread count, and how work is shared among threads."""

import ctypes
import os
import platform

import numpy as np
import pytest
from load.support import linux_only, run

import anygemm
from anygemm import ops
from anygemm._engines.cpu import grid
from anygemm._runtime.threads import available_processors

from .support import every_algorithm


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


@linux_only
def test_the_count_is_read_at_each_call():
    script = """
        anygemm.set_num_threads(1)
        check()
        assert thread_count() == 1
        anygemm.set_num_threads(3)
        check()
        print(thread_count())
    """
    assert run(script) == "3"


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
