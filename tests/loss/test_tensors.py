"""`linear_cross_entropy` on tensors, against PyTorch in float64."""

from functools import partial

import pytest
import torch
from load.support import run_two_ranks

from anygemm import linear_cross_entropy, pack, quantize
from anygemm._cli.bench.memory import peak_bytes
from anygemm._cli.bench.timing import Entry
from anygemm._loss import gradients

from .support import (
    EVERY_OPTION,
    assert_near,
    check,
    exact,
    limit_logits,
    plain_loss,
    problem,
    with_gradients,
)

REDUCTIONS = ["mean", "sum", "none"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["kept", "bands"])
def route(request, monkeypatch):
    if request.param == "bands":
        limit_logits(monkeypatch, 1024)
    return request.param


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_every_option_at_once(device, route, dtype, reduction):
    *operands, class_weight = problem(dtype=dtype, device=device, ignored=3)
    check(*operands, reduction=reduction, class_weight=class_weight, **EVERY_OPTION)


@pytest.mark.parametrize("name", [*EVERY_OPTION, "class_weight"])
def test_each_option_alone(name):
    x, weight, target, _, class_weight = problem(ignored=3 if name == "ignore_index" else -100)
    check(x, weight, target, None, **{name: EVERY_OPTION.get(name, class_weight)})


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("limit", [1 << 30, 13 << 20])
def test_an_odd_vocabulary(device, monkeypatch, limit, reduction):
    limit_logits(monkeypatch, limit)
    x, weight, target, *_ = problem((300,), 50257, 64 if device == "cuda" else 8, torch.bfloat16, device)
    check(x, weight, target, None, reduction=reduction)


@pytest.mark.parametrize(("tokens", "k"), [((), 16), ((0,), 16), ((2, 0), 16), ((4,), 1)])
def test_corner_shapes(tokens, k):
    for reduction in ("sum", "none"):
        check(*problem(tokens, k=k, dtype=torch.float16)[:4], reduction=reduction)


def test_strided_operands_and_a_masking_bias():
    x, weight, target, bias, _ = problem()
    bias[:5], target[(target >= 0) & (target < 5)] = -torch.inf, 9
    check(x.transpose(0, 1), weight.T.contiguous().T, target.T, bias)


def test_every_target_ignored(route):
    x, weight, target, bias, _ = problem()
    loss, *found = with_gradients(linear_cross_entropy, x, weight, torch.full_like(target, -100), bias)
    assert loss.isnan() and not any(each.any() for each in found)


def test_weight_gradients_are_summed_in_float32(monkeypatch):
    """In bfloat16 a total stops growing at 256 equal terms."""
    limit_logits(monkeypatch, 128)
    x, weight, target, bias, _ = problem((1,), dtype=torch.bfloat16)
    check(x.expand(600, -1), weight, target.expand(600), bias, reduction="sum")


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_keeps_small_terms_under_loss_scaling(device, route, reduction):
    """The classes that are never a target have probabilities below float16's least number."""
    x, weight, target, bias, _ = problem(dtype=torch.float16, device=device)
    bias[20:], target = -18, target % 20
    options = {"reduction": reduction, "scale": 65536.0 if reduction == "mean" else 2048.0}
    found = with_gradients(linear_cross_entropy, x, weight, target, bias, **options)
    expected = exact(x, weight, target, bias, **options)
    assert_near(found, expected, torch.float16)
    torch.testing.assert_close(
        found[2][20:].double(), expected[2][20:], rtol=0, atol=0.03 * expected[2][20:].abs().max()
    )


def test_logits_with_a_large_common_part(device):
    """As GPT-2's have. Rounded as they are, they would put a fifth on or off each probability."""
    x, weight, target, *_ = problem(dtype=torch.bfloat16, device=device)
    x[..., 0], weight[:, 0] = 100, -1
    found, expected = (
        with_gradients(linear_cross_entropy, x, weight, target, None),
        exact(x, weight, target, None),
    )
    assert_near(found, expected, torch.bfloat16)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_stored_exponentials(device, route, reduction):
    x, weight, target, _, class_weight = problem(classes=301, dtype=torch.bfloat16, device=device)
    class_weight[target[0, 0]] = 0
    check(x, weight, target, None, reduction=reduction, class_weight=class_weight, temperature=0.7)


