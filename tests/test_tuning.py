"""Tuning, with the clock replaced: which algorithm is fastest is never asserted from a real timing."""

import itertools
import json
import os
import re
import subprocess
import sys
import warnings

import numpy as np
import pytest
from conformance.backends import CUDA, NUMPY, every_backend
from conformance.scenario import COLUMNS, Layout
from hypothesis import given
from hypothesis import strategies as st

import anygemm
from anygemm import ops
from anygemm._api.matmul import forget_prepared_calls
from anygemm._engines import cpu
from anygemm._planner import tune, wisdom
from anygemm._runtime import cache

GENERATOR = np.random.default_rng(0)
A, B = GENERATOR.standard_normal((30, 300), np.float32), GENERATOR.standard_normal((200, 300), np.float32).T


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    """A file of this test's own, beside the shared kernels."""
    monkeypatch.setattr(wisdom, "path", lambda: tmp_path / "tuning.json")
    wisdom.warn.cache_clear()
    yield tmp_path / "tuning.json"
    restart()


@pytest.fixture(autouse=True)
def always_a_choice(monkeypatch):
    """On some processors the engine offers one algorithm for these problems, so add a twin."""
    algorithms = cpu.algorithms

    def with_twin(problem):
        offered = algorithms(problem)
        return [*offered, offered[-1]._replace(name="cpu:twin")] if problem.product else offered

    monkeypatch.setattr(cpu, "algorithms", with_twin)


@pytest.fixture
def last_wins(monkeypatch):
    """Each race's entrants. The last of them is the fastest."""
    races = []

    def race(timers, seconds):
        races.append(list(timers))
        return {name: [1 / position] * 3 for position, name in enumerate(timers, 1)}

    monkeypatch.setattr(tune, "_race", race)
    monkeypatch.setattr(tune, "_final", lambda default, rival, seconds: ([1.0] * 6, [0.5] * 6))
    return races


def restart():
    """Forget what a new process would not know."""
    wisdom._loaded.clear()
    wisdom._raced.clear()
    forget_prepared_calls()


def rewrite(path, change):
    path.write_text(change(path.read_text()))
    restart()


def test_the_winner_reaches_plans_and_warm_plain_calls(last_wins, monkeypatch):
    untuned = anygemm.plan(A, B)
    for _ in range(3):
        anygemm.matmul(A, B)
    tuned = anygemm.plan(A, B, tune=True)
    assert last_wins == [list(untuned.algorithms)]
    assert tuned.algorithm == tuned.algorithms[0] == untuned.algorithms[-1] != untuned.algorithm
    assert "tuning" in tuned.explain()

    built, build = [], cpu.build
    monkeypatch.setattr(cpu, "build", lambda *given: built.append(given[1].name) or build(*given))
    np.testing.assert_allclose(anygemm.matmul(A, B), A @ B, atol=1e-3)
    assert built[0] == tuned.algorithm


def test_a_plan_runs_what_it_reports_though_tuning_came_later(last_wins, monkeypatch):
    earlier = anygemm.plan(A, B)
    assert anygemm.plan(A, B, tune=True).algorithm != earlier.algorithm
    built, build = [], cpu.build
    monkeypatch.setattr(cpu, "build", lambda *given: built.append(given[1].name) or build(*given))
    # At another pitch, the plan prepares the same problem again.
    np.testing.assert_allclose(earlier(np.hstack([A, A])[:, :300], B), A @ B, atol=1e-3)
    assert built[0] == earlier.algorithm


def test_the_winner_is_found_again_and_not_raced_twice(last_wins):
    winner = anygemm.plan(A, B, tune=True).algorithm
    restart()
    assert anygemm.plan(A, B).algorithm == anygemm.plan(A, B, tune=True).algorithm == winner
    assert len(last_wins) == 1


def test_a_winner_serves_its_bucket_of_m_and_nothing_else(last_wins):
    anygemm.plan(A, B, tune=True)

    def is_tuned(*operands, **keywords):
        return "tuning" in anygemm.plan(*operands, **keywords).explain()

    assert is_tuned(A[:25], B) and is_tuned(A.reshape(3, 10, 300), B)
    assert not is_tuned(A[:24], B)
    assert not is_tuned(A[:, :299], B[:299]) and not is_tuned(A, B[:, :199])
    assert not is_tuned(A, B.copy(order="C")) and not is_tuned(A, B, out_dtype="float16")
    assert not is_tuned(A, B, epilogue=ops.relu)


def test_buckets():
    assert sorted(set(map(wisdom.bucket, range(1, 65)))) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]
    assert all(size <= wisdom.bucket(size) < 1.5 * size for size in range(1, 5000))


def test_invariant_calls_ignore_tuning(last_wins):
    before = anygemm.plan(A, B, invariant=True).algorithm
    anygemm.plan(A, B, tune=True)
    assert anygemm.plan(A, B, invariant=True, tune=True).algorithm == before
    assert len(last_wins) == 1


