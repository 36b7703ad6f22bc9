"""The private call with no product, wherever a product can go."""

import pytest
import torch

from anygemm import linear_backward, ops
from anygemm._api.maps import run_map
from anygemm._api.matmul import default_dispatcher, forget_prepared_calls

from .support import assert_close, check_against, randn


def ours(x, scale):
    return run_map(x, lambda z, scale: (ops.tanh(z) * scale, ops.sum(z * z)), (scale,))


def reference(x, scale):
    return x.tanh() * scale, (x * x).sum()


def test_a_map_is_cached_as_a_problem_with_no_product():
    forget_prepared_calls()
    for _ in range(2):
        assert run_map(torch.tensor([1.5, 300.0]), out_dtype="int8").tolist() == [2, 127]
    (call,) = default_dispatcher.calls.values()
    assert call.translation.problem.product is None


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4), (0, 3)])
def test_gradients_at_every_rank(shape):
    check_against(ours, reference, randn(*shape), randn(*shape[-1:]))


def test_second_derivatives():
    assert torch.autograd.gradgradcheck(ours, (randn(2, 3), randn(3)), fast_mode=True)


@pytest.mark.parametrize(
    ("axes", "of_x", "of_scale"),
    [
        ((0, None), (2, 4, 3), (3,)),
        ((None, 0), (4, 3), (2, 3)),
        ((1, 1), (3, 2), (3, 2)),
        ((0, 0), (2,), (2,)),
    ],
)
def test_vmap(axes, of_x, of_scale):
    check_against(torch.vmap(ours, axes), torch.vmap(reference, axes), randn(*of_x), randn(*of_scale))


def test_compiled_with_symbolic_sizes():
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (4, 7):
        check_against(compiled, reference, randn(rows, 3), randn(3))


def test_autocast_does_not_round_the_input():
    dy = torch.full((4, 2), 1 + 2.0**-12)
    with torch.autocast("cpu", torch.bfloat16):
        _, _, dbias = linear_backward(dy, dy, torch.eye(2), needs=(False, False, True))
    assert_close(dbias, dy.double().sum(0))
