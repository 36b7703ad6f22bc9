"""`einsum` and `tensordot` against NumPy's, on each device."""

import re

import numpy as np
import pytest
from conformance.backends import SENTINEL, Placed, every_backend, every_device
from conformance.scenario import Layout, numpy_dtype
from numpy.lib.stride_tricks import sliding_window_view

import anygemm
from anygemm import einsum, tensordot

from .support import TCCG, WITH_ITSELF, drawn, drawn_pair, exact, operands_for, whole_numbers


def check(backend, subscripts, operands, **keywords):
    result = einsum(subscripts, *map(backend.array, operands), **keywords)
    assert result.is_contiguous() if hasattr(result, "is_contiguous") else result.flags.c_contiguous
    found, expected = backend.to_numpy(result), exact(subscripts, *operands)
    assert found.shape == expected.shape, subscripts
    np.testing.assert_array_equal(found, expected.astype(found.dtype), err_msg=subscripts)
    return found


@every_device
@pytest.mark.parametrize("first", range(0, 120, 10))
def test_drawn_subscripts(backend, first):
    for seed in range(first, first + 10):
        subscripts, shapes = drawn(seed)
        rng = np.random.default_rng(seed)
        assert check(backend, subscripts, [whole_numbers(rng, shape) for shape in shapes]).dtype == np.float64


@every_device
@pytest.mark.parametrize("seed", range(16))
def test_drawn_products_of_two(backend, seed):
    dtype = ["float32", "bfloat16", "float64", "int8", "complex64", "float16", "complex128", "bool"][seed % 8]
    subscripts, sizes = drawn_pair(seed, 2e7)
    check(backend, subscripts, operands_for(np.random.default_rng(seed), subscripts, sizes, dtype))


@every_device
@pytest.mark.parametrize("subscripts", TCCG)
def test_the_benchmarks_subscripts(backend, subscripts):
    indices = sorted(set(subscripts) - set(",->"))
    sizes = dict(
        zip(
            indices,
            {4: (72, 41, 24, 80), 5: (24, 19, 8, 40, 32)}.get(len(indices), (24, 7, 8, 16, 8, 9, 8)),
            strict=False,
        )
    )
    dtype = "bfloat16" if backend.is_gpu else "float32"
    check(backend, subscripts, operands_for(np.random.default_rng(0), subscripts, sizes, dtype))


@every_device
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "complex64", "complex128"])
def test_permutations_move_every_bit_and_touch_nothing_else(backend, dtype):
    rng = np.random.default_rng(0)
    cases = [
        ("abcd->dbca", (24, 5, 7, 40), 0),
        ("abcd->cadb", (6, 35, 13, 21), 1),
        ("abcd->cbad", (37, 3, 41, 12), 0),
        ("abcdefghijkl->gclajebkfdih", (2,) * 12, 0),
    ]
    for subscripts, shape, offset in cases:
        values = rng.integers(0, 120, (*shape[:-1], shape[-1] * numpy_dtype(dtype).itemsize), "u1").view(
            dtype
        )
        values.flat[0] = np.array(-0.0).astype(dtype)
        expected = np.einsum(subscripts, values)
        out = Placed(backend, np.ones_like(expected), Layout(offset=offset), SENTINEL)
        einsum(subscripts, backend.array(values), out=out.array)
        found, strays = out.read()
        assert strays == 0 and found.tobytes() == expected.tobytes(), subscripts


@every_device
def test_strided_operands_and_out(backend):
    rng, sizes = np.random.default_rng(0), {"a": 33, "b": 20, "c": 24, "d": 50, "e": 17}
    a, b = operands_for(rng, "aebd,ce", sizes, "float32")
    expected = exact("aebd,ce->dcba", a, b)
    for layout in (Layout("columns"), Layout(pad=3, offset=1), Layout(steps=(-1, 2))):
        out = Placed(backend, np.ones(expected.shape, np.float32), layout, SENTINEL)
        given = (Placed(backend, x, layout).array for x in (a, b))
        assert einsum("aebd,ce->dcba", *given, out=out.array) is out.array
        found, strays = out.read()
        assert strays == 0 and np.array_equal(found, expected)


@every_backend
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@pytest.mark.parametrize("subscripts", ["ijk,kl->lji", "ijk,kl->ijl", "ijk,kl,kl->kij", "ijk->kji"])
def test_out_may_be_an_operand(backend, subscripts, dtype):
    operands = operands_for(np.random.default_rng(0), subscripts, dict.fromkeys("ijkl", 20), dtype)
    arrays = [backend.array(x) for x in operands]
    einsum(subscripts, *arrays, out=arrays[0])
    np.testing.assert_array_equal(backend.to_numpy(arrays[0]), exact(subscripts, *operands))


