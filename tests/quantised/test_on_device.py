"""Rounding and importing on an array's own device give the host's bytes.

Without a GPU, the same code is made to run on PyTorch's CPU tensors, and on NumPy in the place of CuPy.
"""

import contextlib
import types

import ml_dtypes
import numpy as np
import pytest
from conformance.backends import CUDA, NUMPY, TORCH
from conformance.frameworks import CUPY, JAX_GPU
from numpy.testing import assert_array_equal

import anygemm
from anygemm import formats
from anygemm._core.problem import Device
from anygemm._quantised import gguf, layout, libraries, namespace, rounding, tensors

from . import support
from .test_importers import GGUF_TYPES, LAYERS, codes_layer, compressed_layer, gptq_layer, importer
from .test_quantize import KINDS, every_format, normal

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16


class Marked(np.ndarray):
    """It stands for an array of CuPy."""


class FlushingNumPy:
    """It stands for the module, whose arithmetic takes subnormal float32 for zero."""

    cuda = types.SimpleNamespace(Device=contextlib.nullcontext)
    asnumpy = staticmethod(np.array)

    def __getattr__(self, name):
        function = getattr(np, name)
        if not isinstance(function, np.ufunc):
            return function

        def flushing(*operands, out=None):
            result = self.flushed(function(*map(self.flushed, operands)))
            if out is not None:
                out[...] = result
            return result if out is None else out

        return flushing

    @staticmethod
    def flushed(x):
        return np.where(abs(x) < 2.0**-126, np.copysign(0, x), x) if x.dtype == np.float32 else x


class Home:
    """Puts arrays where they are worked on, and compares the results."""

    def __init__(self, name, monkeypatch):
        self.name, self._monkeypatch = name, monkeypatch
        self.backend = {"torch": TORCH, "like cupy": NUMPY, "cuda": CUDA, "cupy": CUPY}[name]
        self.device = "cuda:0" if self.backend.is_gpu else "cpu"
        self._was_on_device, arranged = False, layout.arranged

        def watched(weights, encoding):
            self._was_on_device = namespace.is_on_device(weights.codes)
            return arranged(weights, encoding)

        monkeypatch.setattr(layout, "arranged", watched)
        if not self.backend.is_gpu:
            monkeypatch.setattr(tensors, "_library_of", self._library_of)

    def _library_of(self, array, device):
        if isinstance(array, np.ndarray):
            return libraries.CuPy(FlushingNumPy(), 0) if isinstance(array, Marked) else None
        return libraries.PyTorch(TORCH.torch, array.device)

    def use_small_bands(self):
        self._monkeypatch.setattr(namespace, "_DEVICE_BAND", 500)
        self._monkeypatch.setattr(rounding, "_DEVICE_TILE_SIZE", 5000)
        encoding_of = layout.encoding_of  # so that the arrangement for tensor cores is tested with no GPU too
        self._monkeypatch.setattr(layout, "encoding_of", lambda x, _: encoding_of(x, Device("cuda", 0)))

    def array(self, x):
        if not isinstance(x, np.ndarray):
            return x
        array = self.backend.array(x.view(np.uint8) if self.name == "cupy" and x.dtype == E4M3 else x)
        return array.view(Marked) if self.name == "like cupy" else array

    def assert_same(self, found, on_host, was_on_device=True):
        """`found` must be the last matrix that was made."""
        assert self._was_on_device == was_on_device
        assert_same_bytes(found, on_host.to(self.device))

    def check_quantize(self, b, format, block_size=None, was_on_device=True):
        expected, array = anygemm.quantize(b, format, block_size=block_size), self.array(b)
        self.assert_same(anygemm.quantize(array, format, block_size=block_size), expected, was_on_device)
        assert tensors.on_host(array, "b")[0].tobytes() == b.tobytes()

    def check_import(self, name, was_on_device=True, **arguments):
        expected = importer(name)(**arguments)
        found = importer(name)(**{key: self.array(x) for key, x in arguments.items()})
        self.assert_same(found, expected, was_on_device)


def assert_same_bytes(found, expected):
    assert (repr(found), found._encoding) == (repr(expected), expected._encoding)
    assert_array_equal(found._content(), expected._content(), strict=True)


