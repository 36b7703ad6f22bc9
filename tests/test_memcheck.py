"""No GPU kernel touches memory outside its arrays, by compute-sanitizer's account."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_every_family_of_kernels_is_clean():
    import torch

    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    workload = Path(__file__).with_name("memcheck_workload.py")
    # A launch from a thread with no context fails by design, and is retried: that is no memory error.
    tool = ["compute-sanitizer", "--tool=memcheck", "--report-api-errors=no", "--error-exitcode=1"]
    run = subprocess.run(
        [*tool, sys.executable, workload],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # gives each array bounds of its own
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]
    assert "ERROR SUMMARY: 0 errors" in run.stdout
    assert "cublaslt" in run.stdout  # the last case
