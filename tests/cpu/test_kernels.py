"""Each kind of kernel on the host, with operands that end at an unreadable page."""

import sys

import numpy as np
import pytest
from conformance.epilogues import sum_of_parts

import anygemm
from anygemm import ops
from anygemm._engines.cpu import isa, kernel
from anygemm._engines.cpu.blocked import blocking

from .support import check_product, draw, every_algorithm, exact_product, guarded, numpy_type


@pytest.mark.parametrize("orders", ["CCC", "CFC", "CPC"])
def test_every_remainder_of_a_tile(orders):
    for m in range(1, 14):
        for n, k in ((17 + 4 * m, 17 + m), (128 + m, 64)):
            check_product((m, n, k), "float32", "float32", orders)


@pytest.mark.parametrize(
    ("shape", "a_type", "b_type", "orders"),
    [
        ((40, 50, 60), "float16", "float32", "SSS"),
        ((40, 50, 60), "float32", "complex128", "FSF"),
        ((40, 150, 70), "bool", "bool", "CFC"),
        ((40, 50, 61), "bool", "int8", "FCC"),
        ((40, 50, 60), "int16", "uint8", "CCC"),
        ((40, 50, 61), "float8_e5m2", "float8_e4m3fn", "CPC"),
        ((2, 1000, 300), "bfloat16", "bfloat16", "CCC"),
        ((1000, 1, 300), "float64", "float64", "CCC"),
        ((1000, 1, 300), "float64", "float64", "FCC"),
        ((1, 1, 1001), "int64", "int64", "SSC"),
        ((3, 5, 100_003), "float32", "float32", "CFC"),
        ((3, 77, 301), "complex128", "complex64", "CFC"),
        ((7, 77, 301), "float16", "uint8", "CPC"),
        ((2, 2, 150_000), "complex64", "complex64", "CCC"),
        ((500, 3, 3, 3), "float32", "float32", "CCC"),
        ((50, 2, 5, 7), "complex64", "float16", "FFS"),
        ((2300, 600, 700), "float32", "float32", "CCC"),
    ],
)
def test_types_and_shapes(shape, a_type, b_type, orders):
    check_product(shape, a_type, b_type, orders)


def test_every_remainder_of_rows_of_b_taken_far_apart():
    for k in range(100, 116):
        check_product((2, 100, k), "float32", "float32", "CCC", limit=2)
    for k in range(1, 18):
        check_product((2, 9000, k), "float32", "float32", "CCC", limit=2)


@pytest.mark.parametrize("m", [97, 98, 103])
def test_a_short_last_strip_of_a_column_major_operand(m):
    check_product((m, 80, 40), "float32", "float32", "FCC")


@pytest.mark.parametrize("dtype", ["float32", "complex64", "bfloat16", "int8"])
def test_every_short_k_and_last_column_of_a_column_major_b(dtype):
    """K is below, at and just past one square of words, which is 64 deep for bytes."""
    for k in (*range(1, 20), 31, 32, 33, 34, 63, 64, 65, 66, 69):
        check_product((70, 65 + k, k), dtype, dtype, "CFC", limit=1)


@pytest.mark.parametrize("dtype", ["float64", "complex64", "float16", "int8", "bool"])
def test_every_length_of_a_partial_vector(dtype):
    for n in range(65, 98):
        check_product((70, n, n - 40), dtype, dtype, "CCC", limit=1)
        check_product((2, 3, n), dtype, dtype, "CFC", limit=1)


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int64"])
def test_a_column_major_operand_by_few_columns_is_read_in_place_or_packed(monkeypatch, dtype):
    packs, sizes = set(), blocking.Blocking.sizes

    def noted(self, *given):
        if self.design.takes_a_by_columns:
            packs.add(self.packs_a)
        return sizes(self, *given)

    monkeypatch.setattr(blocking.Blocking, "sizes", noted)
    for shape in (
        (3, 85, 22, 18),
        (700, 22, 7),
        (3, 22, 4500),
        (128, 22, 300),
        (128, 22, 200),  # for narrow tiles, with which the longer K is always packed
        *((m, 22, 19) for m in range(2, 15)),
    ):
        check_product(shape, dtype, dtype, "FCC")
    assert packs == {False, True}


