"""`linear_cross_entropy` on the other kinds of array, and its errors."""

from functools import partial

import numpy as np
import pytest
import torch

from anygemm import linear_cross_entropy, pack, quantize

from .support import EVERY_OPTION, assert_near, cotangent_for, exact, limit_logits, plain_loss, problem


def tensors(arrays):
    return [torch.from_numpy(np.array(each, np.float64)) for each in arrays]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("tokens", [(3, 7), ()])
@pytest.mark.parametrize(
    "library", ["numpy", "array_api_strict", pytest.param("cupy", marks=pytest.mark.gpu)]
)
def test_values(library, tokens, reduction):
    namespace = pytest.importorskip(library)
    *operands, class_weight = problem(tokens, ignored=3)
    *arrays, weights = (namespace.asarray(each.numpy()) for each in (*operands, class_weight))
    loss = linear_cross_entropy(*arrays, reduction=reduction, class_weight=weights, **EVERY_OPTION)
    assert loss.dtype == namespace.float32
    expected = exact(*operands, reduction=reduction, class_weight=class_weight, **EVERY_OPTION)
    assert_near(tensors([loss.get() if library == "cupy" else loss]), expected[:1], torch.float32)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint64])
def test_targets_of_any_integer_type(dtype):
    x, weight, target, *_ = problem(classes=300)
    target = target.abs() % 256
    target[0, 0] = 156  # which is -100 in a byte
    loss = linear_cross_entropy(x.numpy(), pack(weight.numpy().T), target.numpy().astype(dtype))
    assert_near(tensors([loss]), exact(x, weight, target, None)[:1], torch.float32)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("limit", [1 << 20, 1024])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_jax_gradients(monkeypatch, dtype, limit, reduction):
    jax = pytest.importorskip("jax")
    limit_logits(monkeypatch, limit)
    x, weight, target, bias, class_weight = problem(dtype=dtype, ignored=3)
    options = {"reduction": reduction, **EVERY_OPTION}
    expected = exact(x, weight, target, bias, class_weight=class_weight, **options)

    def loss_of(x, weight, bias):
        return linear_cross_entropy(
            x, weight, target.numpy(), bias, class_weight=class_weight.numpy(), **options
        )

    @jax.jit
    def step(*leaves):
        loss, pull = jax.vjp(loss_of, *leaves)
        return loss, *pull(jax.numpy.asarray(cotangent_for(expected[0]).float().numpy()))

    assert_near(tensors(step(*(each.numpy() for each in (x, weight, bias)))), expected, dtype)


@pytest.mark.parametrize("format", [None, "int4"])
def test_jax_with_packed_weights(format):
    jax = pytest.importorskip("jax")
    x, weight, target, *_ = problem(k=128)
    ours, matrix = (jax.numpy.asarray(each.numpy()) for each in (x, weight.T))
    matrix = quantize(matrix, format) if format else pack(matrix)
    loss, dx = jax.value_and_grad(linear_cross_entropy)(ours, matrix, target.numpy())
    expected = exact(x, *tensors([np.asarray(matrix.unpack()).T]), target, None)
    assert_near(tensors([loss, dx * -1.5]), expected[:2], torch.float32)


def test_jax_transforms_and_stray_targets():
    jax = pytest.importorskip("jax")
    x, weight, target, *_ = problem()
    arrays = [jax.numpy.asarray(each.numpy()) for each in (x, weight, target)]
    found = jax.vmap(jax.grad(linear_cross_entropy, 1), (0, None, 0))(*arrays)
    expected = [exact(a, weight, b, None)[2] / -1.5 for a, b in zip(x, target, strict=True)]
    assert_near(tensors(found), expected, torch.float32)

    curvature = jax.grad(lambda y: (jax.grad(linear_cross_entropy)(y, *arrays[1:]) ** 2).sum())(arrays[0])
    slope = torch.func.grad(lambda y: plain_loss(y, weight.double(), target))
    assert_near(
        tensors([curvature]), [torch.func.grad(lambda y: slope(y).square().sum())(x.double())], x.dtype
    )

    arrays[2] = arrays[2].at[0, 0].set(37)
    losses = jax.jit(partial(linear_cross_entropy, reduction="none"))(*arrays)
    assert np.flatnonzero(np.isnan(losses)).tolist() == [0]
    with pytest.raises(ValueError, match="target holds 37"):
        linear_cross_entropy(*arrays)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"reduction": "average"}, ValueError, "reduction must be"),
        ({"ignore_index": 1.5}, TypeError, "ignore_index must be an integer"),
        ({"label_smoothing": 1.5}, ValueError, "from 0 to 1"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"temperature": np.ones(())}, TypeError, "temperature must be a number"),
        ({"softcap": float("nan")}, ValueError, "softcap must be positive"),
        ({"z_loss": -1}, ValueError, "z_loss must be"),
        ({"target": [0, 5]}, ValueError, "target holds 5"),
        ({"target": [0, -1]}, ValueError, "target holds -1"),
        ({"target": [0.0, 1.0]}, TypeError, "as integers"),
        ({"target": [0]}, ValueError, r"\(2, 3\), \(5, 3\) and \(1,\)"),
        ({"target": None}, TypeError, "not None"),
        ({"weight": np.ones((3, 5))}, ValueError, "must have the shapes"),
        ({"weight": np.ones((0, 3))}, ValueError, "at least one class"),
        ({"weight": np.ones((5, 3), np.int8)}, TypeError, "weight must be float16"),
        ({"bias": np.ones(1)}, ValueError, "bias must have shape"),
        ({"bias": 1.0}, TypeError, "bias must be an array"),
        ({"class_weight": np.ones(4)}, ValueError, "class_weight must have shape"),
    ],
)
def test_errors(convert, change, error, words):
    with pytest.raises(error, match=words):
        linear_cross_entropy(
            convert(np.ones((2, 3))), **{"weight": np.ones((5, 3)), "target": [0, 1], **change}
        )
