"""Hopper's kernel for quantised weights: every tile, cluster and split, and all that it fuses."""

import itertools
import operator
import re

import numpy as np
import pytest
from conformance.backends import CUDA
from hopper.offline import H100

import anygemm
from anygemm import matmul, ops
from anygemm._engines.hopper.quantised import choice
from anygemm._planner.schedule import Schedule
from anygemm._planner.select import Choice
from anygemm._runtime.cuda import nvrtc

from .support import E4M3, KINDS, assert_within, check, draw, error_bound, problem_of, quantised

ROUNDED = [
    *itertools.product(["int4", "zeros", "by row"], ["int8", "fp8"]),
    ("int8", "int8"),
    ("float8", "fp8"),
]
LARGEST = {"int8": 127, "fp8": 448}


@pytest.fixture
def every_algorithm(monkeypatch):
    monkeypatch.setattr(choice, "_OFFERED", None)


def on_a_grid(precision, *shape):
    """Values that rounding leaves as they are. Most blocks can share their row's scale, and some cannot."""
    generator = np.random.default_rng(shape)
    levels = generator.integers(-LARGEST[precision], LARGEST[precision] + 1, shape).astype(np.float32)
    levels = levels.astype(E4M3).astype(np.float32) if precision == "fp8" else levels
    levels[..., ::128] = LARGEST[precision]
    steps = 2.0 ** generator.integers(-11, -7, (*shape[:-1], -(-shape[-1] // 128)))
    steps[..., 1::40, 1::3] /= 2**12
    return levels * steps.repeat(128, -1)[..., : shape[-1]]


def rounded_bound(a, b):
    """Tensor cores keep about 13 bits of a sum of float8 terms, and an offset goes through TF32."""
    return 2.0**-10 * abs(a).sum(-1, keepdims=True) * abs(b).max(-2, keepdims=True)


def named(word, *arrays, **keywords):
    name = next(name for name in anygemm.plan(*arrays, **keywords).algorithms if word in name)
    return anygemm.plan(*arrays, algorithm=name, **keywords)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype", "precision"),
    [
        ("int4", "bfloat16", "fp8"),
        ("float8", "bfloat16", "fp8"),
        ("table", "float16", "ieee"),
        ("int8", "bfloat16", "int8"),
    ],
)
def test_every_tile_compiles_with_its_sums_in_registers(every_algorithm, kind, dtype, precision):
    pytest.importorskip("cuda.pathfinder")
    problem = problem_of(kind, 300, 256, 1024, dtype, device=H100, precision=precision)
    offered = Schedule(problem, Choice("hopper")).selection.candidates
    for algorithm in {each.config.variant.tile: each for each in offered}.values():
        step = Schedule(problem, Choice(algorithm=algorithm.name)).steps[-1]
        log = nvrtc.compile_with_log(step.named_source, H100.capability)[1]
        assert "serialized" not in log and int(re.search(r"(\d+) bytes spill stores", log)[1]) <= 64, log
        assert step.shared_bytes <= H100.shared_bytes and algorithm.config.variant.stages >= 3


def test_experts_in_four_parts_are_decoded():
    def twice_gated(z):
        return operator.mul(*ops.split(operator.mul(*ops.split(z, interleaved=True)), interleaved=True))

    built = Schedule(problem_of("int4", 4096, 64, 256, "bfloat16", (3,), H100, twice_gated), Choice())
    assert "b is decoded" in built.copies[0]


def test_a_batch_too_tall_for_a_grid_is_not_rounded():
    problem = problem_of("int4", 2, 256, 128, device=H100, precision="int8").with_leading_axis(70_000)
    a, b = problem.factors
    apart = a._replace(view=a.view._replace(strides=(4096, *a.view.strides[1:])))
    assert "b is decoded" in Schedule(problem.with_factors([apart, b]), Choice()).copies[0]


@pytest.mark.gpu
@pytest.mark.parametrize("m", [5, 40, 300])
@pytest.mark.parametrize("kind", ["int4", "float8"])
def test_every_configuration(every_algorithm, kind, m):
    """The rounded loop and the decoded one. Each row of the second `a` has few terms, so that each shows."""
    b, values = quantised(CUDA, kind, 2120, 648)
    dense = on_a_grid("fp8", m, 2120)
    sparse = dense * (np.arange(2120) % m == np.arange(m)[:, None])
    sparse[:, ::128] = dense[:, ::128]
    keywords = {"precision": "fp8", "out_dtype": "float32", "engine": "hopper"}
    arrays = [CUDA.array(x, "bfloat16") for x in (dense, sparse)]
    for name in anygemm.plan(arrays[0], b, **keywords).algorithms:
        planned = anygemm.plan(arrays[0], b, algorithm=name, **keywords)
        for a, known in zip(arrays, (dense, sparse), strict=True):
            bound = rounded_bound(known, values) if "fp8" in name else error_bound(known, values, "bfloat16")
            assert (abs(CUDA.to_numpy(planned(a, b)) - known @ values) <= bound).all(), name


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "odd blocks"])
@pytest.mark.parametrize(("m", "dtype"), [(1, "float16"), (333, "bfloat16")])
def test_every_kind_is_decoded_within_two_ulps(kind, m, dtype):
    assert "hopper:decoding" in check(CUDA, kind, m, 141, 333, dtype, engine="hopper").algorithm
    b, values = quantised(CUDA, kind, 333, 141)
    rows = np.eye(len(values))[-m:]
    a = CUDA.array(rows, dtype)
    planned = anygemm.plan(a, b, engine="hopper")
    found = CUDA.to_numpy(planned(a, b))
    assert_within(found, rows @ values, 2 * np.spacing(abs(found)).astype(np.float64) + 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "precision"), ROUNDED)