def test_a_column_major_operand_with_reversed_columns_and_a_summed_batch():
    a, b = guarded(draw((3, 25, 19), "float32"), "F")[::-1, :, ::-1], guarded(draw((3, 19, 22), "float32"))
    for name, result in every_algorithm(a, b, sum_batch=0):
        np.testing.assert_array_equal(result, exact_product(a, b).sum(0), err_msg=name)


def test_an_invariant_row_has_the_same_bits_when_a_is_column_major():
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape, np.float32) for shape in ((512, 90), (90, 22)))
    rows = {
        result[-1].tobytes()
        for m in (3, 25, 512)
        for order in "CF"
        for _, result in every_algorithm(a[-m:].copy(order), b, invariant=True)
    }
    assert len(rows) == 1


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_every_remainder_of_a_dot_product(dtype):
    for k in (*range(17, 140, 3), 1000):
        check_product((2, 1, 1, k), dtype, dtype, "CCC", limit=1)


@pytest.mark.parametrize(("dtype", "shape"), [("float32", (2, 3, 10)), ("int16", (1, 1, 2 * 2100))])
def test_split_k_under_an_epilogue_with_two_parts(threads, dtype, shape):
    batch, m, n = shape
    k = 70_001
    a, b = draw((batch, m, k), dtype), draw((batch, k + n), dtype)
    b = np.lib.stride_tricks.sliding_window_view(b, n, axis=-1)[:, :k]  # overlapping rows, to stay small
    bias = draw((n,), dtype)
    first, second = np.split(np.einsum("imk,ikn->imn", a, b) + bias, 2, axis=-1)
    plan = anygemm.plan(a, b, bias=bias, epilogue=lambda z: ops.split(z)[0] - ops.split(z)[1])
    assert plan.algorithm == "cpu:split-k"
    for count in (1, 3):
        threads(count)
        np.testing.assert_array_equal(plan(a, b, bias=bias), first - second)


@pytest.mark.parametrize("m", [2, 70])
def test_two_parts_summed_over_a_batch_axis(m):
    a, b = draw((3, 2, m, 530), "float32"), draw((3, 2, 90, 530), "float32").mT
    gate, up = np.split(exact_product(a, b).sum(0), 2, axis=-1)
    keywords = {"sum_batch": 0, "epilogue": lambda z: 2 * ops.split(z)[0] - ops.split(z)[1]}
    for name, result in every_algorithm(guarded(a), guarded(b, "F"), **keywords):
        np.testing.assert_array_equal(result, 2 * gate - up, err_msg=name)


@pytest.mark.parametrize(
    ("dtype", "n", "k"), [("float32", 200, 1500), ("bfloat16", 40, 90), ("float32", 9, 12)]
)
def test_an_invariant_row_has_the_same_bits_in_every_algorithm(dtype, n, k):
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(numpy_type(dtype)) for shape in ((150, k), (k, n)))
    rows = {
        result[-1].tobytes()
        for m in (1, 7, 150)
        for weights in (b, np.asfortranarray(b), anygemm.pack(b))
        for _, result in every_algorithm(a[-m:], weights, invariant=True, out_dtype="float32")
    }
    assert len(rows) == 1


@pytest.mark.parametrize("row", [isa.TABLE[0], isa.host()], ids=repr)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex128", "int8", "int64"])
@pytest.mark.parametrize(
    "shape",
    [
        (10**6, 10**6, 10**6),
        (1, 10**6, 10**6),
        (10**7, 3, 10**5),
        (10**6, 10**6, 3),
        (10**6, 32, 10**5),
        (250, 10**6, 10**5),
    ],
)
def test_workspace_is_bounded(monkeypatch, shape, dtype, row):
    m, n, k = shape
    works = []
    monkeypatch.setattr(isa, "host", lambda: row)
    monkeypatch.setattr(kernel, "address", lambda spec: 0)
    monkeypatch.setattr(kernel.CpuStep, "can_drop_rows", False)
    monkeypatch.setattr(kernel.CpuStep, "load", lambda step: works.extend(map(step.divide, (1, 16))))
    a, b = (np.broadcast_to(np.zeros((), numpy_type(dtype)), sizes) for sizes in ((m, k), (k, n)))
    assert anygemm.plan(a, b).workspace_bytes == 0
    assert 0 < max(work.workspace_bytes for work in works) <= 8 << 20


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_workspace_is_bounded_with_the_most_parts(monkeypatch, dtype):
    works = []
    monkeypatch.setattr(isa, "host", lambda: isa.TABLE[0])
    monkeypatch.setattr(blocking, "l2_bytes", lambda: 2 << 20)
    monkeypatch.setattr(kernel, "address", lambda spec: 0)
    monkeypatch.setattr(kernel.CpuStep, "can_drop_rows", False)
    monkeypatch.setattr(kernel.CpuStep, "load", lambda step: works.append(step.divide(1)))
    a, b = (np.zeros(shape, numpy_type(dtype)) for shape in ((300, 4), (4, 64 * 4096)))
    anygemm.plan(a, b, epilogue=lambda z: sum_of_parts(ops, z, 6))
    assert 0 < max(work.workspace_bytes for work in works) <= 8 << 20


