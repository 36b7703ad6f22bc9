"""Arrays whose memory is not simply their values."""

import numpy as np
import pytest

import anygemm

from .backends import TORCH, tensor_backends
from .harness import every_algorithm

VALUES = np.random.default_rng(0).integers(-3, 4, (40, 40)).astype(np.float32)
SQUARE = VALUES @ VALUES


def test_byte_swapped_arrays():
    swapped = VALUES.astype(VALUES.dtype.newbyteorder())
    for _ in range(3):  # a warm call must notice too
        np.testing.assert_array_equal(anygemm.matmul(VALUES, VALUES), SQUARE)
    np.testing.assert_array_equal(anygemm.matmul(swapped, VALUES), SQUARE)
    np.testing.assert_array_equal(anygemm.matmul(VALUES, swapped, c=swapped), SQUARE + VALUES)
    keywords = dict(alpha=np.array(2, swapped.dtype), bias=swapped[0], epilogue=lambda z, x: z * x)
    result = anygemm.matmul(swapped, anygemm.pack(swapped), args=(swapped,), **keywords)
    np.testing.assert_array_equal(result, (2 * SQUARE + VALUES[0]) * VALUES)
    ends = np.array([1, 40], np.dtype(np.int32).newbyteorder())
    np.testing.assert_array_equal(anygemm.grouped_matmul(VALUES, VALUES, ends)[1], VALUES[:, 1:] @ VALUES[1:])
    out = np.zeros_like(swapped)
    assert anygemm.matmul(VALUES, VALUES, out=out) is out
    np.testing.assert_array_equal(out, SQUARE)


@pytest.mark.parametrize("strides", [(160, 4), (163, 4), (4, 161), (200, 5)])
def test_arrays_at_an_odd_address_or_stride(strides):
    odd, out = (np.ndarray((40, 40), np.float32, np.zeros(8100, np.uint8), 1, strides) for _ in "ab")
    odd[:] = VALUES
    for plan in every_algorithm(odd, odd, c=odd, out=out):
        out[:] = np.nan
        np.testing.assert_array_equal(plan(odd, odd, c=odd, out=out), SQUARE + VALUES, plan.algorithm)


@pytest.mark.parametrize("name", ["a", "b", "c", "bias", "out"])
def test_masked_arrays_are_refused(name):
    def call(array):
        keywords = {"a": VALUES, "b": VALUES, name: array}
        return anygemm.matmul(keywords.pop("a"), keywords.pop("b"), **keywords)

    call(VALUES.copy())
    with pytest.raises(TypeError, match="masked"):
        call(np.ma.masked_less(VALUES, 0))


def test_nothing_is_cached_on_an_address():
    b = VALUES.copy()
    for scale in (1, 2, 3):
        b[:] = VALUES * scale
        np.testing.assert_array_equal(anygemm.matmul(VALUES, b), SQUARE * scale)


def test_the_result_has_the_array_type_of_a():
    tensor = TORCH.array(VALUES)
    assert type(anygemm.matmul(VALUES, tensor)) is np.ndarray
    assert type(anygemm.matmul(tensor, VALUES)) is TORCH.torch.Tensor


@tensor_backends
def test_lazy_conjugation_and_negation(backend):
    values = (VALUES + 1j * VALUES.T).astype(np.complex64)
    x = backend.array(values)
    anygemm.matmul(x, x), anygemm.matmul(x.imag, x.real)
    np.testing.assert_array_equal(backend.to_numpy(anygemm.matmul(x.conj(), x)), values.conj() @ values)
    negated = x.conj().imag
    assert negated.is_neg()
    np.testing.assert_array_equal(backend.to_numpy(anygemm.matmul(negated, x.real)), -VALUES.T @ VALUES)
    keywords = dict(c=negated, bias=negated[0], alpha=negated[0, 1], epilogue=lambda z, y: z * y)
    result = anygemm.matmul(x.real, anygemm.pack(negated), args=(negated,), **keywords)
    logical = -VALUES.T
    expected = (logical[0, 1] * (VALUES @ logical) + logical + logical[0]) * logical
    np.testing.assert_array_equal(backend.to_numpy(result), expected)
    out = backend.array(values).conj()
    np.testing.assert_array_equal(backend.to_numpy(anygemm.matmul(x, x, out=out)), values @ values)


def test_tensors_without_memory_are_never_read():
    torch = TORCH.torch
    from torch._subclasses import FakeTensorMode

    real = torch.ones(4, 4)
    anygemm.matmul(real, real)
    with pytest.raises(TypeError, match="not a dense tensor"):
        anygemm.matmul(real, real.to_sparse())
    with pytest.raises(ValueError, match="meta"):
        anygemm.matmul(real, real.to("meta"))
    for hollow in (real.to("meta"), FakeTensorMode().from_tensor(real)):
        result = anygemm.matmul(hollow[:3], hollow)
        assert (type(result), result.device, result.shape) == (type(hollow), hollow.device, (3, 4))


def test_a_gradient_is_never_dropped_silently():
    torch = TORCH.torch
    weight = torch.ones(4, 4, requires_grad=True)
    with torch.no_grad():
        assert anygemm.matmul(weight, weight).sum() == 64
    anygemm.matmul(weight, weight).sum().backward()
    assert torch.equal(weight.grad, torch.full((4, 4), 8.0))


def test_autograd_notices_an_overwritten_out():
    torch = TORCH.torch
    weight, saved = torch.ones(4, 4, requires_grad=True), torch.ones(4, 4)
    loss = (weight * saved).sum()
    anygemm.matmul(torch.ones(4, 4), torch.ones(4, 4), out=saved)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
