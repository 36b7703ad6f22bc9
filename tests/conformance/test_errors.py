"""Bad input gets an error that names it. Nothing is written, and the next call works."""

import numpy as np
import pytest

import anygemm
from anygemm import UnsupportedError, ops

from .backends import CUDA, SENTINEL, Placed, every_backend, tensor_backends

# The arguments that replace those of a good (4,5) by (5,6) call, the error, and what its message must hold.
# A tuple of integers under `a`, `b`, `c`, `bias` or a scale stands for an array of that shape.
BAD_CALLS = {
    "inner sizes": (dict(b=(6, 6)), ValueError, r"\(4, 5\).*\(6, 6\)"),
    "batches": (dict(a=(2, 4, 5), b=(3, 5, 6)), ValueError, r"\(2, 4, 5\).*\(3, 5, 6\)"),
    "rank 0": (dict(a=()), ValueError, r"a has shape \(\)"),
    "a number for a matrix": (dict(b=2.0), ValueError, "b must be an array"),
    "text for a matrix": (dict(b="matrix"), TypeError, "b must be.*str"),
    "out's shape": (dict(b=(5, 7)), ValueError, r"out.*\(4, 6\).*\(4, 7\)"),
    "c's shape": (dict(c=(4, 5)), ValueError, r"c has shape \(4, 5\).*\(4, 6\)"),
    "c enlarges": (dict(c=(2, 4, 6)), ValueError, r"c has shape \(2, 4, 6\)"),
    "bias's shape": (dict(bias=(4,)), ValueError, r"bias has shape \(4,\)"),
    "beta alone": (dict(beta=2.0), ValueError, "beta.*no c"),
    "alpha's shape": (dict(alpha=(6,)), ValueError, r"alpha.*\(6,\)"),
    "alpha's type": (dict(alpha="2"), TypeError, "alpha.*str"),
    "complex alpha": (dict(alpha=1j), TypeError, "alpha is complex"),
    "precision": (dict(precision="fast"), ValueError, "precision.*'fast'"),
    "out_dtype": (dict(out_dtype="float24"), TypeError, "out_dtype.*float24.*bfloat16"),
    "out_dtype against out": (dict(out_dtype="float16"), TypeError, "float32.*float16"),
    "sum_batch's range": (dict(a=(2, 4, 5), sum_batch=(1,)), ValueError, r"sum_batch=\(1,\)"),
    "sum_batch repeats": (dict(a=(2, 4, 5), sum_batch=(0, -1)), ValueError, "sum_batch"),
    "sum_batch's type": (dict(a=(2, 4, 5), sum_batch=(0.5,)), TypeError, "sum_batch"),
    "args alone": (dict(args=(1.0,)), ValueError, "args.*no epilogue"),
    "a name for an epilogue": (dict(epilogue="relu"), TypeError, "epilogue.*'relu'"),
    "a transposed b": (dict(b=(6, 5)), ValueError, "is b transposed"),
    "NumPy's function": (dict(epilogue=np.tanh), TypeError, "anygemm.ops"),
    "a tensor's method": (dict(epilogue=lambda z: z.relu()), TypeError, "anygemm.ops"),
    "too few args": (dict(epilogue=lambda z, y: z + y), TypeError, "0 entries of `args`"),
    "a branch": (dict(epilogue=lambda z: z if z > 0 else -z), TypeError, "ops.where"),
    "a captured array": (dict(epilogue=lambda z: z + np.ones(6)), TypeError, "args"),
    "a captured array first": (dict(epilogue=lambda z: np.ones(6) * z), TypeError, "args"),
    "a traced exponent": (dict(epilogue=lambda z: z**z), TypeError, "constant exponent"),
    "a reduction computed with": (
        dict(epilogue=lambda z: z - ops.max(z, axis=-1)),
        TypeError,
        "only be returned",
    ),
    "a reduction's axis": (dict(epilogue=lambda z: ops.sum(z, axis=2)), ValueError, "axis"),
    "an odd split": (dict(b=(5, 7), epilogue=lambda z: ops.split(z)[0]), ValueError, "even.*7"),
    "one out for two results": (dict(epilogue=lambda z: (z, z)), TypeError, "out must be a tuple"),
    "nothing returned": (dict(epilogue=lambda z: None), TypeError, "epilogue"),
}


def ones(backend, *shape):
    return backend.array(np.ones(shape, np.float32))


