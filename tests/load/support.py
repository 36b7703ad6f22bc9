import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from conformance.backends import CUDA, NUMPY

import anygemm

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

GPU_ENGINES = ("hopper", "cuda", "cublaslt", "triton")
every_gpu_engine = pytest.mark.parametrize("engine", GPU_ENGINES)
every_engine = pytest.mark.parametrize(
    ("backend", "engine"),
    [(NUMPY, "cpu"), *(pytest.param(CUDA, engine, marks=pytest.mark.gpu) for engine in GPU_ENGINES)],
    ids=str,
)

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import anygemm

def check(make=np.ones, **keywords):
    assert (anygemm.matmul(make((300, 200)), make((200, 400)), **keywords) == 200).all()

def thread_count():
    return len(os.listdir("/proc/self/task"))

def status_of_a_child(work=check):
    "A child that hangs is ended by the alarm."
    if child := os.fork():
        return os.waitpid(child, 0)[1]
    signal.alarm(100)
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)
"""


def run(script, **variables):
    """What a new interpreter prints. It must end well, and print no error."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    environment |= {"OPENBLAS_NUM_THREADS": "1", **{name: str(value) for name, value in variables.items()}}
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(script)]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (ended.returncode, ended.stderr) == (0, ""), ended.stdout + ended.stderr
    return ended.stdout.strip()


def run_two_ranks(module, tmp_path):
    """Runs a module of the tests in two processes, which meet through a file. Both must end well."""
    search_path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {"PYTHONPATH": search_path, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", module]
    ranks = [
        subprocess.Popen([*command, rank, tmp_path / "store"], env=os.environ | variables) for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


class Product:
    """Operands of small whole numbers, whose product with the bias is exact in float32."""

    def __init__(self, backend, m, n, k, seed=0):
        random = np.random.default_rng(seed)
        a, b, bias = (random.integers(-2, 3, shape).astype(float) for shape in ((m, k), (n, k), (n,)))
        dtype = "bfloat16" if backend.is_gpu else "float32"
        self.backend, self.expected = backend, a @ b.T + bias
        self.a, self.b, self.bias = (
            backend.array(a, dtype),
            backend.array(b, dtype).T,
            backend.array(bias, dtype),
        )

    def plan(self, **choice):
        try:
            return anygemm.plan(self.a, self.b, bias=self.bias, out_dtype="float32", **choice)
        except anygemm.UnsupportedError as error:
            if "compute capability" not in str(error) and "pip install" not in str(error):
                raise
            pytest.skip(str(error))

    def run(self, plan, rows=None, **keywords):
        return plan(self.a[:rows], self.b, bias=self.bias, **keywords)

    def assert_right(self, result, rows=None):
        np.testing.assert_array_equal(self.backend.to_numpy(result), self.expected[:rows])
