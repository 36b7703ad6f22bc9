"""A profile shows the library, the engine, the tile and the types."""

import pytest
from hopper import offline

import anygemm
from anygemm._runtime.cuda import nvrtc

from .support import H100, kernel, product
from .test_compiling import CASES


def names(built):
    return [step.source.name if hasattr(step, "target") else step.entry for step in built.steps]


@pytest.mark.parametrize(
    ("problem", "algorithm", "expected"),
    [
        (
            offline.problem(4096, 4096, 4096, out_dtype="float32"),
            "hopper:pingpong,tile=128x192",
            "anygemm_hopper_pingpong_128x192x64_bfloat16_to_float32",
        ),
        (
            product(999, 999, 999, "float16", "int8"),
            "cuda:tiled-64",
            "anygemm_cuda_tiled_64x64_float16_int8_to_float16",
        ),
    ],
)
def test_the_binary_has_the_name(problem, algorithm, expected):
    pytest.importorskip("cuda.pathfinder")
    offered = kernel(problem, algorithm.partition(":")[0]).selection.candidates
    (step,) = kernel(
        problem, None, next(each.name for each in offered if each.name.startswith(algorithm))
    ).steps
    assert f"entry function '{expected}'" in nvrtc.compile_with_log(step.named_source, (9, 0))[1]


@pytest.mark.parametrize("engine", ["hopper", "cuda", "triton"])
def test_every_step_of_a_product_is_named(engine):
    if engine == "triton":
        pytest.importorskip("triton")
    problem = offline.problem(
        512, 512, 511, "float32", precision="split", epilogue=lambda z: anygemm.ops.sum(z, axis=-1)
    )
    found = names(kernel(problem, engine))
    assert any(name.startswith(f"anygemm_{engine}_") for name in found) and len(found) > 1
    assert all(name.startswith("anygemm_") and "_to_" in name and name.isidentifier() for name in found)


def test_the_cuda_engines_kernels_have_different_names():
    found = [names(kernel(make(H100), algorithm=algorithm))[0] for make, algorithm in CASES.values()]
    assert len(set(found)) == len(found)
    kinds = {"permute", "pointwise", "transpose", "reduce", "skinny", "tiny", "tiled"}
    assert {name.removeprefix("anygemm_cuda_").partition("_")[0] for name in found} == kinds


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["hopper", "cuda", "triton"])
def test_a_profile_shows_the_name(engine):
    import torch

    if engine == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper")
    a = torch.ones(256, 256, dtype=torch.float16, device="cuda")
    plan = anygemm.plan(a, a, engine=engine)
    plan(a, a)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        plan(a, a)
        torch.cuda.synchronize()
    assert any(event.name.startswith(f"anygemm_{engine}_") for event in profile.events())
