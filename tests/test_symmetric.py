"""Products whose b is the transpose of `a`, in the same memory."""

from dataclasses import replace

import numpy as np
import pytest
from conformance.backends import CUDA, NUMPY, TORCH, every_backend, every_device
from conformance.harness import Call, check, every_algorithm, operand_values
from conformance.oracle import expectations
from conformance.scenario import COLUMNS, ROWS, Array, Layout, product
from conformance.triangles import triangles
from hopper import offline

import anygemm
from anygemm import matmul, ops
from anygemm._api.epilogue import trace_of
from anygemm._api.matmul import default_dispatcher, forget_prepared_calls
from anygemm._api.request import USUAL, Request, translate
from anygemm._planner import wisdom
from anygemm._planner.rewrites import bands
from anygemm._planner.schedule import Schedule
from anygemm._planner.select import Choice


def gram(n, k, dtype, layout="n", **fields):
    return product(n, n, k, dtype, layout=layout + "n", symmetric=True, **fields)


def whole_numbers(backend, *shape, dtype="float32", layout=ROWS, seed=0):
    """An array whose products are exact, and its values."""
    values = np.random.default_rng(seed).integers(-3, 4, shape).astype(float)
    return backend.array(values, dtype, layout), values


def random(backend, dtype, *shape, layout=ROWS):
    real, imaginary = np.random.default_rng(shape).standard_normal((2, *shape))
    return backend.array(real + 1j * imaginary if "complex" in dtype else real, dtype, layout)


def is_triangle(plan):
    return plan.algorithm.endswith("triangle")


FULL = Array((152, 152), "float32")
MASKED = """
def function(ops, z):
    row, column = ops.indices(z)
    return ops.where(row > column, z, 1.0), ops.relu(z)
epilogue = Epilogue(function, outputs=2)
"""
SCENARIOS = {
    "plain": gram(152, 70, "float32", "t"),
    "16 bits": gram(192, 72, "bfloat16", batch=(2, 2)),
    "bytes": gram(129, 70, "int8", batch=(2,)),
    "bool": gram(133, 9, "bool"),
    "complex": gram(129, 33, "complex64", alpha=0.5 - 2j, bias=Array((129,), "complex64")),
    "summed": gram(64, 20, "float64", batch=(2, 3), sum_batch=(0,), out=COLUMNS),
    "in place": gram(152, 70, "float32", c=FULL, beta=0.5, bias=Array((152,), "float32"), out="c"),
    "over a": gram(152, 152, "float32", "t", overlap=(0, 0), special=True),
    "reversed": replace(gram(140, 30, "float32"), a=Array((140, 30), "float32", Layout(steps=(-1, 2)))),
    "indices and two results": gram(152, 70, "float16", epilogue=MASKED),
}


