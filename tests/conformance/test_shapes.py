"""Shapes, strides and overlaps that have broken other libraries."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import anygemm

from .backends import CUDA, NUMPY, Placed, every_backend, every_device, tensor_backends
from .harness import check, every_algorithm
from .scenario import COLUMNS, Array, Layout, Scenario, product

F16, BF16, F32 = "float16", "bfloat16", "float32"


def main_dtype(backend):
    """The type that reaches the device's main kernels."""
    return BF16 if backend.is_gpu else F32


def whole_numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-1, 2, shape).astype(np.float32)


@pytest.mark.parametrize("dtype", [F32, BF16, "int8"])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1203, 70, 1500), (70, 8300, 530), (600, 1100, 40), (20, 24, 4200)]
)
def test_sizes_that_cross_cache_blocks(dtype, m, n, k):
    check(product(m, n, k, dtype, whole=dtype != "int8"), NUMPY)


@pytest.mark.gpu
@pytest.mark.parametrize("shard", range(3))
@pytest.mark.parametrize(
    ("batch", "m", "n", "k"),
    [((), 2900, 2056, 200), ((5,), 384, 384, 128), ((3,), 100, 760, 64), ((70_000,), 2, 8, 8)],
    ids=["several waves of tiles", "odd tile counts", "one row of tiles", "more matrices than a grid's axis"],
)
def test_sizes_that_strain_a_grid(shard, batch, m, n, k):
    check(product(m, n, k, BF16, batch=batch, whole=True), CUDA, shard=(shard, 3))


@every_backend
@pytest.mark.parametrize(
    ("a", "b"), [((7,), (7,)), ((7,), (7, 5)), ((5, 7), (7,)), ((7,), (2, 7, 5)), ((2, 5, 7), (7,))]
)
def test_vectors(backend, a, b):
    check(Scenario(Array(a, F32), Array(b, F32), out=None), backend)


def test_lists_are_taken_and_two_vectors_give_a_scalar():
    result = anygemm.matmul([1.0, 2.0], [3.0, 4.0])
    assert type(result) is np.float64 and result == 11
    np.testing.assert_array_equal(anygemm.matmul([[1, 2]], [[3], [4]]), np.array([[11]]), strict=True)


@every_backend
def test_linear_takes_its_weight_transposed(backend):
    x, weight, bias = whole_numbers(2, 5, 7), whole_numbers(3, 7), whole_numbers(3)
    arrays = [backend.array(values) for values in (x, weight, bias)]
    for given in (arrays[1], anygemm.pack(arrays[1].T)):
        result = anygemm.linear(arrays[0], given, arrays[2], alpha=2)
        np.testing.assert_array_equal(backend.to_numpy(result), 2 * x @ weight.T + bias)


@every_backend
def test_an_empty_sum_is_zero(backend):
    empty = product(4, 4, 0, F32)
    check(empty, backend)
    check(replace(empty, c=Array((4, 4), F32), beta=0.5, bias=Array((4,), F32), epilogue="gelu"), backend)
    check(product(4, 4, 3, F32, batch=(0,), sum_batch=(0,)), backend)


@every_backend
@pytest.mark.parametrize(("batch", "m", "n"), [((), 0, 4), ((), 4, 0), ((0,), 4, 4)])
def test_empty_results(backend, batch, m, n):
    check(product(m, n, 3, F32, batch=batch, out=None), backend)
    check(product(m, n, 3, F32, batch=batch, epilogue="relu backward", args=(Array((m, n), F32),)), backend)


@every_device
@pytest.mark.parametrize("beta", [0, 0.0])
def test_a_beta_of_zero_does_not_read_c(backend, beta):
    dtype = main_dtype(backend)
    for out in (Layout(), "c"):
        check(
            product(150, 72, 64, dtype, c=Array((150, 72), dtype, fill=np.nan), beta=beta, out=out), backend
        )


