"""When a kernel does not compile, another algorithm runs."""

from types import SimpleNamespace

import pytest

import anygemm
from anygemm._api.epilogue import trace_of
from anygemm._core.errors import CompileError
from anygemm._engines.cublaslt.step import MatmulStep
from anygemm._engines.triton import compiler, maps, step
from anygemm._planner import tune
from anygemm._planner.explain import explain
from anygemm._planner.schedule import Schedule, loaded_schedule
from anygemm._planner.select import Choice
from anygemm._runtime import cache, gpus
from anygemm._runtime.cuda import nvrtc
from anygemm._runtime.cuda.launch import CudaStep

from .offline import CARDS, RADEONS, problem_on

pytest.importorskip("triton")

FUSED = problem_on(CARDS["RTX 4090"], 4096, 4096, 1024, "bfloat16", fused=True)
ON_A_RADEON = FUSED._replace(device=RADEONS["gfx1100"])


def authors(schedule):
    return [author for _, author in schedule.authored]


@pytest.fixture
def broken(monkeypatch, tmp_path):
    """Triton fails on kernels whose names hold a word of this list. All else loads, on no GPU."""
    words = []

    def compiled(source, target):
        if any(word in source.name for word in words):
            raise RuntimeError("PassManager::run failed")
        return SimpleNamespace(metadata=SimpleNamespace(num_warps=4, shared=0), kernel=b"")

    runtime = SimpleNamespace(load_function=lambda *_: 1, prepare_launch=lambda *_: print)
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "compiled", compiled)
    monkeypatch.setattr(step, "_function", step._function.__wrapped__)
    monkeypatch.setattr(gpus, "runtime", lambda kind: runtime)
    monkeypatch.setattr(cache, "warn", cache.warn.__wrapped__)
    for kind in (CudaStep, MatmulStep):
        monkeypatch.setattr(kind, "load", lambda self: print)
    return words


def fallen_back(problem, **choice):
    with pytest.warns(RuntimeWarning, match=r"failed to compile.*PassManager"):
        kernel, launches, _ = loaded_schedule(problem, Choice(**choice))
    assert len(launches) == len(kernel.steps)
    return kernel


@pytest.mark.parametrize("problem", [FUSED, ON_A_RADEON], ids=["nvidia", "amd"])
def test_the_next_algorithm_runs_and_explain_says_why(broken, problem):
    first = Schedule(problem, Choice())
    broken.append(first.steps[0].source.name)
    kernel = fallen_back(problem)
    assert kernel.selection.algorithm == first.selection.candidates[1]
    assert f"{first.selection.algorithm.name} declined: Triton" in explain(problem, kernel)


def test_nvidia_carries_on_when_triton_compiles_nothing(broken):
    broken.append("triton")
    assert {name.partition(":")[0] for name in authors(fallen_back(FUSED))} == {"cublaslt", "cuda"}


def test_a_failed_pass_is_replaced_and_the_product_stays(broken, monkeypatch):
    monkeypatch.setattr(maps, "seconds", lambda problem: 0.0)
    row_sums = trace_of(lambda z: anygemm.ops.sum(z, axis=-1), 0)
    problem = problem_on(CARDS["A100"], 512, 512, 512, "float16", epilogue=row_sums)
    product, second_pass = authors(Schedule(problem, Choice("triton")))
    assert second_pass == "triton:map"
    broken.append("reduce")
    assert authors(fallen_back(problem, engine="triton")) == [product, "cuda:map"]


def test_the_error_stands_where_nothing_may_stand_in(broken):
    broken.append("triton")
    named = Choice(algorithm=Schedule(FUSED, Choice()).selection.algorithm.name)
    for problem, choice in [
        (ON_A_RADEON, Choice()),
        (FUSED, named),
        (FUSED._replace(invariant=True), Choice()),
    ]:
        with pytest.raises(CompileError, match=r"could not compile anygemm_triton_product.*PassManager"):
            loaded_schedule(problem, choice)


def test_tuning_leaves_out_what_does_not_compile(broken):
    broken.append("triton")
    kernels = {engine: Schedule(FUSED, Choice(engine)) for engine in ("triton", "cuda")}
    assert list(tune._loaded(kernels, in_parallel=False)) == ["cuda"]


def test_nvrtcs_failures_are_of_the_same_kind():
    pytest.importorskip("cuda.pathfinder")
    with pytest.raises(CompileError, match="no such tile"):
        nvrtc.compile(nvrtc.CudaSource("#error no such tile"), (8, 0))
