"""transformers' experts on grouped products, against their own loop in float64."""

import copy
import pickle

import pytest
import torch
from torch import nn

from anygemm.torch import accelerate, quantize, report, restore
from anygemm.torch._experts import forward, interface, routing

from .language_models import MIXTURES, logits, tiny, tokens, twin
from .support import assert_close, with_gradients

CAN_WIN = interface.can_win


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """Lets tiny experts be ours, and lists the epilogue of each grouped product."""
    seen, grouped_matmul = [], forward.grouped_matmul

    def watched(*args, **keywords):
        seen.append(keywords.get("epilogue"))
        return grouped_matmul(*args, **keywords)

    monkeypatch.setattr(interface, "can_win", lambda *_: True)
    monkeypatch.setattr(forward, "grouped_matmul", watched)
    return seen


def experts_of(kind, **settings):
    return tiny(kind, **settings).model.layers[0].mlp.experts


def inputs(count=10, dtype=torch.float32, device="cpu", scale=1):
    """Expert 1 gets no token."""
    chosen = torch.tensor([0, 2, 3])[torch.rand(count, 3).argsort()[:, :2]]
    x, shares = torch.randn(count, 64) * scale, torch.rand(count, 2)
    return x.to(device, dtype).requires_grad_(), chosen.to(device), shares.to(device, dtype).requires_grad_()


def everything(experts, x, chosen, shares):
    trained = [each for name, each in experts.named_parameters() if name.endswith("bias")]
    return with_gradients(experts(x, chosen, shares), [x, shares, *trained])


def check(ours, plain, x, chosen, shares):
    wide = x.detach().cpu().double().requires_grad_(), chosen.cpu(), shares.detach().cpu().double()
    wide[2].requires_grad_()
    plain, names = plain.cpu().double(), [name for name, _ in ours.named_parameters()]
    assert_close(
        with_gradients(ours(x, chosen, shares), [x, shares, *ours.parameters()]),
        with_gradients(plain(*wide), [wide[0], wide[2], *map(plain.get_parameter, names)]),
    )


@pytest.mark.parametrize("is_quantised", [False, True])
@pytest.mark.parametrize("kind", MIXTURES)
def test_results_and_gradients(kind, is_quantised, products):
    plain = experts_of(kind)
    ours = copy.deepcopy(plain)
    ours = quantize(ours, "int4", precision="ieee") if is_quantised else accelerate(ours)
    check(ours, twin(plain, ours), *inputs(scale=8))  # enough for GPT-OSS to clamp some
    assert len(products) == 2 and products[0] is not None


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_epilogues_as_passes_of_their_own(kind, monkeypatch):
    """As a GPU trains."""
    monkeypatch.setattr(forward, "is_better_apart", lambda *_: True)
    plain = experts_of(kind)
    check(accelerate(copy.deepcopy(plain)), plain, *inputs(scale=8))


@pytest.mark.parametrize(("activation", "is_fused"), [("gelu_pytorch_tanh", True), ("mish", False)])
def test_other_activations(activation, is_fused, products):
    plain = experts_of("mixtral", hidden_act=activation)
    check(accelerate(copy.deepcopy(plain)), plain, *inputs())
    assert (products[0] is not None) == is_fused


def test_a_hook_on_the_activation_runs():
    plain = experts_of("mixtral")
    plain.act_fn.register_forward_hook(lambda module, inputs, y: y + 1)
    check(accelerate(copy.deepcopy(plain)), plain, *inputs())


def test_experts_with_no_gate_and_a_norm():
    experts, (x, chosen, shares) = accelerate(experts_of("mixtral")), inputs()
    experts.has_gate, experts.has_post_expert_norm = False, True
    experts.up_proj = nn.Parameter(torch.randn(4, 64, 64) / 8)
    experts._apply_post_expert_norm = lambda y, numbers: y.tanh() * numbers[:, None]
    hidden = nn.functional.silu(torch.einsum("tk,tcnk->tcn", x, experts.up_proj[chosen]))
    y = torch.einsum("tck,tcnk->tcn", hidden, experts.down_proj[chosen]).tanh()
    assert_close(experts(x, chosen, shares), (y * (chosen * shares)[..., None]).sum(1))


@pytest.mark.parametrize("is_apart", [False, True])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_an_expert_on_another_device_adds_nothing(kind, is_apart, monkeypatch):
    monkeypatch.setattr(forward, "is_better_apart", lambda *_: is_apart)
    experts, (x, chosen, shares) = accelerate(experts_of(kind)), inputs()
    elsewhere = chosen == 3
    ours = with_gradients(experts(x, chosen.masked_fill(elsewhere, 4), shares), [x, shares])
    assert_close(ours, with_gradients(experts(x, chosen, shares * ~elsewhere), [x, shares]))


