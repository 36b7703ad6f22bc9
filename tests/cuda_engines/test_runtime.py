"""The layout of a kernel's argument, and launches from awkward places."""

import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import anygemm
from anygemm._core import dtypes
from anygemm._runtime.cuda import driver, fields, libraries, nvrtc, tensor_maps
from anygemm._runtime.cuda.launch import Constant, CudaStep, Number, Pointer, TensorMap

from .support import dense

ECHO = """
#include "elements.cuh"
struct Parameters { u8 flag; TensorMap map; int sizes[3]; double real; short small; i64 whole; char* out; };
extern "C" __global__ void echo(const __grid_constant__ Parameters p) {
  wait_for_previous_kernel();
  p.out[threadIdx.x] = reinterpret_cast<const char*>(&p)[threadIdx.x];
}
"""
MAP = TensorMap(dense(1, "float16", 64, 64)._replace(offset=32), 2, (64, 64), (128,), (64, 8))
FIELDS = (
    Constant("B", 7),
    MAP,
    Constant("i", (1, -2, 3)),
    Number(1, dtypes.FLOAT64),
    Constant("h", -5),
    Number(0, dtypes.INT64),
    Pointer(dense(0, "uint8", 384)),
)


def test_fields_are_laid_out_by_the_rules_of_c():
    assert fields.layout(FIELDS) == ([0, 128, 256, 272, 280, 288, 296], 384)


def test_importing_the_engines_loads_no_cuda_library():
    code = (
        "import sys, anygemm._engines.cuda, anygemm._engines.cublaslt\n"
        "assert not [name for name in sys.modules if name.startswith('cuda')]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_missing_library_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    with pytest.raises(anygemm.UnsupportedError, match=r'pip install "\.\[cuda(12)?\]"'):
        libraries.load.__wrapped__("nvrtc")


@pytest.mark.gpu
@pytest.mark.parametrize("substitutes", [True, False])
def test_every_kind_of_field_arrives(substitutes, monkeypatch):
    torch = pytest.importorskip("torch")
    device = driver.device(0)
    if device.capability < (9, 0):
        pytest.skip("needs TMA")
    if not substitutes:
        monkeypatch.setattr(tensor_maps, "after_address", lambda field: None)
    launch = CudaStep("echo", device, nvrtc.CudaSource(ECHO), "echo", 1, 384, 0, FIELDS).load()
    out, matrix = torch.zeros(384, dtype=torch.uint8, device="cuda"), torch.zeros(9999, device="cuda")
    launch([out.data_ptr(), matrix.data_ptr()], [-(2**40), 0.25], 0)
    encoded = tensor_maps.encode(MAP, matrix.data_ptr() + 32)
    expected = struct.pack("=B127x128s3i4xdh6xqQ", 7, encoded, 1, -2, 3, 0.25, -5, -(2**40), out.data_ptr())
    assert bytes(out.tolist())[: len(expected)] == expected


def whole_operands(n):
    """Small whole numbers, whose product is exact, and that product with the bias."""
    torch = pytest.importorskip("torch")
    a, b, bias = (torch.randint(-3, 4, shape, device="cuda").float() for shape in [(40, 72), (72, n), (n,)])
    return a, b, bias, (a.cpu().double() @ b.cpu().double() + bias.cpu()).float().cuda()


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["cuda", "cublaslt"])
def test_fresh_threads_share_a_plan(engine):
    a, b, bias, expected = whole_operands(48)
    plan = anygemm.plan(a, b, bias=bias, engine=engine)
    jobs = [(bias + shift, expected * 0) for shift in range(200)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda job: plan(a, b, bias=job[0], out=job[1]), jobs))
    assert all(out.equal(expected + shift) for shift, (_, out) in enumerate(jobs))


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["cuda", "cublaslt"])
def test_a_first_call_inside_a_capture(engine):
    torch = pytest.importorskip("torch")
    a, b, bias, expected = whole_operands(56)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = anygemm.plan(a, b, bias=bias, epilogue=lambda z: z * z - 12345, engine=engine)(a, b, bias=bias)
    bias += 1
    graph.replay()
    assert out.equal((expected + 1) ** 2 - 12345)


@pytest.mark.gpu
def test_dependent_launches_on_a_side_stream_wait_for_one_another():
    torch = pytest.importorskip("torch")
    size, rounds = 2048, 50
    shift = torch.eye(size, device="cuda").roll(1, 0).T
    start = torch.arange(size, device="cuda").float()[None]
    plan = anygemm.plan(start, shift, algorithm="cuda:skinny")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # so that the launches queue up behind it
        row = start + 1
        for _ in range(rounds):
            row = plan(row, shift)
        assert row.equal(start.roll(rounds, 1) + 1)
