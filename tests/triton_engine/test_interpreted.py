"""The kernels' results, with no GPU."""

from dataclasses import replace

import numpy as np
import pytest
from conformance.backends import NUMPY
from conformance.harness import Call, operand_values
from conformance.oracle import expectations
from conformance.scenario import COLUMNS, Array, Layout, Scenario, numpy_dtype, product
from conformance.test_reducers import topk, whole, with_extremes
from conformance.weights import KINDS, packed_beside

import anygemm
from anygemm._core.dtypes import BY_NAME

pytest.importorskip("triton")

F32, BF16, E4M3, E5M2 = "float32", "bfloat16", "float8_e4m3fn", "float8_e5m2"


@pytest.fixture(autouse=True)
def interpreted():
    from .interpreter import as_the_only_cpu_engine

    with as_the_only_cpu_engine():
        yield


@pytest.fixture(autouse=True)
def aligned_as_on_a_gpu(monkeypatch):
    """The NumPy adapter reports no alignment, which would leave out the vector forms."""
    from anygemm._arrays import numpy as adapter

    plain = adapter.layout

    def layout(array, name):
        alignment = adapter.address(array) | 16
        return plain(array, name)._replace(alignment=alignment & -alignment)

    monkeypatch.setattr(adapter, "layout", layout)


def check(scenario, most=1, **given):
    values = operand_values(scenario) | given
    call = Call(scenario, values, expectations(scenario, values, True), NUMPY)
    algorithms = call.plan().algorithms[:most]
    for algorithm in algorithms:
        assert algorithm.startswith("triton:")
        assert call.fault(algorithm=algorithm) is None, algorithm
    return algorithms


@pytest.mark.parametrize(
    ("a", "b", "out"),
    [
        *((name, name, F32 if "float8" in name else None) for name in BY_NAME),
        *[(BF16, BF16, F32), (BF16, "int8", None), ("float16", E4M3, None), (E4M3, E5M2, E4M3)],
        *[("uint8", "int8", "int16"), ("float16", BF16, None), (F32, "complex64", None)],
        *[("int32", F32, BF16), (F32, F32, "uint8"), ("int64", "bool", "uint32"), ("int16", "float16", E5M2)],
    ],
)
def test_types(a, b, out):
    check(product(19, 40, 24, a, b, out_dtype=out))


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("pad", [0, 5])
def test_ragged_edges(layout, pad):
    """With a pad of 5 the rows are aligned vectors, and the last of each is ragged."""
    a, b = (Layout("columns" if letter == "t" else "rows", pad=pad) for letter in layout)
    check(Scenario(Array((67, 75), BF16, a), Array((75, 131), BF16, b), out=a))


def test_every_tile_and_split(monkeypatch):
    monkeypatch.setattr("anygemm._engines.triton.products._MOST_LISTED", 99)
    names = check(product(20, 72, 1040, BF16, bias=Array((72,), BF16), epilogue="relu", whole=True), 99)
    assert len(names) > 5 and any("split-k" in name for name in names)


def test_batches_strides_and_summed_axes():
    a = Array((2, 3, 2, 9, 20), F32, Layout("heads", (-1, 2)))
    b = Array((3, 1, 20, 7), F32, Layout("fortran", offset=1))
    c = Array((2, 1, 9, 7), "float16", COLUMNS)
    check(Scenario(a, b, alpha=0.5, out=Layout(steps=(2, -1))))
    check(Scenario(a, b, c=c, beta=Array((), F32), sum_batch=(1,)))
    check(Scenario(a, b, sum_batch=(0, 2)))


def test_large_unaligned_factors_are_copied(monkeypatch):
    monkeypatch.setattr("anygemm._engines.triton.products._COPY_FLOPS", 0)
    scenario = product(259, 257, 35, BF16, layout="nt")
    check(scenario)
    values = operand_values(scenario)
    assert "not made of aligned vectors" in anygemm.plan(values["a"], values["b"]).explain()