@every_backend
@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call(backend, name):
    changes, error, message = BAD_CALLS[name]
    keywords = {
        keyword: ones(backend, *value)
        if isinstance(value, tuple) and keyword not in ("sum_batch", "args")
        else value
        for keyword, value in ({"a": (4, 5), "b": (5, 6)} | changes).items()
    }
    out = Placed(backend, np.zeros((4, 6), np.float32), filler=SENTINEL)
    with pytest.raises(error, match=message):
        anygemm.matmul(keywords.pop("a"), keywords.pop("b"), out=out.array, **keywords)
    assert out.is_unchanged()
    anygemm.matmul(ones(backend, 4, 5), ones(backend, 5, 6), out=out.array)
    assert (out.read()[0] == 5).all()


@pytest.mark.parametrize("shape", [(5,), (3, 1), (2, 4, 6)])
def test_an_argument_that_does_not_broadcast(shape):
    with pytest.raises(ValueError, match=r"args\[0\]"):
        anygemm.matmul(np.ones((4, 5)), np.ones((5, 6)), epilogue=lambda z, x: z + x, args=(np.ones(shape),))


def test_sum_batch_is_no_flag():
    with pytest.raises(TypeError, match="sum_batch must hold integers"):
        anygemm.matmul(np.ones((2, 2, 4, 4)), np.ones((4, 4)), sum_batch=True)


@pytest.mark.parametrize("dtype", [object, "U1", np.longdouble, "datetime64[s]"])
def test_an_unsupported_type_gets_the_list_of_supported_ones(dtype):
    with pytest.raises(TypeError, match=r"a has the type.*float32.*int8"):
        anygemm.matmul(np.zeros((2, 2), dtype), np.zeros((2, 2)))


@every_backend
def test_float8_needs_out_dtype(backend):
    a = backend.array(np.ones((2, 2)), "float8_e4m3fn")
    with pytest.raises(TypeError, match="out_dtype"):
        anygemm.matmul(a, a)


def test_a_read_only_out_even_after_the_same_call_succeeded():
    a, out = np.ones((4, 4), np.float32), np.zeros((4, 4), np.float32)
    for _ in range(3):
        anygemm.matmul(a, a, out=out)
    out[:] = 0
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        anygemm.matmul(a, a, out=out)
    assert not out.any()


@pytest.mark.parametrize("strides", [(0, 8), (8, 8), (16, 8)])
def test_an_out_that_overlaps_itself(strides):
    memory = np.zeros(16)
    with pytest.raises(ValueError, match="out overlaps itself"):
        anygemm.matmul(
            np.ones((4, 4)), np.ones((4, 4)), out=np.lib.stride_tricks.as_strided(memory, (4, 4), strides)
        )
    assert not memory.any()


@tensor_backends
def test_an_expanded_out(backend):
    row = ones(backend, 1, 4)
    with pytest.raises(ValueError, match="out overlaps itself"):
        anygemm.matmul(ones(backend, 4, 4), ones(backend, 4, 4), out=row.expand(4, 4))
    assert (backend.to_numpy(row) == 1).all()


def test_two_outs_that_overlap():
    out = np.zeros((5, 4))
    with pytest.raises(ValueError, match="overlap"):
        anygemm.matmul(np.ones((4, 4)), np.ones((4, 4)), epilogue=lambda z: (z, -z), out=(out[1:], out[:-1]))
    assert not out.any()


def test_a_result_too_large_to_allocate():
    column = np.broadcast_to(np.float32(1), (2**24, 1))
    with pytest.raises(MemoryError):
        anygemm.matmul(column, column.T)
    assert anygemm.matmul(column[:2], column[:2].T).sum() == 4


def test_a_named_engine_declines_with_its_reason():
    a = np.ones((4, 4), np.float32)
    with pytest.raises(UnsupportedError, match=r"hopper.*cpu"):
        anygemm.plan(a, a, engine="hopper")
    with pytest.raises(UnsupportedError, match="cpu:imagined"):
        anygemm.plan(a, a, algorithm="cpu:imagined")
    with pytest.raises(ValueError, match=r"'blas'.*cublaslt"):
        anygemm.plan(a, a, engine="blas")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["b", "bias", "out"])
def test_nothing_moves_between_devices(name):
    keywords = {"b": ones(CUDA, 4, 4), "bias": ones(CUDA, 4), "out": ones(CUDA, 4, 4)}
    keywords[name] = keywords[name].cpu()
    with pytest.raises(ValueError, match=f"{name} is on cpu.*cuda"):
        anygemm.matmul(ones(CUDA, 4, 4), keywords.pop("b"), **keywords)