def test_a_race_within_one_engine_does_not_bind_plain_calls(last_wins):
    before = anygemm.plan(A, B).algorithm
    assert anygemm.plan(A, B, engine="cpu", tune=True).algorithm != before
    assert anygemm.plan(A, B).algorithm == before


def test_tune_and_algorithm_exclude_each_other():
    with pytest.raises(ValueError, match="tune=True"):
        anygemm.plan(A, B, tune=True, algorithm=anygemm.plan(A, B).algorithm)


def test_a_gain_within_the_noise_keeps_the_default(monkeypatch):
    default = anygemm.plan(A, B).algorithm
    times = lambda timers, seconds: {name: [1.01 if name == default else 1.0] for name in timers}  # noqa: E731
    monkeypatch.setattr(tune, "_race", times)
    assert anygemm.plan(A, B, tune=True).algorithm == default


@pytest.mark.parametrize(
    ("default_times", "rival_times", "wins"),
    [
        ([1.0], [2.0], False),
        ([1.0], [0.99], False),
        ([1.0, 5.0, 5.0, 5.0, 5.0], [2.0], False),
        ([1.0], [0.9, 0.9, 0.9, 1.2, 1.2], False),
        ([1.0], [0.9], True),
        ([1.0], [3.0, 0.9, 0.9, 0.9, 0.9], True),
    ],
    ids=["slower", "as fast", "the default is interrupted", "erratic", "faster", "faster but interrupted"],
)
def test_the_winner_of_a_race_must_win_again(monkeypatch, default_times, rival_times, wins):
    untuned, lengths = anygemm.plan(A, B), []
    samples = iter([itertools.cycle(default_times), itertools.cycle(rival_times)])

    def final_timer(make_timer, launches, trial, calls):
        lengths.append(calls)
        return next(samples).__next__

    def lucky_race(timers, seconds):
        monkeypatch.setattr(tune, "_timer", final_timer)
        return {name: [1 / position] * 3 for position, name in enumerate(timers, 1)}

    monkeypatch.setattr(tune, "_race", lucky_race)
    anygemm.plan(A, B, tune=True)
    restart()
    assert anygemm.plan(A, B).algorithm == untuned.algorithms[-1 if wins else 0]
    assert lengths[0] == lengths[1]


@pytest.mark.parametrize("keywords", [{}, {"epilogue": ops.gelu}], ids=["plain", "fused"])
def test_an_algorithm_with_a_wrong_result_cannot_win(last_wins, monkeypatch, keywords):
    faulty, build = anygemm.plan(A, B, **keywords).algorithms[-1], cpu.build

    def lose_a_term(problem, algorithm, schedule):
        if algorithm.name == faulty:
            k = problem.product.k
            problem = problem.map_views(lambda view, axes: view.sliced(axes.k, 0, k - 1) if axes.k else view)
        build(problem, algorithm, schedule)

    monkeypatch.setattr(cpu, "build", lose_a_term)
    with pytest.warns(RuntimeWarning, match="wrong"):
        assert anygemm.plan(A, B, tune=True, **keywords).algorithm != faulty


@every_backend
def test_out_as_c_is_added_once(backend, tuning_file):
    dtype = "bfloat16" if backend.is_gpu else "float32"
    a, b = backend.array(np.ones((136, 64)), dtype), backend.array(np.ones((64, 200)), dtype, COLUMNS)
    c = backend.array(np.ones((136, 200)), dtype)
    with warnings.catch_warnings(action="error"):
        anygemm.plan(a, b, c=c, out=c, tune=True)(a, b, c=c, out=c)
    assert (backend.to_numpy(c) == 65).all() and tuning_file.exists()


@pytest.mark.gpu
def test_a_plan_tuned_on_aligned_tensors_takes_unaligned_ones(tuning_file):
    a, b = CUDA.array(np.ones((520, 256)), "bfloat16"), CUDA.array(np.ones((256, 512)), "bfloat16", COLUMNS)
    with warnings.catch_warnings(action="error"):
        plan = anygemm.plan(a, b, tune=True)
    shifted = CUDA.array(np.ones((520, 256)), "bfloat16", Layout(offset=1))
    assert (CUDA.to_numpy(plan(shifted, b)) == 256).all() and tuning_file.exists()
    with pytest.raises(ValueError, match="K is"):
        plan(a[:, :128], b[:128])


