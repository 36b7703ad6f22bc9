"""Quantised weights in panels, as a model's layers hold them, beside the same weights in plain rows."""

import itertools
import pickle
import platform

import numpy as np
import pytest
from conformance.backends import NUMPY
from quantised.support import KINDS, assert_within, draw, error_bound, quantised

import anygemm
from anygemm import ops
from anygemm._api.pack import packed_over
from anygemm._quantised import layout
from anygemm.formats import from_codes

from .support import check_on_a_grid, guarded


def in_panels(b):
    """Whatever this host would choose. Its memory ends where an unreadable page begins."""
    memory = guarded(layout.rearranged(b._content(), b._encoding, b.shape)[None])[0]
    described = b._layout._replace(alignment=1)
    return packed_over(
        memory, memory.ctypes.data, described, b._encoding._replace(is_in_panels=True), b._format
    )


def both(kind, k, n):
    plain, values = quantised(NUMPY, kind, k, n)
    return plain, in_panels(plain), values


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "odd blocks"])
def test_they_hold_the_same_weights(kind):
    plain, b, _ = both(kind, 300, 48)
    assert (b.unpack() == plain.unpack()).all() and pickle.dumps(b) == pickle.dumps(plain)


@pytest.mark.parametrize(
    ("level", "kind", "m"),
    [
        ("avx512-vnni", "int4", 1),
        ("avx512-vnni", "symmetric", 1),
        ("avx512-vnni", "e2m1", 2),
        ("avx512-vnni", "signed super", 3),
        ("avx512-vnni", "signed zeros", 7),
        ("avx512-vnni", "super", 21),
        ("avx512", "small blocks", 1),
        ("avx2-vnni", "minimums", 2),
        ("avx2", "int4", 1),
        ("avx2", "small blocks", 11),
        ("amx", "zeros", 37),
        ("neon-dot", "symmetric", 1),
        ("neon-dot", "int8", 9),
    ],
    indirect=["level"],
)
def test_the_integer_kernel_gives_the_same_bits(level, kind, m):
    plain, b, values = both(kind, 1300, 304)
    assert "integer product by panels" in check_on_a_grid(b, m).explain()
    a, _ = draw(NUMPY, "float32", m, len(values))
    found, expected = (anygemm.plan(a, x, precision="int8")(a, x) for x in (b, plain))
    assert found.tobytes() == expected.tobytes()


def test_activation_order_gives_the_same_bits():
    (plain, b, _), (a, _) = both("ordered", 700, 32), draw(NUMPY, "float32", 1, 700)
    np.testing.assert_array_equal(*(anygemm.matmul(a, x, precision="int8") for x in (b, plain)))


@pytest.mark.parametrize("kind", ["symmetric", "by row", "signed super"])
def test_every_edge(kind):
    for m, n, k in itertools.product([0, 1, 19], [16, 48], [1, 33, 513]):
        check_on_a_grid(both(kind, k, n)[1], m)


@pytest.mark.parametrize("m", [1, 20])
def test_the_next_panels_scales_are_not_read(m):
    scales = np.float32([1, np.nan, 1]).repeat(16)[:, None].repeat(2, 1)
    b = in_panels(from_codes(np.ones((48, 64), np.uint8), scales, bits=4, block_size=32))
    found = anygemm.matmul(np.full((m, 64), 127, np.float32), b, precision="int8")
    np.testing.assert_array_equal(found, [127 * 64 * scales[:, 0]] * m)


@pytest.mark.parametrize(
    ("level", "kind", "m", "dtype"),
    [("avx512", "int8", 21, "float32"), ("avx2", "super", 1, "float32"), ("amx", "int4", 77, "bfloat16")],
    indirect=["level"],
)
def test_the_blocked_kernel_decodes_them_as_it_packs(level, kind, m, dtype):
    _, b, values = both(kind, 841, 112)
    a, known = draw(NUMPY, dtype, m, len(values))
    plan = anygemm.plan(a, b)
    assert plan.algorithm.startswith("cpu:blocked") and "is decoded" not in plan.explain()
    assert_within(plan(a, b), known @ values, error_bound(known, values, dtype))


@pytest.mark.parametrize("kind", ["int4", "super", "table", "ordered"])
def test_other_products_decode_the_same_weights(kind):
    plain, b, values = both(kind, 300, 48)
    a, dz = np.eye(len(values))[None].repeat(2, 0), np.eye(48, dtype=np.float32)
    np.testing.assert_array_equal(anygemm.matmul(a, b), anygemm.matmul(a, plain))
    np.testing.assert_array_equal(*(anygemm.matmul(dz, x._transposed()) for x in (b, plain)))


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda z: ops.maximum(*ops.split(z, interleaved=True)),
        lambda z: ops.max(z, -1),
        lambda z: ops.max(z, -2),
    ],
    ids=["split", "rows", "columns"],
)
def test_epilogues_that_cut_the_columns(threads, epilogue):
    threads(3)
    (plain, b, _), (a, _) = both("symmetric", 256, 1200), draw(NUMPY, "float32", 40, 256)
    np.testing.assert_array_equal(
        *(anygemm.matmul(a, x, epilogue=epilogue, precision="int8") for x in (b, plain))
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 processors use panels")
@pytest.mark.parametrize("level", ["avx2"], indirect=True)
@pytest.mark.parametrize(
    ("kind", "n", "precision", "expected"),
    [
        ("int4", 32, "int8", True),
        ("int4", 24, "int8", False),
        ("int4", 32, "ieee", False),
        ("odd blocks", 32, "int8", False),
        ("table", 32, "int8", False),
    ],
)
def test_only_weights_that_gain_are_put_in_panels(level, kind, n, precision, expected):
    plain, _ = quantised(NUMPY, kind, 256, n)
    arranged = plain._for_precision(precision)
    assert arranged._encoding.is_in_panels == expected and (arranged.unpack() == plain.unpack()).all()
