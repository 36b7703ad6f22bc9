"""Hooks, patches and modes get their way in an accelerated model, as they do in a plain one."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from anygemm.torch import Linear, accelerate, report

from .support import assert_close, randn
from .test_accelerate import WIDTH, Block, Gated, assert_same, pair, products, sequential

SHIFT = 0.0


class Divides(Block):
    def __init__(self):
        super().__init__()
        self.first, self.act = nn.LayerNorm(WIDTH), nn.GELU()

    def forward(self, x):
        x = self.first(F.relu(self.gate(x)))
        return self.down(self.act(self.up(x))) / self.scale


class Branches(Divides):
    def forward(self, x):
        x = self.first(F.relu(self.gate(x)))
        return F.relu(self.up(x)) if self.scale % 2 else x


class ReadsAGlobal(Divides):
    def forward(self, x):
        return F.relu(self.up(self.first(x))) + SHIFT


class Meddles(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, x):
        self.change()
        return x


def shift_the_global(model):
    global SHIFT
    SHIFT = model.calls


CHANGES = {
    "a setting": lambda m: setattr(m, "scale", m.scale + 1),
    "a later child": lambda m: setattr(m, "act", nn.Tanh() if m.calls % 2 else nn.SiLU()),
    "a later child's setting": lambda m: setattr(m.act, "approximate", "tanh" if m.calls % 2 else "none"),
    "a later layer's hooks": lambda m: m.up.register_forward_hook(lambda _, args, y: y + 1),
    "a global": shift_the_global,
}


@pytest.mark.parametrize("by_hook", [True, False])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", [Divides, Branches, ReadsAGlobal])
def test_what_a_child_changes_holds_in_the_same_call(kind, change, by_hook):
    def meddle(model, *_):
        model.calls += 1
        CHANGES[change](model)

    ours, model = pair(kind)
    for one in (ours, model):
        if by_hook:
            one.first.register_forward_hook(functools.partial(meddle, one))
        else:
            one.first = Meddles(functools.partial(meddle, one))
    for _ in range(3):
        assert_same(ours, model)


def test_pytorchs_own_modules_do_not_end_the_fusion_and_a_hook_does():
    ours, _ = pair(Divides)
    for first in (nn.LayerNorm(WIDTH), nn.BatchNorm1d(WIDTH)):
        ours.first = first.double()
        assert products(ours) == 2
    ours.first.register_forward_hook(lambda *_: None)
    assert products(ours) == 3
    assert "gate + bias + relu" in report(ours)
    assert "up: Divides.forward fuses nothing after first" in report(ours)


def test_a_hook_that_replaces_a_later_member_of_a_sequential():
    ours, model = pair(lambda: sequential(nn.GELU(), nn.ReLU()))
    for one in (ours, model):
        one[2].register_forward_hook(lambda *_, one=one: one.__setitem__(3, nn.Sigmoid()))
    assert_same(ours, model)


def test_a_child_that_moves_to_the_end_of_a_sequential():
    ours, model = pair(lambda: sequential(nn.GELU()))
    assert_same(ours, model)
    for one in (ours, model):
        activation = getattr(one, "1")
        delattr(one, "1")
        setattr(one, "1", activation)
    assert_same(ours, model)
    assert products(ours) == 2


class Flattening(nn.Module):
    """As GPT-2's layers are."""

    def __init__(self):
        super().__init__()
        self.width = WIDTH
        self.weight, self.bias = nn.Parameter(torch.randn(WIDTH, WIDTH)), nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        shape = x.size()[:-1] + (self.width,)  # noqa: RUF005
        return torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight).view(shape)


class Derived(nn.Linear):
    pass


def of_every_kind():
    return nn.Sequential(Gated(), Flattening(), nn.Tanh(), Derived(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))


def plus_one(function):
    return functools.wraps(function)(lambda *args, **keywords: function(*args, **keywords) + 1)


PATCHES = {
    "Linear.forward": (nn.Linear, "forward"),
    "Linear.__call__": (nn.Linear, "__call__"),
    "Module.__call__": (nn.Module, "__call__"),
    "Module._call_impl": (nn.Module, "_call_impl"),
    "F.linear": (F, "linear"),
    "F.silu": (F, "silu"),
    "addmm": (torch, "addmm"),
    "Flattening.forward": (Flattening, "forward"),
    "Derived.forward": (Derived, "forward"),
}


@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize("patch", PATCHES)
def test_a_patch_runs_while_it_is_in_place(patch, is_patched_first, monkeypatch):
    ours, model = pair(of_every_kind)
    assert_same(ours, model)
    with monkeypatch.context() as patched:
        patched.setattr(*PATCHES[patch], plus_one(getattr(*PATCHES[patch])))
        if is_patched_first:
            ours, model = pair(of_every_kind)
        assert_same(ours, model)
    assert_same(ours, model)
    assert products(accelerate(ours)) == 4


def test_a_patch_of_our_own_class_runs_in_a_block(monkeypatch):
    ours, model = pair(Gated)
    monkeypatch.setattr(Linear, "forward", plus_one(Linear.forward))
    x = randn(2, WIDTH)
    assert_close(ours(x), x + model.down(F.silu(model.gate(x) + 1) * (model.up(x) + 1)) + 1)


class AddsOneToProducts(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), keywords=None):
        result = function(*args, **keywords or {})
        return result + 1 if function in (F.linear, torch.addmm) else result


def test_a_function_mode_sees_every_layer_but_a_default_device_changes_nothing():
    ours, model = pair(of_every_kind)
    with AddsOneToProducts():
        assert_same(ours, model)
    with torch.device("cpu"):
        assert products(ours) == 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_patch_runs_in_a_compiled_model(monkeypatch):
    ours, model = pair(Gated)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: F.linear(x, self.weight) + 1)
    assert_same(torch.compile(ours, fullgraph=True, backend="eager"), model)


def test_options_that_a_patch_or_a_transform_sets_aside_warn(monkeypatch):
    ours, x = pair(Gated, invariant=True)[0], randn(2, WIDTH)
    with pytest.warns(UserWarning, match="transforms and modes"):
        torch.vmap(ours)(x)
    monkeypatch.setattr(F, "linear", plus_one(F.linear))
    with pytest.warns(UserWarning, match="is patched"):
        ours(x)
    assert report(ours).startswith("0 linear layers run on anygemm")


class NeverEnds(Gated):
    def __init__(self):
        super().__init__()
        self.running = True

    def serve(self, x):
        while self.running:
            x = self.up(x)

    def wait(self, x):
        x = self.up(x)
        while True:
            pass

    def grow(self, x):
        history = [x]
        for last in history:
            history.append(last + 1 if history else self.up)

    def divide(self, x):
        return self.divide(self.up(x)) + self.divide(x)


def test_methods_that_never_end_are_left_alone():
    ours, model = pair(NeverEnds)
    assert_same(ours, model)
    assert vars(ours).keys() & vars(NeverEnds).keys() == set()
    assert products(ours) == 2
