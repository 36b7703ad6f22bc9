"""Gradients of reduced products, whole and by bands, in PyTorch and JAX, against PyTorch's own."""

import numpy as np
import pytest

import anygemm
from anygemm import grouped_matmul, matmul, ops
from anygemm._gradients import reductions

torch = pytest.importorskip("torch")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def picked_loss(z, scale):
    row, column = ops.indices(z)
    return ops.logsumexp(ops.where(column <= row, z * scale, -np.inf), -1), ops.sum(
        (column == row + 3) * z, -1
    )


def picked_loss_in_torch(z, scale):
    row, column = (torch.arange(size, device=z.device) for size in z.shape[-2:])
    masked = torch.where(column <= row[:, None], z * scale, -np.inf)
    return masked.logsumexp(-1), ((column == row[:, None] + 3) * z).sum(-1)


def best_in_torch(z, k, largest=True):
    return (z.sort(descending=largest, stable=True).values[..., :k],)


# Each takes z and a row of scales. The products are whole numbers, so there are ties.
EPILOGUES = {
    "sum": (
        lambda z, s: (ops.sum(ops.sin(z) * ops.cos(s), -1),),
        lambda z, s: ((z.sin() * s.cos()).sum(-1),),
    ),
    "extremes": (
        lambda z, s: (ops.max(z * s, -1), ops.min(z, -2), ops.max(z)),
        lambda z, s: ((z * s).amax(-1), z.amin(-2), z.amax()),
    ),
    "logsumexp": (
        lambda z, s: (ops.logsumexp(z * s, -2), ops.logsumexp(z)),
        lambda z, s: ((z * s).logsumexp(-2), z.flatten().logsumexp(0)),
    ),
    "topk": (
        lambda z, s: (ops.topk(z * s, 4)[0], ops.topk(z, 1, largest=False)[0]),
        lambda z, s: best_in_torch(z * s, 4) + best_in_torch(z, 1, False),
    ),
    "indices": (picked_loss, picked_loss_in_torch),
    "split": (
        lambda z, s: (ops.logsumexp(ops.split(z * s)[1], -1), ops.min(ops.split(z)[0], -2)),
        lambda z, s: ((z * s).chunk(2, -1)[1].logsumexp(-1), z.chunk(2, -1)[0].amin(-2)),
    ),
    "also stored": (lambda z, s: (z * s, ops.min(z, -1)), lambda z, s: (z * s, z.amin(-1))),
}


@pytest.fixture(params=["whole", "in bands"])
def banding(request, monkeypatch):
    if request.param == "in bands":
        small_bands(monkeypatch)


def small_bands(monkeypatch):
    for limit in ("_CPU_BYTES", "_GPU_BYTES"):
        monkeypatch.setattr(reductions, limit, 1 << 13)


def leaves(*shapes, device="cpu", dtype=torch.float64):
    generator = np.random.default_rng(0)
    values = (generator.integers(-2, 3, shape) for shape in shapes)
    return [torch.tensor(x, dtype=dtype, device=device, requires_grad=True) for x in values]


def operands(device="cpu", batch=()):
    return leaves((*batch, 37, 5), (5, 42), (37, 42), (), (42,), (42,), device=device)


def ours(name):
    return lambda a, b, c, alpha, bias, s: matmul(
        a, b, c=c, alpha=alpha + 0.5, bias=bias, epilogue=EPILOGUES[name][0], args=(s,)
    )


def theirs(name):
    return lambda a, b, c, alpha, bias, s: EPILOGUES[name][1]((alpha + 0.5) * (a @ b) + c + bias, s)


def weights(result):
    return np.random.default_rng(1).standard_normal(tuple(result.shape))


def gradients(function, inputs, **keywords):
    loss = sum((x * x.new_tensor(weights(x))).sum() for x in function(*inputs))
    return torch.autograd.grad(loss, inputs, **keywords)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", EPILOGUES)
def test_in_pytorch(name, device, banding):
    inputs = operands(device, batch=(2,))
    torch.testing.assert_close(gradients(ours(name), inputs), gradients(theirs(name), inputs))


