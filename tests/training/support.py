import pytest
import torch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.bfloat16: 4e-2, torch.float16: 5e-3}


def randn(*shape, dtype=torch.float64, device="cpu"):
    return torch.randn(shape, dtype=dtype).to(device).requires_grad_()


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def with_gradients(results, inputs):
    """The results, then the gradients of a fixed random mixture of them."""
    results, generator = as_tuple(results), torch.Generator().manual_seed(1)
    seeds = [torch.randn(y.shape, generator=generator).bfloat16().to(y.device, y.dtype) for y in results]
    return [*results, *torch.autograd.grad(results, inputs, seeds, materialize_grads=True)]


def assert_close(actual, expected, tolerance=None):
    """Every element, to within a share of the largest in its array."""
    for index, (mine, known) in enumerate(zip(as_tuple(actual), as_tuple(expected), strict=True)):
        assert mine.shape == known.shape, index
        share = tolerance or TOLERANCES[mine.real.dtype]
        scale = max(float(known.detach().abs().max()), 1e-3) if known.numel() else 0
        wide = mine.detach().to(known.device, known.dtype)
        torch.testing.assert_close(
            wide, known, rtol=0, atol=share * scale, msg=lambda m, i=index: f"{i}: {m}"
        )


def check_against(ours, reference, *inputs, tolerance=None):
    """Results and gradients, against PyTorch's own in double precision on the CPU."""
    wide = [x.detach().cpu().to(torch.promote_types(x.dtype, torch.float64)).requires_grad_() for x in inputs]
    assert_close(with_gradients(ours(*inputs), inputs), with_gradients(reference(*wide), wide), tolerance)