@every_backend
@pytest.mark.parametrize("over_rows", [True, False])
@pytest.mark.parametrize("epilogue", [None, lambda z: (z, ops.sum(z, axis=-2))])
def test_a_grouped_product_is_tuned(backend, last_wins, over_rows, epilogue):
    a = backend.array(np.ones((48, 64)), "bfloat16")
    b = backend.array(np.ones((2, 64, 40) if over_rows else (64, 40)), "bfloat16")
    offsets = backend.array(np.array([24, 48] if over_rows else [32, 64]), "int32")
    with warnings.catch_warnings(action="error"):
        tuned = anygemm.plan(a, b, offsets, epilogue=epilogue, tune=True)
    assert tuned.algorithm == last_wins[0][-1]
    result = tuned(a, b, offsets)
    assert (backend.to_numpy(result[0] if epilogue else result) == (64 if over_rows else 32)).all()


def odd_calls():
    def swiglu(z):
        gate, up = ops.split(z)
        return ops.silu(gate) * up

    bytes_a, bytes_b = (NUMPY.array(x * 20, "int8") for x in (A, B))
    yield "reversed", A[::-1, ::-2], B[::-2], {"out": np.empty((30, 400), np.float32)[::-1, ::2]}
    yield "packed", A[:, :299], anygemm.pack(B[:299]), {"bias": B[0]}
    yield "complex", A.astype(np.complex64), B, {"alpha": 1j}
    yield "summed", np.stack([A, A]), np.stack([B, B]), {"sum_batch": (0,)}
    yield "split", NUMPY.array(A, "bfloat16"), NUMPY.array(B, "bfloat16"), {"epilogue": swiglu}
    yield "cut two ways", A, B, {"epilogue": lambda z: ops.split(z)[0] * ops.split(z, interleaved=True)[1]}
    yield "reduced", A, B, {"epilogue": lambda z: (z > 0, ops.sum(ops.tanh(z), axis=-2))}
    yield "requantised", bytes_a, bytes_b, {"alpha": 0.01, "out_dtype": "int8"}
    yield "unread c", A, B, {"c": A @ B, "beta": 0.0}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("position", range(9))
def test_every_sound_algorithm_passes_the_check(last_wins, position):
    _, a, b, keywords = list(odd_calls())[position]
    offered = anygemm.plan(a, b, **keywords).algorithms
    anygemm.plan(a, b, tune=True, **keywords)
    assert last_wins == [list(offered)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:40], "not JSON"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format is 2"),
        (lambda text: text.replace('"cpu: ', '"cpu: another '), "made for 'cpu: another"),
        (lambda text: text.replace(anygemm.__version__, "0.0.1"), "made for.*0.0.1"),
        (lambda text: text.replace('"cpu:', '"cpu:gone-').replace("cpu:gone- ", "cpu: "), "cpu:gone-"),
        (lambda text: text.replace('"algorithm"', '"method"'), "lacks"),
    ],
)
def test_a_file_that_does_not_apply_is_ignored_with_one_warning(last_wins, tuning_file, change, message):
    default = anygemm.plan(A, B).algorithm
    anygemm.plan(A, B, tune=True)
    rewrite(tuning_file, change)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        assert [anygemm.plan(A, B).algorithm for _ in range(2)] == [default] * 2
    assert len(caught) == 1


@pytest.fixture
def cache_keys(monkeypatch):
    """The key of each binary that is asked for. A key covers all of a kernel's source."""
    keys, binary = [], cache.binary
    monkeypatch.setattr(cache, "binary", lambda kind, key, make: keys.append(key) or binary(kind, key, make))
    return keys


def test_no_text_of_the_file_or_of_an_epilogue_reaches_a_kernel(last_wins, tuning_file, cache_keys):
    def epilogue(z, marked_argument):
        return z * 0.8125 + marked_argument

    epilogue.__name__ = epilogue.__qualname__ = epilogue.__doc__ = "marked */ name"
    keywords = {"epilogue": epilogue, "args": (B[0],)}
    anygemm.plan(A, B, tune=True, **keywords)
    assert cache_keys and "marked" not in tuning_file.read_text()
    rewrite(tuning_file, lambda text: text.replace('"cpu:twin', '"cpu:twin,marked'))
    with pytest.warns(RuntimeWarning, match="marked"):
        plan = anygemm.plan(A, B, **keywords)
    np.testing.assert_allclose(plan(A, B, args=(B[0],)), A @ B * 0.8125 + B[0], atol=1e-3)
    # GPU kernels and Triton's are made from the problem and the algorithm alone, too.
    assert "marked" not in repr((cache_keys, plan._problem, plan.algorithm))


def test_a_file_that_is_too_large_or_no_file_is_ignored(last_wins, tuning_file, monkeypatch):
    os.mkfifo(tuning_file)
    with pytest.warns(RuntimeWarning, match="not an ordinary file"):
        anygemm.plan(A, B, tune=True)
    before = tuning_file.read_bytes()
    monkeypatch.setattr(wisdom, "MAX_FILE_BYTES", len(before))
    with pytest.warns(RuntimeWarning, match="would be larger"):
        anygemm.plan(A[:3], B, tune=True)
    assert tuning_file.read_bytes() == before
    rewrite(tuning_file, lambda text: text + " ")
    with pytest.warns(RuntimeWarning, match="is larger"):
        assert anygemm.plan(A, B).algorithm == last_wins[0][0]


