import copy
import io

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from anygemm import einsum, grouped_matmul, linear, linear_cross_entropy, matmul, ops, pack
from anygemm._api.epilogue import trace_of
from anygemm.torch import accelerate

from .support import DEVICES, assert_close, randn, with_gradients
from .test_autograd import gated, gated_reference

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.parametrize("device", DEVICES)
def test_one_graph_for_any_rows_and_a_new_one_for_a_new_captured_number(device):
    def ours(x, w, scale, rows):
        y = linear(x, w, alpha=0.5, epilogue=lambda z: ops.tanh(z) * factor)
        return matmul(y, w, epilogue=gated, args=(scale, rows))

    def reference(x, w, scale, rows):
        return gated_reference(((x @ w.T) * 0.5).tanh() * factor @ w, scale, rows)

    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for m, factor in ((5, 2.0), (7, 3.0)):  # noqa: B007
        inputs = [randn(*shape, device=device) for shape in ((m, 6), (4, 6), (3,), (m, 1))]
        assert_close(with_gradients(compiled(*inputs), inputs), with_gradients(reference(*inputs), inputs))


def test_the_compiler_never_walks_the_imported_modules():
    """PyTorch 2.11 fails if a module is imported during that walk."""

    def call(x, w, target):
        y = einsum("ij,jk->ik", linear(x, w), w)
        y = grouped_matmul(y, w.T[None], target[-1:]) @ w
        return linear_cross_entropy(y, w, target)

    found = torch._dynamo.explain(call)(randn(3, 6), randn(4, 6), torch.tensor([0, 1, 3]))
    names = [guard.name for guard in found.out_guards]
    assert found.graph_count == 1 and names and not [name for name in names if ".modules" in name]


def test_a_grouped_product_compiles():
    def call(a, b):
        return grouped_matmul(a, b, offsets, epilogue=ops.tanh)

    offsets, inputs = torch.tensor([2, 5]), [randn(6, 3), randn(2, 3, 4)]
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    assert_close(with_gradients(compiled(*inputs), inputs), with_gradients(call(*inputs), inputs))


@pytest.mark.parametrize("device", DEVICES)
def test_an_accelerated_model_compiles_under_autocast(device):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)).to(device)
    ours, x = accelerate(copy.deepcopy(model)), randn(8, 16, dtype=torch.float32, device=device)
    with torch.autocast(device, torch.bfloat16):
        y = torch.compile(ours, fullgraph=True, backend="aot_eager")(x)
    assert y.dtype == torch.bfloat16
    expected = with_gradients(model.double()(x.double()), [x, *model.parameters()])
    assert_close(with_gradients(y, [x, *ours.parameters()]), expected, 4e-2)


@pytest.mark.parametrize("device", DEVICES)
def test_an_accelerated_model_compiles_as_ours_and_exports_as_pytorchs(device):
    model = accelerate(nn.Sequential(nn.Linear(16, 32), nn.GELU()).to(device))
    x, graphs = torch.randn(8, 16, device=device), []
    torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert "anygemm" in graphs[0].code
    exported = torch.export.export(model, (x,), strict=True)
    torch.export.save(exported, io.BytesIO())
    assert_close(exported.module()(x), model(x))


def test_a_layer_with_no_bias_compiles():
    layer, x = torch.nn.Linear(4, 6, bias=False), torch.randn(2, 4)
    expected = layer(x)
    compiled = torch.compile(accelerate(layer), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), expected)


def test_the_operators_pass_opcheck():
    from anygemm.torch._calls import compiling  # noqa: F401
    from anygemm.torch._operator import product

    tensors = [randn(*shape) for shape in ((5, 4), (4, 6), (6,), (3,), (5, 1))]
    text = product.described("tt-n-ttt", trace_of(gated, 2), None, (), "ieee", False, False)
    torch.library.opcheck(torch.ops.anygemm.matmul.default, (tensors, [0.5], text))
    torch.library.opcheck(torch.ops.anygemm.product.default, ([x.detach() for x in tensors], [0.5], text))


def test_a_tracer_of_real_tensors_sees_a_warm_call():
    a, b = randn(5, 4).detach(), randn(4, 6).detach()
    matmul(a, b), matmul(a, b)
    assert_close(make_fx(lambda a, b: matmul(a, b))(a, b)(2 * a, b), 2 * a @ b)


def test_meta_tensors_give_shapes_and_types():
    a, b = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((2, 5, 4), (4, 6)))
    y, total = matmul(a, b, epilogue=gated, args=(2.0, 1.0))
    assert (y.shape, y.dtype, total.shape, total.dtype) == ((2, 5, 3), torch.bfloat16, (2, 6), torch.float32)


def test_packing_breaks_the_graph():
    a, b = randn(5, 4).detach(), randn(4, 6).detach()
    compiled = torch.compile(lambda a, b: matmul(2 * a, pack(b + 1)), backend="aot_eager")
    assert_close(compiled(a, b), 2 * a @ (b + 1))
