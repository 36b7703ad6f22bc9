"""The native launcher, against a stand-in driver that is compiled with the header that Triton ships."""

import ctypes
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from cuda_engines.test_runtime import FIELDS, MAP

from anygemm import UnsupportedError
from anygemm._runtime.cuda import driver, launcher, tensor_maps
from anygemm._runtime.drivers import LaunchGeometry

GEOMETRY = LaunchGeometry((5, 6), 384, 1024, is_dependent=True, cluster=2)
POINTERS, NUMBERS, STREAM = [1 << 46, 1 << 40], [-(2**62), -0.25], 1 << 41
OWN_CONTEXT, ANOTHER_GPUS_CONTEXT, NO_CONTEXT = 100, 200, 0


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    headers = Path(pytest.importorskip("triton").__path__[0], "backends/nvidia/include")
    source, built = Path(__file__).with_name("cuda_stand_in.c"), tmp_path_factory.mktemp("cuda") / "driver.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-w", f"-I{headers}", source, "-o", built], check=True)
    return ctypes.CDLL(built)


@pytest.fixture
def library(stand_in, monkeypatch):
    monkeypatch.setattr(driver, "library", lambda: stand_in)
    monkeypatch.setattr(driver, "primary_context", lambda ordinal: ctypes.c_void_p(OWN_CONTEXT))
    variable(stand_in, "contexts").value = OWN_CONTEXT
    return stand_in


def variable(library, name):
    return ctypes.c_long.in_dll(library, name)


def prepared(geometry=GEOMETRY):
    return launcher.prepare(0, 77, geometry, FIELDS, as_one_struct=True)


@pytest.mark.parametrize("current", [OWN_CONTEXT, ANOTHER_GPUS_CONTEXT, NO_CONTEXT])
@pytest.mark.parametrize("substitutes", [True, False])
def test_all_arrives_in_one_launch_whichever_gpu_is_current(library, monkeypatch, substitutes, current):
    if not substitutes:
        monkeypatch.setattr(tensor_maps, "after_address", lambda field: None)
    launch = prepared()
    launch([8, 16], (1, 2.0), 0)
    variable(library, "contexts").value = current
    variable(library, "launches").value = 0
    launch(POINTERS, NUMBERS, STREAM)
    assert [variable(library, name).value for name in ("launches", "depth", "contexts")] == [1, 0, current]
    assert list((ctypes.c_long * 10).in_dll(library, "seen")) == [
        5,
        6,
        1,
        384,
        1024,
        STREAM,
        77,
        current != OWN_CONTEXT,
        1,
        2,
    ]
    encoded = struct.pack("=5Q88x", POINTERS[1] + 32, 0, 64, 128, 8)
    expected = struct.pack("=B127x128s3i4xdh6xqQ80x", 7, encoded, 1, -2, 3, -0.25, -5, -(2**62), POINTERS[0])
    assert bytes((ctypes.c_char * 384).in_dll(library, "arguments")) == expected


@pytest.mark.parametrize(("current", "pushes"), [(OWN_CONTEXT, 0), (ANOTHER_GPUS_CONTEXT, 1)])
def test_a_launch_runs_no_python_and_switches_context_only_if_it_must(library, current, pushes):
    launch, events = prepared(), []
    variable(library, "contexts").value, variable(library, "pushes").value = current, 0
    sys.setprofile(lambda frame, event, argument: events.append(event))
    launch(POINTERS, NUMBERS, STREAM)
    sys.setprofile(None)
    assert "call" not in events and variable(library, "pushes").value == pushes


@pytest.mark.parametrize("current", [OWN_CONTEXT, ANOTHER_GPUS_CONTEXT])
def test_every_failure_is_raised_and_keeps_no_reference(library, current):
    variable(library, "contexts").value = current
    launch, number = prepared(), float("0.5")
    references = sys.getrefcount(number)
    variable(library, "failures").value = 1
    with pytest.raises(RuntimeError, match="launching a kernel failed: no context"):
        launch(POINTERS, [1, number], 0)
    for error, call in [
        (IndexError, (POINTERS[:1], NUMBERS, 0)),
        (TypeError, (POINTERS, [number, number], 0)),
        (TypeError, (POINTERS, NUMBERS, None)),
        (TypeError, (POINTERS, NUMBERS)),
    ]:
        with pytest.raises(error):
            launch(*call)
    assert sys.getrefcount(number) == references
    assert variable(library, "depth").value == 0
    with pytest.raises(UnsupportedError, match="too large"):
        prepared(GEOMETRY._replace(grid=2**31))
    with pytest.raises(RuntimeError, match="cuEventQuery"):
        launcher.RUNTIME.has_passed(0, 1)


@pytest.mark.parametrize(("rows", "is_large"), [(1023, False), (1024, True)])
def test_a_tensor_under_128_kib_is_never_marked_as_large(library, rows, is_large):
    assert any(tensor_maps.encode(MAP._replace(dims=(64, rows)), 256)[8:16]) == is_large
