"""`precision="int8"` rounds `a` in short runs, and changes nothing else."""

import itertools

import numpy as np
import pytest
from conformance.backends import NUMPY
from cpu.support import check_on_a_grid, on_a_grid

import anygemm
from anygemm import matmul, ops
from anygemm.formats import from_codes

from .support import KINDS, assert_within, draw, error_bound, quantised


def rounding_bound(a, b):
    """Each term of `a` is off by at most half a step of its row."""
    return abs(a).max(-1, keepdims=True) / 254 * abs(b).sum(-2, keepdims=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("m", "dtype"), [(1, "bfloat16"), (5, "float16"), (131, "float32")])
def test_the_error_is_that_of_rounding(kind, m, dtype):
    b, values = quantised(NUMPY, kind, 1024, 45)
    a, known = draw(NUMPY, dtype, m, 1024)
    found, expected = matmul(a, b, precision="int8", out_dtype="float32"), known @ values
    assert_within(found, expected, rounding_bound(known, values) + error_bound(known, values, dtype))
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("kind", ["symmetric", "zeros", "small blocks", "by row"])
def test_every_edge(kind):
    for m, n, k in itertools.product([0, 1, 3, 67], [1, 6], [0, 1, 33, 512, 513, 2100]):
        check_on_a_grid(quantised(NUMPY, kind, k, n)[0], m)


@pytest.mark.parametrize("m", [1, 20])
def test_a_neighbours_scales_are_not_read(m):
    scales = np.float32([[1], [np.nan], [1]]).repeat(2, 1)
    b = from_codes(np.ones((3, 64), np.uint8), scales, bits=4, block_size=32)
    found = matmul(np.full((m, 64), 127, np.float32), b, precision="int8")
    np.testing.assert_array_equal(found, [[127 * 64, np.nan, 127 * 64]] * m)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_what_is_not_finite_reaches_its_own_row_alone(poison):
    b, (a, _) = quantised(NUMPY, "symmetric", 70, 9)[0], draw(NUMPY, "float32", 3, 70)
    a[1, -1], a[2] = poison, 0
    found = matmul(a, b, precision="int8")
    assert np.isfinite(found[0]).all() and not np.isfinite(found[1]).any() and not found[2].any()


def test_a_gate_a_batch_strides_and_experts():
    b, values = quantised(NUMPY, "zeros", 256, 24, (2,))
    a = np.asfortranarray(on_a_grid(2, 70, 256))
    z, bound = a @ values, 4 * error_bound(a, values, "float32")
    found = matmul(a, b, epilogue=lambda z: ops.maximum(*ops.split(z)), precision="int8")
    assert_within(found, np.maximum(*np.split(z, 2, -1)), sum(np.split(bound, 2, -1)))
    found = anygemm.grouped_matmul(np.concatenate([a[0, :3], a[1]]), b, [3, 73], precision="int8")
    assert_within(found, *(np.concatenate([x[0, :3], x[1]]) for x in (z, bound)))


@pytest.mark.parametrize("invariant", [False, True])
def test_a_row_has_the_same_bits_among_any_others(invariant):
    b, (a, _) = quantised(NUMPY, "symmetric", 640, 300)[0], draw(NUMPY, "float32", 200, 640)
    whole = matmul(a, b, precision="int8", invariant=invariant)
    for m in (1, 2, 7, 130, 140, 199):
        assert matmul(a[:m], b, precision="int8", invariant=invariant).tobytes() == whole[:m].tobytes()


def test_gradients_are_not_rounded():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    b, values = quantised(NUMPY, "zeros", 256, 8)
    x, (dy, seeds) = torch.from_numpy(on_a_grid(3, 256)).requires_grad_(), draw(NUMPY, "float32", 3, 8)

    def layer(x):
        return matmul(x, b, epilogue=ops.relu, out_dtype="float32", precision="int8")

    layer(x).backward(torch.from_numpy(dy))
    with jax.default_device(jax.devices("cpu")[0]):
        (of_jax,) = jax.vjp(layer, jax.numpy.asarray(x.detach().numpy()))[1](dy)
    seeds = seeds * (x.detach().numpy() @ values > 0)
    for found in (x.grad.numpy(), np.asarray(of_jax)):
        assert_within(found, seeds @ values.T, error_bound(seeds, values.T, "float32"))


def test_it_needs_a_quantised_b():
    for b in (np.ones((4, 4)), anygemm.pack(np.ones((4, 4)))):
        with pytest.raises(ValueError, match="needs a quantised b"):
            matmul(np.ones((4, 4)), b, precision="int8")
