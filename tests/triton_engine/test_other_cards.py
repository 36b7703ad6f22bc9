"""What is chosen on cards that we never timed, and whether it fits their shared memory and registers."""

import re
import subprocess

import pytest
from hopper.offline import H100, array
from hopper.offline import problem as h100_problem

import anygemm
from anygemm._engines.triton import compiler
from anygemm._planner import wisdom
from anygemm._planner.explain import explain
from anygemm._planner.schedule import Schedule
from anygemm._planner.select import Choice, select
from anygemm._runtime.gpus import was_timed

from .offline import CARDS, RADEONS, compiled_product, problem_on

triton = pytest.importorskip("triton")

SHAPES = [(8192, 8192, 8192), (4096, 14336, 4096), (1000, 3000, 500), (128, 4096, 4096), (1, 4096, 4096)]
each_card = pytest.mark.parametrize("device", CARDS.values(), ids=CARDS)


def chosen(problem, **choice):
    return Schedule(problem, Choice(**choice)).selection.algorithm.name


def test_only_the_h100_and_h200_were_timed():
    for name in ("NVIDIA H100 PCIe", "NVIDIA H200", "NVIDIA GH200 480GB"):
        assert was_timed(H100._replace(name=name))
    assert not any(map(was_timed, [*CARDS.values(), *RADEONS.values()]))


@each_card
def test_what_cublaslt_does_unaided_goes_to_it(device):
    problems = [
        problem_on(device, *shape, dtype, layout)
        for shape in SHAPES
        for dtype in ("float16", "bfloat16", "float32", "float64")
        for layout in ("nt", "nn", "tn")
    ]
    problems += [
        problem_on(device, 4096, 4096, 4096, "int8"),
        problem_on(device, 4096, 4096, 4096, "float32", precision="tf32"),
        h100_problem(4096, 4096, 4096, bias=array((4096,)))._replace(device=device),
        h100_problem(512, 512, 64, batch=(96,))._replace(device=device),
    ]
    for problem in problems:
        built = Schedule(problem, Choice())
        assert [author for _, author in built.authored] == ["cublaslt:0"], problem
    assert "cuda was not chosen: it was never timed on this GPU" in explain(problem, built)


@each_card
def test_a_copy_or_a_pass_leaves_the_choice_to_the_estimates(device):
    with_a_pass = problem_on(device, 4096, 4096, 1024, "bfloat16", fused=True)
    with_a_copy = h100_problem(1, 4096, 4096, "float16", "int8")._replace(device=device)
    for problem in (with_a_pass, with_a_copy):
        selection = select(problem, Choice())
        assert selection.algorithm.seconds == min(each.seconds for each in selection.candidates)
        assert not selection.algorithm.name.startswith("cublaslt")


def test_the_h100_still_chooses_by_estimate():
    assert chosen(problem_on(H100, 1, 4096, 4096, "float32")) == "cuda:skinny"


def test_a_name_invariance_and_a_tuned_winner_come_before_the_rule(monkeypatch):
    problem = problem_on(CARDS["A100"], 4096, 4096, 4096, "float16")
    by_name = chosen(problem, engine="triton")
    assert by_name.startswith("triton:") and chosen(problem._replace(invariant=True)).startswith("triton:")
    winner = type("Stored", (), {"algorithm": by_name})
    monkeypatch.setattr(wisdom, "lookup", lambda *_: winner)
    assert chosen(problem) == by_name


def spilled_registers(kernel, folder):
    if "amdgcn" in kernel.asm:
        return int(re.search(r"\.vgpr_spill_count:\s+(\d+)", kernel.asm["amdgcn"])[1])
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1]) // 4


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("name", ["A100", "RTX 3090", "RTX 4090", "L4", "B200", "B300", *RADEONS])
def test_tritons_tile_fits_shared_memory_and_registers(name, dtype, tmp_path):
    device = (CARDS | RADEONS)[name]
    problem = problem_on(device, 4096, 4096, 4096, dtype, fused=dtype == "bfloat16")
    if name == "gfx1030" and not re.match(r"3\.[678]\.", compiler.version()):
        pytest.skip("this Triton has no such target")
    step, kernel = compiled_product(problem)
    assert kernel.metadata.shared <= device.shared_bytes
    assert kernel.metadata.num_stages == step.source.stages >= (2 if name in RADEONS else 3)
    assert step.source.name.encode() in kernel.kernel
    # Half of a thread's registers hold the largest tile's sums, and a few of its other values may go.
    assert spilled_registers(kernel, tmp_path) <= (12 if "128x256" in step.description else 2)


def test_a_radeon_without_matrix_units_gets_a_small_tile_or_the_triton_to_install(monkeypatch):
    problem = problem_on(RADEONS["gfx1030"], 4096, 4096, 4096, "float16")
    monkeypatch.setattr(compiler, "version", lambda: "3.8.0")
    assert chosen(problem) == "triton:64x64x16"
    monkeypatch.setattr(compiler, "version", lambda: "3.9.0")
    with pytest.raises(
        anygemm.UnsupportedError, match=re.escape("gfx1030: run `pip install 'triton>=3.6,<3.9'")
    ):
        chosen(problem)
