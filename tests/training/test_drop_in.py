"""An accelerated model follows PyTorch's settings, and `restore` leaves no trace."""

import copy
import pickle
import platform

import pytest
import torch
from load.support import linux_only, run
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from anygemm import matmul
from anygemm.torch import Linear, _flags, accelerate, report, restore

from .support import DEVICES, assert_close, randn, with_gradients
from .test_accelerate import WIDTH, Gated, assert_same, pair, products, sequential
from .test_interception import of_every_kind


class Applies(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.next = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
        self.fc.weight.data.copy_(torch.eye(4))
        self.fc.bias.data.zero_()
        self.next.weight.data.copy_(torch.eye(4))


class Steep(Applies):
    def forward(self, x):
        return self.fc(x) / 1e-5


class SteepThenLinear(Applies):
    def forward(self, x):
        return self.next(self.fc(x) / 1e-5)


class SteepInTheOther(Applies):
    def forward(self, x):
        return torch.tanh(self.fc(x) + x / 1e-5 * 1e-5) * 1e5


class Reciprocal(Applies):
    def forward(self, x):
        return 1 / self.fc(x)


class Flat(Applies):
    def forward(self, x):
        return self.fc(x) * 1e-8


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("by_autocast", [False, True])
@pytest.mark.parametrize(
    ("kind", "value", "cotangent"),
    [
        *((kind, 1e-3, 1e-3) for kind in (Steep, SteepThenLinear, SteepInTheOther, Reciprocal)),
        (Flat, 1e4, 1e4),
    ],
)
def test_a_slope_beyond_float16s_range(kind, value, cotangent, by_autocast, device):
    def gradient(model, dtype):
        x = torch.full((1, 4), value).half().to(device, dtype).requires_grad_()
        with torch.autocast(device, torch.float16, enabled=by_autocast):
            y = model.to(device, dtype)(x)
        return torch.autograd.grad(y, x, torch.full((1, 4), cotangent).half().to(y))[0]

    found = gradient(accelerate(kind()), torch.float32 if by_autocast else torch.float16)
    torch.testing.assert_close(found.double(), gradient(kind(), torch.float64), rtol=3e-3, atol=0)


@pytest.mark.parametrize("shape", [(1, WIDTH), (1,), (), (1, 1), (5, WIDTH), (5, 1)], ids=str)
def test_a_bias_of_any_shape_that_pytorch_takes(shape):
    def build():
        model = sequential(nn.GELU(), nn.ReLU())
        for layer in (model[0], model[4]):
            layer.bias = nn.Parameter(torch.randn(shape))
        return model

    ours, model = pair(build)
    x = randn(5, WIDTH)
    assert_close(*(with_gradients(one(x), [x, *one.parameters()]) for one in (ours, model)))


@pytest.fixture
def float32_precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_layers_follow_the_tf32_flag_and_matmul_does_not(float32_precision, is_compiled):
    def errors():
        found = with_gradients(ours(x), [x, model[0].weight, model[2].weight])
        return [
            ((mine - known).norm() / known.norm()).item() for mine, known in zip(found, exact, strict=True)
        ]

    model = nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 512)).cuda()
    x, wide = randn(2048, 512, dtype=torch.float32, device="cuda"), copy.deepcopy(model).double()
    exact = with_gradients(wide(x.double()), [x, wide[0].weight, wide[2].weight])
    ours = torch.compile(accelerate(model), backend="aot_eager") if is_compiled else accelerate(model)
    plain = matmul(x.detach(), x.detach().T)
    assert max(errors()) < 1e-5
    float32_precision("high")
    assert all(5e-5 < error < 3e-3 for error in errors())
    assert torch.equal(matmul(x.detach(), x.detach().T), plain)
    float32_precision("highest")
    assert max(errors()) < 1e-5


def test_the_tf32_flag_is_read_however_it_was_set(float32_precision):
    assert _flags.float32_precision(is_cuda=True) == "ieee"
    float32_precision("high")
    assert [_flags.float32_precision(is_cuda) for is_cuda in (True, False)] == ["tf32", "ieee"]
    float32_precision("highest")
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert _flags.float32_precision(is_cuda=True) == "tf32"


def test_pytorch_runs_where_it_may_round_float32_on_the_cpu(float32_precision):
    ours, x = accelerate(Gated()), torch.randn(2, WIDTH)
    float32_precision("medium")
    assert "Chain" not in ours.up(x).grad_fn.name()
    assert report(ours).startswith("0 linear layers run on anygemm")
    assert "Chain" in accelerate(ours, invariant=True).up(x).grad_fn.name()


