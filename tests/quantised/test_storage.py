"""A packed matrix is saved, moved and loaded without loss, and damaged arrays are refused."""

import copy
import json
import pickle

import numpy as np
import pytest
from conformance.backends import CUDA, NUMPY

import anygemm
from anygemm.formats import from_arrays

from .support import KINDS, draw, quantised


def assert_same(found, packed):
    assert (found.format, found.shape, found.nbytes) == (packed.format, packed.shape, packed.nbytes)
    assert found.unpack().tobytes() == packed.unpack().tobytes()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("k", "n", "experts"), [(77, 5, ()), (256, 3, (2,)), (0, 3, ()), (9, 0, ())])
def test_every_way_round(kind, k, n, experts):
    packed, values = quantised(NUMPY, kind, k, n, experts)
    np.testing.assert_array_equal(packed.unpack(), values)
    for found in (pickle.loads(pickle.dumps(packed)), copy.deepcopy(packed), from_arrays(packed.to_arrays())):
        assert_same(found, packed)


def test_weights_take_little_more_than_their_bits_in_memory_and_on_disk():
    packed, _ = quantised(NUMPY, "symmetric", 1024, 256)
    sizes = packed.nbytes, len(pickle.dumps(packed)), sum(x.nbytes for x in packed.to_arrays().values())
    assert all(4.5 <= 8 * size / (1024 * 256) < 4.54 for size in sizes)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "complex128", "bool"])
@pytest.mark.parametrize("shape", [(7, 5), (3, 7, 5), (0, 2)])
def test_a_plain_matrix_or_experts(dtype, shape):
    b = NUMPY.array(np.arange(np.prod(shape)).reshape(shape) % 3, dtype)
    packed = anygemm.pack(b)
    assert packed.format is None and packed.to("cpu") is packed
    for found in (pickle.loads(pickle.dumps(packed)), from_arrays(packed.to_arrays())):
        assert found.unpack().dtype == b.dtype and np.array_equal(found.unpack(), b)
        assert np.array_equal(anygemm.matmul(np.eye(shape[-2]).astype(b.dtype), found), b)


def test_safetensors_stores_the_arrays(tmp_path):
    safetensors = pytest.importorskip("safetensors.numpy")
    packed, _ = quantised(NUMPY, "table", 48, 5)
    safetensors.save_file(packed.to_arrays(), tmp_path / "layer")
    assert_same(from_arrays(safetensors.load_file(tmp_path / "layer")), packed)


def with_header(arrays, **changes):
    header = json.loads(arrays["header"].tobytes())
    for name, value in changes.items():
        header[name] = header[name] | value if isinstance(value, dict) else value
    return arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda x: x | {"codes": x["codes"][:-1]}, "codes must be 320 bytes"),
        (lambda x: x | {"scales": x["scales"].view(np.float16)}, "scales must be"),
        (lambda x: {name: array for name, array in x.items() if name != "zeros"}, "'zeros' is missing"),
        (lambda x: x | {"header": x["header"][:-5]}, "not what to_arrays gave"),
        (lambda x: x | {"permutation": np.zeros_like(x["permutation"])}, "permutation must name each"),
        (lambda x: with_header(x, version=2), "needs a newer anygemm"),
        (lambda x: with_header(x, settings={"block_size": 32}), "scales has shape"),
        (lambda x: with_header(x, settings={"table": [1, 2]}), "not what to_arrays gave"),
        (lambda x: with_header(x, settings={"format": ""}), "format must be a name"),
        (lambda x: {}, "'header' is missing"),
    ],
)
def test_damaged_arrays_are_refused(damage, words):
    with pytest.raises(ValueError, match=words):
        from_arrays(damage(quantised(NUMPY, "ordered", 128, 5)[0].to_arrays()))


@pytest.mark.parametrize("device", ["cuda:99", "tpu", 0, None])
def test_a_device_that_is_not_here_is_refused(device):
    with pytest.raises(ValueError, match="device must be"):
        quantised(NUMPY, "symmetric", 32, 2)[0].to(device)


@pytest.mark.gpu
def test_it_moves_between_devices():
    packed, _ = quantised(NUMPY, "ordered", 128, 16)
    moved, (a, _) = packed.to("cuda:0"), draw(CUDA, "float32", 3, 128)
    expected = anygemm.matmul(CUDA.to_numpy(a), packed)
    for found in (moved, pickle.loads(pickle.dumps(moved)), anygemm.pack(CUDA.array(packed.unpack()[None]))):
        np.testing.assert_allclose(CUDA.to_numpy(anygemm.matmul(a, found)).squeeze(), expected, atol=1e-4)
    assert_same(moved.to("cpu"), packed)
    assert "cuda:0" in repr(anygemm.quantize(a.T, "int4"))


def test_a_block_larger_than_the_matrix_is_the_matrix():
    b = np.arange(12, dtype=np.float32).reshape(4, 3)
    assert_same(anygemm.quantize(b, "fp8", block_size=2**70), anygemm.quantize(b, "fp8"))
