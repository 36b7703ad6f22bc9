"""Options that run the suite on another framework's arrays, or with another machine's engines or NVRTC."""

import functools
import os

import pytest

from . import harness
from .frameworks import STAND_INS

# What these tests ask of an array, the stand-in lacks.
_NEEDS_TENSORS = (
    "stride_of_an_axis",
    "not_copied_out",
    "expanded_out",
    "lazy_conjugation",
    "two_to_the_31_elements",
)
_NEEDS_OUT = ("a_bad_call", "squared_into_themselves", "out_may_overlap")
_NEEDS_NUMBERS = ("ordered_by_its_value",)
_NOT_FOR = {
    "cupy": _NEEDS_TENSORS,
    "dlpack": (*_NEEDS_TENSORS, "highest_rank"),
    "jax": _NEEDS_TENSORS + _NEEDS_OUT + _NEEDS_NUMBERS,
}


def add_options(parser):
    parser.addoption("--arrays", choices=list(STAND_INS), help="run the conformance suite on these arrays")
    parser.addoption("--machine", choices=["amd", "ampere"], help="use only such a machine's GPU engines")
    parser.addoption("--nvrtc12", action="store_true", help="compile with CUDA 12's NVRTC, beside CUDA 13's")


def configure(config):
    machine = config.getoption("machine")
    if machine or config.getoption("arrays"):
        harness.only_the_best = True  # the plain run has checked the other algorithms
    if machine:
        _pretend(machine)
    if config.getoption("nvrtc12"):
        _use_nvrtc12()


def _use_nvrtc12():
    from anygemm._runtime.cuda import libraries

    libraries.load("nvrtc")  # first, or frameworks would find the older one loaded and take it
    usual, older = libraries.load, libraries.cuda12_copy("nvrtc")
    if older is None:
        raise pytest.UsageError("--nvrtc12 needs the package nvidia-cuda-nvrtc-cu12")
    libraries.load = functools.wraps(usual.__wrapped__)(
        lambda name: older if name == "nvrtc" else usual(name)
    )


def _pretend(machine):
    """Triton writes Ampere's code for the GPU that is here, in the tiles that an MI300X has room for."""
    from anygemm import _engines
    from anygemm._engines.triton import targets
    from anygemm._planner import select

    for absent in ("hopper", "cuda", "cublaslt") if machine == "amd" else ("hopper",):
        _engines.DEVICE_KINDS[absent] = ()
    select.HOPPER, select.was_timed = None, lambda device: False
    os.environ["TRITON_OVERRIDE_ARCH"] = "sm80"
    real = targets.target_of
    targets.target_of = lambda device: real(device)._replace(has_tma=False, shared_bytes=65536)


def substitute_arrays(config, items):
    """Keep the tests that take a backend, and give them the stand-in."""
    name = config.getoption("arrays")
    if name is None:
        return
    kept = []
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        stand_in = STAND_INS[name].get(parameters.get("backend"))
        if stand_in and "conformance" in item.nodeid:
            parameters["backend"] = stand_in
            if any(words in item.name for words in _NOT_FOR[name]):
                item.add_marker(
                    pytest.mark.skip(f"needs views, numbers or `out` that the {name} backend lacks")
                )
            kept.append(item)
    items[:] = kept
