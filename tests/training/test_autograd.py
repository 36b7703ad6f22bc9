import math

import ml_dtypes
import numpy as np
import pytest
import torch
from conformance import float8_gradients, integer_gradients
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from anygemm import grouped_matmul, linear, matmul, ops, pack, plan
from anygemm._api import upper_layers
from anygemm._gradients.derivation import Derivation

from .support import DEVICES, assert_close, check_against, randn, with_gradients


@pytest.mark.parametrize(
    ("a", "b"),
    [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 4, 5), (5,)), ((2, 1, 4, 5), (3, 5, 6)), ((0, 5), (5, 3))],
)
def test_every_rank_and_broadcast(a, b):
    check_against(
        lambda a, b: matmul(a, b, epilogue=ops.tanh), lambda a, b: (a @ b).tanh(), randn(*a), randn(*b)
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_every_term_passes_gradcheck_twice(dtype):
    def call(a, b, c, alpha, beta, bias):
        return matmul(a, b.mT, c=c, alpha=alpha, beta=beta, bias=bias, sum_batch=0, epilogue=lambda z: z * z)

    inputs = [randn(*shape, dtype=dtype) for shape in ((2, 3, 2), (1, 4, 2), (3, 1), (), (), (4,))]
    assert torch.autograd.gradcheck(call, inputs, fast_mode=True)
    assert dtype.is_complex or torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


def gated(z, scale, rows):
    gate, up = ops.split(z * rows)
    return ops.silu(gate) * up * scale + rows, ops.sum(z, axis=-2)


def gated_reference(z, scale, rows):
    gate, up = (z * rows).chunk(2, -1)
    return F.silu(gate) * up * scale + rows, z.sum(-2)


def rotated(z, scale, rows):
    even, odd = ops.split(z, interleaved=True)
    return ops.join(odd * scale, rows, interleaved=True), ops.max(abs(even), axis=-1)


def rotated_reference(z, scale, rows):
    odd = z[..., 1::2] * scale
    return torch.stack([odd, rows.expand_as(odd)], -1).flatten(-2), z[..., ::2].abs().amax(-1)


def assorted(z, _, rows):
    y = ops.log(ops.sqrt(z**2 + 1)) / (2 + ops.erf(rows)) - ops.exp(-ops.clip(z, -1, rows))
    return ops.sum(ops.where(z > rows, y, ops.leaky_relu(z, rows)))


def assorted_reference(z, _, rows):
    y = (z**2 + 1).sqrt().log() / (2 + rows.erf()) - (-torch.minimum(z.clamp(min=-1), rows)).exp()
    return torch.where(z > rows, y, torch.where(z > 0, z, z * rows)).sum()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("function", "reference"),
    [(gated, gated_reference), (rotated, rotated_reference), (assorted, assorted_reference)],
)
def test_splits_joins_reductions_and_broadcast_arguments(function, reference, device):
    shapes = (2, 5, 7), (7, 6), (3,), (5, 1)
    check_against(
        lambda a, b, *args: matmul(a, b, epilogue=function, args=args),
        lambda a, b, *args: reference(a @ b, *args),
        *(randn(*shape, dtype=torch.float32, device=device) for shape in shapes),
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "at_minus_infinity", "at_infinity"),
    [("gelu", 0, 1), ("gelu_tanh", 0, 1), ("silu", 0, 1), ("elu", 0, 1), ("tanh", 0, 0), ("sigmoid", 0, 0)],
)
def test_slopes_reach_their_limits(name, at_minus_infinity, at_infinity, device):
    far = [100, 1e4, 1e30, math.inf]
    z = torch.tensor([[*(-x for x in far), *far, -10.5, 10.5, 2.7, math.nan]], device=device).requires_grad_()
    matmul(z.new_zeros(1, 1), z.new_zeros(1, 12), c=z, epilogue=getattr(ops, name)).backward(
        z.new_ones(1, 12)
    )
    near = z.detach()[0, 8:-1].double().cpu().requires_grad_()
    (F.gelu(near, approximate="tanh") if name == "gelu_tanh" else getattr(F, name)(near)).sum().backward()
    expected = torch.cat(
        [torch.tensor([at_minus_infinity] * 4 + [at_infinity] * 4), near.grad, torch.tensor([math.nan])]
    )
    torch.testing.assert_close(z.grad[0].double().cpu(), expected, rtol=0, atol=2e-6, equal_nan=True)


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_applies_to_warm_calls_and_to_gradients(device):
    x, weight, bias = (
        randn(*shape, dtype=torch.float32, device=device) for shape in ((32, 64), (48, 64), (48,))
    )

    def call(x, weight, bias):
        with torch.autocast(device, torch.bfloat16):
            return linear(x, weight, bias, epilogue=ops.gelu)

    with torch.no_grad():
        for _ in range(2):
            assert linear(x, weight, bias, epilogue=ops.gelu).dtype == torch.float32
            assert call(x, weight, bias).dtype == torch.bfloat16
    check_against(call, lambda *inputs: F.gelu(F.linear(*inputs)), x, weight, bias, tolerance=4e-2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    a, b = randn(4, 5), randn(5, 3)
    checkpoint(lambda a, b: matmul(a, b, epilogue=ops.tanh), a, b, use_reentrant=reentrant).sum().backward()
    assert_close((a.grad, b.grad), torch.autograd.grad((a @ b).tanh().sum(), (a, b)))


def test_packed_and_numpy_operands_beside_a_tensor_that_needs_gradients():
    a, b, bias = randn(4, 5), np.random.default_rng(0).normal(size=(5, 3)), [1.0, 2.0, 3.0]
    for factor in (b, pack(b)):
        check_against(
            lambda a, factor=factor: matmul(a, factor, bias=bias, epilogue=ops.tanh),
            lambda a: (a @ torch.tensor(b) + torch.tensor(bias)).tanh(),
            a,
        )


def test_the_scales_of_an_integer_product():
    a, b = torch.randint(-9, 9, (4, 8), dtype=torch.int8), torch.randint(-9, 9, (8, 3), dtype=torch.int8)
    check_against(
        lambda scale: matmul(a, b, epilogue=lambda z, s: z * s, args=(scale,)),
        lambda scale: a.double() @ b.double() * scale,
        randn(3, dtype=torch.float32),
    )


def test_nothing_detaches_silently():
    a, b = randn(4, 4), torch.eye(4, dtype=torch.float64)
    with pytest.raises(TypeError, match="out cannot"):
        matmul(a, b, out=torch.empty_like(b))
    with pytest.raises(TypeError, match="plan"):
        plan(b, b)(a, b)
    matmul(b, b), matmul(b, b)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(TypeError, match="reverse mode"):
        matmul(torch.autograd.forward_ad.make_dual(b.clone(), b), b)


def test_a_factor_that_changes_before_the_backward_pass_is_an_error():
    a, b = randn(4, 4), torch.eye(4, dtype=torch.float64)
    y = matmul(a, b)
    b += 1
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


ENDS = [3, 3, 20, 37]  # an empty group, and three rows past the last end
SPANS = list(zip([0, *ENDS], ENDS, strict=False))


@pytest.mark.parametrize("device", DEVICES)
def test_groups_of_rows(device):
    offsets, dtype = torch.tensor(ENDS, device=device), torch.bfloat16 if device == "cuda" else torch.float64

    def ours(a, b, bias, rows):
        return grouped_matmul(
            a,
            b,
            offsets,
            bias=bias,
            epilogue=lambda z, r: (ops.tanh(z) * r, ops.sum(z, axis=0)),
            args=(rows,),
        )

    def reference(a, b, bias, rows):
        z = torch.cat([a[low:high] @ b[g] + bias[g] for g, (low, high) in enumerate(SPANS)])
        return F.pad(z.tanh() * rows[: len(z)], (0, 0, 0, 3)), z.sum(0)

    shapes = (40, 16), (4, 16, 24), (4, 24), (40, 1)
    check_against(
        ours,
        reference,
        *(randn(*x, dtype=dtype, device=device) for x in shapes),
        tolerance=4e-2 if device == "cuda" else None,
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiles", [False, True])
def test_experts_get_their_gradient_in_their_own_layout(device, compiles):
    """Or autograd would copy it, which takes longer than the product."""
    offsets, dtype = torch.tensor(ENDS, device=device), torch.bfloat16 if device == "cuda" else torch.float64
    a, weight = (randn(*shape, dtype=dtype, device=device) for shape in ((40, 16), (4, 24, 16)))

    def ours(a, weight):
        return grouped_matmul(a, weight.mT, offsets)

    def reference(a, weight):
        return F.pad(
            torch.cat([a[low:high] @ weight[g].T for g, (low, high) in enumerate(SPANS)]), (0, 0, 0, 3)
        )

    torch.compiler.reset()
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager", disable=not compiles)
    check_against(ours, reference, a, weight)
    assert torch.autograd.grad(ours(a, weight).sum(), weight)[0].is_contiguous()


@pytest.mark.parametrize("device", DEVICES)
def test_groups_of_k(device):
    offsets, dtype = torch.tensor(ENDS, device=device), torch.bfloat16 if device == "cuda" else torch.float64
    check_against(
        lambda a, b, bias: grouped_matmul(a, b, offsets, bias=bias, alpha=0.5),
        lambda a, b, bias: torch.stack([a[:, low:high] @ b[low:high] for low, high in SPANS]) * 0.5 + bias,
        *(randn(*shape, dtype=dtype, device=device) for shape in ((16, 40), (40, 24), (24,))),
    )


def test_a_maximum_leaves_out_the_rows_of_no_group():
    a, b = -randn(40, 3).abs(), randn(4, 3, 2).abs()
    ours = grouped_matmul(a, b, torch.tensor(ENDS), epilogue=lambda z: ops.max(z, axis=0))
    known = torch.cat([a[low:high] @ b[g] for g, (low, high) in enumerate(SPANS)]).amax(0)
    assert_close(with_gradients(ours, (a, b)), with_gradients(known, (a, b)))


@pytest.mark.parametrize("epilogue", [None, ops.max])
def test_the_gradients_of_a_float8_result(epilogue):
    inputs = a, b, bias = randn(4, 5), randn(5, 3), randn(3)
    ours = matmul(a, b, bias=bias, epilogue=epilogue, out_dtype="float8_e4m3fn").double()
    known = (a @ b + bias).max() if epilogue else a @ b + bias
    assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (ours, known)))