@pytest.mark.parametrize("height", [20, 39.5, 40.5, 41.5, 44, 100, 3000])
def test_logits_far_above_the_sampled_ones(device, route, height):
    """Three classes stand out in every second row. Their exponentials would soon overflow."""
    x, weight, target, *_ = problem((21,), 301, dtype=torch.bfloat16, device=device)
    x[:, :2], weight[:, :2], weight[:128] = 0, 0, 0
    x[::2, :2] = torch.tensor([height, 1.0])
    weight[[150, 151, 300]] = 0
    weight[[150, 151, 300], 0] = 1
    if height < 50:  # beyond that, 16 bits cannot tell them apart
        weight[151, 1], weight[300, 1] = -1, -2.5
    target[0], target[4] = 150, 300
    found = with_gradients(linear_cross_entropy, x, weight, target, None, reduction="none")
    if height < 3000:
        assert_near(found, exact(x, weight, target, None, reduction="none"), torch.bfloat16)
    assert all(each.isfinite().all() for each in found)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_second_backward_pass_gives_the_same(route, reduction):
    x, weight, target, *_ = problem()
    leaves = [x.requires_grad_(), weight.requires_grad_()]
    loss = linear_cross_entropy(x, weight, target, reduction=reduction).sum()
    first = torch.autograd.grad(2 * loss, leaves, retain_graph=True)
    assert all(torch.equal(a, 2 * b) for a, b in zip(first, torch.autograd.grad(loss, leaves), strict=True))


@pytest.mark.parametrize(("reduction", "count"), [("mean", 3), ("none", 4)])
def test_the_number_of_products(monkeypatch, route, reduction, count):
    sizes = []

    def counted(product, a, *rest, **keywords):
        sizes.append(a.numel())
        return product(a, *rest, **keywords)

    for module, name in ((gradients, "linear"), (gradients, "matmul"), (gradients.value, "linear")):
        monkeypatch.setattr(module, name, partial(counted, getattr(module, name)))
    check(*problem(classes=16)[:4], reduction=reduction)
    assert sum(sizes) == 21 * 16 * (count if route == "bands" else 3)


def test_the_logits_are_held_once(device):
    """They take 64 MiB, and the rest far less."""
    x, weight, target, *_ = problem((4096,), 8191, 64, torch.bfloat16, device)
    entry = Entry(partial(with_gradients, linear_cross_entropy), [(x, weight, target, None)])
    entry.function(*entry.arguments[0])
    if (peak := peak_bytes(entry, device)) is None:
        pytest.skip("this system keeps no record of resident memory")
    assert peak < 110 << 20


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_factor(route, frozen):
    x, weight, target, bias, _ = problem()
    leaf = (weight, x)[frozen].requires_grad_()
    loss = linear_cross_entropy(x, weight, target, bias)
    expected = exact(x, weight, target, bias)
    assert_near([loss, *torch.autograd.grad(-1.5 * loss, leaf)], [expected[0], expected[2 - frozen]], x.dtype)


