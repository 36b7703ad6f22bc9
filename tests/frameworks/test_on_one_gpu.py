"""CuPy's stream and pool, and operands of several frameworks in one call."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from conformance.backends import CUDA
from conformance.frameworks import CUPY, DLPACK_GPU, JAX_GPU
from conformance.harness import check
from conformance.scenario import Array, Layout, Scenario

import anygemm

pytestmark = pytest.mark.gpu

VALUES = np.random.default_rng(0).integers(-3, 4, (64, 64)).astype(np.float32)
SQUARE = VALUES @ VALUES


def test_cupy_views_in_bfloat16():
    layout = Layout(steps=(-1, 2))
    check(
        Scenario(Array((70, 40), "bfloat16", layout), Array((40, 56), "bfloat16"), out=layout), CUPY, most=1
    )


def test_cupy_lends_its_pool_and_its_current_stream():
    cupy, torch = CUPY.cupy, CUDA.torch
    a, late, pool = CUPY.array(VALUES), CUPY.array(0 * VALUES), cupy.cuda.MemoryPool()
    anygemm.matmul(late, a)
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(100_000_000)
        late[...] = a
        result = anygemm.matmul(late, a)
        assert pool.used_bytes() >= result.nbytes
        np.testing.assert_array_equal(result.get(), SQUARE)


@pytest.mark.parametrize(
    ("first", "second"), list(itertools.permutations([CUDA, CUPY, JAX_GPU, DLPACK_GPU], 2)), ids=repr
)
def test_any_two_frameworks_mix(first, second):
    a, b = first.array(VALUES), second.array(VALUES)
    for given in (b, anygemm.pack(b)):
        result = anygemm.matmul(a, given)
        assert type(result) is type(a)
        np.testing.assert_array_equal(first.to_numpy(result), SQUARE)


def test_a_guest_is_read_after_its_own_stream_and_written_before_it():
    cupy, torch = CUPY.cupy, CUDA.torch
    a, values, late, out = CUPY.array(VALUES), *(CUDA.array(x) for x in (VALUES, 0 * VALUES, 0 * VALUES))
    anygemm.matmul(a, late, out=out)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        late.copy_(values)
        np.testing.assert_array_equal(anygemm.matmul(a, late, out=out).clone().cpu(), SQUARE)


def test_a_misaligned_array_is_refused():
    cupy = CUPY.cupy
    odd = cupy.ndarray((4, 4), np.float32, cupy.zeros(80, np.uint8).data + 1)
    with pytest.raises(ValueError, match="a is not aligned"):
        anygemm.matmul(odd, odd)


def test_cupy_needs_neither_pytorch_nor_on_hopper_triton():
    script = """
import pickle, sys, anygemm, cupy
a = cupy.ones((64, 64), "float16")
packed = pickle.loads(pickle.dumps(anygemm.pack(a)))
assert (anygemm.matmul(a, packed).get() == 64).all() and "torch" not in sys.modules
assert "triton" not in sys.modules or a.device.compute_capability != "90"
"""
    pytest.importorskip("cupy")
    subprocess.run([sys.executable, "-c", script], check=True)