@pytest.mark.parametrize(
    ("subscripts", "types", "result"),
    [
        ("ij->ji", ["int8"], "int8"),
        ("ij->j", ["int8"], "int32"),
        ("ij->i", ["bool"], "bool"),
        ("ii", ["float16"], "float16"),
        ("ij,ij->ji", ["bool", "bool"], "bool"),
        ("ij,ij->j", ["uint8", "int8"], "int32"),
        ("ij,jk->ki", ["bfloat16", "int8"], "bfloat16"),
        ("ij,k->k", ["bool", "float32"], "float32"),  # the truth values are counted
        ("ij,jk,kl", ["bool", "bool", "float32"], "float32"),
        ("ij,jk,kl", ["int8", "int8", "float32"], "float32"),
        ("ij,jk,kl", ["int8"] * 3, "int32"),
        ("ij,jk,kl", ["float8_e4m3fn"] * 3, "float32"),
        ("ij,ij,j->j", ["float32", "complex64", "float64"], "complex128"),
    ],
)
@every_device
def test_types(backend, subscripts, types, result):
    rng, terms = np.random.default_rng(0), subscripts.partition("->")[0].split(",")
    operands = [whole_numbers(rng, (6,) * len(term), dtype) for term, dtype in zip(terms, types, strict=True)]
    assert check(backend, subscripts, operands).dtype == numpy_dtype(result)
    if result != "bool":
        assert check(backend, subscripts, operands, out_dtype="complex128").dtype == np.complex128


@every_device
def test_an_index_that_one_of_two_operands_has_is_summed_in_float32(backend):
    ones, small = backend.array(np.ones((300, 300)), "float16"), backend.array(np.full(2, 1 / 16), "float16")
    found = backend.to_numpy(einsum("ij,k->k", ones, small))
    assert found.dtype == np.float16 and np.array_equal(found, np.full(2, 90_000 / 16, np.float16))
    a, b = (backend.array(np.ones(shape), "bfloat16") for shape in ((257, 3), (3, 2)))
    assert np.array_equal(backend.to_numpy(einsum("ij,jk->k", a, b, out_dtype="float32")), [771, 771])


@every_device
@pytest.mark.parametrize("subscripts", WITH_ITSELF)
def test_an_array_with_itself_is_exactly_symmetric_and_another_is_not_taken_for_it(backend, subscripts):
    rng, shape = np.random.default_rng(0), WITH_ITSELF[subscripts]
    values = [whole_numbers(rng, shape, "float32") for _ in range(2)]
    arrays = [backend.array(x) for x in values]
    for other in (0, 0, 0, 1, 1, 1, 0):  # the third of each kind goes by a shortcut
        found = backend.to_numpy(einsum(subscripts, arrays[0], arrays[other]))
        np.testing.assert_array_equal(found, exact(subscripts, values[0], values[other]))
    x = backend.array(rng.standard_normal(shape), "float32")
    found = backend.to_numpy(einsum(subscripts, x, x))
    square = found.reshape(35, 35) if found.ndim == 4 else found
    np.testing.assert_array_equal(square, square.mT)


def test_long_sums_are_rounded_once():
    a, b = (whole_numbers(np.random.default_rng(0), x, "float16") + 2 for x in ((90, 70, 90), (40, 90, 90)))
    found = einsum("dac,bcd->ba", a, b)
    np.testing.assert_array_equal(found, exact("dac,bcd->ba", a, b).astype(np.float16))


def test_lists_numbers_and_scalars():
    assert einsum(",i,i", 2, [1, 2], (3, 4)) == 22
    assert type(einsum("ij,ji", np.eye(3), np.eye(3))) is type(einsum("ii", np.eye(3))) is np.float64
    assert einsum(" i j , j -> i ", np.eye(2).view(np.matrix), np.array([5, 7], ">f8")).tolist() == [5, 7]
    x = np.eye(3)
    assert not np.shares_memory(einsum("ij->ij", x), x)


def test_more_indices_than_matmul_has_axes():
    rng = np.random.default_rng(0)
    a, b = (whole_numbers(rng, (2, 1, 1) * 8) for _ in range(2))
    axes = [range(0, 24, 2), range(18, -6, -2)]
    np.testing.assert_array_equal(tensordot(a, b, axes), np.tensordot(a, b, axes), strict=True)


def test_the_order_of_many_operands_keeps_partial_results_small():
    n = 300_000  # from the left, the first partial result would take 720 GB
    column, row = np.ones((n, 1)), np.ones((1, n))
    np.testing.assert_array_equal(einsum("ij,jk,kl->il", column, row, column), np.full((n, 1), n))


@every_backend
@pytest.mark.parametrize("axes", [0, 1, 2, (0, -1), ([2, 0], [0, 2]), ((), ()), np.array([[1], [1]])])
def test_tensordot(backend, axes):
    a, b = (whole_numbers(np.random.default_rng(seed), (4, 4, 4)) for seed in (0, 1))
    found = backend.to_numpy(tensordot(backend.array(a), backend.array(b), axes))
    np.testing.assert_array_equal(found, np.tensordot(a, b, axes), strict=True)


