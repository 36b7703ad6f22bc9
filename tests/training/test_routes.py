"""Small layers go to PyTorch by a rule, and a warm layer or node notices whatever differs from the last."""

import copy
import functools
import itertools
import pickle
import random

import pytest
import torch
from hopper.offline import H100
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from anygemm import linear, matmul, ops
from anygemm._api.matmul import default_dispatcher, forget_prepared_calls
from anygemm._core import dtypes
from anygemm._core.trace import IDENTITY
from anygemm.torch import _linear, accelerate, report, restore
from anygemm.torch._layers import costs
from anygemm.torch._layers.chain import Link
from anygemm.torch._layers.stages import stage
from anygemm.torch._recording import fused

from .support import DEVICES, assert_close, check_against, randn, with_gradients
from .test_accelerate import WIDTH, Gated, assert_same, pair, products, sequential

THE_RULE = {"can_win": costs.can_win, "gains_nothing": costs.gains_nothing}


@pytest.fixture
def rule(small_layers_are_ours, monkeypatch):
    for name, function in THE_RULE.items():
        monkeypatch.setattr(costs, name, function)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def calls_of_ours(function, *args):
    forget_prepared_calls()
    function(*args)
    return len(default_dispatcher.calls)


def test_declined_layers_are_pytorchs_to_the_bit_and_are_not_asked_about_again(rule, monkeypatch):
    monkeypatch.setattr(costs, "repays", lambda *_: False)
    ours, model = pair(Gated)
    for turn, rows in enumerate([3, 90, 3, 4, 89]):
        x = randn(rows, WIDTH)
        if turn == 2:
            monkeypatch.setattr(_linear, "route_for", None)
            monkeypatch.setattr(fused, "route_for", None)
        found, expected = (with_gradients(one(x), [x, *one.parameters()]) for one in (ours, model))
        assert torch.equal(found[0], expected[0])
        assert_close(found, expected)
    assert "too small" in report(ours) and "too small" not in report(accelerate(ours, invariant=True))


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return self.layer(x[:, 0]).tanh()


class OnSecond(Pooled):
    def forward(self, x, y):
        return x.sum() + self.layer(y).tanh()


class OfAnotherClass(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (lambda: nn.Linear(8, 8), lambda rows, other: [(rows, 8)]),
        (OfAnotherClass, lambda rows, other: [(rows, 8)]),
        (lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU()), lambda rows, other: [(rows, 8)]),
        (Pooled, lambda rows, other: [(rows, other, 8)]),
        (OnSecond, lambda rows, other: [(other, 8), (rows, 8)]),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_a_route_does_not_depend_on_the_sizes_met_before(rule, monkeypatch, build, shapes, seed):
    monkeypatch.setattr(costs, "repays", lambda _, rows, *others: not 4 < rows <= 32)
    model, cases = accelerate(build()), list(itertools.product([1, 4, 5, 11, 32, 33], [2, 5, 32]))
    random.Random(seed).shuffle(cases)
    for rows, other in cases:
        assert calls_of_ours(model, *map(torch.ones, shapes(rows, other))) == (not 4 < rows <= 32)


def test_inputs_with_as_many_elements_may_take_different_routes(rule, monkeypatch):
    monkeypatch.setattr(costs, "repays", lambda _, rows, *others: rows > 4)
    model = accelerate(Pooled())
    assert [calls_of_ours(model, torch.ones(*shape, 8)) for shape in ((2, 16), (16, 2))] == [0, 1]


def test_an_option_on_a_child_ends_the_declining_of_its_block(rule, monkeypatch):
    monkeypatch.setattr(costs, "repays", lambda *_: False)
    model, x = accelerate(nn.Sequential(nn.Linear(8, 8), nn.GELU())), torch.ones(2, 8)
    assert "Gelu" in model(x).grad_fn.name()
    accelerate(model[0], invariant=True)
    assert "Chain" in model(x).grad_fn.name()


def test_a_declined_layer_of_another_class_is_not_asked_about_again(rule, monkeypatch):
    layer, x = accelerate(OfAnotherClass()), torch.ones(2, 8)
    assert calls_of_ours(layer, x) == 0
    monkeypatch.setattr(_linear, "route_for", None)
    assert torch.equal(layer(x), OfAnotherClass.forward(layer, x))


@pytest.mark.filterwarnings("ignore:invariant=True does not reach")
@pytest.mark.parametrize("build", [lambda: nn.Linear(8, 8), OfAnotherClass])
def test_an_option_reaches_a_declined_layer_that_someone_has_wrapped(rule, build):
    layer, x = accelerate(build()), torch.ones(2, 8)
    layer.forward = functools.partial(layer.forward)
    assert calls_of_ours(layer, x) == 0
    assert calls_of_ours(accelerate(layer, invariant=True), x) == 1