def test_only_fused_layers_are_ours_on_hardware_that_was_never_timed(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    monkeypatch.setattr(_flags, "was_timed", _flags.was_timed.__wrapped__)
    ours, model = pair(Gated)
    assert_same(ours, model)
    assert products(ours) == 1
    assert "up: it is not fused (its result goes to mul), and anygemm was never timed" in report(ours)
    assert products(accelerate(ours, invariant=True)) == 2


def saved_bytes(model, x, **options):
    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    storages = {}
    noting = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with noting, torch.autocast(x.device.type, torch.bfloat16, **options):
        for _ in range(20):
            x = model(x)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cache_enabled", [True, False])
def test_autocast_casts_a_weight_as_often_as_for_pytorch(cache_enabled, device):
    layer, x = nn.Linear(256, 256).to(device), randn(2, 256, dtype=torch.float32, device=device)
    ours = accelerate(copy.deepcopy(layer))
    assert saved_bytes(ours, x, cache_enabled=cache_enabled) == saved_bytes(
        layer, x, cache_enabled=cache_enabled
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_cast_weight_ends_with_its_autocast_block(device):
    layer, x = accelerate(nn.Linear(8, 8, bias=False)).to(device), torch.eye(8, device=device)
    results = []  # which keep every earlier cast alive
    for value in (1.0, 2.0, 3.0):
        layer.weight.data.fill_(value)
        with torch.autocast(device, torch.bfloat16):
            with torch.no_grad():
                layer(x)
            results += [layer(x), layer(x)]
        assert results[-1].tolist() == [[value] * 8] * 8
    sum(results).sum().backward()
    assert layer.weight.grad.tolist() == [[6.0] * 8] * 8


@linux_only
@pytest.mark.parametrize(
    ("setting", "variables", "started"),
    [
        ("", {"OMP_NUM_THREADS": 4}, "0"),
        ("anygemm.set_num_threads(3)", {}, "2"),
        ("", {"ANYGEMM_NUM_THREADS": 3}, "2"),
    ],
)
def test_pytorchs_thread_count_holds_unless_ours_is_set(setting, variables, started):
    script = f"""
        import torch, anygemm.torch
        torch.set_num_threads(1)
        {setting}
        layer, x = anygemm.torch.Linear(512, 512), torch.ones(512, 512)
        before = thread_count()
        layer(x).sum().backward()
        print(thread_count() - before)
    """
    assert run(script, **variables) == started


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True), 1)


def layout(model):
    settings = [{k: x for k, x in vars(m).items() if type(x) in (int, bool)} for m in model.modules()]
    return [(type(module), set(vars(module))) for module in model.modules()], settings


@pytest.mark.filterwarnings("ignore:.*does not reach")
@pytest.mark.parametrize("options", [{}, {"weights": "int8"}, {"invariant": True}], ids=str)
@pytest.mark.parametrize(
    "build", [of_every_kind, encoder, lambda: nn.Sequential(Linear(WIDTH, 4), nn.ReLU())]
)
def test_restore_leaves_no_trace(build, options):
    model, x = build().eval(), torch.randn(2, 5, WIDTH)
    before, expected = layout(model), model(x)
    accelerate(accelerate(model, **options), **options)(x)
    for one in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), model):
        assert restore(one) is one
        assert layout(one) == before
        assert torch.equal(one(x), expected)
    assert not any(map(torch._C._is_cow_tensor, model.parameters()))
    assert (b"anygemm" in pickle.dumps(model)) == any(type(x) is Linear for x in model.modules())


@pytest.mark.filterwarnings("ignore:.*does not reach")
def test_dropping_the_options_gives_the_encoder_its_fast_path_back():
    model = encoder()
    accelerate(accelerate(model, invariant=True))
    assert model.use_nested_tensor and model.layers[0].activation_relu_or_gelu


def test_restore_reaches_wrapped_methods_derived_classes_and_a_part_alone():
    ours, model = pair(lambda: nn.Sequential(of_every_kind(), nn.Tanh()))
    for one in (ours, model):
        for module in (one[0][0], one[0][1], one[0][4]):
            module.forward = lambda x, inner=module.forward: 2 * inner(x)
        weight_norm(one[0][0].up)
    assert products(ours) > 0
    restore(ours[0])
    assert products(ours) == 0
    assert_same(ours, model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_blocks_that_are_compiled_one_by_one_share_a_graph():
    blocks, graphs = [accelerate(nn.Sequential(of_every_kind())) for _ in range(3)], []
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    def call(block, x):
        return block(x)

    for block in blocks:
        x = torch.randn(2, WIDTH)
        assert_close(call(block, x), block(x))
    assert len(graphs) == 1 and graphs[0].code.count("anygemm.matmul") == 6
