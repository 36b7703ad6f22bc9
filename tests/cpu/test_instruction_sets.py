"""Every row of the table computes the same products, and uses no instruction from outside its row."""

import re

import numpy as np
import pytest

import anygemm
from anygemm import ops
from anygemm._engines.cpu import isa, kernel
from anygemm._runtime import llvm
from anygemm._runtime.ir import F32, Module

from .support import check_product, draw, exact_product, guarded, numpy_type

# Each has edges along M, N and K.
BLOCKS, FEW_ROWS, ONE_ROW, SMALL = (71, 117, 1101), (7, 203, 300), (1, 150, 333), (3, 21, 35, 24)

FLOATS = [
    (BLOCKS, "float32", "float32", "CFC"),
    (SMALL, "float32", "float32", "FCC"),
    (ONE_ROW, "float16", "float8_e4m3fn", "CFC"),
    (BLOCKS, "complex64", "complex64", "CFC"),
    (FEW_ROWS, "float32", "int8", "CPC"),
]
ROWS_FAR_APART = [((3, 203, 300), "float32", "float32", "CCC"), ((2, 224, 316), "uint8", "uint8", "CCC")]
BYTES = [
    (BLOCKS, "int8", "int8", "CCC"),
    (FEW_ROWS, "uint8", "int8", "CFC"),
    (FEW_ROWS, "int8", "uint8", "FPC"),
]
BFLOAT16 = [
    (BLOCKS, "bfloat16", "bfloat16", "FCC"),
    (FEW_ROWS, "bfloat16", "bfloat16", "CFC"),
    (FEW_ROWS, "bfloat16", "int8", "CPC"),
]
WIDE = [(SMALL, "int64", "int64", "CCC"), (BLOCKS, "float64", "float64", "FFF")]

# Rows that the host cannot run are slow to test, so they get only the cases that they add to the row below.
NEW_IN_ROW = {
    "amx": BYTES + BFLOAT16,
    "avx512-bf16": BFLOAT16[1:],
    "avx512-vnni": BYTES[:2] + ROWS_FAR_APART,
    "avx512": [*FLOATS[:2], BYTES[1], (FEW_ROWS, "bool", "bool", "CPC")],
    "avx2-vnni": BYTES[2:],
    "avx2": FLOATS + ROWS_FAR_APART + BYTES + BFLOAT16 + WIDE,
    "sse2": FLOATS[1:3] + BYTES[1:2],
    "neon-dot": BYTES,
    "neon": FLOATS + BFLOAT16[1:2] + WIDE[1:],
    "generic": FLOATS[:1] + BYTES[1:2],
}
CASES = [
    pytest.param(row.name, case, id=f"{row.name}-{'-'.join(case[1:])}")
    for row in isa.TABLE
    for case in (NEW_IN_ROW["avx2"] if row == isa.host() else NEW_IN_ROW[row.name])
]


@pytest.mark.parametrize(("level", "case"), CASES, indirect=["level"])
def test_products(level, case):
    check_product(*case, limit=None if level == isa.runnable()[0] else 2)


@pytest.mark.parametrize(
    ("level", "dtype"),
    [("amx", "int8"), ("amx", "bfloat16"), ("amx", "float16"), ("avx512-vnni", "int8"), ("neon-dot", "int8")],
    indirect=["level"],
)
def test_a_column_major_b_whose_k_ends_inside_a_word_or_a_square(level, dtype):
    for k in (5, 71):
        check_product((70, 77, k), dtype, dtype, "CFC", limit=1)


@pytest.mark.parametrize(
    ("level", "dtype"),
    [
        ("amx", "bfloat16"),
        ("amx", "float16"),
        ("avx512-vnni", "int8"),
        ("avx2", "float32"),
        ("neon", "float64"),
    ],
    indirect=["level"],
)
def test_one_triangle_of_a_symmetric_product(level, dtype):
    x = guarded(draw((107, 135), dtype), "F")
    expected = exact_product(x, x.T)
    plan = anygemm.plan(x, x.T, algorithm="cpu:triangle", out_dtype=expected.dtype)
    assert "up to the diagonal" in plan.explain()
    assert np.array_equal(plan(x, x.T), expected)