def test_another_machines_winners_are_kept(last_wins, tuning_file):
    anygemm.plan(A, B, tune=True)
    rewrite(tuning_file, lambda text: text.replace('"cpu: ', '"cpu: another '))
    with pytest.warns(RuntimeWarning):
        anygemm.plan(A, B, tune=True)
    assert len(json.loads(tuning_file.read_text())["machines"]) == 2


def test_a_later_format_is_never_overwritten(last_wins, tuning_file):
    tuning_file.write_text('{"format": 2}')
    with pytest.warns(RuntimeWarning):
        winner = anygemm.plan(A, B, tune=True).algorithm
    assert anygemm.plan(A, B).algorithm == winner == last_wins[0][-1]
    assert tuning_file.read_text() == '{"format": 2}'


def test_a_winner_that_cannot_be_written_lasts_for_the_process(last_wins, tuning_file, monkeypatch):
    tuning_file.touch()
    monkeypatch.setattr(wisdom, "path", lambda: tuning_file / "folder" / "tuning.json")
    with pytest.warns(RuntimeWarning, match="cannot be written"):
        anygemm.plan(A, B, tune=True)
    assert anygemm.plan(A, B).algorithm == last_wins[0][-1]


STORE_MANY = """
import sys, numpy, anygemm
from anygemm._planner import wisdom
problem = anygemm.plan(numpy.ones((2, 2)), numpy.ones((2, 2)), engine="reference")._problem
for n in range(25):
    wisdom.store(problem._replace(shape=(2, 100 * int(sys.argv[1]) + n)), None, wisdom.Winner("x", (), 1.0))
"""


def test_processes_do_not_lose_each_others_winners(tmp_path):
    variables = os.environ | {"ANYGEMM_CACHE_DIR": str(tmp_path)}
    processes = [
        subprocess.Popen([sys.executable, "-c", STORE_MANY, str(i)], env=variables) for i in range(4)
    ]
    assert [process.wait() for process in processes] == [0] * 4
    (winners,) = wisdom.parse((tmp_path / "tuning.json").read_bytes()).values()
    assert len(winners) == 100


FIELDS = st.sampled_from(["format", "machines", "algorithm", "shape", "seconds", "x"])
JSON = st.recursive(
    st.sampled_from([None, True, 1, 2, 1.5, "cpu:x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELDS, inner, max_size=4),
)
SOUND_ENTRY = {
    "algorithm": st.text(max_size=8),
    "shape": st.lists(st.integers(1, 2**40), max_size=4),
    "seconds": st.floats(0, 100),
}
SOUND_MACHINES = st.dictionaries(
    st.text(max_size=4), st.dictionaries(st.text(max_size=4), st.fixed_dictionaries(SOUND_ENTRY), max_size=2)
)


@given(SOUND_MACHINES)
def test_any_sound_file_is_read_as_it_was_written(machines):
    assert wisdom.parse(json.dumps({"format": 1, "machines": machines}).encode()) == {
        name: {key: (x["algorithm"], tuple(x["shape"]), x["seconds"]) for key, x in entries.items()}
        for name, entries in machines.items()
    }


@given(st.fixed_dictionaries(SOUND_ENTRY), st.sampled_from(list(SOUND_ENTRY)), JSON)
def test_a_damaged_entry_is_refused_exactly_when_it_is_unsound(entry, field, value):
    is_sound = {
        "algorithm": isinstance(value, str),
        "shape": isinstance(value, list) and all(type(size) is int for size in value),
        "seconds": isinstance(value, int | float),
    }
    content = json.dumps({"format": 1, "machines": {"cpu: x": {"m=1": entry | {field: value}}}}).encode()
    if is_sound[field]:
        found = getattr(wisdom.parse(content)["cpu: x"]["m=1"], field)
        assert found == (tuple(value) if field == "shape" else value)
    else:
        with pytest.raises(ValueError, match="'m=1' lacks"):
            wisdom.parse(content)


DOCUMENTS = JSON | JSON.map(lambda entry: {"format": 1, "machines": {"cpu: x": {"m=1": entry}}})


@given(st.binary() | st.just(b"[" * 100_000) | DOCUMENTS.map(lambda value: json.dumps(value).encode()))
def test_the_reader_gives_sound_winners_or_a_value_error(content):
    try:
        machines = wisdom.parse(content)
    except ValueError as error:
        assert re.search("not JSON|not a JSON object|its format is|lacks a sound", str(error))
        return
    for winners in machines.values():
        assert all(type(winner.algorithm) is str and hash(winner) for winner in winners.values())
