import copy
import functools
import inspect
import io
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import CheckpointError, checkpoint

from anygemm.torch import Linear, accelerate, report

from .support import DEVICES, assert_close, randn, with_gradients

WIDTH = 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.drop, self.scale, self.calls = nn.Dropout(0.5), 2.0, 0


class Gated(Block):
    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


class Scaled(Block):
    def forward(self, x):
        y = self.down(self.drop(torch.relu(self.up(x)) ** 2)) * self.scale
        y += x
        return y


class ReturnsHidden(Block):
    def forward(self, x):
        z = self.up(x)
        hidden = F.gelu(z)
        return self.down(hidden), hidden, z


class OverwritesItsInput(Block):
    def forward(self, x):
        x = x * 1
        z = self.up(x * 1) + x
        y = self.gate(z)
        x.mul_(2)
        return self.down(torch.tanh(y) + x)


class Broadcasts(Block):
    def forward(self, x):
        return self.down(F.gelu(self.up(x[:1])) * x) + x[:, :1]


class BranchesOnValues(Block):
    def forward(self, x):
        z = self.up(x)
        return F.relu(z) if z.sum() > 0 else torch.tanh(z)


class LooksUpItsRank(Block):
    def forward(self, x):
        y = F.relu(self.up(x))
        return y * 2 if x.dim() in {2, 3} else y


class SpellsItsType(Block):
    def forward(self, x):
        y = F.relu(self.up(x))
        return y * 2 if f"{x.dtype}" == "torch.float64" else y


class MatchesItsShape(Block):
    def forward(self, x):
        match x.shape:
            case [_, _, _]:
                return F.relu(self.up(x)) * 2
        return F.relu(self.up(x))


class Counts(Block):
    def forward(self, x):
        self.calls += 1
        return F.relu(self.up(x)) * self.calls


class Warming(nn.Module):
    def __init__(self):
        super().__init__()
        self.heat = 1.0

    def forward(self, x):
        self.heat += 1
        return x if self.heat % 2 else None


class ReadsAChangedChild(Block):
    def __init__(self):
        super().__init__()
        self.child = Warming()

    def forward(self, x):
        self.child(x)
        return F.relu(self.up(x)) * self.child.heat


class BranchesOnNone(ReadsAChangedChild, Block):
    def forward(self, x):
        return F.relu(self.up(x)) if self.child(x) is None else x + self.up(x)


class NotQuiteLinear(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight * 2, self.bias)


def sequential(*activations):
    layers = [module for f in activations for module in (nn.Linear(WIDTH, WIDTH), f)]
    return nn.Sequential(*layers, nn.Linear(WIDTH, WIDTH, bias=False))


MODELS = {
    "deep": lambda: sequential(nn.GELU(), nn.ReLU(inplace=True), nn.GELU("tanh"))[:-1],
    "unknown activation": lambda: sequential(nn.Softplus()),
    "not linear": lambda: nn.Sequential(NotQuiteLinear(WIDTH, WIDTH), nn.ReLU()),
    "parametrised": lambda: nn.Sequential(spectral_norm(nn.Linear(WIDTH, WIDTH)), nn.ReLU()),
    **{kind.__name__: kind for kind in Block.__subclasses__()},
}


def pair(build, **options):
    model = build().double()
    return accelerate(copy.deepcopy(model), **options), model


def outputs(model, x):
    torch.manual_seed(4)
    return with_gradients(model(x), [x, *(p for p in model.parameters() if p.requires_grad)])


def assert_same(ours, model):
    x = randn(2, 5, WIDTH)
    assert_close(outputs(ours, x), outputs(model, x))


def products(model):
    """The number of autograd nodes of ours that a call makes: one for each chain."""
    y = model(randn(2, WIDTH))
    found, pending = set(), [y.grad_fn]
    while pending:
        node = pending.pop()
        found.add(node)
        pending += [source for source, _ in node.next_functions if source]
    return sum("Chain" in node.name() for node in found)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_unchanged_in_training_and_in_evaluation(name):
    ours, model = pair(MODELS[name])
    for is_training in (True, False, True):
        assert_same(ours.train(is_training), model.train(is_training))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["deep", "Gated"])
