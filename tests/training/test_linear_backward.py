import ml_dtypes
import numpy as np
import pytest
import torch

from anygemm import linear_backward

from .support import DEVICES


def operands(leading=(2, 5), n=6, k=6):
    """Small whole numbers, whose sums are exact in every type."""
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(np.float32) for shape in ((*leading, n), (*leading, k), (n, k))]


def expected(dy, x, weight):
    dy, x, weight = (np.asarray(array, np.float64) for array in (dy, x, weight))
    rows = dy.reshape(-1, len(weight))
    return dy @ weight, rows.T @ x.reshape(-1, weight.shape[1]), rows.sum(0)


def assert_equal(actual, known):
    for mine, theirs in zip(actual, known, strict=True):
        np.testing.assert_array_equal(np.asarray(mine, np.float64), theirs, strict=True)


class Producer:
    """Exports its memory, and can do nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("leading", [(), (5,), (2, 3, 2), (0,)])
def test_any_leading_axes(leading):
    inputs = operands(leading, k=4)
    assert_equal(linear_backward(*inputs), expected(*inputs))


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_tensors_accumulate_into_float32(device):
    inputs = operands((2, 8), 24, 16)
    dy, x, weight = (torch.tensor(array, device=device).bfloat16() for array in inputs)
    assert [gradient.dtype for gradient in linear_backward(dy, x, weight)] == [torch.bfloat16] * 3
    dweight, dbias = torch.full((24, 16), 4096.5, device=device), torch.full((24,), 4096.5, device=device)
    results = linear_backward(dy, x, weight, out=(None, dweight, dbias), accumulate=True)
    assert results[1] is dweight and results[2] is dbias
    dx, *sums = expected(*inputs)
    assert_equal([result.float().cpu() for result in results], [dx, *(total + 4096.5 for total in sums)])


def test_jax_arrays_under_jit():
    jax = pytest.importorskip("jax")
    inputs = operands((5,))
    assert_equal(jax.jit(linear_backward)(*map(jax.numpy.asarray, inputs)), expected(*inputs))


def test_bare_dlpack_producers():
    inputs = operands()
    outs = [np.full(x.shape, np.nan, np.float32) for x in expected(*inputs)]
    linear_backward(*map(Producer, inputs), out=tuple(map(Producer, outs)))
    assert_equal(outs, expected(*inputs))


def test_a_gradient_that_is_turned_off_is_none_and_its_out_untouched():
    inputs, dweight = [x.astype(ml_dtypes.bfloat16) for x in operands()], np.ones((6, 6), np.float32)
    dx, skipped, dbias = linear_backward(*inputs, needs=(True, False, True), out=(None, dweight, None))
    assert skipped is None and (dweight == 1).all()
    assert_equal((dx, dbias), expected(*inputs)[::2])


@pytest.mark.parametrize("overwritten", [0, 1])
def test_out_may_overlap_the_inputs(overwritten):
    inputs = operands()
    known = expected(*inputs)
    assert_equal(
        linear_backward(*inputs, out=(inputs[overwritten], inputs[2], inputs[1 - overwritten][0, 0])), known
    )


@pytest.mark.parametrize(
    ("dweight", "message"),
    [(np.ones((6, 5)), "shape"), (np.broadcast_to(np.ones(6), (6, 6)), "overlaps itself|read-only")],
)
def test_an_error_leaves_out_untouched(dweight, message):
    dx = np.ones((2, 5, 6), np.float32)
    with pytest.raises(ValueError, match=message):
        linear_backward(*operands(), out=(dx, dweight, None))
    assert (dx == 1).all()


def test_bad_arguments_are_named():
    dy, x, weight = operands(k=4)
    with pytest.raises(ValueError, match=r"\(2, 5, 6\), \(2, 5, 4\) and \(4, 6\)"):
        linear_backward(dy, x, weight.T)
    with pytest.raises(ValueError, match="accumulate"):
        linear_backward(dy, x, weight, accumulate=True)
    with pytest.raises(TypeError, match="accumulate must be True or False"):
        linear_backward(dy, x, weight, accumulate="no")
    with pytest.raises(ValueError, match="needs"):
        linear_backward(dy, x, weight, needs=(True,))