@pytest.mark.parametrize("name", EPILOGUES)
def test_in_jax(name, banding):
    jax = pytest.importorskip("jax")
    inputs = operands()

    def loss(*arrays):
        return sum((x * weights(x)).sum() for x in ours(name)(*arrays))

    jax.clear_caches()
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        found = jax.jit(jax.grad(loss, range(6)))(*(x.detach().numpy() for x in inputs))
    torch.testing.assert_close(
        [torch.tensor(np.array(x)) for x in found], list(gradients(theirs(name), inputs))
    )


def test_jax_without_int64_and_under_vmap(banding):
    jax = pytest.importorskip("jax")
    x, weight = leaves((3, 40, 5), (50, 5), dtype=torch.float32)

    def best(x, weight):
        values, columns = anygemm.linear(x, weight, epilogue=lambda z: ops.topk(z - ops.indices(z)[1], 2))
        return values.sum(), columns

    jax.clear_caches()
    with jax.enable_x64(False), jax.default_device(jax.devices("cpu")[0]):
        mapped = jax.vmap(jax.grad(best, (0, 1), has_aux=True), (0, None))
        (dx, dweight), columns = mapped(*(jax.numpy.asarray(each.detach().numpy()) for each in (x, weight)))
    values, expected = (x @ weight.T - torch.arange(50)).sort(descending=True, stable=True)
    values[..., :2].sum().backward()
    assert columns.dtype == np.int32 and np.array_equal(columns, expected[..., :2])
    assert np.array_equal(dx, x.grad) and np.array_equal(dweight.sum(0), weight.grad)


@pytest.mark.parametrize("name", ["sum", "logsumexp", "topk", "extremes"])
def test_second_derivatives(name, banding):
    inputs = operands()
    found, expected = (
        gradients(lambda *x, f=f: gradients(f(name), x, create_graph=True), inputs) for f in (ours, theirs)
    )
    torch.testing.assert_close(found, expected)


def test_under_torch_func(banding):
    a, *others = (x.detach() for x in operands(batch=(3,)))
    for name in ("topk", "indices", "extremes"):
        found, expected = (
            torch.vmap(torch.func.grad(lambda a, f=f, name=name: f(name)(a, *others)[0].sum()))(a)
            for f in (ours, theirs)
        )
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["topk", "indices", "extremes"])
def test_compiled(name, dynamic, monkeypatch):
    small_bands(monkeypatch)
    torch.compiler.reset()
    inputs, compiled = (
        operands(),
        torch.compile(ours(name), backend="aot_eager", fullgraph=True, dynamic=dynamic),
    )
    torch.testing.assert_close(compiled(*inputs), theirs(name)(*inputs))
    torch.testing.assert_close(gradients(compiled, inputs), gradients(theirs(name), inputs))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["extremes", "logsumexp", "indices"])
def test_groups_of_rows(name, device, banding):
    inputs, ends = (
        leaves((40, 5), (3, 5, 42), (3, 42), (42,), device=device),
        torch.tensor([9, 9, 33], device=device),
    )

    def grouped(a, b, bias, s):
        results = grouped_matmul(a, b, ends, bias=bias, epilogue=EPILOGUES[name][0], args=(s,))
        return [x[:33] if x.shape == (40,) else x for x in results]

    def plain(a, b, bias, s):
        return EPILOGUES[name][1](torch.cat([a[:9] @ b[0] + bias[0], a[9:33] @ b[2] + bias[2]]), s)

    torch.testing.assert_close(gradients(grouped, inputs), gradients(plain, inputs))


def test_a_summed_batch_and_a_quantised_weight(banding):
    def epilogue(z):
        return (ops.logsumexp(z, -1),)

    inputs = leaves((2, 3, 37, 5), (3, 5, 42))
    found = gradients(lambda a, b: matmul(a, b, sum_batch=(1,), epilogue=epilogue), inputs)
    torch.testing.assert_close(found, gradients(lambda a, b: [(a @ b).sum(1).logsumexp(-1)], inputs))
    a, b = leaves((37, 64), (64, 42), dtype=torch.float32)
    packed = anygemm.quantize(b.detach() / 8, "int8")
    found = gradients(lambda a: matmul(a, packed, epilogue=epilogue), [a])
    torch.testing.assert_close(
        found, gradients(lambda a: [(a @ torch.tensor(packed.unpack())).logsumexp(-1)], [a])
    )