@every_device
@pytest.mark.parametrize("cut", [False, True], ids=["whole", "cut"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_every_element(backend, name, cut):
    with triangles(cut):
        check(SCENARIOS[name], backend, most=1)


@every_device
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
@pytest.mark.parametrize(("n", "k"), [(3, 7), (5, 300), (30, 300), (40, 9), (100, 20000), (392, 2048)])
def test_a_plain_result_is_exactly_symmetric_on_every_algorithm(backend, dtype, n, k):
    x = random(backend, dtype, n, k, layout=COLUMNS if n in (40, 100) else ROWS)
    wide = "float32" if dtype == "bfloat16" else None  # rounding would hide a difference
    for plan in every_algorithm(x, x.T, most=3, out_dtype=wide):
        result = backend.to_numpy(plan(x, x.T))
        assert np.array_equal(result, result.T), plan.algorithm


@every_backend
@pytest.mark.parametrize(("n", "k"), [(6, 5), (384, 2048)])
@pytest.mark.parametrize("starts_symmetric", [False, True])
def test_other_arrays_of_the_same_layout_are_not_taken_for_one(backend, n, k, starts_symmetric):
    (x, of_x), (y, of_y) = (whole_numbers(backend, n, k, seed=seed) for seed in range(2))
    out = backend.array(np.zeros((n, n)), "float32")
    pairs = [(x.T, of_x @ of_x.T), (y.T, of_x @ of_y.T)][:: 1 if starts_symmetric else -1]
    with triangles(cut=False):
        plan = anygemm.plan(x, pairs[0][0])
        assert is_triangle(plan) == starts_symmetric
        calls = [matmul, plan, lambda a, b: matmul(a, b, out=out), lambda a, b: matmul(a, b, alpha=1.0)]
        for call in calls:
            for b, expected in pairs * 2:
                for _ in range(3):  # the third goes by a shortcut
                    assert np.array_equal(backend.to_numpy(call(x, b)), expected)


@pytest.mark.parametrize("backend", [NUMPY, TORCH], ids=repr)
@pytest.mark.parametrize("others_first", [False, True])
def test_a_range_of_m_does_not_hide_one(backend, others_first, monkeypatch):
    (x, of_x), (y, of_y) = (whole_numbers(backend, 100, 40, seed=seed) for seed in range(2))
    loaded = []
    monkeypatch.setattr(Schedule, "load", lambda s, load=Schedule.load: loaded.append(s) or load(s))
    with triangles(cut=False):
        for m in [99, 98, 100, 97] if others_first else [100, 99, 98]:
            for _ in range(3):
                assert np.array_equal(backend.to_numpy(matmul(y[:m], x.T)), of_y[:m] @ of_x.T)
                assert np.array_equal(backend.to_numpy(matmul(x[:m], x.T)), of_x[:m] @ of_x.T)
    assert [schedule.selection.algorithm.name for schedule in loaded] == ["cpu:triangle"]


@every_backend
def test_repeated_calls_of_both_kinds_have_shortcuts(backend):
    x, y = (whole_numbers(backend, 8, 16, seed=seed)[0] for seed in range(2))
    forget_prepared_calls()
    for b in (y.T, x.T):
        assert default_dispatcher.shortcuts.find(None, x, b, None) is None
        matmul(x, b), matmul(x, b)
        assert default_dispatcher.shortcuts.find(None, x, b, None) is not None


def test_only_the_very_transpose_is_one():
    x, values = whole_numbers(NUMPY, 64, 64)
    integers = values.astype(np.int8)
    pairs = [(x, x), (x[:32], x[32:].T), (x[:32], x[::2].T), (x[:, :32], x[:, ::2].T), (x[:63], x.T)]
    pairs += [(integers, integers.view(np.uint8).T), (x.reshape(2, 32, 64), x[:32].T)]
    with triangles(cut=False):
        assert is_triangle(anygemm.plan(x, x.T))
        for a, b in pairs:
            assert not is_triangle(anygemm.plan(a, b))
            assert np.array_equal(matmul(a, b), a.astype(float) @ b.astype(float))


def test_a_conjugate_is_not_one():
    torch = pytest.importorskip("torch")
    x = torch.complex(*(whole_numbers(TORCH, 40, 30, seed=seed)[0] for seed in range(2)))
    with triangles(cut=False):
        for b in [x.T, x.T, x.T, x.mH, x.mH, x.mH, x.T]:
            assert torch.equal(matmul(x, b), x @ b)


def test_reductions_and_invariant_products_are_left_whole():
    x = random(NUMPY, "float32", 600, 900)
    assert is_triangle(anygemm.plan(x, x.T))
    for keywords in ({"invariant": True}, {"epilogue": lambda z: ops.max(z, -1)}):
        assert anygemm.plan(x, x.T, **keywords).explain() == anygemm.plan(x, x.copy().T, **keywords).explain()
    assert np.array_equal(matmul(x, x.T, invariant=True)[:5], matmul(x[:5], x.T, invariant=True))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_cpu_mirrors_a_plain_result_in_its_own_memory(dtype):
    x, values = whole_numbers(NUMPY, 700, 300, dtype=dtype)
    out = np.full((300, 300), 7, dtype)
    plan = anygemm.plan(x.T, x, out=out, algorithm="cpu:triangle")
    assert plan.workspace_bytes < out.nbytes / 10
    np.testing.assert_array_equal(plan(x.T, x, out=out), values.T @ values)


def test_bits_do_not_depend_on_the_threads():
    x, before = random(NUMPY, "float32", 700, 333).T, anygemm.get_num_threads()
    assert is_triangle(anygemm.plan(x, x.T))
    try:
        results = [anygemm.set_num_threads(count) or matmul(x, x.T) for count in (1, 2, 7)]
    finally:
        anygemm.set_num_threads(before)
    assert np.allclose(results[0], x.astype(float) @ x.T.astype(float), rtol=1e-5, atol=1e-3)
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize("shape", [(600, 20), (3, 7, 64, 20)])
def test_workspace_is_bounded(shape, monkeypatch):
    monkeypatch.setattr(bands, "_CPU_BYTES", 100_000)
    (x, values), (bias, of_bias) = whole_numbers(NUMPY, *shape), whole_numbers(NUMPY, shape[-2])
    with triangles(cut=False):
        plan = anygemm.plan(x, x.mT, bias=bias)
        assert is_triangle(plan) and plan.workspace_bytes < 102_000
        assert np.array_equal(plan(x, x.mT, bias=bias), values @ values.mT + of_bias)


def test_tuning_keeps_the_two_kinds_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(wisdom, "path", lambda: tmp_path / "tuning.json")
    x, values = whole_numbers(NUMPY, 300, 1000)
    tuned = anygemm.plan(x, x.T, tune=True)
    assert "cpu:triangle" in tuned.algorithms and "stored winner" in tuned.explain()
    assert np.array_equal(tuned(x, x.T), values @ values.T)
    assert "stored winner" not in anygemm.plan(x, x.copy().T).explain()


@pytest.mark.parametrize("compiled", [False, True])
def test_pytorchs_gradients(compiled):
    torch = pytest.importorskip("torch")
    x, y, weights = (whole_numbers(TORCH, 40, 40, seed=seed)[0].requires_grad_() for seed in range(3))

    def products(x, y):
        return matmul(x.T, x, epilogue=ops.relu) + 2 * matmul(x.T, y, epilogue=ops.relu) + matmul(x, x.T)

    function = torch.compile(products, backend="aot_eager", fullgraph=True) if compiled else products
    expected = (x.T @ x).relu() + 2 * (x.T @ y).relu() + x @ x.T
    gradients = torch.autograd.grad(expected, (x, y), weights)
    with triangles(cut=False):
        for _ in range(3):
            assert torch.equal(result := function(x, y), expected)
            assert all(map(torch.equal, torch.autograd.grad(result, (x, y), weights), gradients))


def test_jax_gives_the_same_values():
    jax = pytest.importorskip("jax")
    _, values = whole_numbers(NUMPY, 40, 30)
    x = jax.numpy.asarray(values, "float32")
    for function in (lambda x: matmul(x, x.T), lambda x: anygemm.linear(x, x)):
        assert np.array_equal(function(x), values @ values.T)
        assert np.array_equal(jax.jit(function)(x), values @ values.T)


HALF = Array((712, 712), "bfloat16")
ON_HOPPER = {
    "odd count of squares": gram(600, 520, "bfloat16"),
    "unaligned batch": gram(389, 100, "float16", "t", batch=(3,), out=COLUMNS, out_dtype="float32"),
    "in place": gram(712, 1024, "bfloat16", c=HALF, beta=0.5, bias=Array((712,), "bfloat16"), out="c"),
    "float8": gram(520, 512, "float8_e4m3fn", out_dtype="bfloat16"),
    "split": gram(264, 512, "float32", "t", precision="split"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_HOPPER)
def test_each_of_hoppers_triangles(name):
    if CUDA.torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    scenario = ON_HOPPER[name]
    values = operand_values(scenario)
    call = Call(scenario, values, expectations(scenario, values, True), CUDA)
    names = [name for name in call.plan(engine="hopper").algorithms if name.endswith("triangle")]
    assert names
    assert {name: fault for name in names if (fault := call.fault(algorithm=name))} == {}


@pytest.mark.gpu
def test_a_cuda_graph_of_both_kinds():
    torch = CUDA.torch
    x, y = (whole_numbers(CUDA, 4096, 4096, dtype="bfloat16", seed=seed)[0] for seed in range(2))
    assert is_triangle(anygemm.plan(x, x.T, out_dtype="float32"))

    def products():
        return [matmul(x, b, out_dtype="float32") for b in (x.T, y.T)]

    products()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = products()
    x.copy_(x.roll(1, 0))
    graph.replay()
    for result, b in zip(results, (x.T, y.T), strict=True):
        assert torch.equal(result.double(), x.double() @ b.double())


@pytest.mark.parametrize(
    ("shape", "dtype", "with_bias"),
    [
        ((8192, 8192), "bfloat16", False),
        ((8192, 8192), "bfloat16", True),
        ((9000, 4096), "float16", False),
        ((8, 4096, 4096), "bfloat16", False),
        ((8192, 4096), "float32", True),
    ],
)
def test_an_h100_does_about_half_the_work(shape, dtype, with_bias):
    a = offline.array(shape, dtype)
    operands = {"a": a, "b": a.transposed()} | (
        {"bias": offline.array(shape[-2:-1], dtype)} if with_bias else {}
    )
    options = USUAL._replace(epilogue=trace_of(ops.gelu, 0)) if with_bias else USUAL
    problem = translate(Request(operands, (), options, False, 16, has_one_address=True)).problem
    schedule = Schedule(problem, Choice())
    whole = Schedule(translate(Request(operands, (), options, False, 16)).problem, Choice())
    assert schedule.selection.algorithm.seconds < 0.7 * whole.selection.algorithm.seconds
    assert schedule.workspace_bytes <= 64 << 20