@pytest.fixture(
    params=["torch", "like cupy", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("cuda", "cupy"))]
)
def home(request, monkeypatch):
    return Home(request.param, monkeypatch)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@every_format
def test_every_kind_of_weights(home, format):
    for kind, make in KINDS.items():
        is_flushed = "cupy" in home.name and kind in ("tiny", "blocks_of_many_sizes")
        home.check_quantize(make(normal(384, 20)), format, was_on_device=not is_flushed)
    home.check_quantize(normal(384, 20) * np.float32(1e-43), format, was_on_device="cupy" not in home.name)
    home.check_quantize(np.zeros((384, 20), np.float32), format)


@every_format
def test_weights_just_too_large_to_be_flushed(home, format):
    b = (1 + np.rint(abs(normal(384, 20)) * 3) * 2.0**-23) * 2.0**-90
    home.check_quantize(b.astype(np.float32), format)


@every_format
@pytest.mark.parametrize(
    ("shape", "block_size"), [((1, 1), None), ((2, 300, 140), None), ((50, 140), 7), ((6000, 2), 10**6)]
)
def test_any_shape_and_block_size_in_bands(home, format, shape, block_size):
    home.use_small_bands()
    home.check_quantize(normal(*shape), format, block_size)


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float64, E4M3, ml_dtypes.float8_e5m2])
def test_float_types(home, dtype):
    if home.name == "cupy" and np.dtype(dtype).itemsize == 1:
        pytest.skip("CuPy has no float8")
    home.check_quantize(normal(384, 20).astype(dtype), "int4")


@every_format
def test_a_strided_transpose(home, format):
    weight = normal(40, 384)
    expected = anygemm.quantize(weight[::2].T, format)
    home.assert_same(anygemm.quantize(home.array(weight)[::2].T, format), expected)


def test_empty_matrices_go_through_the_host(home, rng):
    home.check_quantize(np.zeros((0, 5), np.float32), "int4", was_on_device=False)
    home.check_import("gptq", was_on_device=False, **gptq_layer(rng, k=0)[0])


@pytest.mark.parametrize(
    ("value", "words"), [(np.nan, "NaN or"), (-np.inf, "NaN or"), (1e39, "beyond the range")]
)
def test_weights_must_be_finite(home, value, words):
    home.use_small_bands()
    b = normal(300, 40).astype(np.float64 if np.isfinite(value) else np.float32)
    b[-1, -1] = value
    with pytest.raises(ValueError, match=words):
        anygemm.quantize(home.array(b), "int8")


@pytest.mark.parametrize("name", LAYERS)
def test_every_importer(home, rng, name):
    home.check_import(name, **LAYERS[name](rng)[0])
    home.use_small_bands()
    home.check_import(name, **LAYERS[name](rng, (3,), n=40)[0])


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_every_gguf_type(home, rng, name):
    home.use_small_bands()
    data = rng.integers(0, 256, (2, 9, 3 * gguf._TYPES[name.lower()].record_bytes), np.uint8)
    home.check_import("gguf", data=data, type=name)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_act_order_and_every_width(home, rng, bits):
    home.use_small_bands()
    home.check_import("gptq", **gptq_layer(rng, (2,), 35, 160, 64, bits, act_order=True)[0], bits=bits)
    home.check_import(
        "compressed_tensors", **compressed_layer(rng, k=75, bits=bits, act_order=True)[0], bits=bits
    )


@pytest.mark.parametrize("name", ["gptq", "awq", "compressed_tensors"])
def test_unsigned_words(home, rng, name):
    arguments = LAYERS[name](rng)[0]
    home.check_import(
        name, **{key: x.view(np.uint32) if x.dtype == np.int32 else x for key, x in arguments.items()}
    )


def test_zero_points_of_every_form(home, rng):
    gptq, compressed, codes = gptq_layer(rng)[0], compressed_layer(rng)[0], codes_layer(rng)[0]
    home.check_import("gptq", **dict(gptq, qzeros=np.full_like(gptq["qzeros"], 0x77777777)))
    home.check_import(
        "compressed_tensors", **dict(compressed, zero_point=rng.integers(-8, 8, (13, 3), np.int8))
    )
    signed = codes["codes"].view(np.int8) - 8
    for zeros in (None, 3, np.array(2.5), rng.normal(size=(5, 3)), rng.integers(0, 200, (5, 3), np.uint16)):
        home.check_import("codes", **dict(codes, codes=signed, zeros=zeros))
    home.check_import("codes", **codes, table=normal(16))