@every_device
@pytest.mark.parametrize("stride", [0, 1, 77])
@pytest.mark.parametrize("sizes", [(1, 1, 16, 16), (1, 16, 1, 16), (1, 16, 16, 1), (3, 1, 1, 16)], ids=str)
def test_the_stride_of_an_axis_of_size_one_means_nothing(backend, stride, sizes):
    def placed(values):
        array = backend.array(values, main_dtype(backend))
        own, unit = (array.stride(), 1) if backend.is_gpu else (array.strides, array.itemsize)
        strides = [stride * unit if size == 1 else step for size, step in zip(values.shape, own, strict=True)]
        restride = type(array).as_strided if backend.is_gpu else np.lib.stride_tricks.as_strided
        return restride(array, values.shape, strides)

    batch, m, n, k = sizes
    values = whole_numbers(batch, m, k), whole_numbers(batch, k, n, seed=1), whole_numbers(batch, m, n)
    a, b, c = map(placed, values)
    for plan in every_algorithm(a, b, most=3, c=c):
        result = backend.to_numpy(plan(a, b, c=c, out=placed(np.full((batch, m, n), np.nan))))
        np.testing.assert_array_equal(result.astype(F32), values[0] @ values[1] + values[2], plan.algorithm)


@every_device
@pytest.mark.parametrize(
    "layout",
    [
        Layout(steps=(-1, -1, -1)),
        Layout(steps=(2, 3)),
        Layout("fortran"),
        Layout(steps=(2, 1, 1), pad=8),
        Layout("heads"),
    ],
    ids=repr,
)
def test_strided_operands_and_out(backend, layout):
    dtype = main_dtype(backend)
    check(
        Scenario(Array((3, 70, 40), dtype, layout), Array((3, 40, 56), dtype, layout), out=layout),
        backend,
        most=4,
    )


@every_device
@pytest.mark.parametrize("shifted", ["a", "b", "bias", "out"])
def test_an_array_offset_by_one_element(backend, shifted):
    aligned = product(136, 72, 64, F16, bias=Array((72,), F16), epilogue="gelu")
    if shifted == "out":
        moved = Layout(offset=1)
    else:
        array = getattr(aligned, shifted)
        moved = replace(array, layout=replace(array.layout, offset=1))
    check(replace(aligned, **{shifted: moved}), backend, most=3)


@every_device
@pytest.mark.parametrize(("a", "b"), [((4, 128, 768), (1, 768, 768)), ((3, 1, 70, 40), (2, 40, 56))])
def test_batches_broadcast(backend, a, b):
    dtype = main_dtype(backend)
    check(Scenario(Array(a, dtype), Array(b, dtype, COLUMNS), whole=True), backend)


@every_device
@pytest.mark.parametrize("repeated", ["a", "b"])
def test_a_broadcast_operand_is_not_copied_out(backend, repeated):
    batch, matrix, vectors = 20_000, whole_numbers(128, 128), whole_numbers(20_000, 2, 128)
    # The step of 2 forces a copy on the engines that need a contiguous axis.
    one = backend.array(matrix, main_dtype(backend), Layout(steps=(2,)))
    many = one.expand(batch, 128, 128) if backend.is_gpu else np.broadcast_to(one, (batch, 128, 128))
    other = backend.array(vectors, main_dtype(backend))
    a, b = (many, other.mT) if repeated == "a" else (other, many)
    plan = anygemm.plan(a, b)
    tracemalloc.start()
    try:
        result = plan(a, b)
        allocated = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(plan.workspace_bytes, allocated) < batch * matrix.size / 4
    expected = (vectors.reshape(-1, 128) @ (matrix.T if repeated == "a" else matrix)).reshape(vectors.shape)
    np.testing.assert_array_equal(
        backend.to_numpy(result).astype(F32), expected.mT if repeated == "a" else expected
    )


@every_device
@pytest.mark.parametrize("axes", [(0,), (-1,), (0, 1)])
def test_sum_batch_starts_each_slice_from_zero(backend, axes):
    check(product(70, 56, 40, main_dtype(backend), batch=(3, 2), sum_batch=axes, whole=True), backend, most=4)


@every_backend
def test_ones_squared_into_themselves(backend):
    x = backend.array(np.ones((2, 999, 999), np.float32))
    assert anygemm.matmul(x, x, out=x) is x
    assert (backend.to_numpy(x) == 999).all()