def test_second_derivatives_and_transforms():
    x, weight, target, bias, _ = problem(dtype=torch.float64)

    def curvature(function):
        leaves = [each.clone().requires_grad_() for each in (x, weight)]
        first = torch.autograd.grad(function(*leaves, target, bias), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    assert_near(curvature(linear_cross_entropy), curvature(plain_loss), x.dtype)
    found = torch.vmap(torch.func.grad(linear_cross_entropy, 1), (0, None, 0))(x, weight, target)
    assert_near(
        found,
        [exact(a, weight, b, None, scale=-1.0)[2] / 1.5 for a, b in zip(x, target, strict=True)],
        x.dtype,
    )


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("format", [None, "int4"])
def test_packed_weights(device, route, format, compiles):
    x, weight, target, bias, _ = problem(k=128, dtype=torch.bfloat16, device=device)
    matrix = quantize(weight.T, format) if format else pack(weight.T)
    weight = torch.as_tensor(matrix.unpack(), device=device).T if format else weight
    torch.compiler.reset()
    function = torch.compile(linear_cross_entropy, fullgraph=True, backend="aot_eager", disable=not compiles)
    loss, dx, dbias = with_gradients(function, x, matrix, target, bias)
    expected = exact(x, weight, target, bias)
    torch.testing.assert_close(loss.double(), expected[0], rtol=2e-3, atol=0)
    for mine, known in ((dx, expected[1]), (dbias, expected[3])):  # these logits are rounded with no shift
        torch.testing.assert_close(mine.double(), known, rtol=0, atol=0.04 * known.abs().max())


@pytest.mark.parametrize("compiles", [False, True])
def test_autocast(device, compiles):
    x, weight, target, bias, _ = problem(device=device)
    torch.compiler.reset()
    function = torch.compile(linear_cross_entropy, fullgraph=True, backend="aot_eager", disable=not compiles)
    with torch.autocast(device, torch.bfloat16):
        found = with_gradients(function, x, weight, target, bias)
    assert all(each.dtype == torch.float32 for each in found)
    assert_near(found, exact(x.bfloat16(), weight.bfloat16(), target, bias), torch.bfloat16)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("format", [None, "int8"])
def test_autocast_rounds_x_beside_quantised_weights_but_not_packed_float32(format, compiles):
    x, weight, target, *_ = problem()
    packed = quantize(weight.T, format) if format else pack(weight.T)
    torch.compiler.reset()
    function = torch.compile(linear_cross_entropy, fullgraph=True, backend="aot_eager", disable=not compiles)
    with torch.autocast("cpu", torch.bfloat16):
        found = function(x, packed, target, reduction="none")
    expected = linear_cross_entropy(x.bfloat16() if format else x, packed, target, reduction="none")
    assert torch.equal(found, expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiling_with_changing_sizes_and_numbers(monkeypatch, reduction):
    limit_logits(monkeypatch, 2048)
    torch.compiler.reset()
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, backend="aot_eager")
    for tokens, temperature in ((5, 0.5), (7, 0.6), (40, 0.7)):
        operands = problem((tokens,), dtype=torch.float16)[:4]
        check(*operands, function=compiled, reduction=reduction, temperature=temperature)


@pytest.mark.slow
def test_inductor(device):
    torch.compiler.reset()
    x, weight, target, *_ = problem(dtype=torch.bfloat16, device=device)
    check(x, weight, target, None, function=torch.compile(linear_cross_entropy, fullgraph=True))


@pytest.mark.gpu
def test_a_gpu_is_never_waited_for_and_a_stray_target_gives_nan():
    x, weight, target, *_ = problem((21,), dtype=torch.bfloat16, device="cuda")
    expected = exact(x, weight, target, None, reduction="none")[0]
    target[0], target[3], target[4] = 37, -1, 2**32 + 1
    expected[[0, 3, 4]] = torch.nan
    leaves = [x.requires_grad_(), weight.requires_grad_()]
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = linear_cross_entropy(x, weight, target, reduction="none")
        torch.autograd.grad(losses.sum() + linear_cross_entropy(x, weight, target), leaves)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(losses.double(), expected, rtol=1e-5, atol=1e-5, equal_nan=True)


def test_errors_that_only_tensors_have():
    x, weight, target, _, class_weight = problem()
    with pytest.raises(TypeError, match="class_weight has no gradient"):
        linear_cross_entropy(x, weight, target, class_weight=class_weight.requires_grad_())
    with pytest.raises(ValueError, match="nothing moves between devices"):
        linear_cross_entropy(x, weight.to("meta"), target)
    with pytest.raises(ValueError, match="target holds -100"):
        linear_cross_entropy(x, weight, target, ignore_index=0)


@pytest.mark.slow
def test_dtensors_on_two_ranks(tmp_path):
    run_two_ranks("loss.two_ranks", tmp_path)