@pytest.mark.parametrize("scale", [0.5, 2.0**-20, 2.0**100, 2.0**-130, 2.0**-149, 0.1])
def test_scales_take_the_same_type(home, rng, scale):
    arguments = codes_layer(rng)[0]
    home.check_import("codes", **dict(arguments, scales=np.full((5, 3), scale, np.float32)))


def test_every_e8m0_byte(home):
    scales = np.arange(256, dtype=np.uint8)[:, None]
    home.check_import("mxfp4", blocks=np.full((256, 16), 0x22, np.uint8), scales=scales)


def test_a_list_beside_the_codes_brings_them_to_the_host(home, rng):
    arguments = codes_layer(rng)[0]
    home.check_import("codes", was_on_device=False, **dict(arguments, scales=arguments["scales"].tolist()))


@pytest.mark.parametrize("kind", ["super", "table", "float8", "ordered", "odd blocks"])
def test_stored_arrays(home, kind):
    home.use_small_bands()
    packed, _ = support.quantised(NUMPY, kind, 77, 15)
    found = formats.from_arrays({name: home.array(x) for name, x in packed.to_arrays().items()})
    home.assert_same(found, packed)


@pytest.mark.parametrize(
    ("name", "argument", "damage"),
    [
        ("gguf", "data", lambda x: x[:, :-1]),
        ("gptq", "qzeros", lambda x: x[:-1]),
        ("gptq", "g_idx", lambda x: x + 1),
        ("awq", "scales", lambda x: x.astype(np.int32)),
        ("codes", "codes", lambda x: x + 1),
        ("codes", "codes", lambda x: x.view(np.int8) - 9),
    ],
)
def test_a_damaged_tensor_is_named(home, rng, name, argument, damage):
    arguments = LAYERS[name](rng)[0]
    arguments[argument] = damage(arguments[argument])
    with pytest.raises(ValueError, match=rf"^{argument}\b"):
        importer(name)(**{key: home.array(x) for key, x in arguments.items()})


@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_small_floats_round_as_ml_dtypes_does(home, dtype):
    # Every tie and both its neighbours, with the infinities and NaNs.
    bits = (np.arange(1 << 17, dtype=np.uint32)[:, None] << 15) + np.uint32([0, 1, 0x7FFF])
    values = bits.view(np.float32)
    with np.errstate(all="ignore"):
        found, expected = tensors.in_place(home.array(values), "x")[0].astype(dtype), values.astype(dtype)
        assert found.to_host().tobytes() == expected.tobytes()
        assert_array_equal(found.astype(np.float32).to_host(), expected.astype(np.float32))


@pytest.mark.gpu
def test_jax_arrays_go_through_the_host():
    b = normal(256, 20)
    assert_same_bytes(anygemm.quantize(JAX_GPU.array(b), "int4"), anygemm.quantize(b, "int4").to("cuda:0"))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [CUDA, CUPY], ids=repr)
def test_it_follows_the_current_stream_and_any_stream_may_read_the_result(backend):
    torch, b = CUDA.torch, normal(384, 20)
    values, late = backend.array(b), backend.array(0 * b)
    anygemm.quantize(values, "int8")
    torch.cuda.synchronize()
    with contextlib.ExitStack() as stack:
        if backend is CUPY:
            own = stack.enter_context(CUPY.cupy.cuda.Stream(non_blocking=True))
        stream = torch.cuda.ExternalStream(own.ptr) if backend is CUPY else torch.cuda.Stream()
        stack.enter_context(torch.cuda.stream(stream))
        torch.cuda._sleep(100_000_000)
        late[...] = values
        found = anygemm.quantize(late, "int8")
        assert stream.query()
    assert_same_bytes(found, anygemm.quantize(b, "int8").to("cuda:0"))


@pytest.mark.gpu
@every_format
def test_memory_beside_the_result_is_bounded(format):
    torch = CUDA.torch
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(32768, 8192, dtype=torch.bfloat16, device="cuda"))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    packed = anygemm.quantize(weight.T, format)
    assert torch.cuda.max_memory_allocated() - before < packed.nbytes + weight.numel() + (512 << 20)