@pytest.mark.parametrize(
    ("subscripts", "shapes", "message"),
    [
        ("ij,jk", [(2, 3), (4, 5)], "the index 'j' has size 3 in operand 0, but size 4 in operand 1"),
        ("j,j,j", [(1,), (0,), (5,)], "the index 'j' has size 0 in operand 1, but size 5 in operand 2"),
        ("ii", [(1, 3)], "the index 'i' has the sizes 1 and 3 in operand 0"),
        ("...i,...i", [(2, 7, 3), (4, 7, 3)], "axis -2 of '...' has size 2 in operand 0, but size 4"),
        ("ij->ii", [(2, 3)], "repeats the index 'i', of size 2"),
        ("ij->k", [(2, 3)], "the index 'k', which no operand has"),
        ("...i->i", [(2, 3)], "no '...' for the axes of shape (2,)"),
        ("ijk", [(2, 3)], "'ijk' names 3 axes, but operand 0 has shape (2, 3)"),
        ("i", [(2, 3)], "'i' names 1 axes"),
        ("i,j", [(2,)], "are for 2 operands, but 1 were given"),
        ("i", [], "are for 1 operands, but 0 were given"),
        ("i1", [(2, 3)], "a stray '1'"),
        ("..i", [(2, 3)], "a stray '.'"),
        ("...i...", [(2, 3)], "a stray '.'"),
        ("i->i->i", [(2,)], "a stray '-'"),
    ],
)
def test_bad_subscripts(subscripts, shapes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        einsum(subscripts, *map(np.ones, shapes))


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: einsum(X, [0, 1]), TypeError, "subscripts must be a string"),
        (lambda: einsum("ij,ij", X, None), TypeError, "operand 1 must be an array"),
        (lambda: einsum("ij,ij", X, X.astype(object)), TypeError, "operand 1 has the type object"),
        (lambda: einsum("ij,ij", X, anygemm.pack(X)), TypeError, "operand 1 is a packed matrix"),
        (lambda: einsum("ij", np.ma.array(X)), TypeError, "masked arrays"),
        (lambda: einsum("ij,ij->ji", X, X, out=X), ValueError, "out has shape (2, 3), but the result has"),
        (lambda: einsum("ij", X, out=[0]), TypeError, "out must be an array"),
        (lambda: einsum("ij,ij->ij", X, X, out=np.broadcast_to(X, X.shape)), ValueError, "read-only"),
        (lambda: einsum("ij", X, out=X, out_dtype="int8"), TypeError, "but out_dtype is int8"),
        (lambda: einsum("ij", X, out_dtype=("int8",)), TypeError, "out_dtype must be one type"),
        (lambda: einsum("ij", X, precision="high"), ValueError, "precision must be"),
        (lambda: einsum("ij", X, precision="int8"), ValueError, "needs a quantised b"),
        (lambda: tensordot(X, X, 1), ValueError, "axis -1 of a has size 3, but axis 0 of b has size 2"),
        (lambda: tensordot(X, X[:1], (0, 0)), ValueError, "has size 2, but axis 0 of b has size 1"),
        (lambda: tensordot(X, X, 3), ValueError, "distinct axes of a, which has shape (2, 3)"),
        (lambda: tensordot(X, X, ([0, 1], [1, -1])), ValueError, "distinct axes of b"),
        (lambda: tensordot(X, X, ([0, 1], [0])), ValueError, "as many axes"),
        (lambda: tensordot(X, X, -1), ValueError, "as many axes"),
        (lambda: tensordot(X, X, 1.0), TypeError, "axes must be an integer"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


@every_backend
@pytest.mark.parametrize("subscripts", ["ij,jk", "ij,jk->ki", "ij,ji", "ij->ji", "ij->j", "ii", "ii,ij->ji"])
def test_a_repeated_call_takes_a_shortcut_that_suits_only_its_layouts(backend, subscripts, monkeypatch):
    rng, sizes = np.random.default_rng(0), dict.fromkeys("ijk", 4)

    def call(dtype, layout):
        operands = operands_for(rng, subscripts, sizes, dtype)
        result = einsum(subscripts, *(backend.array(x, layout=layout) for x in operands))
        expected = np.einsum(subscripts, *operands)
        assert not backend.has_negative_strides or type(result) is type(expected)
        np.testing.assert_array_equal(backend.to_numpy(result), expected, strict=True)

    forms = [("float32", Layout()), ("float32", Layout("columns")), ("int32", Layout())]
    for form in forms * 2:
        call(*form)
    monkeypatch.delattr("anygemm._einsum.functions.run")
    for form in forms:
        call(*form)


def test_sliding_windows_and_broadcast_operands():
    rng = np.random.default_rng(0)
    a, b = (sliding_window_view(sliding_window_view(whole_numbers(rng, 90), 9), 9, 0) for _ in range(2))
    np.testing.assert_array_equal(einsum("ijk,ljk->li", a, b), exact("ijk,ljk->li", a, b))
    np.testing.assert_array_equal(einsum("ijk,ijk", a, b), exact("ijk,ijk", a, b))
    for shape in ((1, 9, 9), (74, 1, 9), (74, 9, 1), (1, 1, 1)):
        c = np.broadcast_to(whole_numbers(rng, shape), a.shape)
        np.testing.assert_array_equal(einsum("ijk,lkj->li", c, b), exact("ijk,lkj->li", c, b))
