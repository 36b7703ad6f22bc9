"""Tensors whose memory is not their values, or that have none, in every place that takes an array."""

import itertools

import numpy as np
import pytest

import anygemm
from anygemm import ops
from anygemm._arrays import to_array

from .support import every_engine

torch = pytest.importorskip("torch")

SHAPES = {
    "a": (64, 64),
    "b": (64, 64),
    "c": (64, 64),
    "bias": (64,),
    "alpha": (),
    "beta": (),
    "argument": (64,),
}
TIMES = anygemm.epilogue(lambda z, argument: z * argument)


def operands(dtype, device):
    generator = torch.Generator().manual_seed(0)

    def draw(shape):
        real, imaginary = torch.randint(1, 3, (2, *shape), generator=generator).float()
        return (torch.complex(real, imaginary) if dtype.is_complex else real.to(dtype)).to(device)

    return {name: draw(shape) for name, shape in SHAPES.items()}


def call(function, a, b, argument, **keywords):
    return function(a, b, args=(argument,), **keywords)


def exact(**given):
    a, b, c, bias, alpha, beta, argument = (given[name].cpu().to(torch.complex128) for name in SHAPES)
    return (alpha * a @ b + beta * c + bias) * argument


@every_engine
@pytest.mark.parametrize("bit", ["negation", "conjugation"])
def test_a_lazy_bit_on_each_operand_of_a_warm_plan(backend, engine, bit):
    if bit == "conjugation" and engine == "hopper":
        pytest.skip("the engine has no complex product")
    lazily = torch._neg_view if bit == "negation" else torch.conj
    dtype, wide = (torch.bfloat16, torch.float32) if bit == "negation" else (torch.complex64,) * 2
    given = operands(dtype, "cuda" if backend.is_gpu else "cpu")
    plan = call(anygemm.plan, **given, epilogue=TIMES, out_dtype=wide, engine=engine)
    out = call(plan, **given)
    for name in given:
        changed = given | {name: lazily(given[name])}
        assert call(plan, **changed).cpu().to(torch.complex128).equal(exact(**changed)), name
    assert call(plan, **given, out=lazily(out)).cpu().to(torch.complex128).equal(exact(**given))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_lazy_bit_in_the_other_functions(device):
    given = operands(torch.float32, device)
    a, b, ends = given["a"], given["b"], torch.tensor([64], device=device)
    negated, expected = torch._neg_view(b), -(a.double() @ b.double()).float()
    for _ in range(2):
        assert anygemm.matmul(a, anygemm.pack(negated)).equal(expected)
        assert anygemm.linear(a, negated.T).equal(expected)
        assert anygemm.grouped_matmul(a, negated[None], torch._neg_view(-ends)).equal(expected)
        assert anygemm.linear_backward(a, a, negated)[0].equal(expected)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_no_tensor_without_memory_is_read_or_written(device):
    from torch._subclasses import FakeTensorMode

    def freed(tensor):
        tensor = tensor.clone()
        tensor.untyped_storage().resize_(0)  # as FSDP leaves its parameters
        return tensor

    given = operands(torch.float32, device)
    given["out"] = call(anygemm.matmul, **given, epilogue=TIMES)
    fake = FakeTensorMode().from_tensor
    plan = call(anygemm.plan, **given, epilogue=TIMES)
    functions = plan, lambda *factors, **keywords: anygemm.matmul(*factors, epilogue=TIMES, **keywords)
    for function, hollow, name in itertools.product(functions, (fake, freed, lambda x: x.to("meta")), given):
        call(function, **given)
        # The last is how PyTorch refuses to mix fake tensors with real ones.
        with pytest.raises((TypeError, ValueError, anygemm.UnsupportedError, AssertionError)):
            call(function, **given | {name: hollow(given[name])})


def test_meta_tensors_are_checked_as_real_ones_are():
    a, b = torch.empty(4, 8, device="meta"), torch.empty(8, 6, device="meta")
    y, sums = anygemm.matmul(a, b, epilogue=lambda z: (z, ops.sum(z, axis=0)), out_dtype=("float16", None))
    assert (y.shape, y.dtype, sums.shape, sums.is_meta) == ((4, 6), torch.float16, (6,), True)
    with pytest.raises(ValueError, match="bias has shape"):
        anygemm.matmul(a, b, bias=b[:5, 0])
    with pytest.raises(ValueError, match="cpu and meta"):
        anygemm.matmul(a, b, out=torch.empty(4, 6))
    with pytest.raises(TypeError, match="beside a meta tensor"):
        anygemm.matmul(a, anygemm.pack(torch.ones(8, 6)))


@pytest.mark.parametrize("name", ["c", "bias", "alpha"])
def test_a_tensor_without_storage_is_not_taken_for_an_absent_operand(name):
    a, b, operand = torch.ones(4, 6), torch.ones(6, 8), torch.ones(() if name == "alpha" else 8)

    def total(x):
        return anygemm.matmul(a, b, **{name: x}).sum()

    anygemm.matmul(a, b)
    assert (torch.func.grad(total)(operand) == (192 if name == "alpha" else 4)).all()
    assert (torch.vmap(total)(torch.stack([operand, operand])) == total(operand)).all()
    with pytest.raises(TypeError, match="not a dense tensor"):
        total(operand.to_sparse())


def test_nor_for_an_out_to_allocate():
    a, twice = torch.ones(4, 4), anygemm.epilogue(lambda z: (z, z))
    anygemm.matmul(a, a, epilogue=twice, out=(None, None))
    with pytest.raises(TypeError, match="not a dense tensor"):
        anygemm.matmul(a, a, epilogue=twice, out=(None, a.to_sparse()))


def test_only_the_stored_part_of_a_broadcast_operand_is_converted():
    shape, b = (1 << 42, 4, 8), torch.ones(8, 2)  # no machine holds a whole copy
    rows = torch.arange(32.0).view(4, 8)
    for array in (np.broadcast_to(rows.numpy().astype(">f4"), shape), torch._neg_view(-rows).expand(shape)):
        plain, _ = to_array(array, "a")
        assert plain.shape == shape and np.array_equal(anygemm.matmul(plain[-1], b), rows @ b)
    with torch.autocast("cpu", torch.bfloat16):
        assert anygemm.matmul(rows.expand(shape), b[:, :0]).shape == (*shape[:-1], 0)
        leaf = rows.expand(2, 4, 8).requires_grad_()
        anygemm.matmul(leaf, b).sum().backward()
    assert (leaf.grad == 2).all()


def test_autocast_rounds_neither_factor_if_it_cannot_round_both():
    a, b = torch.full((2, 2), 1.001), torch.eye(2)
    with torch.autocast("cpu", torch.bfloat16):
        for wide in (anygemm.pack(b), b.numpy(), b.double()):
            assert anygemm.matmul(a, wide).float().equal(a)
        for narrow in (anygemm.pack(b.bfloat16()), b.to(torch.int8)):
            assert anygemm.matmul(a, narrow).dtype == torch.bfloat16


def test_a_float_is_no_axis_even_once_the_call_is_warm():
    a = torch.ones(2, 3, 3)
    anygemm.matmul(a, a, sum_batch=(0,))
    with pytest.raises(TypeError, match="sum_batch"):
        anygemm.matmul(a, a, sum_batch=(0.0,))
