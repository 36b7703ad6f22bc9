"""The commands, run as a user runs them, and the parts of the benchmark that decide what it reports."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import anygemm
from anygemm._cli import operands, shapes, terminal
from anygemm._cli.bench import contenders, measure, timing
from anygemm._cli.bench.check import PEER_RELATIVE_ERROR, Reference
from anygemm._cli.bench.groups import GROUPS, Group
from anygemm._cli.bench.report import Report
from anygemm._cli.bench.worker import Worker, WorkerError
from anygemm._cli.case import Case
from anygemm._cli.fusions import FUSIONS
from anygemm._cli.main import main, parser
from anygemm._core import dtypes

COMMAND = [sys.executable, "-m", "anygemm"]
SAMPLE = Path(__file__).with_name("samples") / "shapes.csv"


@pytest.fixture
def shape_file(tmp_path):
    path = tmp_path / "shapes.csv"
    path.write_text("m,n,k,trans_b\n4,200,300,1\n8,96,300,1\n")
    return str(path)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_info(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    for part in (anygemm.__version__, np.__version__, "hopper", "NVRTC", os.environ["ANYGEMM_CACHE_DIR"]):
        assert part in text


def test_explain_prints_the_plan_of_the_call_that_it_describes(capsys):
    assert main(["explain", "33", "64", "50", "--device", "cpu", "--epilogue", "bias+gelu"]) == 0
    a, weight = np.ones((33, 50), np.float32), np.ones((64, 50), np.float32)
    plan = anygemm.plan(a, weight.T, bias=weight[:, 0].copy(), epilogue=anygemm.ops.gelu)
    assert capsys.readouterr().out.startswith(plan.explain())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("explain 4 4 4 --device cpu --engine hopper", "hopper"),
        ("explain 4 5 4 --device cpu --epilogue swiglu", "even"),
        ("tune --shapes missing.csv", "missing.csv"),
        ("bench --device cpu --group odd", "no group 'odd'.*dense"),
        ("bench --device cpu --json missing/out.json", "missing/out.json: No such"),
        ("bench --device cpu --model gpt2", "no model 'gpt2'.*smollm2"),
        ("bench --seed 3", "--seed has a meaning only with --group sweep"),
        ("bench --dtype int8", "--dtype has a meaning only with --shapes"),
        ("bench --plot picture.gif", "ends in .png"),
        (f"bench --plot --from-json {__file__}", "test_cli.py: it is not what"),
        (f"bench --shapes {SAMPLE} --max-operations 1e3", "the smallest takes 1048576"),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, message):
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line)


@pytest.mark.parametrize(
    "shape", ["8x64x32", "8X64X32", "8\N{MULTIPLICATION SIGN}64\N{MULTIPLICATION SIGN}32", "8,64,32"]
)
def test_explain_takes_a_shape_in_one_word(capsys, shape):
    assert main(["explain", "--device", "cpu", shape, "--dtype", "fp16"]) == 0
    assert "M=8 N=64 K=32, float16 by float16" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["explain 1 1 1", "tune --shapes x", "bench"])
def test_types_go_by_their_usual_names(command, capsys):
    usual = {"fp16": "float16", "BF16": "bfloat16", "half": "float16", "f32": "float32", "fp64": "float64"}
    usual |= {"fp8": "float8_e4m3fn", "e5m2": "float8_e5m2", "u8": "uint8", "torch.int8": "int8"}
    for word, name in usual.items():
        assert parser().parse_args([*command.split(), "--dtype", word]).dtype in (name, [name])
        assert shapes.parse(f"m,n,k,dtype\n1,1,1,{word}".encode(), "bool")[0].dtype == name
    with pytest.raises(SystemExit):
        main([*command.split(), "--dtype", "fp17"])
    assert "'fp17'" in capsys.readouterr().err


def test_bench_takes_as_many_threads_as_the_library(capsys):
    assert parser().parse_args(["bench", "--threads", "1024"]).threads == 1024
    with pytest.raises(SystemExit):
        main(["bench", "--threads", "1025"])
    assert "limit of 1024" in capsys.readouterr().err


def test_tune_stores_winners_that_a_second_run_and_explain_find(capsys, own_cache, shape_file):
    tune = ["tune", "--device", "cpu", "--shapes", shape_file]
    assert main(tune) == 0
    assert "2 of 2 shapes" in capsys.readouterr().out
    assert subprocess.check_output([*COMMAND, *tune], text=True).count("stored earlier") == 2
    assert main(["explain", "4", "200", "300", "--device", "cpu"]) == 0
    assert "tuning" in capsys.readouterr().out


def test_tune_stops_when_its_budget_is_spent(capsys, own_cache, shape_file):
    assert main(["tune", "--device", "cpu", "--shapes", shape_file, "--budget", "1e-12"]) == 0
    assert "0 of 2 shapes" in capsys.readouterr().out


def test_ctrl_c_keeps_what_was_tuned(own_cache, tmp_path):
    path = tmp_path / "many.csv"
    path.write_text("m,n,k,trans_b\n" + "".join(f"4,96,{k},1\n" for k in range(300, 900)))
    command = [*COMMAND, "tune", "--device", "cpu", "--shapes", path]
    # A shell starts its background jobs with the signal ignored.
    listen = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, preexec_fn=listen) as process:
        assert process.stdout.readline().startswith("4x96x300")
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate()
    assert (process.returncode, errors) == (130, "anygemm: interrupted\n")
    assert "Run the command again" in output
    assert "k=300" in (own_cache / "tuning.json").read_text()


@pytest.fixture
def without_torch(tmp_path, monkeypatch):
    """For the workers, which then start seconds sooner too."""
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def bench_groups(tmp_path, device, *arguments):
    report = tmp_path / "report.json"
    assert main(["bench", "--device", device, "--rounds", "2", "--json", str(report), *arguments]) == 0
    return json.loads(report.read_text())["devices"][device]["groups"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bench_reports_each_shape(capsys, tmp_path, shape_file, device):
    (group,) = bench_groups(tmp_path, device, "--shapes", shape_file).values()
    first, second = cases = group["cases"]
    assert [(case["m"], case["layout"], case["fault"]) for case in cases] == [
        (4, "nt", None),
        (8, "nt", None),
    ]
    assert group["mean"] == pytest.approx(np.sqrt(first["ratio"] * second["ratio"]))
    assert (group["target"], group["floor"]) == {"cpu": (1.05, 0.85), "cuda": (1.10, 0.92)}[device]
    text = capsys.readouterr().out
    assert all(case["algorithm"] in text and case["peer"] in text for case in cases)


def test_bench_takes_several_types_and_a_limit_with_numpy_alone(tmp_path, shape_file, without_torch):
    limit = ["--max-operations", str(2 * 8 * 96 * 300)]
    groups = bench_groups(tmp_path, "cpu", "--shapes", shape_file, "--dtype", "bfloat16", "float32", *limit)
    assert {name: [(case["m"], case["peer"]) for case in x["cases"]] for name, x in groups.items()} == {
        "shapes-bfloat16": [(8, "numpy via float32")],
        "shapes-float32": [(8, "numpy")],
    }


def test_the_gain_of_tuning_is_the_final_race_and_nothing_is_stored(monkeypatch, own_cache):
    def last_wins(entries, threads, pace):
        times = [[1.0]] * (len(entries) - 1) + [[0.1 if pace is timing.HEAT else 0.8]]
        return [timing.Timed(t, x.function(*x.arguments[0])) for t, x in zip(times, entries, strict=True)]

    monkeypatch.setattr(timing, "race_on_host", last_wins)
    monkeypatch.setattr(contenders, "peers", lambda *given: [])
    case = Case(8, 96, 300, "float32", fusion="bias")
    outcome = measure.measure(case, Group(1, 1, ()), measure.Settings("cpu", against_tuned=True))
    default, *_, last = outcome.algorithm_seconds
    assert outcome.fault is None and (outcome.algorithm, outcome.best_algorithm) == (default, last)
    assert outcome.tuning_gain == 1.25 and not (own_cache / "tuning.json").exists()


@pytest.mark.parametrize(
    ("shows_targets", "ending"),
    [(True, "lowest 0.100 (floor 0.25), 2 of 20 below it: missed"), (False, "long: mean 0.83, lowest 0.10")],
)
def test_a_long_group_ends_with_its_worst_tenth(capsys, shows_targets, ending):
    cases = [Case(m, 8, 8, "float32") for m in range(1, 21)]
    report = Report(terminal.console(), shows_targets)
    report.start_device(measure.Settings("cpu"), "a processor")
    report.start_group("long", Group(0.1, 0.25, cases))
    for case in cases:
        ratio = 2.1 - case.m / 10
        report.add_case("long", case, measure.Outcome(None, "x", 1.0, "peer", ratio, {"peer": ratio}))
    report.finish_group("long")
    *worst, verdict = capsys.readouterr().out.split("worst tenth:\n")[1].splitlines()
    assert [line.split()[0] for line in worst] == ["20x8x8", "19x8x8"]
    assert verdict.endswith(ending) and ("!" in worst[0]) == shows_targets


def test_a_worker_is_replaced_when_it_dies_or_hangs():
    with Worker(threads=3) as worker:
        assert worker.call(anygemm.get_num_threads, timeout=60) == 3
        with pytest.raises(WorkerError, match="ValueError"):
            worker.call(int, "x", timeout=60)
        with pytest.raises(WorkerError, match="no answer"):
            worker.call(time.sleep, 600, timeout=0.1)
        with pytest.raises(WorkerError, match="status 7"):
            worker.call(os._exit, 7, timeout=60)
        assert worker.call(abs, -2, timeout=60) == 2


def shrunk_cases(device):
    cases = (case for group in GROUPS[device].values() for case in group.cases if not case.on_cupy)
    cases = (case for case in cases if case.method == "repeated" and not (case.neighbours or case.sizes))
    small = (
        case._replace(m=48, n=32, k=256 if case.format else 64, batch=min(case.batch, 3), engine=None)
        for case in cases
    )
    small = (x._replace(m=1 if "a" in x.vectors else 48, n=1 if "b" in x.vectors else 32) for x in small)
    return [pytest.param(device, case, id=f"{device} {case.label}") for case in dict.fromkeys(small)]


@pytest.mark.parametrize(("device", "case"), [*shrunk_cases("cpu"), *shrunk_cases("cuda")])
def test_every_contender_computes_its_case(device, case):
    """The GPU's cases run here on CPU tensors, through the same code."""
    pytest.importorskip("torch")
    where = "cpu" if device == "cpu" else "cpu:0"
    _, given = operands.operand_sets(case, where, 2)
    reference = Reference(case, given)
    ours, _ = contenders.ours(case, given)
    assert reference.judge(ours.function(*ours.prepare(*given))).fault is None
    only_on_a_gpu = device == "cuda" and (case.format, case.precision) in [
        ("int4-128", "ieee"),
        ("fp8", "fp8"),
    ]
    if only_on_a_gpu or "float8" in case.dtype:  # PyTorch scales by row and column on a GPU alone
        return
    for peer in contenders.peers(case, where, compiled=False):
        verdict = reference.judge(peer.function(*peer.prepare(*given)))
        assert verdict.relative_error < PEER_RELATIVE_ERROR, peer.name