@pytest.mark.parametrize("dtype", [F32, "float64"])
@pytest.mark.parametrize("name", ["activations", "exp", "log"])
def test_activations_over_the_whole_range(name, dtype):
    sizes = np.array([0, 1e-30, 1e-4, 0.03, 0.3, 0.33, 1, 2.7, 5.5, 10.5, 50, 88.7, 100, 1e4, np.inf, np.nan])
    a = np.concatenate([sizes, -sizes]).astype(dtype)[:, None]
    check(product(len(a), 1, 1, dtype, epilogue=name), a=a, b=np.ones((1, 1), dtype))


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("conditions", (Array((2, 20, 24), F32), Array((20, 24), "bool"))),
        ("arithmetic", (Array((20, 1), F32), Array((24,), F32))),
        ("swiglu", (Array((12,), F32),)),
        ("rotate halves to pairs", (Array((20, 12), F32),) * 2),
        *(
            (name, ())
            for name in ("transcendental", "keep mask", "row statistics", "totals", "split reduced")
        ),
    ],
)
def test_epilogues(name, args):
    scenario = product(20, 24, 16, F32, batch=(2,), bias=Array((24,), F32), epilogue=name, args=args)
    check(scenario)
    check(replace(scenario, a=Array((2, 20, 0), F32), b=Array((0, 24), F32)))  # as a map


def test_a_reduction_in_several_shares():
    check(product(1100, 3, 2, F32, epilogue="column statistics"))


@pytest.mark.parametrize("source", [F32, "float64"])
@pytest.mark.parametrize("target", [E4M3, E5M2, BF16, "int8", "uint32", "int64"])
def test_stores_round_once_and_saturate(source, target):
    codes = [np.arange(256, dtype=np.uint8).view(numpy_dtype(name)).astype(float) for name in (E4M3, E5M2)]
    points = np.concatenate([*codes, 1 + np.arange(4) / 128, [2.0**31, 2.0**32, 2.0**63, -(2.0**63), 1e30]])
    ties = (points[1:] + points[:-1]) / 2
    a = np.concatenate([points, ties, ties * (1 + 2.0**-20), ties * (1 - 2.0**-20)]).astype(source)
    scenario = Scenario(Array((len(a), 1), source), Array((1, 1), source), out_dtype=target, whole=True)
    check(scenario, a=a[:, None], b=np.ones((1, 1), source))


def test_a_float64_just_past_a_tie_is_rounded_once():
    a = np.array([[1 + 2.0**-8 + 2.0**-40], [1 + 3 * 2.0**-8 - 2.0**-40]])
    assert anygemm.matmul(a, np.ones((1, 1)), out_dtype=BF16).astype(float).tolist() == [[1 + 2.0**-7]] * 2


@pytest.mark.parametrize("name", [E4M3, E5M2])
def test_every_float8_is_read_exactly(name):
    a = np.arange(256, dtype=np.uint8).view(numpy_dtype(name))[:, None]
    result = anygemm.matmul(a, np.ones((1, 1), a.dtype), out_dtype=F32)
    np.testing.assert_array_equal(result, a.astype(F32))


@pytest.mark.parametrize("ends", [[0, 70, 70, 71, 140], [-4, 90, 30, 2**40, 3]])
def test_groups(ends):
    generator = np.random.default_rng(0)
    a, b, bias, other = (
        generator.integers(-2, 3, shape).astype(F32) for shape in ((150, 24), (5, 24, 8), (5, 8), (150, 8))
    )
    bounds = np.maximum.accumulate(np.clip([0, *ends], 0, 150))
    by_rows, by_terms = np.zeros((150, 8), F32), np.zeros((5, 24, 8), F32)
    for group, span in enumerate(map(slice, bounds, bounds[1:])):
        by_rows[span], by_terms[group] = a[span] @ b[group] + bias[group], a[span].T @ other[span]
    out = np.full_like(by_rows, np.nan)
    assert anygemm.plan(a, b, np.array(ends)).engine == "triton"
    np.testing.assert_array_equal(anygemm.grouped_matmul(a, b, np.array(ends), bias=bias, out=out), by_rows)
    np.testing.assert_array_equal(anygemm.grouped_matmul(a.T, other, np.array(ends)), by_terms)


