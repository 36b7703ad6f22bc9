"""Copies, casts, transposes and reductions, at the edges of their chunks and tiles."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from conformance.backends import CUDA, SENTINEL, Placed
from conformance.scenario import Layout, numpy_dtype

from anygemm._core import dtypes
from anygemm._core.graph import Graph, GraphBuilder, Node, passthrough
from anygemm._core.reducers import MAX, SUM

from .support import run_map

pytestmark = pytest.mark.gpu


def whole_numbers(shape, dtype, low=0, high=250):
    return np.random.default_rng(0).integers(low, high, shape).astype(numpy_dtype(dtype))


def blank(shape, dtype, layout=Layout()):  # noqa: B008
    return Placed(CUDA, np.ones(shape, numpy_dtype(dtype)), layout, SENTINEL)


def assert_holds(placed, expected):
    values, strays = placed.read()
    assert strays == 0
    np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
@pytest.mark.parametrize("order", ["rows", "columns"])
def test_copies_between_any_alignments(dtype, order):
    graph = passthrough("operand", [dtypes.BY_NAME[dtype]])
    for shape in [(1, 1), (37, 3), (9, 65), (131, 143), (2, 16, 144)]:
        values = whole_numbers(shape, dtype)
        padded = Layout(pad=-shape[-1] % 16)
        sources = [Layout(order, pad=pad, offset=offset) for pad, offset in [(0, 0), (2, 7), (0, 1), (13, 0)]]
        for source, target in itertools.product(sources, [padded, Layout(), Layout(pad=1, offset=3)]):
            out = blank(shape, dtype, target)
            run_map(graph, [Placed(CUDA, values, source).array], [out.array])
            assert_holds(out, values)


def test_mixed_layouts_and_types_in_one_map():
    builder = GraphBuilder()
    first, *others = (builder.add(Node("operand", dtypes.FLOAT32, value=index)) for index in range(5))
    total = first
    for other in others:
        total = builder.apply("add", total, other)
    described = [
        ((70, 136), "bfloat16", Layout("columns", offset=1)),
        ((70, 136), "int8", Layout("columns")),
        ((70, 136), "float16", Layout(steps=(2,))),
        ((70, 1), "float32", Layout()),
        ((136,), "float32", Layout(offset=1)),
    ]
    values = [whole_numbers(shape, dtype, -100, 100) for shape, dtype, _ in described]
    operands = [Placed(CUDA, x, layout).array for x, (_, _, layout) in zip(values, described, strict=True)]
    wide, narrow = blank((70, 136), "float32"), blank((70, 136), "int8")
    run_map(builder.finish([total, total]), operands, [wide.array, narrow.array])
    expected = sum(x.astype(np.float64) for x in values)
    assert_holds(wide, expected)
    assert_holds(narrow, expected.clip(-128, 127))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16"])
def test_stores_round_once_and_half_to_even(name):
    dtype = numpy_dtype(name)
    bits = np.arange(1 << 8 * dtype.itemsize - 1).astype(f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        steps = bits.view(dtype).astype(np.float64)
    steps = steps[np.isfinite(steps)]
    ties = (steps[:-1] + steps[1:]) / 2
    even = np.where(np.arange(len(ties)) % 2, steps[1:], steps[:-1])
    beyond = float(ml_dtypes.finfo(dtype).max) if dtype.itemsize == 1 else np.inf
    values = np.concatenate(
        [ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e300, np.inf, np.nan]]
    )
    expected = np.concatenate([even, steps[:-1], steps[1:], [beyond, beyond, np.nan]])
    values, expected = np.concatenate([values, -values]), np.concatenate([expected, -expected])
    out, back = blank(values.shape, name), blank(values.shape, "float64")
    graph = passthrough("operand", [dtypes.FLOAT64])
    run_map(graph, [CUDA.array(values)], [out.array])
    run_map(graph, [out.array], [back.array])
    assert_holds(back, expected)


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_stores_to_integers_saturate(source):
    names = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
    values = np.array([0.5, 1.5, 2.5, -0.5, -1.5, 127.5, 4e4, -4e4, 3e9, -3e9, 1e19, 1e30, -1e30], source)
    outs = [blank((len(values) + 1,), name) for name in names]
    graph = Graph((Node("operand", dtypes.BY_NAME[source]),), (0,) * len(names))
    run_map(graph, [CUDA.array(np.append(values, np.nan), source)], [out.array for out in outs])
    for name, out in zip(names, outs, strict=True):
        low, high = dtypes.BY_NAME[name].limits
        assert out.read()[0].tolist() == [min(max(round(float(x)), low), high) for x in values] + [0]


@pytest.mark.parametrize(
    ("shape", "axes", "layout", "passes"),
    [
        ((512, 132), (0,), Layout(), 1),
        ((33, 1027), (0,), Layout(offset=1), 1),
        ((40001, 12), (0,), Layout(), 2),
        ((300, 7), (1,), Layout(), 1),
        ((3, 70001), (1,), Layout(), 2),
        ((67, 259), (1,), Layout("columns"), 1),
        ((301, 303), (0, 1), Layout(pad=5), 2),
        ((5, 19, 36), (0, 2), Layout(), 1),
        ((5, 19, 36), (1,), Layout(), 1),
    ],
)
def test_reductions_beside_a_plain_output(shape, axes, layout, passes):
    values = whole_numbers(shape, "float32", -99, 0)  # negative, so that a padded lane would win the maximum
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    total, largest, plain = blank(kept, "float32"), blank(kept, "float16"), blank(shape, "float32", layout)
    graph = Graph((Node("operand", dtypes.FLOAT32),), (0, 0, 0))
    outputs = [total.array, largest.array, plain.array]
    built = run_map(graph, [Placed(CUDA, values, layout).array], outputs, [SUM, MAX, None])
    assert len(built.steps) == passes
    assert_holds(total, values.sum(axes, np.float64, keepdims=True))
    assert_holds(largest, values.max(axes, keepdims=True))
    assert_holds(plain, values)


def test_every_reduction_reads_an_operand_before_it_is_overwritten():
    values = whole_numbers((50, 60), "int64", -(2**40), 2**40)
    builder = GraphBuilder()
    x = builder.add(Node("operand", dtypes.INT64))
    both, rows, columns = Placed(CUDA, values), blank((50, 1), "int64"), blank((60,), "int64")
    graph = builder.finish([builder.apply("neg", x), x, x])
    run_map(graph, [both.array], [both.array, rows.array, columns.array], [None, SUM, MAX])
    assert_holds(both, -values)
    assert_holds(rows, values.sum(1, keepdims=True))
    assert_holds(columns, values.max(0))