@pytest.mark.parametrize("dtype", dtypes.BY_NAME)
@pytest.mark.parametrize("where", ["cpu", "cpu:0"], ids=["numpy", "torch"])
def test_the_check_knows_every_type_that_a_shape_file_can_name(dtype, where):
    case = Case(6, 5, 300, dtype)
    (given,) = operands.operand_sets(case, where)
    result = anygemm.plan(*given, engine="reference", **operands.call_keywords(case, ()))(*given)
    assert Reference(case, given).judge(result).fault is None
    result[2, 3] = result[2, 3].conj() * 1 if "complex" in dtype else 0
    assert Reference(case, given).judge(result).fault.startswith("1 of 30")


def test_a_shape_that_cannot_fit_is_a_failed_case(capsys, tmp_path, without_torch):
    (tmp_path / "huge.csv").write_text("m,n,k\n1e9,1e9,1e9")
    assert main(["bench", "--device", "cpu", "--shapes", str(tmp_path / "huge.csv")]) == 1
    assert "FAILED: MemoryError" in capsys.readouterr().out


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize("spoiled", [np.nan, 77])
def test_the_check_sees_one_wrong_element(fusion, spoiled):
    case = Case(48, 32, 64, "bfloat16", fusion=fusion)
    (given,) = operands.operand_sets(case, "cpu")
    a, b, *extras = given
    keywords = operands.call_keywords(case, extras)
    plan = anygemm.plan(a, b, engine="reference", **keywords)
    results = plan(a, b, **{name: keywords[name] for name in ("c", "bias", "args") if name in keywords})
    assert Reference(case, given).judge(results).fault is None
    (results[-1] if isinstance(results, tuple) else results).flat[-1] = spoiled
    assert Reference(case, given).judge(results).fault.startswith("1 of ")
