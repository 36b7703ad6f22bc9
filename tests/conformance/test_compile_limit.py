"""A new M compiles nothing, beyond a dozen kernels for each N, K, type and epilogue."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hopper.offline import H100

from anygemm import ops
from anygemm._api.dispatch import describe
from anygemm._api.epilogue import trace_of
from anygemm._api.request import Options, translate
from anygemm._planner.schedule import Schedule
from anygemm._planner.select import Choice

from .scenario import numpy_dtype

LIMIT = 12

SWEEP = """
import ml_dtypes, numpy, sys, anygemm
from anygemm._runtime import cache
dtype, n, k = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
a, weight, bias = (numpy.zeros(shape, dtype) for shape in ((4096, k), (n, k), n))
for m in range(1, 4097):
    anygemm.plan(a[:m], weight.T, bias=bias, epilogue=anygemm.ops.relu)
print(cache.compiled.total())
"""


@pytest.mark.parametrize(("dtype", "n", "k"), [("float32", 3072, 768), ("bfloat16", 50, 30)])
def test_on_the_cpu(tmp_path, dtype, n, k):
    command = [sys.executable, "-c", SWEEP, dtype, str(n), str(k)]
    compiled = int(subprocess.check_output(command, env=os.environ | {"ANYGEMM_CACHE_DIR": str(tmp_path)}))
    assert 0 < compiled <= LIMIT


def h100_kernel(a, b, bias, epilogue):
    """What an H100 would run for arrays like these. No GPU is needed."""
    options = Options(trace_of(epilogue, 0), None, (), "ieee", False)
    request = describe((a, b, None, None, None, bias), None, options)
    moved = {name: layout._replace(device=H100, alignment=16) for name, layout in request.operands.items()}
    return Schedule(translate(request._replace(operands=moved, result_alignment=16)).problem, Choice())


@pytest.mark.parametrize(
    ("dtype", "n", "k", "fused"),
    [
        ("bfloat16", 4096, 4096, False),
        ("bfloat16", 3072, 768, True),
        ("float16", 1001, 1001, True),
        ("float16", 50257, 768, False),
        ("float32", 768, 768, True),
    ],
)
def test_on_an_h100(dtype, n, k, fused):
    a, weight, bias = (np.empty(shape, numpy_dtype(dtype)) for shape in ((4096, k), (n, k), n))
    terms = (bias, ops.gelu) if fused else (None, None)
    sources = set()
    for m in (*range(1, 257), *range(257, 4096, 7), 4096):
        sources |= {
            step.source for step in h100_kernel(a[:m], weight.T, *terms).steps if hasattr(step, "source")
        }
    assert 0 < len(sources) <= LIMIT
