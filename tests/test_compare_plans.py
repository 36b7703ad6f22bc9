"""tools/compare_plans.py finds a changed kernel, and only in the plans that run it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_a_changed_kernel_is_reported(tmp_path):
    copy = shutil.copytree(ROOT / "src/anygemm", tmp_path / "src/anygemm")
    kernel = copy / "_engines/cpu/small/tiny.py"
    kernel.write_text(kernel.read_text().replace("_PREFETCH_BYTES = 2048", "_PREFETCH_BYTES = 1024"))
    command = [sys.executable, ROOT / "tools/compare_plans.py", ROOT, tmp_path, "--targets", "avx2"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 1
    assert set(re.findall(r"^  (.*)", finished.stdout, re.M)) == {
        "step 1 (cpu: kernel for tiny matrices (avx2)) has other code"
    }
