"""The bindings of the HIP runtime, against a stand-in that is compiled with the headers that Triton ships."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

from anygemm._engines.triton import compiler
from anygemm._planner.schedule import Schedule
from anygemm._planner.select import Choice
from anygemm._runtime import gpus, hip

from .offline import problem_on

triton = pytest.importorskip("triton")


@pytest.fixture
def library(tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    headers, built = Path(triton.__path__[0], "backends/amd/include"), tmp_path / "stand_in.so"
    source = Path(__file__).with_name("hip_stand_in.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-w", f"-I{headers}", source, "-o", built], check=True)
    loaded = ctypes.CDLL(built)
    monkeypatch.setattr(hip, "library", lambda: loaded)
    yield loaded
    hip.device.cache_clear()


def test_a_launch_on_the_second_gpu(library):
    device = hip.device(1)
    assert device == ("hip", 1, "MI300X", (0, 0), 304, 65536, 2.6624e12, "gfx942")
    (step,) = Schedule(problem_on(device, 16, 640, 64, "float16"), Choice()).steps
    step.load()([256, 512, 768], (), 1 << 41)
    shared_bytes = compiler.binary(step.source, step.target).shared_bytes
    assert list((ctypes.c_long * 6).in_dll(library, "launched")) == [1, 10, 256, shared_bytes, 1 << 41, 10]
    assert ctypes.c_int.in_dll(library, "current").value == 0
    with pytest.raises(MemoryError, match="hipMalloc failed: no room"):
        gpus.runtime("hip").allocate(1, 64, in_order=False)
