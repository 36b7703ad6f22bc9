"""Each kind of Hopper kernel compiles, keeps its sums in registers, and keeps wgmma asynchronous."""

import re

import pytest
from conformance.epilogues import EPILOGUES
from cuda_engines import toolchains

from anygemm import ops
from anygemm._engines.hopper.forms import forms_of
from anygemm._engines.hopper.kernel.source import source
from anygemm._engines.hopper.kernel.variants import TILES, family_of, kernels_of
from anygemm._runtime.cuda import nvrtc

from .offline import H100, array, kernel, problem

M = N = K = 4096


def named(name):
    return lambda z, *args: EPILOGUES[name].function(ops, z, *args)


SCALED = {
    "epilogue": named("scaled"),
    "args": (array((M, 1), "float32"), array((N,), "float32")),
    "out_dtype": "bfloat16",
}
HOT = {
    "nt": problem(M, N, K),
    "tn batched": problem(512, 512, 64, "float16", layout="tn", batch=(64,)),
    "decode": problem(1, N, K),
    "bias and gelu": problem(M, N, 1024, bias=array((N,)), epilogue=ops.gelu),
    "gelu backward": problem(M, N, 1024, epilogue=named("gelu backward"), args=(array((M, N)),)),
    "swiglu": problem(M, N, K, epilogue=named("swiglu"), args=(array((N // 2,)),)),
    "int8": problem(M, N, K, "int8", "uint8", **SCALED),
    "float8": problem(M, N, K, "float8_e4m3fn", "float8_e5m2", **SCALED),
    "int8 weights": problem(16, N, K, "bfloat16", "int8"),
    "bool": problem(M, N, K, "bool"),
    "grouped rows": problem(M, N, K, groups=16, bias=array((16, N))),
    "grouped K": problem(M, N, K, layout="tn", groups=16, out_dtype="float32"),
    "symmetric": problem(M, N, K, symmetric=True),
    "symmetric with an epilogue": problem(M, N, K, symmetric=True, bias=array((N,)), epilogue=ops.gelu),
    "tf32": problem(M, N, K, "float32", precision="tf32"),
    "split": problem(M, N, K, "float32", precision="split"),
}
RARE = {
    "odd rows": problem(M, N + 1, K, epilogue=named("row statistics"), c=array((M, N + 1))),
    "summed": problem(256, 256, 256, batch=(2, 3), sum_batch=(0,), out_dtype="int8"),
    "float8 weights along N": problem(8, N, K, "float16", "float8_e4m3fn", layout="nn"),
}


@pytest.fixture(autouse=True, params=toolchains.VERSIONS)
def each_nvrtc(request, monkeypatch):
    toolchains.use(request.param, monkeypatch)


def assert_asynchronous(report):
    """Such as warning C7515, by which ptxas says that it serialised wgmma."""
    assert not re.search(r"C75\d\d|Performance Loss", report)


def spilled_bytes(report):
    (spilled,) = re.findall(r"(\d+) bytes spill stores", report)
    return int(spilled)


def compiler_reports(case):
    steps = [step for step in kernel(case).steps if step.entry.startswith("anygemm_hopper")]
    assert steps
    return [nvrtc.compile_with_log(step.named_source, (9, 0))[1] for step in steps]


@pytest.mark.parametrize("name", HOT)
def test_common_kernels_do_not_spill(name):
    # A tile's bookkeeping may go, but no sums. In the tf32 kernel NVRTC 13.5 makes four such stores,
    # all outside the loop over K.
    allowed_bytes = 16 if name == "tf32" else 8
    for report in compiler_reports(HOT[name]):
        assert spilled_bytes(report) <= allowed_bytes
        assert_asynchronous(report)


@pytest.mark.parametrize(
    ("loop", "name"), [("direct", "nt"), ("promoted", "float8"), ("converted", "int8 weights")]
)
def test_every_tile_of_every_loop(loop, name):
    form = next(form for form in forms_of(HOT[name]) if form.loop == loop)
    kernels = kernels_of(family_of(form), H100.shared_bytes)
    assert len(kernels) == len(TILES[loop])
    for each in kernels:
        _, report = nvrtc.compile_with_log(source(each), (9, 0))
        assert spilled_bytes(report) <= 8, each.tile
        assert_asynchronous(report)


@pytest.mark.parametrize("name", RARE)
def test_other_kernels_compile(name):
    for report in compiler_reports(RARE[name]):
        assert "sm_90a" in report
        assert_asynchronous(report)
