"""A slice of the stress run, and proof that it reports wrong values, crashes and hangs."""

import json

import pytest

from . import command, planted


@pytest.mark.parametrize("device", [[], pytest.param(["--gpu"], marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def test_a_slice(tmp_path, device):
    log, seeds = tmp_path / "log", 3 if device else 10
    arguments = ["--seeds", f"0:{seeds}", "--problems", "4", "--algorithms", "2", "--compile-share", "1"]
    arguments += ["--processes", "1", "--log", str(log), *device]
    assert command.main(arguments) == 0
    assert command.main(arguments) == 0  # which resumes, and finds nothing left to do
    assert [json.loads(line)[1]["problems"] for line in log.read_text().splitlines()] == [4] * seeds


def test_every_fault_can_still_be_planted():
    for name, fault in planted.FAULTS.items():
        for path, sound, _ in fault.edits:
            assert (planted.PACKAGE / path).read_text().count(sound) == 1, name


@pytest.mark.parametrize("name", ["cpu-sums-not-zeroed", "workspace-too-small", "hang"])
def test_a_planted_fault_is_caught(name):
    assert planted.sighting(name)
