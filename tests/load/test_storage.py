"""A tensor's storage can be freed or shrunk under it, and its shape and strides do not show that."""

import pytest
import torch

import anygemm

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
every_loss = pytest.mark.parametrize(
    ("offset", "kept"), [(4096, 0), (0, 0), (4096, 4096), (0, 16), (4096, -1), (0, -1)]
)
SHAPES = {"a": (64, 64), "b": (64, 64), "bias": (64,), "c": (64, 64), "out": (64, 64)}


def ones(shape, device, offset=0):
    """It ends where its storage does."""
    return torch.ones(offset + torch.Size(shape).numel(), device=device)[offset:].view(shape)


def shrunk(tensor, kept):
    """Keeps that many elements of the storage, or with -1 all but one."""
    storage = tensor.untyped_storage()
    storage.resize_(kept * tensor.itemsize % storage.nbytes())
    return tensor


def call(function, a, b, **keywords):
    return function(a, b, **keywords)


@every_loss
@pytest.mark.parametrize("names", ["a b", "a b bias", "a b c out"])
def test_cold_and_warm_calls_and_plans_refuse_it(device, offset, kept, names):
    for name in names.split():
        given = {each: ones(SHAPES[each], device, offset) for each in names.split()}
        plan = call(anygemm.plan, **given)
        hollow = given | {name: shrunk(ones(SHAPES[name], device, offset), kept)}
        for function in (anygemm.matmul, plan) * 2:
            with pytest.raises(TypeError, match=f"^{name} .*its storage is"):
                call(function, **hollow)
            assert (call(function, **given) == 64 + (len(given) > 2)).all()
        shrunk(given[name], kept)
        with pytest.raises(TypeError, match=f"^{name} .*its storage is"):
            call(anygemm.matmul, **given)


@every_loss
def test_what_copies_a_tensor_first_refuses_it_too(device, offset, kept):
    x, hollow = ones((64, 64), device), ones((64, 64), device, offset)
    negated, transposed, stacked = hollow._neg_view(), hollow.T, hollow[None]
    shrunk(hollow, kept)
    for refused in (
        lambda: anygemm.pack(hollow),
        lambda: anygemm.pack(negated),
        lambda: anygemm.plan(x, transposed),
        lambda: anygemm.matmul(x, negated),
        lambda: anygemm.matmul(x, x, out=negated),
        lambda: anygemm.matmul(x.clone().requires_grad_(), hollow),
        lambda: torch.autocast(device)(anygemm.matmul)(x, hollow),
        lambda: anygemm.grouped_matmul(x, stacked, torch.tensor([64], device=device)),
        lambda: anygemm.linear_backward(x, x, hollow),
    ):
        with pytest.raises(TypeError, match="its storage is"):
            refused()


def test_views_that_fit_are_taken(device):
    x, flat = ones((64, 64), device), torch.ones(8192, device=device)
    front, row, empty = flat[:4096].view(64, 64), flat[4032:4096].expand(64, 64), flat[8192:].view(64, 0)
    shrunk(flat, 4096)
    for _ in range(2):
        assert (anygemm.matmul(x, front) == 64).all() and (anygemm.matmul(x, row) == 64).all()
        assert anygemm.matmul(x, empty).shape == (64, 0)


def test_a_storage_that_is_given_back_is_read_again(device):
    x, weight = ones((64, 64), device), ones((64, 64), device, 4096)
    anygemm.matmul(x, weight)
    shrunk(weight, 0).untyped_storage().resize_(8192 * 4)
    assert (anygemm.matmul(x, weight.fill_(2)) == 128).all()
