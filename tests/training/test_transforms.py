"""`torch.func`, TorchScript and `torch.export`."""

import itertools

import pytest
import torch
from torch import func, nn

from anygemm import grouped_matmul, linear, matmul, ops, pack, plan
from anygemm.torch import Linear, accelerate

from .support import DEVICES, assert_close, check_against, randn

MAPPED = 3
FACTORS = [
    ((4, 5), (5, 6)),
    ((5,), (5, 6)),
    ((4, 5), (5,)),
    ((5,), (5,)),
    ((5,), (2, 5, 6)),
    ((4, 5), (2, 5, 6)),
]


def with_axis(shape, axis):
    return shape if axis is None else (*shape[:axis], MAPPED, *shape[axis:])


@pytest.mark.parametrize(("a_shape", "b_shape"), FACTORS)
def test_vmap_over_any_of_the_operands(a_shape, b_shape):
    bias_shape = (torch.empty(a_shape) @ torch.empty(b_shape)).shape[-1:]
    for axes in itertools.product((None, 1), (None, 0), (None, 0)):
        if axes != (None, None, None):
            check_against(
                func.vmap(lambda a, b, bias: matmul(a, b, bias=bias), axes),
                func.vmap(lambda a, b, bias: a @ b + bias, axes),
                *(
                    randn(*with_axis(*pair))
                    for pair in zip((a_shape, b_shape, bias_shape), axes, strict=True)
                ),
            )


def test_vmap_keeps_its_axis_out_of_sums_and_scales():
    def sums(z):
        return ops.sum(z), ops.sum(z, axis=0), ops.max(z, axis=-1)

    def ours(a, b, alpha):
        return *matmul(a, b, sum_batch=0, epilogue=sums), matmul(a, b, alpha=alpha)

    def theirs(a, b, alpha):
        z = (a @ b).sum(0)
        return z.sum(), z.sum(0), z.amax(-1), alpha * a @ b

    check_against(func.vmap(ours), func.vmap(theirs), randn(3, 2, 4, 5), randn(3, 5, 6), randn(3))


def test_vmap_over_groups_and_beside_a_packed_matrix():
    a, b, ends = randn(3, 4, 5).detach(), randn(2, 5, 6).detach(), torch.tensor([1, 4])
    expected = torch.cat([a[:, :1] @ b[0], a[:, 1:] @ b[1]], 1)
    assert_close(func.vmap(lambda x: grouped_matmul(x, b, ends))(a), expected)
    packed = pack(b[0])
    assert_close(func.vmap(func.vmap(lambda x: matmul(x, packed)))(a), a @ b[0])


@pytest.mark.parametrize("device", DEVICES)
def test_transforms_nest(device):
    weight, bias, x = (randn(*shape, device=device).detach() for shape in ((6, 5), (6,), (3, 4, 5)))

    def results(layer):
        def loss(weight, bias, x):
            return layer(x, weight, bias).square().sum()

        return (
            *func.vmap(func.grad(loss, (0, 1)), (None, None, 0))(weight, bias, x),
            func.grad(lambda weight: func.vmap(lambda x: loss(weight, bias, x))(x).sum())(weight),
            func.jacrev(func.grad(loss, 1), 1)(weight, bias, x[0]),
            func.grad(lambda weight: func.grad(lambda s: s * loss(weight, bias, x))(bias[0]))(weight),
        )

    ours = results(lambda *operands: linear(*operands, epilogue=ops.tanh))
    assert_close(ours, results(lambda *operands: nn.functional.linear(*operands).tanh()))


A, B = torch.ones(4, 5), torch.ones(5, 6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: func.vmap(lambda x: matmul(x, B, bias=torch.ones(3, 4, 6)))(A.expand(3, 4, 5)), "broadcast"),
        (lambda: func.vmap(lambda x: matmul(x, B, out=torch.ones(6)))(A), "out cannot"),
        (lambda: func.vmap(lambda x: plan(A, B)(x, B))(A), "a plan takes only"),
        (lambda: func.jvp(lambda x: matmul(x, B), (A,), (A,)), "reverse mode"),
        (lambda: torch.autograd.functional.jacobian(lambda x: matmul(x, B), A, vectorize=True), "jacrev"),
        (lambda: torch.jit.trace(lambda x: matmul(x, B), A), "torch.export"),
        (lambda: matmul(torch.nested.nested_tensor([A, A[:2]], layout=torch.jagged), B), "nested"),
        (lambda: linear(A, B), r"x has shape \(4, 5\) and weight \(5, 6\)"),
        (lambda: linear(A, pack(B.T)), r"packed weight \(6, 5\)"),
        (lambda: matmul(A, [[1, 2], [3]]), "b is a list that makes no array"),
    ],
)
def test_what_cannot_work_says_why(call, words):
    matmul(A, B)
    with pytest.raises((TypeError, ValueError), match=words):
        call()


@pytest.mark.filterwarnings("ignore")
def test_torchscript_gets_pytorchs_own_layers():
    model, x = nn.Sequential(Linear(5, 6), nn.GELU(), nn.Linear(6, 2)), torch.randn(4, 5)
    expected = model(x)
    scripted = torch.jit.script(model)
    assert_close(scripted(x), expected)
    assert_close(accelerate(nn.Sequential(scripted))(x), expected)
    assert_close(torch.jit.script(accelerate(model))(x), expected)


def test_an_exported_graph_has_gradients():
    class Layer(nn.Module):
        def forward(self, x, weight):
            return linear(x, weight, epilogue=ops.tanh)

    operands = randn(4, 5), randn(6, 5)
    exported = torch.export.export(Layer(), operands, strict=False).module()
    check_against(exported, lambda x, weight: (x @ weight.T).tanh(), *operands)


def test_a_loop_over_no_examples():
    a = randn(3, 4)
    y, total = torch.vmap(lambda v: matmul(a, v, epilogue=lambda z: (z, ops.sum(z))))(randn(0, 4))
    assert (y.shape, total.shape, y.dtype) == ((0, 3), (0,), a.dtype)
