"""Problems for the loss, and PyTorch's answers to them in float64."""

import torch
from torch.nn import functional as F

from anygemm import linear_cross_entropy
from anygemm._loss import gradients

EVERY_OPTION = {"label_smoothing": 0.2, "temperature": 0.7, "softcap": 5.0, "z_loss": 0.01, "ignore_index": 3}
# Of each element's error, as a share of the largest element.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def problem(tokens=(3, 7), classes=37, k=16, dtype=torch.float32, device="cpu", ignored=-100):
    """x, weight, target, bias and class_weight."""
    torch.manual_seed(0)
    x, weight, bias = torch.randn(*tokens, k), torch.randn(classes, k) * 2 / k**0.5, torch.randn(classes)
    target = torch.randint(classes, tokens)
    target.view(-1)[1::5], target.view(-1)[2:3] = ignored, classes - 1
    x, weight, bias = (each.to(device, dtype) for each in (x, weight, bias))
    return x, weight, target.to(device), bias, (torch.rand(classes) + 0.5).to(device)


def plain_loss(x, weight, target, bias=None, *, temperature=1.0, softcap=None, z_loss=0.0, **options):
    logits = F.linear(x, weight, bias).reshape(-1, len(weight)) / temperature
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    reduction, weights, flat = (
        options.pop("reduction", "mean"),
        options.pop("class_weight", None),
        target.ravel(),
    )
    weights = logits.new_ones(len(weight)) if weights is None else weights.to(logits.dtype)
    is_counted = flat != options.get("ignore_index", -100)
    losses = F.cross_entropy(logits, flat, weights, reduction="none", **options)
    losses = losses + z_loss * logits.logsumexp(-1) ** 2 * is_counted
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() / (weights[flat[is_counted]].sum() if reduction == "mean" else 1)


def cotangent_for(loss, scale=1.0):
    uneven = torch.linspace(-1.5, 2, loss.numel(), dtype=torch.float64).view(loss.shape).float()
    return (uneven * scale).to(loss.device, loss.dtype)


def with_gradients(function, x, weight, target, bias, scale=1.0, **options):
    x, weight, bias = (y.detach().requires_grad_() if torch.is_tensor(y) else y for y in (x, weight, bias))
    loss = function(x, weight, target, bias, **options)
    leaves = [each for each in (x, weight, bias) if torch.is_tensor(each)]
    return [loss.detach(), *torch.autograd.grad(loss, leaves, cotangent_for(loss, scale))]


def exact(x, weight, target, bias, **options):
    bias = None if bias is None else bias.double()
    return with_gradients(plain_loss, x.double(), weight.double(), target, bias, **options)


def assert_near(found, expected, dtype):
    """The loss comes first. It never passes through a narrow type."""
    for position, (mine, known) in enumerate(zip(found, expected, strict=True)):
        tolerance = TOLERANCES[dtype] if position else min(TOLERANCES[dtype], 1e-5)
        largest = float(known.abs().max()) if known.numel() else 0.0
        torch.testing.assert_close(mine.double(), known, rtol=0, atol=tolerance * largest)


def check(x, weight, target, bias, function=linear_cross_entropy, **options):
    found = with_gradients(function, x, weight, target, bias, **options)
    assert found[0].dtype == torch.promote_types(x.dtype, torch.float32)
    assert_near(found, exact(x, weight, target, bias, **options), x.dtype)


def limit_logits(monkeypatch, size):
    monkeypatch.setattr(gradients, "CPU_BYTES", size)
    monkeypatch.setattr(gradients, "GPU_BYTES", size)