def test_autocast(name, device):
    ours, model = pair(MODELS[name] if name == "Gated" else lambda: sequential(nn.GELU(), nn.GELU("tanh")))
    x = randn(4, 64, WIDTH, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        y = ours.to(device, torch.float32)(x.to(device))
        assert y.dtype == copy.deepcopy(model).to(device, torch.float32)(x.to(device)).dtype
    expected = with_gradients(model(x.double()), [x, *model.parameters()])
    assert_close(with_gradients(y, [x, *ours.parameters()]), expected, 4e-2)


@pytest.mark.parametrize("activation", [nn.GELU(), nn.GELU("tanh"), nn.SiLU()], ids=repr)
def test_stored_slopes_reach_their_limits(activation):
    model = accelerate(nn.Sequential(nn.Linear(1, 5), activation))
    model[0].weight.data.zero_()
    model[0].bias.data = torch.tensor([-math.inf, -1e4, 1e4, math.inf, math.nan])
    (y := model(torch.ones(1, 1))).backward(torch.ones(1, 5))
    expected = torch.tensor([[0, 0, 1e4, math.inf, math.nan], [0, 0, 1, 1, math.nan]])
    torch.testing.assert_close(torch.stack([y[0], model[0].bias.grad]), expected, equal_nan=True)


def test_second_derivatives():
    assert torch.autograd.gradgradcheck(pair(Gated)[0], [randn(2, WIDTH)], fast_mode=True)


def test_frozen_layers():
    for frozen in ("gate.weight", "gate.bias", "down.weight", "down.bias"):
        ours, model = pair(Gated)
        for one in (ours, model):
            one.get_parameter(frozen).requires_grad_(False)
        assert_same(ours, model)


def test_later_changes_to_the_model_are_followed():
    ours, model = pair(lambda: Scaled().eval())
    assert products(ours) == 1
    changes = [
        lambda m: setattr(m, "scale", 3.0),
        lambda m: m.up.weight.data.mul_(2),
        lambda m: setattr(m, "drop", nn.Tanh()),
        lambda m: m.up.register_forward_hook(lambda module, args, y: y + 1),
        lambda m: m.down.register_forward_pre_hook(lambda module, args: args[0] - 1),
        lambda m: setattr(m.drop, "forward", torch.sin),
    ]
    for change in changes:
        change(ours), change(model)
        assert_same(ours, model)
    assert products(ours) == 2
    assert "up: its hooks must see its result" in report(ours)


def test_a_replaced_method_has_the_signature_of_its_own():
    ours, model = pair(Gated)
    assert "forward" in vars(ours) and ours.forward.__self__ is ours
    assert inspect.signature(ours.forward) == inspect.signature(model.forward)


def test_a_wrapper_around_a_replaced_method_is_run():
    def doubled(method):
        return functools.wraps(method)(lambda x: 2 * method(x))

    ours, model = pair(lambda: nn.Sequential(sequential(nn.GELU()), nn.Tanh()))
    for one in (ours, model):
        one[0].forward = doubled(one[0].forward)
    assert_same(ours, model)


def test_later_changes_to_classes_and_functions_are_followed(monkeypatch):
    ours, model = pair(lambda: nn.Sequential(Gated(), nn.ReLU()))
    patches = [
        (Gated, "forward", lambda self, x: torch.tanh(self.down(self.up(self.gate(x))))),
        (Gated.forward, "__code__", (lambda self, x: F.relu(self.down(self.up(self.gate(x))))).__code__),
        (Gated, "forward", functools.partialmethod(Gated.forward)),
        (nn.ReLU, "forward", lambda self, x: x * 3),
        (F, "silu", torch.sigmoid),
    ]
    for patch in patches:
        assert_same(ours, model)
        with monkeypatch.context() as patched:
            patched.setattr(*patch)
            assert_same(ours, model)


def test_a_setting_that_keeps_changing_ends_the_fusion():
    ours, model = pair(lambda: Scaled().eval())
    assert products(ours) == 1
    for step in range(10):
        ours.scale = model.scale = 1 + step / 16
        assert_same(ours, model)
    assert products(ours) == 2


@pytest.mark.parametrize("device", DEVICES)
def test_an_infinite_gradient_stops_at_a_relu_that_is_off(device):
    ours, model = pair(lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU()).to(device))
    x = randn(6, 4, device=device)
    found, expected = (with_gradients(one(x).sqrt(), [x, *one.parameters()]) for one in (ours, model))
    assert_close(found, expected)

    ours = accelerate(nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 1)).to(device))
    ours[0].bias.data = torch.tensor([-1.0, 1.0], device=device)
    ours[2].weight.data.fill_(1)
    y = ours(torch.zeros(1, 1, device=device))
    y.backward(torch.full_like(y, math.inf))
    assert ours[0].bias.grad.tolist() == [0, math.inf]


