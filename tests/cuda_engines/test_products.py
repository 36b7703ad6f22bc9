"""Each product kernel, and each route to cuBLASLt, on the layouts that take their separate paths."""

import itertools

import numpy as np
import pytest
from conformance.backends import CUDA
from conformance.harness import Call, operand_values
from conformance.oracle import expectations
from conformance.scenario import COLUMNS, ROWS, Array, Layout, Scenario, product

import anygemm
from anygemm._core import dtypes
from anygemm._core.graph import passthrough
from anygemm._core.reducers import SUM
from anygemm._planner.rewrites import bands

from .support import run_map

pytestmark = pytest.mark.gpu


def fused(m, n, k, dtype, b_dtype=None, **fields):
    return product(m, n, k, dtype, b_dtype, bias=Array((n,), dtype), c=Array((m, n), dtype), **fields)


def faults(family, scenario):
    values = operand_values(scenario)
    call = Call(scenario, values, expectations(scenario, values, True), CUDA)
    engine = "cublaslt" if family == "cublaslt" else "cuda"
    names = [name for name in call.plan(engine=engine).algorithms if family in name]
    assert names
    return {name: fault for name in names if (fault := call.fault(algorithm=name))}


SKINNY = [
    fused(1, 67, 2056, "bfloat16", epilogue="gelu"),
    fused(3, 130, 1040, "bfloat16", "int8"),
    fused(8, 33, 528, "float16", "float8_e4m3fn"),
    fused(1, 136, 301, "bfloat16", layout="nn"),
    fused(5, 44, 301, "float32", layout="nn"),
    fused(2, 264, 1000, "float16", layout="nn"),
    product(3, 48, 136, "bfloat16", layout="nn", epilogue="swiglu", args=(Array((24,), "float32"),)),
    product(2, 35, 1001, "float16"),
    product(70, 4, 264, "bfloat16", layout="nn"),
    product(70, 3, 264, "bfloat16", layout="nn"),
    product(72, 2, 100, "float64", layout="tn"),
    product(1, 5, 40, "complex64", batch=(77,)),
    product(2, 9, 64, "bool"),
]
LONG_SKINNY = [fused(2, 3, 40000, "float32", whole=True), product(1, 32, 9001, "int8", layout="nn")]
TINY = [
    product(3, 3, 3, "float32", batch=(301,), layout="nn"),
    product(16, 16, 16, "float32", batch=(19,), layout="nn"),
    product(8, 8, 8, "float64", batch=(19,), layout="nt"),
    fused(5, 12, 24, "bfloat16", batch=(3, 7), layout="tt", epilogue="tanh"),
    product(1001, 6, 2, "int8", layout="nn"),
    product(2, 2, 2, "complex128", batch=(65,)),
]
TILED = [
    fused(130, 131, 35, "float32", layout="tn", epilogue="relu"),
    product(33, 65, 17, "int64"),
    product(33, 17, 40, "complex64", "float32", layout="nn"),
    Scenario(Array((3, 2, 20, 19), "int16"), Array((3, 1, 19, 21), "int16", COLUMNS), sum_batch=(0,)),
]
LONG_TILED = [fused(20, 21, 700, "int32"), product(3, 3, 3, "float32", batch=(50,), sum_batch=(0,))]
LIBRARY = [
    fused(72, 136, 520, "bfloat16"),
    fused(40, 24, 4104, "float16", layout="tn"),
    product(144, 32, 4096, "float16", whole=True),  # no split that the heuristic offers divides K
    product(64, 32, 8 * 1031, "bfloat16", whole=True),
    fused(33, 35, 37, "float32", layout="nn"),
    fused(33, 35, 37, "float64", layout="tt", out="c"),
    fused(32, 48, 64, "float32", alpha=0.5, beta=2.0),
    product(64, 40, 72, "float32", bias=Array((40,), "float32"), epilogue="gelu", precision="tf32"),
    product(33, 35, 37, "bfloat16", out_dtype="float32", out=COLUMNS),
    product(1, 40, 64, "float16", bias=Array((40,), "float16", Layout(offset=1))),
    product(40, 1, 64, "float32", layout="tn"),
    product(17, 18, 1, "float64"),
    product(20, 24, 28, "complex64", batch=(3,)),
    product(20, 21, 22, "complex128", "float64", layout="tn"),
    product(36, 44, 52, "int8", layout="nn"),
    product(32, 48, 64, "int8", batch=(3,), alpha=0.5),
    product(33, 35, 37, "int16", layout="tn", batch=(3,)),
    fused(40, 24, 300, "uint16", out="c"),
    product(20, 48, 70, "uint16", "int16", layout="nn", epilogue="swiglu", args=(Array((24,), "float32"),)),
    product(17, 18, 19, "int8", "int32", out=COLUMNS),
    product(17, 18, 19, "int16", out_dtype="float32"),
    product(32, 48, 256, "float8_e4m3fn", "float8_e5m2", layout="nn", out_dtype="bfloat16"),
    product(32, 48, 256, "float8_e4m3fn", batch=(2,), out_dtype="float32"),
    product(9, 10, 11, "float8_e5m2", out_dtype="float32"),
    product(24, 32, 40, "bfloat16", "int8"),
    Scenario(Array((2, 3, 16, 8), "float32", Layout("heads")), Array((2, 1, 8, 24), "float32")),
    Scenario(Array((16, 8), "float32", Layout(steps=(2,))), Array((5, 8, 24), "float32")),
    # Given these as they are, some of its kernels round twice.
    fused(64, 16, 256, "bfloat16", out="c"),
    fused(40, 40, 70, "bfloat16", layout="tn", out="c"),
    product(3, 48, 328, "bfloat16", c=Array((3, 48), "bfloat16"), out="c"),
    fused(64, 16, 256, "float16", out="c"),
]