def test_declined_sizes_are_neither_saved_nor_left_behind(rule):
    layer, x = accelerate(nn.Linear(8, 8)), torch.ones(2, 8)
    before = set(vars(layer))
    assert calls_of_ours(layer, x) == 0
    assert set(vars(pickle.loads(pickle.dumps(layer)))) == before != set(vars(layer))
    assert set(vars(restore(layer))) == set(vars(nn.Linear(8, 8)))


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_declined_model_can_be_traced_and_scripted(rule, monkeypatch):
    monkeypatch.setattr(costs, "repays", lambda *_: False)
    ours, x = pair(Gated)[0], randn(3, WIDTH)
    expected = ours(x)
    assert torch.equal(torch.jit.trace(ours, x)(x), expected)
    assert torch.equal(torch.jit.script(ours)(x), expected)


def test_a_declined_size_is_still_ours_with_an_option_or_in_inference(rule):
    layer, x = accelerate(nn.Linear(8, 8)), torch.ones(2, 8)
    assert calls_of_ours(layer, x) == calls_of_ours(layer, x) == 0
    assert calls_of_ours(torch.no_grad()(layer), x) == 1
    assert calls_of_ours(accelerate(layer, invariant=True), x) == 1
    assert calls_of_ours(accelerate(layer, weights="int8"), x)


def test_a_declined_layer_still_runs_a_patch_of_pytorchs_forward(rule, monkeypatch):
    layer, x = accelerate(nn.Linear(8, 8)), torch.ones(2, 8)
    assert calls_of_ours(layer, x) == calls_of_ours(layer, x) == 0
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: "patched")
    assert layer(x) == "patched"


def test_a_bare_layer_leaves_a_slice_to_pytorch(rule):
    layer, x = torch.no_grad()(accelerate(nn.Linear(8, 8))), torch.ones(4, 3, 8)
    assert [calls_of_ours(layer, given) for given in (x[:, -1], x[:, -1].clone(), x[:1, -1])] == [0, 1, 1]


def test_fused_layers_and_many_rows_are_ours(rule):
    assert products(pair(Gated)[0]) == 1  # the layer that is fused with nothing is left out
    layer = accelerate(nn.Linear(256, 256))
    assert [calls_of_ours(layer, torch.ones(rows, 256)) for rows in (0, 1, 2048)] == [0, 0, 1]


def on_an_h100(m, n, k, dtype=dtypes.BFLOAT16):
    return costs.estimate(H100, dtype, "ieee", m, Link(stage(IDENTITY), True), n, k)


def test_the_rule_for_an_h100():
    def is_ours(m, n, k, is_fused=False, is_training=False):
        return costs.repays(on_an_h100(m, n, k).seconds, m, is_fused, is_training, None)

    assert is_ours(16, 768, 768) and not is_ours(16, 768, 768, is_fused=True, is_training=True)
    assert not is_ours(512, 8192, 2048, is_fused=True)
    assert is_ours(8192, 4096, 4096, is_training=True)
    assert on_an_h100(8192, 4096, 4096, dtypes.FLOAT32).is_pytorchs_kernel
    assert not on_an_h100(8192, 4096, 4096).is_pytorchs_kernel


@pytest.mark.parametrize(("n", "k"), [(768, 768), (50257, 768), (14336, 4096), (10, 65536)])
def test_twice_the_rows_never_make_a_layer_too_small(n, k):
    is_large = [on_an_h100(1 << power, n, k).seconds >= costs.LEAST_SECONDS for power in range(17)]
    assert is_large == sorted(is_large) and is_large[-1]


@pytest.mark.gpu
def test_the_rule_on_a_gpu(rule):
    layer = torch.no_grad()(accelerate(nn.Linear(4096, 4096, device="cuda")))
    inputs = [torch.ones(rows, 4096, device="cuda") for rows in (8192, 128, 256, 200, 16)]
    assert [calls_of_ours(layer, x) for x in inputs] == [0, 0, 0, 0, 1]
    with torch.autocast("cuda", torch.bfloat16):
        assert [calls_of_ours(layer, x) for x in inputs] == [1, 0, 0, 0, 1]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_takes_one_route(monkeypatch, rule, use_reentrant):
    def only_in_inference(seconds, rows, is_fused, is_training, threads):
        modes.append(is_training)
        return not is_training

    monkeypatch.setattr(costs, "repays", only_in_inference)
    modes, layer, x = [], accelerate(nn.Linear(8, 8)), randn(4, 8, dtype=torch.float32)
    checkpoint(layer, x, use_reentrant=use_reentrant).sum().backward()
    assert set(modes) == {True}
    assert calls_of_ours(torch.no_grad()(layer), x) == calls_of_ours(torch.inference_mode()(layer), x) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_warm_layer_follows_its_tensors(device):
    def check(x):
        for _ in range(3):
            assert_close(layer(x), F.linear(x.double(), layer.weight.double(), layer.bias.double()))

    layer, x = accelerate(nn.Linear(16, 16)).to(device), torch.randn(16, 16, device=device)
    shifted = torch.randn(257, device=device)[1:].view(16, 16)
    with torch.no_grad():
        for variant in (
            x,
            x.T,
            shifted,
            x.view(2, 8, 16),
            x.view(2, 8, 16).transpose(0, 1),
            x._neg_view(),
            x,
        ):
            check(variant)
        for weight in (x.clone(), x.T, shifted, x.clone()):
            layer.weight.data = weight
            check(x)
        layer.bias.untyped_storage().resize_(0)
        with pytest.raises(TypeError, match="its storage is"):
            layer(x)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("build", [Gated, lambda: sequential(nn.ReLU(), nn.GELU())[:-1]])
