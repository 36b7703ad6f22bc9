"""Packed matrices, plain and quantised, as inputs of compiled graphs."""

import gc
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from conformance.backends import CUDA, NUMPY
from quantised.support import KINDS, quantised
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from anygemm import formats, grouped_matmul, linear, matmul, ops, pack, quantize

from .support import DEVICES, assert_close, randn, with_gradients
from .test_autograd import gated, gated_reference

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

every_device = pytest.mark.parametrize("device", DEVICES)
plain_and_quantised = pytest.mark.parametrize("format", [None, "int4"])
K, N = 256, 24


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


def packed(format, device="cpu", shape=(K, N)):
    weight = torch.randn(shape, device=device) / 16
    return quantize(weight, format) if format else pack(weight)


def values(b):
    return torch.from_numpy(b.unpack().astype(np.float64))


def floats(device, *shapes, dtype=torch.float32):
    return [randn(*shape, dtype=dtype, device=device) for shape in shapes]


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager", **options})


def check(ours, reference, inputs, tolerance=None):
    """Results and gradients."""
    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    assert_close(with_gradients(ours(*inputs), inputs), with_gradients(reference(*wide), wide), tolerance)


class Layer(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x, bias):
        return linear(x, self.weight, bias, epilogue=ops.tanh)

    def reference(self, x, bias):
        return torch.tanh(x @ values(self.weight) + bias)


