"""Drivers, libraries and cards whose versions differ."""

import pytest

import anygemm
from anygemm._planner.schedule import loaded_schedule
from anygemm._planner.select import Choice
from anygemm._runtime.cuda import driver, libraries, nvrtc

from . import toolchains
from .support import H100, kernel, product

uncached_load = libraries.load.__wrapped__


def pretend_driver(monkeypatch, *version):
    monkeypatch.setattr(driver, "device_count", lambda: 1)
    monkeypatch.setattr(driver, "version", lambda: version)
    monkeypatch.setattr(libraries, "load", uncached_load)


@pytest.mark.parametrize(("cuda", "expected"), [((12, 2), "12.8"), ((12, 9), "12.8"), ((13, 0), "13")])
def test_of_two_toolkits_the_newest_that_the_driver_runs_is_used(monkeypatch, cuda, expected):
    for version in toolchains.VERSIONS:
        toolchains.use(version, monkeypatch)
    pretend_driver(monkeypatch, *cuda)
    assert nvrtc.version().startswith(expected)


def test_a_toolkit_newer_than_the_driver_gets_one_error_that_names_the_cure(monkeypatch):
    toolchains.use("13", monkeypatch)
    pretend_driver(monkeypatch, 12, 8)
    monkeypatch.setattr(libraries, "cuda12_copy", lambda name: None)
    with pytest.raises(anygemm.UnsupportedError) as caught:
        loaded_schedule(
            product(64, 64, 72, "bfloat16", device=H100._replace(ordinal=9), invariant=True), Choice()
        )
    assert str(caught.value) == (
        "NVIDIA's nvrtc library is from CUDA 13, but the driver runs only CUDA 12: run "
        '`pip install ".[cuda12]"` in the anygemm checkout, or update the driver to release 580 or later'
    )
    assert libraries.versions()["NVRTC"] == str(caught.value)


def test_a_missing_library_names_the_extra_that_suits_the_driver(monkeypatch):
    pathfinder = pytest.importorskip("cuda.pathfinder")

    def find_nothing(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    pretend_driver(monkeypatch, 12, 4)
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", find_nothing)
    with pytest.raises(anygemm.UnsupportedError, match=r"cublasLt .* not found.*\[cuda12\]"):
        libraries.load("cublasLt")


def test_a_driver_before_cuda_12_is_refused_by_every_engine(monkeypatch):
    pretend_driver(monkeypatch, 11, 8)
    for load in (lambda: libraries.load("nvrtc"), lambda: driver.load_function(0, b"", "kernel")):
        with pytest.raises(anygemm.UnsupportedError, match=r"CUDA 11\.8.*update the driver to release 525"):
            load()


@pytest.mark.parametrize(
    ("version", "capability", "target"),
    [("12.8", (10, 3), "sm_100"), ("12.8", (12, 1), "sm_120"), ("13", (19, 0), "sm_1")],
)
def test_a_card_newer_than_nvrtc_gets_an_older_targets_ptx(monkeypatch, version, capability, target):
    toolchains.use(version, monkeypatch)
    (step,) = kernel(product(99, 99, 99, "float32", device=H100._replace(capability=capability))).steps[:1]
    image = nvrtc.compile(step.named_source, capability)
    assert f".target {target}".encode() in image and f".entry {step.entry}(".encode() in image
    assert image.endswith(b"\0")  # the driver reads it as a C string
    assert b"griddepcontrol.wait" in image  # it is launched as a dependent


def test_a_card_older_than_nvrtc_is_told_the_minimum(monkeypatch):
    toolchains.use("13", monkeypatch)
    with pytest.raises(anygemm.UnsupportedError, match=r"capability 7\.0; anygemm needs 7\.5"):
        nvrtc.compile(nvrtc.CudaSource(""), (7, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("version", toolchains.VERSIONS)
def test_ptx_runs(monkeypatch, version):
    import torch

    toolchains.use(version, monkeypatch)
    monkeypatch.setattr(nvrtc, "target", lambda capability: f"compute_{capability[0]}0")
    a, b = (torch.randint(-3, 4, shape).double() for shape in [(70, 40), (40, 50)])
    shift = 4321 + float(version)  # makes a kernel that no other test has loaded
    plan = anygemm.plan(a.cuda(), b.cuda(), epilogue=lambda z: z + shift, algorithm="cuda:tiled-32")
    assert plan(a.cuda(), b.cuda()).cpu().equal(a @ b + shift)