def test_a_narrow_output_does_not_blur_the_gradients():
    def function(z):
        return z, ops.tanh(z)

    a, b = randn(4, 5, dtype=torch.float32), randn(5, 3, dtype=torch.float32)
    _, y = matmul(a, b, epilogue=function, out_dtype=("float8_e4m3fn", None))
    assert_close(with_gradients(y, (a, b)), with_gradients((a.double() @ b.double()).tanh(), (a, b)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
def test_a_maximum_is_the_same_whether_or_not_gradients_are_needed(device, axis, dtype):
    a = torch.tensor([[-1, -2], [90, 70], [5, 5]], dtype=getattr(torch, dtype), device=device)
    b = torch.tensor([[[3, 1], [4, 2]]], dtype=a.dtype, device=device)
    other = torch.ones(2, device=device)

    def function(z, other):
        return ops.max(z, axis), z * other

    for end in (0, 1, 2):
        for out_dtype in (None, "bfloat16", "float8_e4m3fn", "complex64", "int8", "uint32", "bool"):
            offsets, keywords = torch.tensor([end], device=device), {"out_dtype": (out_dtype, None)}
            plain, tracked = (
                grouped_matmul(a, b, offsets, epilogue=function, args=(x,), **keywords)[0]
                for x in (other, other.clone().requires_grad_())
            )
            assert (tracked.dtype, tracked.tolist()) == (plain.dtype, plain.tolist()), (end, out_dtype)


def test_an_integer_maximum_beside_a_result_that_has_gradients():
    def ours(a, b):
        return matmul(a, b, epilogue=lambda z: (z * z, ops.max(z, -1)), out_dtype=(None, "int32"))

    a, b = randn(2, 4, 5), randn(5, 3)
    for run in (ours, torch.vmap(ours, (0, None)), torch.compile(ours, fullgraph=True, backend="aot_eager")):
        squares, largest = run(a, b)
        assert torch.equal(largest, (a @ b).amax(-1).round().int())
        assert_close(with_gradients(squares, (a, b)), with_gradients((a @ b) ** 2, (a, b)))


@pytest.mark.parametrize("name", ["sum", "max", "tanh"])
def test_a_real_value_stored_as_complex(name):
    check_against(
        lambda a, b: matmul(a, b, epilogue=getattr(ops, name), out_dtype="complex128") * (2 + 3j),
        lambda a, b: getattr(torch, name)(a @ b) * (2 + 3j),
        randn(4, 5),
        randn(5, 3),
    )


@pytest.mark.parametrize("shape", [(), (1,), (3, 1)])
@pytest.mark.parametrize("width", [2, 4])
def test_an_argument_added_to_a_single_column(shape, width):
    def last_column(z, p):
        for _ in range(width // 2):
            z = ops.split(z)[1]
        return z + p

    check_against(
        lambda a, b, p: matmul(a, b, epilogue=last_column, args=(p,)),
        lambda a, b, p: (a @ b)[:, -1:] + p,
        *(randn(3, 4), randn(4, width), randn(*shape)),
    )


def full(value, *shape, dtype=torch.float16, device="cpu"):
    return torch.full(shape, value, device=device, dtype=torch.float32).to(dtype).requires_grad_()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("epilogue", [None, ops.relu])
def test_gradients_beyond_the_range_of_float16(device, epilogue):
    x = full(2.0**-8, 1, 1, device=device)
    (matmul(x, x.detach(), epilogue=epilogue, out_dtype="float32") * 2**17).backward()
    assert x.grad.item() == 512

    a, b, c = full(1, 100, 1, device=device), full(1, 1, 2, device=device), full(1, 2, device=device)
    beta, bias = (full(2.0**-10, *shape, dtype=torch.float32, device=device) for shape in ((), (1, 2)))
    for y in (
        matmul(a, b, c=c, beta=beta, bias=bias, epilogue=epilogue),
        grouped_matmul(
            a, b[None], torch.tensor([100], device=device), c=c, beta=beta, bias=bias, epilogue=epilogue
        ),
    ):
        gradients = torch.autograd.grad(y, (c, beta, bias), torch.full_like(y, 1024))
        assert [x.tolist() for x in gradients] == [[100, 100], 204800, [[102400, 102400]]]


@pytest.mark.parametrize("epilogue", [None, ops.relu])
def test_beta_beside_a_float8_c(epilogue):
    c, beta = full(3, 4, 2, dtype=torch.float8_e4m3fn), full(0.5, dtype=torch.float32)
    matmul(torch.ones(4, 1), torch.ones(1, 2), c=c, beta=beta, epilogue=epilogue).sum().backward()
    assert beta.grad == 24 and (c.grad.float() == 0.5).all()


def test_unused_rows_of_c_do_not_reach_the_gradient_of_beta():
    c, beta = torch.tensor([[1.0], [2.0], [math.nan]]), full(1, dtype=torch.float32)
    grouped_matmul(torch.ones(3, 1), torch.ones(1, 1, 2), torch.tensor([2]), c=c, beta=beta).sum().backward()
    assert beta.grad == 6


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("out_dtype", [None, "float64"])
@pytest.mark.parametrize("name", integer_gradients.CASES)
def test_integer_arithmetic_is_the_same_going_back(name, out_dtype, device):
    x, epilogue, bias, expected = integer_gradients.CASES[name]
    x, s = torch.tensor(x, device=device), torch.ones((), device=device, requires_grad=True)
    y = matmul(x, x.T, bias=bias, epilogue=epilogue, args=(s,), out_dtype=out_dtype)
    y.sum().backward()
    assert [y.item(), s.grad.item()] == pytest.approx([expected] * 2, rel=1e-7)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("epilogue", [None, ops.tanh])
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_the_gradients_of_float8_factors(name, epilogue, device):
    case = float8_gradients
    factors = (torch.tensor(x).to(getattr(torch, name)) for x in (case.A, case.B))
    inputs = [x.to(device).requires_grad_() for x in (*factors, *map(torch.tensor, (case.ALPHA, case.BIAS)))]
    a, b, alpha, bias = inputs
    y = matmul(a, b, alpha=alpha, bias=bias, epilogue=epilogue, out_dtype="float32")
    found = torch.autograd.grad(y, inputs, torch.tensor(case.COTANGENT, device=device))
    case.check(getattr(ml_dtypes, name), epilogue is not None, *(x.cpu().double().numpy() for x in found))


@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_is_not_handed_up_again_nor_derived_for_another_m(monkeypatch, create_graph):
    b = randn(5, 3)
    results = [matmul(randn(m, 5), b, epilogue=ops.tanh).sum() for m in (4, 9)]
    monkeypatch.setitem(upper_layers.registered, "torch", None)
    torch.autograd.grad(results[0], b, create_graph=create_graph)
    monkeypatch.setattr(Derivation, "__init__", None)
    assert torch.autograd.grad(results[1], b, create_graph=create_graph)[0].requires_grad == create_graph
