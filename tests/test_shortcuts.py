"""A warm call that takes a shortcut must notice every way in which its operands can differ from the last."""

from unittest import mock

import numpy as np
import pytest
import torch

from anygemm import grouped_matmul, matmul, ops, pack
from anygemm._api.matmul import default_dispatcher

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def is_repeated_natively(call):
    call(), call()
    with mock.patch.object(default_dispatcher, "run") as general_path:
        call()
    return not general_path.called


def whole_numbers(*shape, device):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(len(shape))).half().to(device)


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_of_the_same_shapes_get_their_own_values(device):
    a, b, bias = (whole_numbers(*shape, device=device) for shape in ((64, 64), (64, 64), (64,)))
    shifted = whole_numbers(64 * 64 + 1, device=device)[1:].view(64, 64)
    assert is_repeated_natively(lambda: matmul(a, b, bias=bias))
    variants = [a, a.T, shifted, a.float(), a._neg_view(), a[:1].expand(64, 64)]
    biases = [bias, None, 2, shifted[0], bias[:1], bias.float()]
    for _ in range(3):
        for x, offset in [*((x, bias) for x in variants), *((a, offset) for offset in biases)]:
            expected = x.double() @ b.double() + (0 if offset is None else offset)
            assert torch.equal(matmul(x, b, bias=offset).double(), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_a_parameter_is_not_detached_once_gradients_are_back_on(device):
    a, weight = torch.ones(8, 8, device=device), torch.nn.Parameter(torch.ones(8, 8, device=device))
    with torch.no_grad():
        assert is_repeated_natively(lambda: matmul(a, weight))
    matmul(a, weight).sum().backward()
    assert torch.equal(weight.grad, torch.full_like(a, 8))


@pytest.fixture(params=["numpy", *DEVICES])
def array(request):
    def make(*shape):
        values = whole_numbers(*shape, device="cpu").float()
        return values.numpy() if request.param == "numpy" else values.to(request.param)

    return make


def same(found, expected):
    return found.shape == expected.shape and bool((found == expected).all())


def doubled_and_summed(z):
    return z * 2, ops.sum(z, axis=0)


def test_small_calls_of_every_form_are_native_and_right(array):
    a, b, c, out, vector = array(8, 12), array(12, 4), array(8, 4), array(8, 4), array(12)
    z = a @ b
    forms = [
        (lambda: matmul(a, b, out=out), z),
        (lambda: matmul(vector, b), vector @ b),
        (lambda: matmul(a, vector), a @ vector),
        (lambda: matmul(vector, vector), vector @ vector),
        (lambda: matmul(a, b, bias=c[0], epilogue=ops.relu), (z + c[0]).clip(min=0)),
        (lambda: matmul(a, b, c=c, alpha=0.5, beta=2.0, out=out), z / 2 + 2 * c),
        (lambda: matmul(a, b, epilogue=doubled_and_summed)[1], z.sum(0)),
    ]
    for call, expected in forms:
        assert is_repeated_natively(call)
        out[...] = 77
        assert same(found := call(), expected)
        assert type(found) is type(expected)


def test_numbers_are_read_anew_and_a_zero_beta_still_hides_c(array):
    a, b, c = array(8, 12), array(12, 4), array(8, 4)
    for alpha, beta in [(1.0, 2.0), (-3.0, 0.5), (0.0, 1.0), (2, 2.0), (True, 1.0)] * 3:
        assert same(matmul(a, b, c=c, alpha=alpha, beta=beta), alpha * (a @ b) + beta * c)
    c[...] = float("nan")
    for _ in range(3):
        assert same(matmul(a, b, c=c, alpha=2.0, beta=0.0), 2 * (a @ b))


def test_a_repeated_out_that_comes_to_overlap_is_still_right(array):
    memory, b = array(32, 16), array(16, 16)
    assert is_repeated_natively(lambda: matmul(memory[:16], b, out=memory[16:]))
    for start in (0, 1, 15):
        memory[...] = array(32, 16)
        expected = memory[:16] @ b
        assert same(matmul(memory[:16], b, out=memory[start : start + 16]), expected)


def test_a_repeated_out_that_is_read_only_is_refused():
    a, out = np.ones((4, 4)), np.zeros((4, 4))
    assert is_repeated_natively(lambda: matmul(a, a, out=out))
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        matmul(2 * a, a, out=out)
    assert (out == 4).all()


def test_autograd_notices_a_repeated_out():
    a, out = torch.ones(4, 4), torch.zeros(4, 4)
    assert is_repeated_natively(lambda: matmul(a, a, out=out))
    loss = (torch.ones(4, 4, requires_grad=True) * out).sum()
    matmul(a, a, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_with_no_strides_are_refused_where_a_shortcut_has_their_size():
    a = torch.ones(4, 4)
    assert is_repeated_natively(lambda: matmul(a, a))
    for odd in (torch.nested.nested_tensor([a[:1], a[1:]]), a.to_sparse(), a.to_sparse_csr(), a.to_mkldnn()):
        with pytest.raises(TypeError, match=r"nested|layout"):
            matmul(odd, a)


def test_inference_mode_gets_a_shortcut_of_its_own():
    a = torch.ones(5, 5)
    assert is_repeated_natively(lambda: matmul(a, a))
    with torch.inference_mode():
        assert is_repeated_natively(lambda: matmul(a, a))
        assert matmul(a, a).is_inference()


def test_a_new_m_of_a_known_range_needs_no_python():
    a, b, bias = (whole_numbers(*shape, device="cpu").double().numpy() for shape in ((200, 9), (9, 7), (7,)))
    matmul(a[:150], b, bias=bias, alpha=2.0), matmul(a[:150], b)
    with mock.patch.object(default_dispatcher, "run", return_value="general"):
        for m in range(129, 193):
            assert same(matmul(a[:m], b), a[:m] @ b)
            assert same(matmul(a[:m], b, bias=bias, alpha=3.0), 3 * a[:m] @ b + bias)
        assert matmul(a[:128], b) == matmul(a[:193], b) == "general"


def test_groups_take_any_number_of_rows_with_one_plan():
    a, b, bias = (whole_numbers(*x, device="cpu").double().numpy() for x in ((300, 9), (3, 9, 7), (3, 7)))
    for m in (3, 2, 40, 300, 3, 1):
        ends = np.array([m // 3, m // 3, m - m // 4])
        expected = np.zeros((m, 7))
        for group, (begin, end) in enumerate(zip([0, *ends], ends, strict=False)):
            expected[begin:end] = a[begin:end] @ b[group] + bias[group]
        assert same(grouped_matmul(a[:m], b, ends, bias=bias), expected)
    with pytest.raises(ValueError, match="a row for each group"):
        grouped_matmul(a[:7], b, ends, bias=a[:7, :7].copy())


def test_packed_matrices_of_one_layout_keep_their_own_values(array):
    a, b = array(8, 12), array(12, 4)
    first, second, narrower = pack(b), pack(-b), pack(b[:, :3])
    assert is_repeated_natively(lambda: matmul(a, first))
    for packed, values in [(second, -b), (narrower, b[:, :3]), (first, b)] * 3:
        assert same(matmul(a, packed), a @ values)
