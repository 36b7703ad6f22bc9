"""What Triton makes of the kernels for GPUs that have not run them."""

import re
import subprocess
import sys

import pytest
from conformance.epilogues import sum_of_parts
from hopper import offline as h100
from quantised.support import problem_of

import anygemm
from anygemm._api.epilogue import trace_of
from anygemm._engines.triton import compiler
from anygemm._planner.schedule import Schedule
from anygemm._planner.select import Choice, select

from .offline import DEVICES, RADEONS, compiled_product, problem_on

pytest.importorskip("triton")

MATRIX_INSTRUCTIONS = [
    ("gfx90a", "bfloat16", r"v_mfma_f32_\w+bf16"),
    ("gfx90a", "float16", r"v_mfma_f32_\w+f32"),  # widened, to keep subnormals
    ("gfx942", "bfloat16", r"v_mfma_f32_\w+bf16"),
    ("gfx942", "int8", r"v_mfma_i32_\w+i8"),
    ("gfx942", "float64", r"v_mfma_f64_\w+f64"),
    ("sm_80", "bfloat16", r"mma\.sync.*f32\.bf16\.bf16"),
    ("sm_89", "float16", r"mma\.sync.*f32\.f16\.f16"),
    ("sm_89", "int8", r"mma\.sync.*s32\.s8\.s8"),
    ("sm_100", "bfloat16", r"tcgen05\.mma"),
]


def assembly(kernel):
    return kernel.asm.get("amdgcn") or kernel.asm["ptx"]


@pytest.mark.parametrize(("name", "dtype", "instruction"), MATRIX_INSTRUCTIONS)
def test_matrix_instructions_appear_and_shared_memory_fits(name, dtype, instruction):
    device = DEVICES[name]
    step, kernel = compiled_product(problem_on(device, 4096, 4096, 4096, dtype, fused=dtype == "bfloat16"))
    assert re.search(instruction, assembly(kernel))
    assert kernel.metadata.shared <= device.shared_bytes and kernel.metadata.num_stages == step.source.stages
    assert kernel.metadata.warp_size == step.target.warp_size
    # The launcher passes these fields, and null for two scratch pointers.
    pattern = (
        r"\.value_kind:\s+(?:by_value|global_buffer)" if device.kind == "hip" else r"\t\.param .*_param_\d+"
    )
    assert len(re.findall(pattern, assembly(kernel))) == len(step.fields) + 2
    if name == "sm_100":
        assert [swizzle for _, swizzle in compiler.binary(step.source, step.target).boxes] == [128] * 3
    assert not getattr(kernel.metadata, "global_scratch_size", 0)


def test_eight_parts_fit_a_small_shared_memory():
    device, eighths = DEVICES["sm_89"], trace_of(lambda z: sum_of_parts(anygemm.ops, z, 3), 0)
    problem = problem_on(device, 4096, 4096, 512, "bfloat16", epilogue=eighths)
    assert compiled_product(problem)[1].metadata.shared <= device.shared_bytes


def test_float32_is_not_multiplied_as_tf32_unless_that_is_allowed():
    for precision in ("ieee", "tf32"):
        problem = problem_on(DEVICES["sm_80"], 16, 64, 64, "float32", precision=precision)
        assert ("tf32" in assembly(compiled_product(problem)[1])) == (precision == "tf32")


def test_every_step_of_an_unusual_problem_compiles_for_amd():
    def statistics(z):
        return anygemm.ops.sum(z * z, axis=-2), anygemm.ops.erf(z)

    options = {"epilogue": trace_of(statistics, 0), "out_dtype": ("int8", "float8_e5m2")}
    steps = Schedule(problem_on(DEVICES["gfx942"], 9, 33, 7, "float8_e4m3fn", **options), Choice()).steps
    assert len(steps) == 3
    for step in steps:
        assert compiler.binary(step.source, step.target).image.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("name", "kind", "dtype", "experts"),
    [
        ("gfx942", "ordered", "bfloat16", ()),
        ("gfx942", "ordered", "float16", (3,)),
        ("gfx942", "super", "bfloat16", ()),
        ("gfx942", "float8", "bfloat16", ()),
        ("gfx90a", "table", "float16", ()),
        ("gfx1100", "ordered", "float32", ()),
    ],
)
def test_every_step_of_a_quantised_product_compiles_for_amd(name, kind, dtype, experts):
    problem = problem_of(kind, 9, 40, 256, dtype, experts, (DEVICES | RADEONS)[name])
    steps = Schedule(problem, Choice()).steps
    assert sum("gather" in step.description for step in steps) == (kind == "ordered")
    for step in steps:
        assert compiler.binary(step.source, step.target).image.startswith(b"\x7fELF")


@pytest.mark.parametrize("name", ["gfx942", "sm_80"])
def test_it_is_the_default_with_few_kernels_over_every_m(name):
    problems = [problem_on(DEVICES[name], m, 4096, 4096, "bfloat16", fused=True) for m in range(1, 4097, 37)]
    sources = {
        step.source
        for problem in problems
        for step in Schedule(problem, Choice("triton")).steps
        if hasattr(step, "target")
    }
    assert len(sources) <= 12
    assert select(problems[-1], Choice()).algorithm.name.startswith("triton:")


def test_planning_never_imports_triton():
    script = """
import sys
from triton_engine.offline import *
for device in DEVICES.values():
    chosen = Schedule(problem_on(device, 512, 512, 512, "bfloat16"), Choice()).selection
    assert ("triton" in chosen.declined) == (device.name == "H100")
assert "triton" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", f"import sys; sys.path = {sys.path!r}\n{script}"], check=True)


@pytest.mark.parametrize("version", [None, "3.5.1"])
def test_without_triton_nvidia_carries_on_and_amd_says_what_to_install(monkeypatch, version):
    monkeypatch.setattr(compiler, "version", lambda: version)
    assert "triton" in select(problem_on(DEVICES["sm_80"], 64, 64, 64, "float16"), Choice()).declined
    with pytest.raises(anygemm.UnsupportedError, match="pip install 'triton>=3"):
        select(problem_on(DEVICES["gfx942"], 64, 64, 64, "float16"), Choice())


@pytest.mark.parametrize(
    ("a", "b"), [("float64", "bfloat16"), ("int8", "complex128"), ("float32", "float64")]
)
def test_a_narrow_factor_of_a_float64_sum_compiles(a, b):
    assert compiled_product(h100.problem(16, 64, 64, a, b))[1].asm["cubin"]


def test_a_64_bit_integer_stored_as_bfloat16_compiles():
    assert compiled_product(h100.problem(16, 64, 64, "int64", out_dtype="bfloat16"))[1].asm["cubin"]