OVERLAPS = {
    "out is a": lambda x: dict(a=x[0], b=x[1], out=x[0]),
    "out is b, transposed": lambda x: dict(a=x[0], b=x[1], out=x[1].T),
    "out is c": lambda x: dict(a=x[0], b=x[1], c=x[2], out=x[2]),
    "out is c, transposed": lambda x: dict(a=x[0], b=x[1], c=x[2], out=x[2].T),
    "out is c, a row later": lambda x: dict(a=x[0, 1:], b=x[1], c=x[2, :-1], out=x[2, 1:]),
    "out is c and a": lambda x: dict(a=x[0], b=x[1], c=x[0], out=x[0]),
    "out holds the bias": lambda x: dict(a=x[0], b=x[1], bias=x[2, 0], out=x[2]),
    "out holds alpha": lambda x: dict(a=x[0], b=x[1], alpha=x[2, 0, 0, ...], out=x[2]),
}


@every_device
@pytest.mark.parametrize("overlap", OVERLAPS)
def test_out_may_overlap_any_input(backend, overlap):
    values = whole_numbers(3, 200, 200)
    values[2, 0, 0] = -1
    given = OVERLAPS[overlap](values)
    expected = given.get("alpha", 1) * (given["a"] @ given["b"]) + given.get("c", 0) + given.get("bias", 0)
    memory = Placed(backend, values.astype(NUMPY.array(0, main_dtype(backend)).dtype))
    keywords = OVERLAPS[overlap](memory.array)
    a, b = keywords.pop("a"), keywords.pop("b")
    for plan in every_algorithm(a, b, most=3, **keywords):
        memory.reset()
        result = backend.to_numpy(plan(a, b, **keywords))
        np.testing.assert_array_equal(result.astype(F32), expected, plan.algorithm)


def test_out_may_be_the_operand_of_a_split():
    a, b, before = whole_numbers(90, 30), whole_numbers(30, 200), whole_numbers(90, 200, seed=1)

    def swap_halves(z, other):
        return anygemm.ops.join(*anygemm.ops.split(z + other)[::-1])

    expected = np.roll(a @ b + before, 100, axis=1)
    np.testing.assert_array_equal(
        anygemm.matmul(a, b, epilogue=swap_halves, args=(before,), out=before), expected
    )


def test_out_as_c_needs_no_copy():
    a, c = whole_numbers(1000, 8), whole_numbers(1000, 1000)
    anygemm.matmul(a, a.T, c=c, out=c)
    tracemalloc.start()
    try:
        anygemm.matmul(a, a.T, c=c, out=c)
        assert tracemalloc.get_traced_memory()[1] < c.nbytes / 2
    finally:
        tracemalloc.stop()


@tensor_backends
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_strides_of_more_than_two_to_the_31_elements(backend, axis):
    torch, shape, strides = backend.torch, [16, 16, 16], [256, 16, 1]
    shape[axis], strides[axis] = 2, 2**31 + 16384
    if axis == 2:
        strides[:2] = 16, 1
    # On the CPU, the memory between the two halves is never touched, and so never allocated.
    memory = torch.empty(strides[axis] + 16384, dtype=torch.bfloat16, device=backend.device)
    far = memory.as_strided(shape, strides)
    far[:] = torch.from_numpy(whole_numbers(*shape))
    left, right = (backend.array(whole_numbers(size, size, seed=1), BF16) for size in shape[1:])
    out = memory.as_strided(shape, strides, 8192)
    for a, b in ((far, right), (left, far)):
        for plan in every_algorithm(a, b, most=2, out=out):
            out[:] = torch.nan
            assert torch.equal(plan(a, b, out=out).float(), a.float() @ b.float()), plan.algorithm


@pytest.mark.gpu
def test_a_gpu_result_of_more_than_two_to_the_31_elements():
    torch = CUDA.torch
    a, b = (
        torch.randint(-8, 9, shape, device="cuda").bfloat16() for shape in ((8193, 512, 1), (8193, 1, 512))
    )
    memory = torch.empty((8195, 512, 512), dtype=torch.bfloat16, device="cuda")
    for plan in every_algorithm(a, b, most=3, out=memory[1:-1]):
        memory.fill_(99)
        plan(a, b, out=memory[1:-1])
        CUDA.wait()
        for index in (0, 4095, 4096, 8191, 8192):
            assert torch.equal(memory[index + 1], a[index] * b[index]), (plan.algorithm, index)
        assert (memory[0] == 99).all() and (memory[-1] == 99).all(), plan.algorithm
    del memory
    torch.cuda.empty_cache()
