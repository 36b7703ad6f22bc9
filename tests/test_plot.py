"""`anygemm bench --plot`, from saved results."""

import json
import sys
from pathlib import Path

import pytest

from anygemm._cli.bench import plot, results
from anygemm._cli.main import main

SAMPLE = Path(__file__).with_name("samples") / "bench-1.json"


def saved(path, change):
    record = json.loads(SAMPLE.read_text())
    change(record["devices"]["cpu"])
    path.write_text(json.dumps(record))
    return str(path)


def test_each_machine_gets_its_means_and_rates(tmp_path):
    pytest.importorskip("matplotlib")

    def spoil_a_case(run):
        run["groups"] = {"call": run["groups"]["call"]}
        run["groups"]["call"]["cases"][0]["fault"] = "wrong"

    def without_peers(run):
        run["machine"] = "another $machine$"
        for group in run["groups"].values():
            for case in group["cases"]:
                case.update(ratio=None, share_of_peak=None)

    paths = [SAMPLE, saved(tmp_path / "later", spoil_a_case), saved(tmp_path / "other", without_peers)]
    first, second = plot.draw(results.read(paths), tmp_path / "picture.png").subfigs
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
    ratios, roofline = first.axes
    assert [text.get_text() for text in ratios.texts] == ["1.60", "1.02", "2.72"]
    (dots,) = (line.get_xydata() for line in roofline.lines if line.get_label() == "bfloat16")
    assert dots.tolist() == [[16, pytest.approx(2 * 8 * 64 * 64 * 32 / 47991, rel=1e-4)]]
    assert [axes.axison for axes in second.axes] == [False, True]


def test_the_command_draws_to_a_default_name(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    assert main(["bench", "--plot", "--from-json", str(SAMPLE)]) == 0
    assert (tmp_path / "anygemm-bench.png").exists()


def test_without_matplotlib_nothing_is_measured(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["bench", "--plot"]) == 2
    printed = capsys.readouterr()
    assert not printed.out and "pip install matplotlib" in printed.err