def test_a_is_rounded_block_by_block(every_algorithm, kind, precision):
    b, values = quantised(CUDA, kind, 700, 141, (2,))
    known = on_a_grid(precision, 2, 150, 700)
    known[0, 3], known[1, 5, 699] = 0, np.nan
    a = CUDA.array(known, "float32" if kind == "zeros" else "bfloat16")
    found = CUDA.to_numpy(named(f"hopper:{precision}", a, b, precision=precision, out_dtype="float32")(a, b))
    assert np.isnan(found[1, 5]).all()
    found[1, 5] = known[1, 5] = 0
    assert_within(found, known @ values, rounded_bound(known, values))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_small_block_keeps_its_digits_in_a_long_row(precision):
    """Only that block meets any weight."""
    k, weights = 17000, np.zeros((17000, 24), np.float32)
    weights[16384:16512] = np.random.default_rng(0).normal(size=(128, 24))
    b, known = anygemm.quantize(CUDA.array(weights, "float32"), "int4"), on_a_grid(precision, 70, k)
    known[:, 16384:16512] /= 2**20
    found = CUDA.to_numpy(matmul(CUDA.array(known, "float32"), b, precision=precision))
    assert_within(found, known @ b.unpack(), rounded_bound(known[:, 16384:16512], b.unpack()))


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "word"), [(3, "decoding"), (500, "decoding"), (500, "fp8")])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("twice", [False, True])
def test_gates_are_fused(every_algorithm, m, word, interleaved, twice):
    def once(z):
        gate, up = ops.split(z, interleaved=interleaved)
        return up - 2 * gate

    def on_host(z, combine):
        for _ in range(1 + twice):
            gate, up = (z[..., ::2], z[..., 1::2]) if interleaved else np.split(z, 2, -1)
            z = combine(up, 2 * gate)
        return z

    b, values = quantised(CUDA, "int4", 400, 704)
    known, (bias, addends) = on_a_grid("fp8", m, 400), draw(CUDA, "bfloat16", 704)
    a = CUDA.array(known, "bfloat16")
    epilogue = (lambda z: once(once(z))) if twice else once
    planned = named(
        f"hopper:{word}", a, b, bias=bias, epilogue=epilogue, precision="fp8", out_dtype="float32"
    )
    assert planned.explain().count("wgmma") == 1
    bound = rounded_bound(known, values) if word == "fp8" else error_bound(known, values, "bfloat16")
    expected = on_host(known @ values + addends, operator.sub)
    assert_within(CUDA.to_numpy(planned(a, b, bias=bias)), expected, on_host(bound, operator.add))