@pytest.mark.parametrize(("dtype", "power"), [("int64", 62), ("uint64", 63), ("int64", 20)])
def test_a_64_bit_integer_beside_a_tie_is_rounded_once(dtype, power):
    half = 2 ** (power - 8)
    beside = [2**power + half + 1, 2**power + 3 * half - 1]
    values = np.array([beside + [-x if dtype == "int64" else x for x in beside]], dtype)
    check(product(1, 4, 1, dtype, out_dtype=BF16), a=np.ones((1, 1), dtype), b=values)


def test_many_parts_are_multiplied_one_by_one():
    def folded(z):
        for _ in range(4):
            z = sum(anygemm.ops.split(z))
        return z

    a, b = (np.arange(5 * n, dtype=np.float32).reshape(5, n) % 7 for n in (3, 48))
    planned = anygemm.plan(a.T, b, epilogue=folded)
    assert "more than 8 parts" in planned.explain()
    np.testing.assert_array_equal(planned(a.T, b), (a.T @ b).reshape(3, 16, 3).sum(1))


def by_quantised(kind, a, b_shape, **fields):
    return Scenario(a, Array(b_shape, "uint8"), quantised=kind, **fields)


@pytest.mark.parametrize("kind", KINDS)
def test_quantised_weights(kind):
    k = 256 if "super" in kind else 150
    check(by_quantised(kind, Array((5, k), F32), (k, 11)))
    check(by_quantised(kind, Array((3, k), BF16), (k, 9), whole=True))


@pytest.mark.parametrize(
    ("a", "b_shape", "fields"),
    [
        (Array((2, 1100), "float16"), (1100, 3), {}),  # more than one run of the gather
        (Array((2, 3, 70), BF16, Layout("columns", steps=(-1, 2), offset=1)), (70, 8), {"epilogue": "gelu"}),
        (Array((70,), "float64"), (70, 8), {}),
        (Array((5, 70), F32), (70, 8), {"epilogue": "split reduced", "precision": "int8"}),
        (Array((2, 5, 70), F32), (2, 70, 8), {}),
        (Array((9, 70), BF16), (3, 70, 8), {"offsets": Array((3,), "int32", fill=(2, 2, 8))}),
        (Array((9, 70), F32), (70, 8), {"offsets": Array((2,), "int32", fill=(30, 70))}),
    ],
)
def test_weights_in_activation_order(a, b_shape, fields):
    scenario = by_quantised("ordered", a, b_shape, whole=True, **fields)
    values = operand_values(scenario)
    assert (
        "Triton gather"
        in Call(scenario, values, expectations(scenario, values, True), NUMPY).plan().explain()
    )
    check(scenario)


@pytest.mark.parametrize("kind", ["super", "ordered"])
def test_the_gradient_past_quantised_weights(kind):
    torch = pytest.importorskip("torch")
    values = operand_values(by_quantised(kind, Array((5, 256), F32), (256, 11), whole=True))
    a, seeds = torch.tensor(values["a"], requires_grad=True), np.arange(55, dtype=F32).reshape(5, 11)
    anygemm.matmul(a, packed_beside(a, values["weights"])).backward(torch.from_numpy(seeds))
    np.testing.assert_array_equal(a.grad, seeds.astype(float) @ values["b"].T)


@pytest.mark.parametrize("dtype", [F32, "int8"])
@pytest.mark.parametrize("epilogue", ["nearest", "best five", "masked loss", "waves"])
def test_rankings_indices_and_waves(epilogue, dtype):
    bias = Array((270,), F32) if epilogue == "waves" else None
    check(product(5, 270, 16, dtype, epilogue=epilogue, bias=bias, whole=dtype == F32))


def test_nan_wins_a_ranking_and_ties_go_to_the_lowest_index():
    a, b, c = whole(7, 4), whole(4, 270), with_extremes(7, 270)
    results = anygemm.matmul(
        a, b, c=c, epilogue=lambda z: anygemm.ops.topk(z, 4, largest=False) + anygemm.ops.topk(z, 4)
    )
    np.testing.assert_array_equal(results, topk(a @ b + c, 4, False) + topk(a @ b + c, 4))