@pytest.mark.parametrize(
    ("family", "scenario"),
    [
        pytest.param(family, scenario, id=f"{family}-{index}")
        for family, scenarios in {
            "skinny": SKINNY,
            "skinny-split": LONG_SKINNY,
            "tiny": TINY,
            "tiled": TILED,
            "tiled-32-split": LONG_TILED,
            "cublaslt": LIBRARY,
        }.items()
        for index, scenario in enumerate(scenarios)
    ],
)
def test_family(family, scenario):
    assert faults(family, scenario) == {}


ONE_OF_EACH_SIZE = ("int8", "float16", "float32", "float64", "complex128")
UNEVEN = Layout("columns", pad=1)


@pytest.mark.parametrize("b_dtype", ONE_OF_EACH_SIZE)
@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
@pytest.mark.parametrize(("family", "k"), [("skinny", 96), ("tiny", 16)])
def test_one_factors_width_of_access_is_not_forced_on_the_other(family, k, dtype, b_dtype):
    awkward = COLUMNS, Layout(steps=(0,)), Layout(offset=1, pad=1)
    layouts = [*itertools.product(awkward, (ROWS, COLUMNS)), (ROWS, UNEVEN), (ROWS, Layout(steps=(2,)))]
    for a_layout, b_layout in layouts:
        scenario = Scenario(Array((3, k), dtype, a_layout), Array((k, 40), b_dtype, b_layout))
        assert faults(family, scenario) == {}, scenario


QUARTERS = """
def quarters(ops, z):
    (w, x), (y, v) = map(ops.split, ops.split(z))
    return w - x + 2 * y + 3 * v
epilogue = Epilogue(quarters)
"""


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize(("family", "k"), [("skinny", 4096), ("tiny", 16), ("cublaslt", 64)])
def test_parts_that_are_less_aligned_than_the_first(family, k, dtype):
    for n, layout in [(4, UNEVEN), (8, UNEVEN), (4, ROWS), (12, Layout(pad=4))]:
        scenario = Scenario(Array((1, k), dtype), Array((k, n), dtype, layout), epilogue=QUARTERS)
        assert faults(family, scenario) == {}, scenario


@pytest.mark.parametrize(
    "scenario",
    [
        fused(70, 24, 8, "float32", alpha=0.5, beta=2.0, out="c"),
        product(5, 12, 8, "complex64", batch=(13,), alpha=0.5),
        product(33, 40, 16, "bfloat16", epilogue="swiglu", args=(Array((20,), "float32"),)),
    ],
)
def test_an_unfused_epilogue_in_bands(scenario, monkeypatch):
    monkeypatch.setattr(bands, "_GPU_BYTES", 2048)
    values = operand_values(scenario)
    call = Call(scenario, values, expectations(scenario, values, True), CUDA)
    assert call.plan(engine="cublaslt").explain().count("bands: (") > 0
    assert call.fault(engine="cublaslt") is None


@pytest.mark.parametrize(
    ("m", "n", "k", "types"), [(257, 15840, 40, ("uint16", "uint16")), (16, 16, 2**13, ("uint8", "uint32"))]
)
def test_integer_sums_in_float64_wrap_exactly(m, n, k, types):
    """The first takes bands, of which the last is one row. The second has the largest sums allowed."""
    generator = np.random.default_rng(0)
    a, b = (~generator.integers(0, 4, shape, x) for shape, x in zip(((m, k), (k, n)), types, strict=True))
    arrays = CUDA.array(a, types[0]), CUDA.array(b, types[1])
    found = CUDA.to_numpy(anygemm.plan(*arrays, engine="cublaslt")(*arrays))
    assert (found == a @ b).all()


def test_offsets_beyond_32_bits():
    torch = pytest.importorskip("torch")
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of GPU memory")
    rows, columns = 66000, 65600
    matrix = torch.zeros(rows, columns, dtype=torch.int8, device="cuda")
    matrix[-1, -3:], matrix[-2, 5] = 7, -9
    ones = torch.ones(rows, dtype=torch.int8, device="cuda")
    for a, b, expected in [
        (matrix, ones[:columns], {rows - 2: -9, rows - 1: 21}),
        (ones, matrix, {5: -9, columns - 3: 7, columns - 2: 7, columns - 1: 7}),
    ]:
        for algorithm in ("cuda:skinny", "cuda:tiled-32"):
            result = anygemm.plan(a, b, algorithm=algorithm)(a, b).tolist()
            assert {index: value for index, value in enumerate(result) if value} == expected

    bytes_graph = passthrough("operand", [dtypes.INT8])
    turned = torch.ones(columns, rows, dtype=torch.int8, device="cuda")
    run_map(bytes_graph, [matrix.T], [turned])
    run_map(bytes_graph, [turned[:, 1:]], [matrix.view(columns, rows)[:, :-1]])
    total = torch.zeros(1, dtype=torch.int32, device="cuda")
    run_map(passthrough("operand", [dtypes.INT32]), [turned], [total], [SUM])
    assert total.item() == 12
    assert matrix.view(columns, rows)[-1, -3:-1].tolist() == [0, 7]
