"""Gradients flow past quantised weights, in PyTorch and JAX, with no second copy of them."""

import numpy as np
import pytest

import anygemm
from anygemm import linear, matmul, ops

from .support import assert_within, draw, error_bound, quantised

torch = pytest.importorskip("torch")


def with_tensor(kind, k, n, experts=()):
    b, values = quantised(kind, k, n, experts)
    torch.manual_seed(0)
    return b, torch.from_numpy(values)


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


@pytest.mark.parametrize("kind", ["zeros", "table", "ordered"])
@pytest.mark.parametrize("by_columns", [False, True])
def test_gradients_reach_the_input_the_bias_and_alpha(kind, by_columns):
    b, values = with_tensor(kind, 150, 24)
    x = torch.randn(150, 5).T if by_columns else torch.randn(2, 3, 150)
    held = b.nbytes
    assert_same_gradients(
        lambda x, bias, alpha: linear(x, b, bias, alpha=alpha, epilogue=ops.tanh),
        lambda x, bias, alpha: torch.tanh(alpha * x @ values + bias),
        x,
        torch.randn(24),
        torch.tensor(0.1),
    )
    assert b.nbytes == held


@pytest.mark.parametrize("kind", ["symmetric", "ordered"])
def test_the_gradient_through_experts(kind):
    b, values = with_tensor(kind, 64, 24, (2,))
    ends = torch.tensor([3, 7])
    assert_same_gradients(
        lambda x: anygemm.grouped_matmul(x, b, ends),
        lambda x: torch.cat([x[:3] @ values[0], x[3:] @ values[1]]),
        torch.randn(7, 64),
    )


def test_the_gradient_through_groups_of_k():
    b, values = with_tensor("zeros", 64, 8)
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


def test_autocast_sets_the_type():
    b, values = with_tensor("zeros", 128, 8)
    x = torch.randn(4, 128, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = linear(x, b)
    y.sum().backward()
    assert y.dtype is torch.bfloat16
    torch.testing.assert_close(x.grad.double(), values.sum(1).expand(4, -1), rtol=0.02, atol=0.05)


def test_a_compiled_function_runs_it_outside_the_graph():
    b, values = with_tensor("zeros", 128, 8)
    x = torch.randn(4, 128)
    found = torch.compile(lambda x: linear(x + 1, b) * 2, backend="aot_eager")(x)
    torch.testing.assert_close(found.double(), (x.double() + 1) @ values * 2, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ["super", "ordered"])
def test_jax_compiles_maps_and_differentiates_it(kind):
    jax = pytest.importorskip("jax")
    b, values = quantised(kind, 256, 12)
    (a, known), (dy, seeds) = draw("float32", 2, 3, 256), draw("float32", 2, 3, 12)
    with jax.default_device(jax.devices("cpu")[0]):
        y, pull_back = jax.vjp(jax.jit(jax.vmap(lambda x: matmul(x, b))), jax.numpy.asarray(a))
        (da,) = pull_back(dy)
    assert_within(np.asarray(y), known @ values, error_bound(known, values, "float32"))
    assert_within(np.asarray(da), seeds @ values.T, error_bound(seeds, values.T, "float32"))
