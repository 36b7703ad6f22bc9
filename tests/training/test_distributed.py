import os
import subprocess
import sys
from pathlib import Path


def test_dtensors_ddp_and_fsdp_on_two_ranks(tmp_path):
    search_path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {"PYTHONPATH": search_path, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "training.two_ranks"]
    ranks = [
        subprocess.Popen([*command, rank, tmp_path / "store"], env=os.environ | variables) for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
