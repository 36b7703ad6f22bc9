"""Gradients flow past quantised weights, in PyTorch and JAX, with no second copy of them."""

import numpy as np
import pytest
from conformance.backends import CUDA, NUMPY

import anygemm
from anygemm import linear, matmul, ops

from .support import assert_within, draw, error_bound, quantised

torch = pytest.importorskip("torch")

every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def on(device, kind, k, n, experts=()):
    b, values = quantised(CUDA if device == "cuda" else NUMPY, kind, k, n, experts)
    torch.manual_seed(0)
    return b, torch.from_numpy(values).to(device)


def assert_same_gradients(ours, reference, *inputs):
    """Of the first and the second order."""
    found = []
    for function, dtype in ((ours, torch.float32), (reference, torch.float64)):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
        y = function(*leaves)
        first = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        found.append([y, *first, *torch.autograd.grad(first[0].square().sum(), leaves)])
    for mine, known in zip(*found, strict=True):
        torch.testing.assert_close(mine.double(), known, rtol=0, atol=2e-4 * known.abs().max().item())


@every_device
@pytest.mark.parametrize("kind", ["zeros", "table", "ordered"])
@pytest.mark.parametrize("by_columns", [False, True])
def test_gradients_reach_the_input_the_bias_and_alpha(device, kind, by_columns):
    b, values = on(device, kind, 150, 24)
    x = torch.randn(150, 5, device=device).T if by_columns else torch.randn(2, 3, 150, device=device)
    held = b.nbytes
    assert_same_gradients(
        lambda x, bias, alpha: linear(x, b, bias, alpha=alpha, epilogue=ops.tanh),
        lambda x, bias, alpha: torch.tanh(alpha * x @ values + bias),
        x,
        torch.randn(24, device=device),
        torch.tensor(0.1, device=device),
    )
    assert b.nbytes == held


@every_device
@pytest.mark.parametrize("kind", ["symmetric", "ordered"])
def test_the_gradient_through_experts(device, kind):
    b, values = on(device, kind, 64, 24, (2,))
    ends = torch.tensor([3, 7], device=device)
    assert_same_gradients(
        lambda x: anygemm.grouped_matmul(x, b, ends),
        lambda x: torch.cat([x[:3] @ values[0], x[3:] @ values[1]]),
        torch.randn(7, 64, device=device),
    )


def test_the_gradient_through_groups_of_k():
    b, values = on("cpu", "zeros", 64, 8)
    assert_same_gradients(
        lambda x: anygemm.grouped_matmul(x, b, torch.tensor([9, 64])),
        lambda x: torch.stack([x[:, :9] @ values[:9], x[:, 9:] @ values[9:]]),
        torch.randn(5, 64),
    )
    jax = pytest.importorskip("jax")
    with (
        jax.default_device(jax.devices("cpu")[0]),
        pytest.raises(anygemm.UnsupportedError, match="groups of K"),
    ):
        jax.grad(lambda x: anygemm.grouped_matmul(x, b, [9, 64]).sum())(jax.numpy.ones((5, 64)))


@every_device
def test_autocast_sets_the_type(device):
    b, values = on(device, "zeros", 128, 8)
    x = torch.randn(4, 128, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        y = linear(x, b)
    y.sum().backward()
    assert y.dtype is torch.bfloat16
    torch.testing.assert_close(x.grad.double(), values.sum(1).expand(4, -1), rtol=0.02, atol=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["zeros", "ordered"])
def test_a_cuda_graph_replays_it(kind):
    b, _ = on("cuda", kind, 256, 64)
    x, graph = torch.zeros(4, 256, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    linear(x, b)
    with torch.cuda.graph(graph):
        y = linear(x, b)
    x.normal_()
    graph.replay()
    assert y.any() and torch.equal(y, linear(x, b))


@pytest.mark.parametrize("kind", ["super", "ordered"])
def test_jax_compiles_maps_and_differentiates_it(kind):
    jax = pytest.importorskip("jax")
    b, values = quantised(NUMPY, kind, 256, 12)
    (a, known), (dy, seeds) = draw(NUMPY, "float32", 2, 3, 256), draw(NUMPY, "float32", 2, 3, 12)
    with jax.default_device(jax.devices("cpu")[0]):
        y, pull_back = jax.vjp(jax.jit(jax.vmap(lambda x: matmul(x, b))), jax.numpy.asarray(a))
        (da,) = pull_back(dy)
    assert_within(np.asarray(y), known @ values, error_bound(known, values, "float32"))
    assert_within(np.asarray(da), seeds @ values.T, error_bound(seeds, values.T, "float32"))