def test_a_warm_block_follows_its_inputs_and_cotangents(build, device):
    ours, model = pair(lambda: build().to(device))
    x = randn(4, 4, WIDTH, device=device)
    for given in (x, x.transpose(0, 1), x.view(16, WIDTH), x.view(16, WIDTH).T, x[0, 0]) * 2:
        for dy in (given.detach(), torch.randn_like(given.contiguous()), x.new_ones(()).expand(given.shape)):
            assert_close(
                *(torch.autograd.grad(one(given), [x, *one.parameters()], dy) for one in (ours, model))
            )
            with torch.no_grad():
                assert_close(ours(given), model(given))


def test_saved_tensors_may_come_back_in_other_layouts():
    ours, model = pair(Gated)
    assert_same(ours, model)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x[None].mT.contiguous(), lambda x: x.mT[0]):
        assert_same(ours, model)


def test_a_warm_block_plans_afresh_after_tuning():
    ours, x = pair(Gated)[0], randn(2, WIDTH)
    for step in (torch.no_grad()(ours), lambda x: ours(x).sum().backward()):
        assert calls_of_ours(step, x) == calls_of_ours(step, x) > 0


def test_a_weight_that_hides_the_parameter_is_used():
    layer, x = accelerate(nn.Linear(4, 4, bias=False)), torch.eye(4)
    layer(x)
    vars(layer)["weight"] = 2 * x
    assert torch.equal(layer(x), 2 * x)


WARM_CALLS = {
    "matrices": (matmul, torch.matmul, [(8, 8), (8, 8)]),
    "by columns": (lambda a, b: matmul(a.T, b.T), lambda a, b: a.T @ b.T, [(8, 8), (8, 8)]),
    "one tensor twice": (lambda a: matmul(a, a), lambda a: a @ a, [(8, 8)]),
    "a layer": (linear, F.linear, [(2, 4, 8), (6, 8), (6,)]),
    "a batch of one": (linear, F.linear, [(1, 4, 8), (6, 8)]),
    "batches": (matmul, torch.matmul, [(2, 4, 8), (2, 8, 4)]),
    "a broadcast": (matmul, torch.matmul, [(4, 8), (2, 8, 4)]),
    "a vector": (matmul, torch.matmul, [(4, 8), (8,)]),
    "an epilogue": (
        lambda *given: linear(*given, epilogue=ops.gelu),
        lambda *given: F.gelu(F.linear(*given)),
        [(4, 8), (6, 8), (6,)],
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", WARM_CALLS)
def test_a_differentiable_call_is_a_warm_call(name, device, monkeypatch):
    ours, reference, shapes = WARM_CALLS[name]
    for turn in range(4):
        if turn == 2:
            monkeypatch.setattr(default_dispatcher, "_run_cold", None)
        check_against(ours, reference, *(randn(*shape, device=device) for shape in shapes))


@pytest.mark.parametrize("name", WARM_CALLS)
def test_second_derivatives_of_a_warm_call(name):
    ours, _, shapes = WARM_CALLS[name]
    inputs = [randn(*shape) for shape in shapes]
    ours(*copy.deepcopy(inputs))
    assert torch.autograd.gradgradcheck(ours, inputs, fast_mode=True)


def test_a_warm_differentiable_call_heeds_modes():
    a, b = (randn(8, 8, dtype=torch.float32) for _ in range(2))
    y = [matmul(a, b) for _ in range(2)][-1]
    with torch.no_grad():
        assert not matmul(a, b).requires_grad
    with torch.autocast("cpu", torch.bfloat16):
        assert matmul(a, b).dtype is torch.bfloat16
        assert_close(torch.autograd.grad(y, a, b)[0], b.double() @ b.double().T)
    assert torch.autograd.grad(matmul(a.detach(), b).sum(), b)[0].shape == (8, 8)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(TypeError, match="reverse mode"):
        matmul(torch.autograd.forward_ad.make_dual(a, b), b)