def test_a_checkpoint_that_is_recomputed_with_other_hooks_is_an_error():
    model = accelerate(nn.Sequential(nn.Linear(8, 8, bias=False), nn.GELU(), nn.Linear(8, 8, bias=False)))
    with model[1].register_forward_hook(lambda *_: None):
        y = checkpoint(model, torch.randn(4, 8), use_reentrant=False)
    with pytest.raises(CheckpointError):
        y.sum().backward()


@pytest.mark.parametrize("is_frozen", [True, False])
def test_a_lone_layer_saves_only_what_its_gradients_read(is_frozen):
    def derivatives(layer):
        layer.weight.requires_grad_(not is_frozen)
        leaf = torch.ones(3, 4, dtype=torch.float64, requires_grad=is_frozen)
        x, wanted = leaf * 2, leaf if is_frozen else layer.weight
        y = layer(x)
        (x if is_frozen else layer.weight).detach().mul_(2)
        (first,) = torch.autograd.grad(y.square().sum(), wanted, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), wanted)

    assert_close(*map(derivatives, pair(lambda: nn.Linear(4, 4))))


def test_options_hold_in_pytorchs_encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True)
    with pytest.warns(UserWarning, match="self_attn: it multiplies by its weights itself"):
        model = accelerate(nn.TransformerEncoder(layer, 1).eval(), weights="int8")
    x, padding = torch.randn(2, 5, WIDTH), torch.arange(5) >= torch.tensor([[3], [5]])
    quantised = model(x, src_key_padding_mask=padding)  # with gradients on, PyTorch has no fast path
    with torch.no_grad():
        assert_close(model(x, src_key_padding_mask=padding), quantised)


def test_global_hooks_see_every_module():
    ours, seen = pair(Gated)[0], []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        ours(randn(2, WIDTH))
    assert seen == [ours.gate, ours.up, ours.down, ours]


def test_parameters_are_kept_and_copies_are_independent():
    model = Gated().double()
    model.down.weight = model.up.weight
    before, plain = dict(model.named_parameters()), copy.deepcopy(model)
    assert accelerate(accelerate(model)) is model and isinstance(model.up, Linear)
    assert all(before.pop(name) is p for name, p in model.named_parameters()) and not before
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.up.weight.data.zero_()
    for one in copies:
        assert products(one) == 2
        assert_same(one, plain)


def test_a_pickled_model_names_only_classes_that_stay_where_they_are():
    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    names = set()
    Recorder(io.BytesIO(pickle.dumps(accelerate(nn.Sequential(Gated(), nn.LazyLinear(2)))))).load()
    assert {name for name in names if name.startswith("anygemm")} == {
        "anygemm.torch.Linear",
        "anygemm.torch._linear.load_settings",
        "anygemm.torch._accelerate.load_method",
    }


def test_functorch_transforms_get_pytorchs_own_layers():
    ours, model = pair(Gated)
    x = randn(3, WIDTH)
    assert_close(*(torch.func.vmap(torch.func.jacrev(one))(x) for one in (ours, model)))


@pytest.mark.parametrize("device", DEVICES)
def test_invariant_rows_have_the_same_bits_alone(device):
    model = nn.Sequential(nn.Linear(512, 256), nn.GELU()).to(device, torch.bfloat16)
    x = torch.randn(70, 512).to(device, torch.bfloat16)
    with torch.no_grad():
        assert torch.equal(accelerate(model, invariant=True)(x)[3:4], model(x[3:4]))


def test_bad_arguments():
    with pytest.raises(ValueError, match="int4"):
        accelerate(nn.Linear(2, 2), weights="int4")
    with pytest.raises(TypeError, match="model"):
        accelerate(len)