@every_device
@plain_and_quantised
@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_any_rows_with_every_gradient(device, format, backend):
    b = packed(format, device)

    def ours(x, bias, alpha, scale, rows):
        return matmul(2 * x, b, bias=bias, alpha=alpha, epilogue=gated, args=(scale, rows))

    def reference(x, bias, alpha, scale, rows):
        return gated_reference(alpha * 2 * x @ values(b) + bias, scale, rows)

    function = compiled(ours, backend=backend, dynamic=True)
    for m, stance in ((5, "default"), (7, "fail_on_recompile"), (70, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            # The terms of alpha's gradient cancel, and it is judged against its own size.
            check(function, reference, floats(device, (m, K), (N,), (), (N // 2,), (m, 1)), 1e-3)


@every_device
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_weight_keeps_its_meaning(device, kind):
    b, known = quantised(CUDA if device == "cuda" else NUMPY, kind, K, N)
    check(compiled(lambda x: linear(x, b)), lambda x: x @ torch.from_numpy(known), floats(device, (2, 3, K)))


@every_device
@plain_and_quantised
@pytest.mark.parametrize("held_by", ["argument", "closure", "module"])
def test_another_matrix_of_the_same_layout_takes_the_same_graph(device, format, held_by):
    def of_an_argument(x, bias, b):
        return linear(x, b, bias, epilogue=ops.tanh)

    def run(x, bias):
        if held_by == "argument":
            return compiled(of_an_argument)(x, bias, b)
        return compiled(Layer(b) if held_by == "module" else lambda *given: of_an_argument(*given, b))(
            x, bias
        )

    first = packed(format, device)
    for index, b in enumerate([first, packed(format, device), first, packed(format, device)]):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            check(run, Layer(b).reference, floats(device, (5, K), (N,)))


def test_a_table_may_have_unused_entries_that_are_not_finite():
    codes, table = np.arange(64, dtype=np.uint8).reshape(2, 32) % 14, np.r_[:14, np.inf, np.nan]
    b = formats.from_codes(codes, np.ones((2, 1), np.float32), bits=4, block_size=32, table=table)
    check(compiled(lambda x: linear(x, b)), lambda x: x @ values(b), floats("cpu", (5, 32)))


def test_a_module_follows_its_weight_to_other_formats_and_shapes():
    layer = Layer(None)
    function = compiled(layer)
    for format, n in (("int4", N), ("int4", N), ("nf4", N), (None, N), ("int4", 2 * N)):
        layer.weight = packed(format, shape=(K, n))
        check(function, layer.reference, floats("cpu", (5, K), (n,)))


@every_device
@plain_and_quantised
def test_groups_of_rows(device, format):
    b, ends = packed(format, device, (2, K, N)), torch.tensor([3, 7], device=device)

    def reference(x, bias):
        return torch.cat([x[:3] @ values(b)[0] + bias[0], x[3:] @ values(b)[1] + bias[1]]).tanh()

    function = compiled(lambda x, bias: grouped_matmul(x, b, ends, bias=bias, epilogue=ops.tanh))
    check(function, reference, floats(device, (7, K), (2, N)))


@every_device
@plain_and_quantised
def test_groups_of_k(device, format):
    b, ends = packed(format, device), torch.tensor([9, K], device=device)
    check(
        compiled(lambda x: grouped_matmul(x, b, ends)),
        lambda x: torch.stack([x[:, :9] @ values(b)[:9], x[:, 9:] @ values(b)[9:]]),
        floats(device, (5, K)),
    )


@every_device
@plain_and_quantised
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_backward_pass_keeps_only_the_packed_memory(device, format, backend):
    b, saved = packed(format, device), []
    function, (x,), held = compiled(lambda x: linear(x, b), backend=backend), floats(device, (5, K)), b.nbytes
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = function(x)
    y.sum().backward()
    assert_close(x.grad, values(b).sum(1).expand(5, -1))
    assert [(tensor.data_ptr(), tensor.nbytes) for tensor in saved] == [(b._address, held)]
    assert b.nbytes == held


def test_the_compiler_is_told_not_to_copy_the_matrix():
    def backend(graph, inputs):
        marks.extend(node.meta["tensor_dict"] for node in graph.graph.find_nodes(op="placeholder"))
        return graph

    b, marks = packed("int4"), []
    compiled(lambda x: linear(x, b), backend=backend)(torch.randn(5, K))
    assert [mark["_dynamo_static_input_type"] for mark in marks if mark] == ["unguarded"]


@plain_and_quantised
def test_a_graph_does_not_keep_a_matrix_but_a_backward_pass_keeps_its_memory(format):
    b, (x,) = packed(format), floats("cpu", (5, K))
    function, known, memory = compiled(lambda x, b: linear(x, b)), values(b), weakref.ref(b._memory)
    function(x, packed(format))
    y = function(x, b)
    del b
    gc.collect()
    y.sum().backward()
    assert_close(x.grad, known.sum(1).expand(5, -1))
    del y
    gc.collect()
    assert memory() is None


@every_device
@plain_and_quantised
def test_a_matrix_from_inference_mode_can_be_trained_through(device, format):
    inputs = floats(device, (5, K), (N,))
    with torch.inference_mode():
        layer = Layer(packed(format, device))
        found = compiled(layer)(*inputs)
    assert_close(found, layer.reference(*(x.detach().cpu().double() for x in inputs)))
    for function in (compiled(layer), layer):
        check(function, layer.reference, inputs)


@every_device
def test_autocast_and_checkpoints(device):
    layer = Layer(packed("int4", device))

    def unfused(x, bias):  # older compilers cannot trace an epilogue within a checkpoint
        return linear(x, layer.weight, bias).tanh()

    inner = layer if torch.__version__ >= "2.13" else unfused

    def ours(x, bias):
        with torch.autocast(device, torch.bfloat16):
            return torch.utils.checkpoint.checkpoint(inner, x, bias, use_reentrant=False)

    inputs = floats(device, (5, K), (N,))
    assert compiled(ours)(*inputs).dtype is torch.bfloat16
    check(compiled(ours), layer.reference, inputs, 4e-2)


@every_device
def test_only_the_forward_pass_rounds_the_input(device):
    b, (x,) = packed("int4", device), floats(device, (5, K))
    y = compiled(lambda x: linear(x, b, precision="int8"))(x)
    assert torch.equal(y, linear(x, b, precision="int8"))
    assert_close(y, x.detach().cpu().double() @ values(b), 2e-2)
    y.sum().backward()
    assert_close(x.grad, values(b).sum(1).expand(5, -1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize("k", [0, 37])
def test_plain_matrices_of_other_types(dtype, k):
    b = pack((3 * torch.randn(k, N)).to(dtype))
    inputs = floats("cpu", (5, k), dtype=dtype if dtype.itemsize > 1 else torch.float32)
    check(compiled(lambda x: matmul(x, b)), lambda x: x @ values(b), inputs)


@plain_and_quantised
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_holds_the_matrix(format, strict):
    layer = Layer(packed(format))
    examples = tuple(x.detach() for x in floats("cpu", (5, K), (N,)))
    exported = torch.export.export(layer, examples, strict=strict).module()
    check(exported, layer.reference, floats("cpu", (5, K), (N,)))


@plain_and_quantised
def test_a_tracer_of_real_tensors_sees_the_call(format):
    b, x = packed(format), torch.randn(5, K)
    assert_close(make_fx(lambda x: matmul(x, b))(x)(2 * x), 2 * x.double() @ values(b))


@pytest.mark.slow
def test_a_matrix_may_be_older_than_pytorchs_import():
    script = """
import numpy as np, anygemm
b = anygemm.quantize(np.eye(64, dtype=np.float32), "nf4")
import torch
x = torch.arange(128.0).view(2, 64)
assert torch.equal(torch.compile(lambda x: anygemm.linear(x, b), fullgraph=True, backend="aot_eager")(x), x)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
@plain_and_quantised
@pytest.mark.parametrize("lender", ["torch", "driver"])
@pytest.mark.parametrize("is_training", [False, True])
def test_cuda_graphs_read_each_matrix_where_it_lies(format, lender, is_training):
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_trees import get_manager

    def made():
        b = packed(format, "cuda", (size, size))
        return b if lender == "torch" else pickle.loads(pickle.dumps(b))

    def step(layer):
        torch.compiler.cudagraph_mark_step_begin()
        inputs = floats("cuda", (4, size), (size,))
        wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
        with torch.set_grad_enabled(is_training):
            found, known = function(layer, *inputs), torch.tanh(wide[0] @ matrices[layer] + wide[1])
        if is_training:
            found, known = with_gradients(found, inputs), with_gradients(known, wide)
        assert_close(found, known, 2e-4)

    size, skips = 2048, counters["inductor"]["cudagraph_skips"]
    layers = [Layer(made()), Layer(made())]
    matrices = {layer: values(layer.weight) for layer in layers}
    function = torch.compile(lambda layer, *x: layer(*x), fullgraph=True, mode="reduce-overhead")
    for index in (0, 0, 0, 0, 1, 1, 1, 0, 1):  # each is warmed up, recorded and replayed
        step(layers[index])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(layers[0])
    assert "anygemm::product" not in {event.name for event in profile.events()}  # so it was a replay
    assert counters["inductor"]["cudagraph_skips"] == skips
    recordings = get_manager(torch.cuda.current_device()).get_roots()
    read_in_place = {address for recording in recordings for address in recording.static_input_data_ptrs}
    assert {layer.weight._address for layer in layers} <= read_in_place