@pytest.mark.parametrize("level", ["avx512", "avx2", "sse2", "neon"], indirect=True)
@pytest.mark.parametrize("out_type", ["bfloat16", "float16", "int8"])
def test_epilogues(level, out_type):
    def epilogue(z, scale):
        y = ops.gelu(z * scale) + ops.log(ops.exp(ops.tanh(z)))
        return y, ops.max(z, axis=-1)

    a, b, scale = draw((5, 9), "float32"), draw((9, 43), "float32"), draw((43,), "float16") / 8
    keywords = {"epilogue": epilogue, "args": (scale,), "out_dtype": (out_type, "float32")}
    y, largest = anygemm.plan(a, b, **keywords)(a, b, args=(scale,))
    exact, exact_largest = anygemm.plan(
        a, b, engine="reference", **keywords | {"out_dtype": ("float64",) * 2}
    )(a, b, args=(scale,))
    assert y.dtype == numpy_type(out_type)
    np.testing.assert_allclose(y.astype(float), exact, rtol=2.0**-8, atol=0.5 if out_type == "int8" else 1e-5)
    np.testing.assert_array_equal(largest, exact_largest)


@pytest.mark.parametrize("level", ["amx"], indirect=True)
@pytest.mark.parametrize("offset", [0, 1])
def test_amx_reads_an_aligned_operand_in_place_and_packs_another(level, offset):
    """Guarded memory ends on a page, so the slice starts on a cache line or one element after."""
    a, b = guarded(draw((71, 128), "int8"))[:, offset : offset + 64], draw((64, 117), "int8")
    plan = anygemm.plan(a, b)
    assert "unit=amx" in plan.algorithm
    np.testing.assert_array_equal(plan(a, b), exact_product(a, b))


SIGNATURES = {
    "amx": {"int8": "tdpbssd", "bfloat16": "tdpbf16ps"},
    "avx512-bf16": {"bfloat16": "vdpbf16ps"},
    "avx512-vnni": {"int8": r"vpdpbusd.*zmm"},
    "avx512": {"int8": r"vpmaddwd.*zmm", "float32": r"vfmadd.*zmm"},
    "avx2-vnni": {"int8": r"vpdpbusd.*ymm"},
    "sse2": {"int8": r"\spmaddwd"},
    "neon-dot": {"int8": "sdot"},
}
ABSENT = {"avx512": "vpdpbusd", "avx2-vnni": "zmm", "sse2": r"\sv\w+\s+%[xy]mm"}


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for name in SIGNATURES for dtype in SIGNATURES[name]]
)
def test_the_real_instructions_compile(monkeypatch, name, dtype):
    (row,) = (row for row in isa.TABLE if row.name == name)
    listings = []

    def compile_only(step):
        listings.append(llvm.assembly(step.spec.write(), row.machine))
        return lambda m: None

    monkeypatch.setattr(isa, "host", lambda: row)
    monkeypatch.setattr(kernel.CpuStep, "load_resizer", compile_only)
    anygemm.plan(draw((256, 256), dtype), draw((256, 256), dtype))
    (listing,) = listings
    assert re.search(SIGNATURES[name][dtype], listing)
    assert not re.search(ABSENT.get(name, "@PLT"), listing)


def test_a_row_needs_every_one_of_its_features(monkeypatch):
    (bf16,) = (row for row in isa.TABLE if row.name == "avx512-bf16")
    monkeypatch.setattr(llvm, "host_triple", lambda: "x86_64-unknown-linux-gnu")
    monkeypatch.setattr(llvm, "host_features", lambda: frozenset(bf16.features) - {"avx512bw"})
    assert [row.name for row in isa.runnable.__wrapped__()] == ["avx2", "sse2", "generic"]


def test_code_that_calls_a_library_is_refused():
    def write():
        module = Module()
        f = module.function("kernel", F32, result=F32, exported=True)
        f.return_(f.arguments[0].intrinsic("exp"))
        return module

    with pytest.raises(RuntimeError, match="calls expf"):
        llvm.load("a call to expf", write, isa.host().machine, ["kernel"])


@pytest.mark.parametrize("level", ["sse2", "avx2", "neon-dot"], indirect=True)
@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "float32"])
def test_long_rows_of_b_that_end_inside_a_vector_are_read_in_place(level, dtype):
    a, b = draw((1, 40), dtype), draw((40, 203), dtype)
    assert any("b=rows" in name for name in anygemm.plan(a, b).algorithms)
    for m, n in ((1, 203), (1, 129), (5, 207)):
        check_product((m, n, 40), dtype, dtype, "CCC", limit=3)