@pytest.mark.gpu
@pytest.mark.parametrize("word", ["decoding", "fp8"])
@pytest.mark.parametrize("ends", [[3, 3, 301, 390], [-3, 9, 4, *range(10, 387, 7)]], ids=len)
def test_experts_with_a_gate_and_a_bias(every_algorithm, word, ends):
    b, values = quantised(CUDA, "int4", 600, 288, (len(ends),))
    known, (bias, addends) = on_a_grid("fp8", 400, 600), draw(CUDA, "bfloat16", len(ends), 288)
    arrays = CUDA.array(known, "bfloat16"), b, CUDA.array(np.array(ends), "int32")
    expected, bound = np.zeros((400, 288)), np.zeros((400, 288))
    for group, (begin, end) in enumerate(itertools.pairwise(np.maximum.accumulate([0, *ends]))):
        expected[begin:end] = known[begin:end] @ values[group] + addends[group]
        bound[begin:end] = error_bound(known[begin:end], values[group], "bfloat16")
    keywords = {"bias": bias, "epilogue": lambda z: operator.sub(*ops.split(z)), "out_dtype": "float32"}
    found = named(f"hopper:{word}", *arrays, precision="fp8", **keywords)(*arrays, bias=bias)
    assert_within(CUDA.to_numpy(found), np.subtract(*np.split(expected, 2, -1)), sum(np.split(bound, 2, -1)))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "precision"), [("int4", "int8"), ("zeros", "fp8"), *ROUNDED[-2:]])
@pytest.mark.parametrize("gate", ["none", "halves", "interleaved", "quarters"])
@pytest.mark.parametrize("ends", [None, [3, 3, 301, 390]], ids=["dense", "experts"])
def test_the_widest_tiles(every_algorithm, kind, precision, gate, ends):
    """Each has whole and partial tiles, and the dense ones share out K too."""

    def gated(z, split, combine):
        for _ in range({"none": 0, "quarters": 2}.get(gate, 1)):
            z = combine(*split(z))
        return z

    def on_host(z, combine):
        return gated(z, lambda x: (x[:, ::2], x[:, 1::2]) if is_mixed else np.split(x, 2, -1), combine)

    def epilogue(z):
        return gated(z, lambda x: ops.split(x, interleaved=is_mixed), operator.sub)

    if ends and gate == "quarters":
        pytest.skip("experts in four parts are decoded")
    is_mixed, known = gate == "interleaved", on_a_grid(precision, 390, 1200)
    b, values = quantised(CUDA, kind, 1200, 832, (len(ends),) if ends else ())
    arrays = CUDA.array(known, "bfloat16"), b, *([CUDA.array(np.array(ends), "int32")] if ends else [])
    pairs = list(zip(np.split(known, ends[:-1]), values, strict=True)) if ends else [(known, values)]
    expected = on_host(np.concatenate([x @ y for x, y in pairs]), operator.sub)
    bound = on_host(np.concatenate([rounded_bound(x, y) for x, y in pairs]), operator.add)
    keywords = {"epilogue": epilogue, "precision": precision, "out_dtype": "float32", "engine": "hopper"}
    names = [x for x in anygemm.plan(*arrays, **keywords).algorithms if f"hopper:{precision}" in x]
    widest = max(re.findall(r"tile=128x\d+", " ".join(names)))
    for name in (name for name in names if widest in name):
        found = anygemm.plan(*arrays, algorithm=name, **keywords)(*arrays)
        assert_within(CUDA.to_numpy(found), expected, bound)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["ieee", "fp8"])
def test_a_range_of_m_shares_one_plan(precision):
    b, values = quantised(CUDA, "int4", 2048, 4096)
    known = on_a_grid("fp8", 1024, 2048)
    a, expected = CUDA.array(known, "bfloat16"), known @ values
    for m in (1000, 961, 1024, 17, 24):
        found = CUDA.to_numpy(matmul(a[:m], b, precision=precision))
        assert_within(found, expected[:m], error_bound(known[:m], values, "bfloat16"))