def test_no_tokens_and_keywords():
    experts, (x, chosen, shares) = quantize(experts_of("mixtral"), "int4"), inputs()
    assert experts(*inputs(0)).shape == (0, 64)
    assert torch.equal(experts(x, top_k_weights=shares, top_k_index=chosen), experts(x, chosen, shares))


def test_shapes_that_disagree():
    experts, (x, chosen, shares) = accelerate(experts_of("mixtral")), inputs()
    with pytest.raises(ValueError, match=r"the shapes are \(9, 64\), \(10, 2\), \(10, 2\)"):
        experts(x[1:], chosen, shares)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("width", "choices"), [(8, 1), (2888, 4), (64, 6), (20, 9)])
def test_moving_rows(device, dtype, width, choices):
    """Small whole numbers, whose sums are exact."""
    moves = routing.routed(torch.rand(37, 11, device=device).topk(choices).indices, 11)
    x, y = (torch.randint(-9, 10, (count, width)).to(device, dtype) for count in (37, 37 * choices))
    spread = routing.spread(x.requires_grad_(), moves.tokens, moves.rows)
    sums = routing.collect(y.requires_grad_(), moves.tokens, moves.rows)
    assert torch.equal(spread, x[moves.tokens]) and torch.equal(sums.double(), y.double()[moves.rows].sum(1))
    (dx,) = torch.autograd.grad(spread, x, y, create_graph=True)
    assert torch.equal(dx, sums) and torch.equal(torch.autograd.grad(dx, y, x)[0], spread)


def test_transformers_runs_what_is_too_small_or_transformed(monkeypatch, products):
    plain, (x, chosen, shares) = experts_of("mixtral"), inputs(1)
    ours, expected = accelerate(copy.deepcopy(plain)), plain(x, chosen, shares)
    assert torch.equal(torch.func.vjp(lambda x: ours(x, chosen, shares), x)[0], expected)
    monkeypatch.setattr(interface, "can_win", CAN_WIN)
    assert torch.equal(ours(x, chosen, shares), expected) and not products


def test_a_whole_model_is_copied_reported_and_restored(products):
    plain = tiny("qwen3_moe")
    model = accelerate(copy.deepcopy(plain))
    assert "experts: two grouped products" in report(model)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        products.clear()
        assert_close(logits(each), logits(plain))
        assert len(products) == 2
    restore(model)
    assert model.model.layers[0].mlp.experts.config is model.config
    assert torch.equal(logits(model), logits(plain)) and len(products) == 2


def test_quantised_experts_stay_ours():
    plain = tiny("mixtral")
    model = restore(quantize(copy.deepcopy(plain), "mxfp4", precision="ieee"))
    model.set_experts_implementation("batched_mm")
    expected = twin(plain, model).generate(tokens(), max_new_tokens=3)
    assert torch.equal(model.generate(tokens(), max_new_tokens=3), expected)


@pytest.mark.parametrize(("kind", "is_quantised"), [("mixtral", False), ("gpt_oss", True)])
def test_they_compile_whole(kind, is_quantised, monkeypatch):
    monkeypatch.undo()
    if not is_quantised:
        monkeypatch.setattr(forward, "is_better_apart", lambda *_: True)
    monkeypatch.setattr(interface, "LEAST_TO_TRAIN", 0)
    experts, given = experts_of(kind), inputs()
    experts = quantize(experts, "int4", precision="ieee") if is_quantised else accelerate(experts)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert_close(everything(compiled, *given), everything(experts, *given))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "is_quantised"), [("qwen3_moe", False), ("gpt_oss", True)])
def test_on_a_gpu_they_never_wait_and_repeat_their_bits(kind, is_quantised):
    plain = experts_of(kind).bfloat16()
    ours = copy.deepcopy(plain).cuda()
    ours = quantize(ours, "mxfp4") if is_quantised else accelerate(ours)
    x, chosen, shares = inputs(40, torch.bfloat16, "cuda")
    check(ours, twin(plain, ours), x, chosen, shares)
    with torch.no_grad():
        fused = ours(x, chosen, shares)
    assert_close(fused, ours(x, chosen, shares).detach())
    seed, sources, results = torch.randn_like(x), [x, shares, *ours.parameters()], []
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(2):
            results.append([y := ours(x, chosen, shares), *torch.autograd.grad(y, sources, seed)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, *results))
