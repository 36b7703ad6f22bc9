"""Each kernel for quantised weights, on each instruction set that has it."""

import numpy as np
import pytest
from conformance.backends import NUMPY
from quantised.support import E4M3, assert_within, check, draw, error_bound, problem_of, quantised

import anygemm
from anygemm import ops
from anygemm._core.blocks import E2M1
from anygemm._engines.cpu import isa
from anygemm._planner.schedule import Schedule
from anygemm._planner.select import Choice
from anygemm._runtime import llvm
from anygemm.formats import from_codes, from_fp8_blocks

from .support import check_on_a_grid, on_a_grid

WIDE_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # GGUF's IQ4


def of_codes(n, k, block_size, bits=4, table=None):
    generator = np.random.default_rng([n, k, block_size])
    codes = generator.integers(0, 1 << bits, (n, k), np.uint8)
    scales = generator.normal(size=(n, -(-k // block_size))).astype(np.float32)
    return from_codes(codes, scales, bits=bits, block_size=block_size, table=table and np.float32(table))


def takes_wide_levels(level):
    return "vnni" in level.units or "sdot" in level.units


@pytest.mark.parametrize("level", ["avx512", "avx2", "sse2", "neon"], indirect=True)
@pytest.mark.parametrize(("kind", "m"), [("zeros", 1), ("super", 3), ("table", 2), ("float8", 4)])
def test_few_rows_meet_weights_that_are_decoded_in_registers(level, kind, m):
    plan = check(NUMPY, kind, m, 131, 300, "float16")
    assert (plan.algorithm == "cpu:quantised") == (kind != "table" or level.name != "sse2")


@pytest.mark.parametrize("level", ["avx512", "avx2", "neon"], indirect=True)
@pytest.mark.parametrize("kind", ["super", "table", "float8", "by row"])
def test_many_rows_meet_weights_that_are_decoded_as_they_are_packed(level, kind):
    plan = check(NUMPY, kind, 21, 75, 1301)
    assert plan.algorithm.startswith("cpu:blocked") and "is decoded" not in plan.explain()


@pytest.mark.parametrize(
    ("level", "dtype", "unit"),
    [("amx", "bfloat16", "amx"), ("amx", "float16", "amx"), ("avx512-bf16", "bfloat16", "bf16")],
    indirect=["level"],
)
@pytest.mark.parametrize("kind", ["zeros", "table"])
def test_narrow_rows_reach_their_own_unit(level, dtype, unit, kind):
    plan = check(NUMPY, kind, 77, 70, 841, dtype)
    assert f"unit={unit}" in plan.algorithm and "is decoded" not in plan.explain()


@pytest.mark.parametrize("level", ["amx", "avx512-bf16", "avx2"], indirect=True)
@pytest.mark.parametrize("m", [2, 40])
def test_the_weights_of_the_padding_may_overflow(level, m):
    codes, table = np.ones((3, 37), np.uint8), np.float32([1e30, *[1] * 15])
    b = from_codes(codes, np.full((3, 2), 2.0**40, np.float32), bits=4, block_size=32, table=table)
    a = NUMPY.array(np.ones((m, 37)), "bfloat16")
    np.testing.assert_array_equal(
        anygemm.plan(a, b, out_dtype="float32")(a, b), np.full((m, 3), 37 * 2.0**40)
    )


@pytest.mark.parametrize("level", ["avx512-vnni", "avx512", "avx2-vnni", "avx2", "neon-dot"], indirect=True)
@pytest.mark.parametrize(("kind", "m"), [("zeros", 1), ("super", 11), ("signed super", 2), ("minimums", 6)])
def test_integer_codes_are_multiplied_as_integers(level, kind, m):
    plan = check_on_a_grid(quantised(NUMPY, kind, 1300, 75)[0], m)
    is_narrow = kind in ("zeros", "super")
    assert (plan.algorithm == "cpu:quantised-int8") == (is_narrow or takes_wide_levels(level))


@pytest.mark.parametrize("level", ["avx512-vnni", "avx2", "neon-dot"], indirect=True)
@pytest.mark.parametrize(("table", "m"), [(E2M1, 1), (WIDE_TABLE, 9)], ids=["E2M1", "IQ4"])
def test_so_are_tables_of_integers_and_halves(level, table, m):
    plan = check_on_a_grid(of_codes(37, 700, 32, table=table), m)
    assert (plan.algorithm == "cpu:quantised-int8") == (table is E2M1 or takes_wide_levels(level))


@pytest.mark.parametrize("level", ["avx512-vnni", "avx2"], indirect=True)
@pytest.mark.parametrize(
    ("table", "code", "weight"), [(None, 15, 15), (np.float32(E2M1), 7, 6)], ids=["int4", "E2M1"]
)
def test_the_largest_sums_do_not_saturate(level, table, code, weight):
    codes, scales = np.full((4, 512), code, np.uint8), np.ones((4, 4), np.float32)
    b, a = (
        from_codes(codes, scales, bits=4, block_size=128, table=table),
        np.float32([[127], [-127]]).repeat(512, 1),
    )
    assert (anygemm.plan(a, b, precision="int8")(a, b) == a.sum(1, keepdims=True) * weight).all()


@pytest.mark.parametrize("block_size", [48, 64, 96, 384, 1024])
@pytest.mark.parametrize("bits", [4, 8])
def test_blocks_that_straddle_vectors_and_records(block_size, bits):
    b = of_codes(35, 4200, block_size, bits)
    for m in (1, 19):
        check_on_a_grid(b, m)
        a, values = on_a_grid(m, 4200), b.unpack().astype(np.float64)
        assert_within(anygemm.matmul(a, b), a @ values, error_bound(a, values, "float32"))


@pytest.mark.parametrize("level", ["amx"], indirect=True)
@pytest.mark.parametrize("kind", ["symmetric", "zeros", "minimums", "blocks of 64"])
def test_amx_gives_the_bits_that_vectors_give(level, kind):
    b = of_codes(45, 700, 64, table=E2M1) if kind == "blocks of 64" else quantised(NUMPY, kind, 700, 45)[0]
    a, _ = draw(NUMPY, "float32", 75, 700)
    assert "32 x 32 tiles" in check_on_a_grid(b, 75).explain()
    whole, *others = (anygemm.plan(a[:m], b, precision="int8")(a[:m], b) for m in (75, 1, 6))
    assert all(rows.tobytes() == whole[: len(rows)].tobytes() for rows in others)


@pytest.mark.parametrize("level", ["amx"], indirect=True)
def test_amx_takes_bfloat16_unrounded_where_blocks_are_short(level):
    plan = check(NUMPY, "small blocks", 70, 40, 300, "bfloat16", precision="int8")
    assert "unit=amx" in plan.algorithm


@pytest.mark.parametrize("level", ["amx", "avx2"], indirect=True)
@pytest.mark.parametrize("precision", ["ieee", "int8"])
def test_a_batch_and_a_gate_in_several_tasks(level, precision):
    def gated(z):
        return ops.maximum(*ops.split(z, interleaved=True))

    (b, values), a = quantised(NUMPY, "symmetric", 70, 600, (2,)), on_a_grid(2, 270, 70)
    found = anygemm.plan(a, b, epilogue=gated, precision=precision)(a, b)
    z, bound = a @ values, 4 * error_bound(a, values, "float32")
    assert_within(found, np.maximum(z[..., ::2], z[..., 1::2]), bound[..., ::2] + bound[..., 1::2])


@pytest.mark.parametrize("precision", ["ieee", "int8"])
def test_activation_order_serves_a_range_of_rows_on_any_threads(threads, precision):
    (b, values), (a, known) = quantised(NUMPY, "ordered", 1100, 40), draw(NUMPY, "float32", 190, 2200)
    a, known, step = a[:, ::2], known[:, ::2], abs(known).max() / 254 * (precision == "int8")
    bound = error_bound(known, values, "float32") + step * abs(values).sum(0)
    for count, m in ((1, 190), (3, 150), (3, 131)):
        threads(count)
        assert_within(anygemm.matmul(a[:m], b, precision=precision), known[:m] @ values, bound[:m])


@pytest.mark.parametrize("m", [1, 20])
def test_every_float8_code(m):
    codes = np.arange(256, dtype=np.uint8).view(E4M3)[:, None].repeat(16, 1)
    b = from_fp8_blocks(codes, np.full((2, 1), 0.25, np.float32))
    expected = np.broadcast_to(codes[:, 0].astype(np.float32) * 4, (m, 256))
    np.testing.assert_array_equal(anygemm.matmul(np.ones((m, 16), np.float32), b), expected)


@pytest.mark.parametrize(
    ("dtype", "precision", "instruction"), [("float32", "int8", "tdpbsud"), ("bfloat16", "ieee", "tdpbf16ps")]
)
def test_the_real_tiles_compile(monkeypatch, dtype, precision, instruction):
    (row,) = (row for row in isa.TABLE if row.name == "amx")
    monkeypatch.setattr(isa, "host", lambda: row)
    problem = problem_of("symmetric", 64, 256, 256, dtype)._replace(precision=precision)
    assert instruction in llvm.assembly(Schedule(problem, Choice()).steps[-1].spec.write(), row.machine)