@pytest.mark.parametrize("is_quantised", [False, True])
def test_compiled_past_a_packed_weight(is_quantised, monkeypatch):
    small_bands(monkeypatch)
    torch.compiler.reset()
    a, b = leaves((37, 64), (64, 42), dtype=torch.float32)
    packed = anygemm.quantize(b.detach() / 8, "int8") if is_quantised else anygemm.pack(b.detach() / 8)
    values = torch.tensor(packed.unpack())

    @torch.compile(backend="aot_eager", fullgraph=True)
    def compiled(a):
        return [matmul(a, packed, epilogue=lambda z: ops.logsumexp(z, -1))]

    torch.testing.assert_close(
        gradients(compiled, [a]), gradients(lambda a: [(a @ values).logsumexp(-1)], [a])
    )


@pytest.mark.parametrize("device", DEVICES)
def test_bands_are_summed_in_float32(device, monkeypatch):
    """The second band's share of each gradient, and every later one's, is below half an ulp of bfloat16."""
    small_bands(monkeypatch)
    a, b, bias = (
        torch.ones(shape, dtype=torch.bfloat16, device=device) for shape in ((4096, 8), (8, 32), (32,))
    )
    cotangent = torch.ones(4096, device=device).index_fill(0, torch.tensor(0, device=device), 2.0**15)
    inputs = [b.requires_grad_(), bias.requires_grad_()]
    result = matmul(a, b, bias=bias, epilogue=lambda z: ops.sum(ops.relu(z), -1))
    for gradient in torch.autograd.grad(result, inputs, cotangent):
        assert (gradient == 2**15 + 4096).all()


def test_a_row_of_minus_infinity_has_no_gradient():
    a, b = leaves((2, 3), (3, 4))
    c = torch.tensor([[-np.inf], [0.0]], dtype=torch.float64)
    matmul(a, b, c=c, epilogue=lambda z: ops.logsumexp(z, -1)).backward(torch.ones(2, dtype=torch.float64))
    torch.testing.assert_close(a.grad, torch.stack([0 * a[0], (a[1] @ b).softmax(0) @ b.T]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["sum", "extremes", "logsumexp", "topk"])
def test_the_product_is_never_stored(name, device):
    """Its 4096 by 8192 elements would take 128 MiB."""
    a, b, scales = leaves((4096, 4), (4, 8192), (8192,), device=device, dtype=torch.float32)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        sum(x.sum() for x in matmul(a, b, epilogue=EPILOGUES[name][0], args=(scales,))).backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    held = np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"])
    assert 1 << 20 < held.max() <= (17 if device == "cpu" else 65) << 20


@pytest.mark.parametrize("name", ["extremes", "topk"])
def test_groups_of_k_in_pytorch_and_jax(name, banding):
    jax = pytest.importorskip("jax")
    inputs, ends = leaves((37, 9), (9, 42), (42,)), np.array([4, 8])

    def grouped(a, b, s, ends):
        return grouped_matmul(a, b, ends, epilogue=EPILOGUES[name][0], args=(s,))

    def plain(a, b, s):
        return EPILOGUES[name][1](torch.stack([a[:, :4] @ b[:4], a[:, 4:8] @ b[4:8]]), s)

    expected = list(gradients(plain, inputs))
    torch.testing.assert_close(list(gradients(lambda *x: grouped(*x, torch.tensor(ends)), inputs)), expected)
    jax.clear_caches()
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        derivative = jax.grad(lambda *x: sum((y * weights(y)).sum() for y in grouped(*x)), range(3))
        found = jax.jit(derivative)(*(x.detach().numpy() for x in inputs), ends)
    torch.testing.assert_close([torch.tensor(np.array(x)) for x in found], expected)


@pytest.mark.parametrize("name", ["extremes", "logsumexp"])
def test_groups_of_rows_in_jax(name, banding):
    jax = pytest.importorskip("jax")
    inputs, ends = leaves((40, 5), (3, 5, 42), (42,)), np.array([9, 9, 33])

    def grouped(a, b, s, ends):
        return grouped_matmul(a, b, ends, epilogue=EPILOGUES[name][0], args=(s,))

    jax.clear_caches()
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        derivative = jax.grad(lambda *x: sum((y * weights(y)).sum() for y in grouped(*x)), range(3))
        found = jax.jit(derivative)(*(x.detach().numpy() for x in inputs), ends)
    expected = gradients(lambda *x: grouped(*x, torch.tensor(ends)), inputs)
    torch.testing.assert_close([torch.tensor(np.array(x)) for x in found], list(expected))
