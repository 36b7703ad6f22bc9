"""Contractions under each framework's gradients and compiler, and as a back end of opt_einsum."""

import numpy as np
import pytest
from conformance.backends import every_backend, tensor_backends

from anygemm import einsum, tensordot

from .support import exact, operands_for, whole_numbers

SIZES = {"a": 12, "b": 5, "c": 8, "d": 9, "e": 16}
SUBSCRIPTS = [
    "aebd,ce->dcba",
    "ab,cb",
    "aab,bc->c",
    "ab,bc,cd->da",
    "ab,ab->ba",
    "abc->ca",
    "abc->cab",
    "a,a",
]


def gradients_agree(torch, ours, theirs, tensors):
    found, expected = ours(*tensors), theirs(*tensors)
    assert found.is_contiguous() and torch.equal(found, expected)
    seed = torch.arange(found.numel(), device=found.device).reshape(found.shape).remainder(5).to(found.dtype)
    for mine, known in zip(*(torch.autograd.grad(x, tensors, seed) for x in (found, expected)), strict=True):
        assert torch.equal(mine, known)


def leaves(backend, subscripts, sizes=SIZES, dtype="float64"):
    operands = operands_for(np.random.default_rng(0), subscripts, sizes, dtype)
    return [backend.array(x).clone().requires_grad_() for x in operands]


@tensor_backends
@pytest.mark.parametrize(
    ("subscripts", "dtype"), [*((x, "float64") for x in SUBSCRIPTS), (SUBSCRIPTS[0], "complex128")]
)
def test_autograd(backend, subscripts, dtype):
    torch, tensors = backend.torch, leaves(backend, subscripts, dtype=dtype)
    for _ in range(3):  # a repeated call takes a shortcut
        gradients_agree(
            torch, lambda *x: einsum(subscripts, *x), lambda *x: torch.einsum(subscripts, *x), tensors
        )


def test_second_gradients_vmap_and_autocast():
    torch = pytest.importorskip("torch")
    a, b = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3, 1), (2, 3, 2)))
    assert torch.autograd.gradgradcheck(lambda x, y: einsum("ijk,ljk->kli", x, y), (a, b))
    mapped = torch.vmap(lambda x, y: einsum("jk,jl->lk", x, y))(a, b)
    assert torch.allclose(mapped, torch.einsum("ijk,ijl->ilk", a, b))
    with torch.autocast("cpu"):
        assert einsum("ijk,ljm->mkli", a.float(), b.float()).dtype is torch.bfloat16


@tensor_backends
def test_torch_compile_makes_one_graph_for_every_size(backend):
    torch = backend.torch
    from torch._dynamo.testing import CompileCounterWithBackend

    def network(contract, dot):
        return lambda x, y, z: contract(
            "abb->a", dot(contract("adb,cd,ce->bea", x, y, z), z, ([1], [1]))[..., :3, :3]
        )

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(network(einsum, tensordot), backend=counter, fullgraph=True, dynamic=True)
    for b in (5, 7):
        tensors = leaves(backend, "adb,cd,ce", SIZES | {"b": b})
        gradients_agree(torch, compiled, network(torch.einsum, torch.tensordot), tensors)
    assert counter.frame_count == 1


def test_torch_compile_with_out():
    torch = pytest.importorskip("torch")
    a, b, out = torch.ones(2, 3, 4), torch.ones(3, 5), torch.empty(5, 4, 2, dtype=torch.int32)
    torch.compile(lambda: einsum("ijk,jl->lki", a, b, out=out), backend="aot_eager", fullgraph=True)()
    assert (out == 3).all()


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("subscripts", SUBSCRIPTS[:4] + SUBSCRIPTS[-2:])
def test_jax_jit_and_grad(platform, subscripts):
    jax = pytest.importorskip("jax")
    operands = operands_for(np.random.default_rng(0), subscripts, SIZES, "float32")
    with jax.default_device(jax.devices(platform)[0]), jax.default_matmul_precision("highest"):
        arrays = [jax.numpy.asarray(x) for x in operands]
        result = einsum(subscripts, *arrays)
        assert isinstance(result, jax.Array) and np.array_equal(result, exact(subscripts, *operands))

        def gradients(function):
            return jax.jit(jax.grad(lambda x: (function(subscripts, *x) * (result % 3)).sum()))(arrays)

        for mine, known in zip(gradients(einsum), gradients(jax.numpy.einsum), strict=True):
            np.testing.assert_array_equal(mine, known)


@pytest.mark.gpu
@pytest.mark.parametrize("subscripts", SUBSCRIPTS)
def test_cupy(subscripts):
    cupy = pytest.importorskip("cupy")
    operands = operands_for(np.random.default_rng(0), subscripts, SIZES)
    result = einsum(subscripts, *map(cupy.asarray, operands))
    assert isinstance(result, cupy.ndarray) and result.flags.c_contiguous
    np.testing.assert_array_equal(result.get(), exact(subscripts, *operands))


class Exported:
    """An array that offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack_device__, self._array = array.__dlpack_device__, array

    def __dlpack__(self, **keywords):
        return self._array.__dlpack__(**keywords)


def test_dlpack():
    a, b = operands_for(np.random.default_rng(0), "aebb,ce", SIZES)
    expected = exact("aebb,ce->cba", a, b)
    out = np.empty(expected.shape)
    einsum("aebb,ce->cba", Exported(a), Exported(b), out=Exported(out))
    np.testing.assert_array_equal(out, expected)


@every_backend
def test_opt_einsum(backend):
    opt_einsum, rng = pytest.importorskip("opt_einsum"), np.random.default_rng(0)
    operands = [whole_numbers(rng, shape) for shape in ((3, 4, 5), (5, 6), (6, 4, 2), (2, 7))]
    for subscripts in ("abc,cd,dbe,ef->fa", "abc,cd,dbe,ef->bfa", "abc,cd,dge,ef->gfab"):
        found = opt_einsum.contract(subscripts, *map(backend.array, operands), backend="anygemm")
        np.testing.assert_array_equal(backend.to_numpy(found), exact(subscripts, *operands))
