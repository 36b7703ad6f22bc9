"""Compiling with each supported NVRTC in one process."""

import functools

import pytest

from anygemm._runtime.cuda import libraries, nvrtc

VERSIONS = ["12.8", "13"]
_load = libraries.load


@functools.cache
def _nvrtc(version):
    usual = _load("nvrtc")  # first, as pathfinder takes whichever copy is already loaded
    return libraries.cuda12_copy("nvrtc") if version.startswith("12") else usual


def use(version, monkeypatch):
    """The `test` extra installs both. A machine that lacks one skips its tests."""
    pytest.importorskip("cuda.pathfinder")
    library = _nvrtc(version)
    monkeypatch.setattr(libraries, "load", lambda name: library if name == "nvrtc" else _load(name))
    if library is None or not nvrtc.version().startswith(version):
        pytest.skip(f"needs NVRTC {version}")