def test_a_warm_bare_call_skips_the_dispatcher(monkeypatch):
    a, b = draw((4, 5), "float32"), draw((5, 6), "float32")
    anygemm.matmul(a, b)
    assert anygemm.matmul(a, b, out_dtype="float64").dtype == "float64"
    monkeypatch.setattr("anygemm._api.dispatch.Dispatcher.run", None)
    np.testing.assert_array_equal(anygemm.matmul(2 * a, b), exact_product(2 * a, b))


def test_bare_calls_tell_layouts_apart_and_keep_no_references():
    a, b = draw((6, 6), "int32") % 9, draw((6, 6), "int32", 1) % 9
    for _ in range(2):
        for left in (a, a.T, a[::-1], a[:5], a[None], a.astype("float32"), a.astype(">i4"), a.view("uint32")):
            references = sys.getrefcount(left)
            result = anygemm.matmul(left, b)
            np.testing.assert_array_equal(result, left @ b, strict=True)
            alone = np.empty(1)
            assert (sys.getrefcount(left), sys.getrefcount(result)) == (references, sys.getrefcount(alone))


@pytest.mark.parametrize("row", [row for row in isa.TABLE if row.units], ids=repr)
def test_few_kernels_serve_every_m(monkeypatch, row):
    specs = set()
    monkeypatch.setattr(isa, "host", lambda: row)
    monkeypatch.setattr(kernel, "address", lambda spec: specs.add(spec) or 0)
    for dtype, n, k, order in (
        ("float32", 3072, 768, "F"),
        ("float32", 3000, 768, "C"),
        ("float32", 512, 20_000, "F"),
        ("bfloat16", 512, 20_000, "F"),
        ("float16", 512, 20_000, "C"),
        ("int8", 200, 4096, "F"),
        ("bfloat16", 8, 20_000, "F"),
    ):
        a, b, bias = (np.empty(shape, numpy_type(dtype)) for shape in ((4096, k), (k, n), n))
        b = b if order == "C" else b.reshape(n, k).T
        specs.clear()
        for m in (*range(1, 18), 24, 25, 32, 33, 48, 49, 64, 65, 100, 200, 300, 1000, 4096):
            anygemm.plan(a[:m], b, bias=bias)
        assert 0 < len(specs) <= 11  # the pool is the twelfth


@pytest.mark.parametrize("dtype", ["float32", "complex128", "bfloat16", "int8", "bool"])
@pytest.mark.parametrize("orders", ["CCC", "FFC", "SSS", "FCF"])
def test_the_kernel_for_a_short_k(dtype, orders):
    for m, n, k in ((1, 70, 3), (3, 33, 1), (9, 5003, 5), (70, 1, 2)):
        a, b = draw((2, m, k), dtype, 1), draw((2, k, n), dtype, 2)
        expected = exact_product(a, b)
        a, b, out = map(guarded, (a, b, (expected == 0).astype(expected.dtype)), orders)
        (name,) = (name for name in anygemm.plan(a, b, out=out).algorithms if "short" in name)
        np.testing.assert_array_equal(anygemm.plan(a, b, out=out, algorithm=name)(a, b, out=out), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_every_partial_square_of_a_column_major_a(dtype):
    for m in (*range(81, 97), 195):
        check_product((m, 150, m - 61), dtype, dtype, "FCC", limit=1)
