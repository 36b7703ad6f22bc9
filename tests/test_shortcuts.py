"""A warm call that takes a shortcut must notice every way in which its tensors can differ from the last."""

import pytest
import torch

from anygemm import matmul
from anygemm._api.matmul import default_dispatcher

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def whole_numbers(*shape, device):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(len(shape))).half().to(device)


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_of_the_same_shapes_get_their_own_values(device):
    a, b, bias = (whole_numbers(*shape, device=device) for shape in ((64, 64), (64, 64), (64,)))
    shifted = whole_numbers(64 * 64 + 1, device=device)[1:].view(64, 64)
    matmul(a, b, bias=bias)
    assert any(default_dispatcher.shortcuts.guarded.values())
    variants = [a, a.T, shifted, a.float(), a._neg_view(), a[:1].expand(64, 64)]
    biases = [bias, None, 2, shifted[0], bias[:1], bias.float()]
    for _ in range(2):
        for x, offset in [*((x, bias) for x in variants), *((a, offset) for offset in biases)]:
            expected = x.double() @ b.double() + (0 if offset is None else offset)
            assert torch.equal(matmul(x, b, bias=offset).double(), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_a_parameter_is_not_detached_once_gradients_are_back_on(device):
    a, weight = torch.ones(8, 8, device=device), torch.nn.Parameter(torch.ones(8, 8, device=device))
    with torch.no_grad():
        matmul(a, weight), matmul(a, weight)
    matmul(a, weight).sum().backward()
    assert torch.equal(weight.grad, torch.full_like(a, 8))
