"""Each importer, against its makers' package or a plain packer, on bytes that are made here."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import anygemm
from anygemm import formats
from anygemm._core.problem import Device
from anygemm._quantised import checkpoints
from anygemm._quantised.tensors import Place

E4M3 = ml_dtypes.float8_e4m3fn
GGUF_TYPES = [
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"),
]
with_experts = pytest.mark.parametrize("experts", [(), (3,)], ids=["matrix", "experts"])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def assert_holds(packed, weight):
    """`weight` is (N, K), as checkpoints have it."""
    assert packed.shape == weight.mT.shape
    assert_array_equal(packed.unpack(), weight.mT, strict=True)


def random_codes(rng, bits, shape):
    return rng.integers(1 << bits, size=shape, dtype=np.uint8)


def random_scales(rng, shape, dtype=np.float16):
    return rng.normal(0, 0.02, shape).astype(dtype)


def to_words(codes, bits, word="<i4"):
    """Each row becomes one long integer, which is then cut into words."""
    size = np.dtype(word).itemsize
    count = -(-codes.shape[-1] * bits // (8 * size))
    words = np.empty((*codes.shape[:-1], count), word)
    for row in np.ndindex(codes.shape[:-1]):
        number = sum(int(code) << i * bits for i, code in enumerate(codes[row]))
        words[row] = np.frombuffer(number.to_bytes(count * size, "little"), word)
    return words


def spread(plane, g_idx):
    return np.take_along_axis(plane.astype(np.float32), g_idx[..., None, :], -1)


def blocks_of(experts, k, block_size, rng=None):
    g_idx = np.broadcast_to(np.arange(k, dtype=np.int32) // block_size, (*experts, k))
    return rng.permuted(g_idx, axis=-1) if rng else g_idx


def e2m1(codes):
    return codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def to_torch(torch, array):
    dtype = getattr(torch, array.dtype.name)
    return torch.from_numpy(np.array(array, order="C").view(np.uint8)).view(dtype)


def gptq_layer(
    rng, experts=(), n=24, k=96, block_size=32, bits=4, version=1, act_order=False, dtype=np.float16
):
    g_idx = blocks_of(experts, k, block_size, rng if act_order else None)
    shape = (*experts, n, -(-k // block_size))
    codes, stored = random_codes(rng, bits, (*experts, n, k)), random_codes(rng, bits, shape)
    scales = random_scales(rng, shape, dtype)
    weight = spread(scales, g_idx) * (codes - spread(stored, g_idx) - (1 if version == 1 else 0))
    tensors = dict(
        qweight=to_words(codes, bits).mT, qzeros=to_words(stored.mT, bits), scales=scales.mT, g_idx=g_idx
    )
    return tensors, weight


def awq_layer(rng, experts=(), n=24, k=96, block_size=32):
    def interleaved(codes):
        return to_words(codes.mT[..., np.arange(n).reshape(-1, 4, 2).mT.ravel()], 4)

    g_idx, shape = blocks_of(experts, k, block_size), (*experts, n, -(-k // block_size))
    codes, zeros = random_codes(rng, 4, (*experts, n, k)), random_codes(rng, 4, shape)
    scales = random_scales(rng, shape)
    weight = spread(scales, g_idx) * (codes - spread(zeros, g_idx))
    return dict(qweight=interleaved(codes), qzeros=interleaved(zeros), scales=scales.mT), weight


def compressed_layer(rng, experts=(), n=13, k=96, block_size=32, bits=4, act_order=False):
    g_idx = blocks_of(experts, k, block_size, rng if act_order else None)
    shape = (*experts, n, -(-k // block_size))
    codes, zeros = random_codes(rng, bits, (*experts, n, k)), random_codes(rng, bits, shape)
    scale = random_scales(rng, shape, ml_dtypes.bfloat16)
    tensors = dict(packed=to_words(codes, bits), scale=scale, shape=np.array([n, k]))
    tensors.update(zero_point=to_words(zeros.mT, bits).mT, g_idx=g_idx)
    return tensors, spread(scale, g_idx) * (codes - spread(zeros, g_idx))


def mxfp4_layer(rng, experts=(), n=5, k=96):
    codes = random_codes(rng, 4, (*experts, n, k))
    scales = rng.integers(100, 150, (*experts, n, k // 32), np.uint8)
    weight = np.ldexp(e2m1(codes), scales.repeat(32, -1).astype(int) - 127)
    return dict(blocks=to_words(codes, 4, "u1").reshape(*scales.shape, 16), scales=scales), weight


def nvfp4_layer(rng, experts=(), n=5, k=40):
    codes = random_codes(rng, 4, (*experts, n, k))
    scales = rng.uniform(0, 448, (*experts, n, -(-k // 16))).astype(E4M3)
    global_scale = rng.uniform(1e-4, 1e-3, (*experts, 1)).astype(np.float32)
    weight = global_scale[..., None] * (spread(scales, blocks_of(experts, k, 16)) * e2m1(codes))
    return dict(codes=to_words(codes, 4, "u1"), scales=scales, global_scale=global_scale), weight


def fp8_layer(rng, experts=(), n=130, k=300, side=128):
    codes = rng.normal(0, 50, (*experts, n, k)).astype(E4M3)
    scale_inv = random_scales(rng, (*experts, -(-n // side), -(-k // side)), np.float32)
    weight = codes.astype(np.float32)
    for *expert, i, j in np.ndindex(scale_inv.shape):
        weight[(*expert, slice(i * side, (i + 1) * side), slice(j * side, (j + 1) * side))] *= scale_inv[
            (*expert, i, j)
        ]
    return dict(weight=codes, scale_inv=scale_inv), weight


def codes_layer(rng, experts=(), n=5, k=50, block_size=24, bits=4):
    g_idx, shape = blocks_of(experts, k, block_size), (*experts, n, -(-k // block_size))
    codes, zeros = random_codes(rng, bits, (*experts, n, k)), random_codes(rng, bits, shape)
    scales, minimums = random_scales(rng, shape, np.float32), random_scales(rng, shape)
    weight = spread(scales, g_idx) * (codes - spread(zeros, g_idx)) + spread(minimums, g_idx)
    return dict(
        codes=codes, scales=scales, zeros=zeros, minimums=minimums, bits=bits, block_size=block_size
    ), weight


def gguf_layer(rng, experts=(), n=5, k=64):
    codes = rng.integers(-128, 128, (*experts, n, k // 32, 32), np.int8)
    scales = random_scales(rng, (*experts, n, k // 32, 1))
    data = np.concatenate([scales.view(np.uint8), codes.view(np.uint8)], -1).reshape(*experts, n, -1)
    return dict(data=data, type="q8_0"), (scales.astype(np.float32) * codes).reshape(*experts, n, k)


LAYERS = {
    "gguf": gguf_layer,
    "gptq": gptq_layer,
    "awq": awq_layer,
    "compressed_tensors": compressed_layer,
    "mxfp4": mxfp4_layer,
    "nvfp4": nvfp4_layer,
    "fp8_blocks": fp8_layer,
    "codes": codes_layer,
}


def importer(name):
    return getattr(formats, f"from_{name}")


@with_experts
@pytest.mark.parametrize("name", LAYERS)
def test_against_a_plain_packer(rng, name, experts):
    arguments, weight = LAYERS[name](rng, experts)
    for array in arguments.values():
        if isinstance(array, np.ndarray):
            array.flags.writeable = False  # as in a mapped file
    assert_holds(importer(name)(**arguments), weight)


@pytest.mark.parametrize("name", LAYERS)
def test_pytorch_tensors(rng, torch, name):
    arguments, weight = LAYERS[name](rng)
    tensors = {key: to_torch(torch, x) if isinstance(x, np.ndarray) else x for key, x in arguments.items()}
    assert_holds(importer(name)(**tensors), weight)


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "gguf"])
def test_no_outputs(rng, name):
    arguments, weight = LAYERS[name](rng, n=0)
    assert_holds(importer(name)(**arguments), weight)


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "gguf"])
def test_no_inputs(rng, name):
    arguments, weight = LAYERS[name](rng, k=0)
    assert_holds(importer(name)(**arguments), weight)


@with_experts
@pytest.mark.parametrize("name", GGUF_TYPES)
def test_gguf_against_its_package(rng, name, experts):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    data = random_codes(rng, 8, (*experts, 37, 768 // weights * size))
    with np.errstate(all="ignore"):  # some of these scales are not finite
        weight = gguf.dequantize(data, kind)
    for spelling in (name, name.lower(), kind, int(kind), np.uint32(kind)):
        packed = formats.from_gguf(data, spelling)
        assert packed.format == name.lower()
        assert_holds(packed, weight)


@pytest.mark.parametrize(("name", "scale_bytes", "code_bytes"), [("MXFP4", 1, 16), ("NVFP4", 4, 32)])
def test_gguf_every_scale_byte(rng, name, scale_bytes, code_bytes):
    gguf = pytest.importorskip("gguf")
    scales = np.arange(256, dtype=np.uint8).reshape(-1, scale_bytes)
    data = np.hstack([scales, random_codes(rng, 8, (len(scales), code_bytes))])
    with np.errstate(over="ignore"):
        weight = gguf.dequantize(data, gguf.GGMLQuantizationType[name])
    assert_holds(formats.from_gguf(data, name), weight)


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq(rng, bits, version, act_order):
    tensors, weight = gptq_layer(rng, (2,), 35, 160, 64, bits, version, act_order)
    assert_holds(formats.from_gptq(**tensors, bits=bits, version=version), weight)


@pytest.mark.slow  # to import. Its needs are large, so the test extra leaves it out: pip install auto-round
@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize(("version", "module"), [(1, "qlinear_torch_zp"), (2, "qlinear_torch")])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_against_auto_round(rng, torch, bits, version, module, act_order):
    k = n = 96
    layer_class = pytest.importorskip(f"auto_round_extension.torch.{module}").QuantLinear
    layer = layer_class(bits, 32, k, n, bias=False)
    for name in ("qweight", "qzeros"):
        rows, words = getattr(layer, name).shape
        setattr(layer, name, to_torch(torch, random_codes(rng, 8, (rows, 4 * words)).view(np.int32)))
    layer.scales = to_torch(torch, random_scales(rng, (3, n))).float()
    if act_order:
        layer.g_idx = to_torch(torch, blocks_of((), k, 32, rng))
    tensors = layer.qweight, layer.qzeros, layer.scales, getattr(layer, "g_idx", None)
    assert_holds(formats.from_gptq(*tensors, bits=bits, version=version), layer(torch.eye(k)).numpy().T)


def test_gptq_version_1_reads_a_full_field_as_one_more():
    full = np.full((1, 1), -1, np.int32)
    packed = formats.from_gptq(np.zeros((1, 8), np.int32), full, np.ones((1, 8), np.float16))
    assert_holds(packed, np.full((8, 8), -16, np.float32))


@pytest.mark.parametrize(("k", "block_size"), [(256, 64), (192, 128), (96, 96), (240, 48), (200, 32)])
def test_gptq_finds_its_block_size(rng, k, block_size):
    tensors, weight = gptq_layer(rng, k=k, block_size=block_size)
    assert_holds(formats.from_gptq(**dict(tensors, g_idx=None)), weight)


def test_g_idx_settles_the_block_size_and_k(rng):
    tensors, weight = gptq_layer(rng, k=189, block_size=96)
    assert_holds(formats.from_gptq(**tensors), weight)


def test_experts_may_share_a_g_idx(rng):
    tensors, weight = gptq_layer(rng, act_order=True)
    stacked = {name: x if name == "g_idx" else np.stack([x, x]) for name, x in tensors.items()}
    assert_holds(formats.from_gptq(**stacked), np.stack([weight, weight]))


def test_symmetric_gptq_in_order_holds_only_codes_and_scales(rng):
    tensors, _ = gptq_layer(rng)
    weights = checkpoints.from_gptq(**dict(tensors, qzeros=np.full_like(tensors["qzeros"], 0x77777777)))
    assert (list(weights.planes), weights.zeros, weights.permutation) == (["scales"], 8.0, None)


@pytest.mark.parametrize(
    ("zeros", "dtype"),
    [
        ([0, 15], "int8"),
        ([-0.0, 127.0], "int8"),
        ([-128, 3], "int8"),
        ([0, 128], "uint8"),
        ([-1, 128], "float16"),
    ],
)
def test_zero_points_are_int8_where_they_fit(zeros, dtype):
    weights = checkpoints.from_codes(np.zeros((1, 2), np.uint8), np.ones((1, 2)), 8, 1, np.array([zeros]))
    assert_array_equal(weights.zeros, np.array([zeros], dtype), strict=True)


@pytest.mark.parametrize("name", ["gptq", "awq", "compressed_tensors"])
def test_a_checkpoint_of_four_bits_has_int8_zero_points(rng, name):
    assert getattr(checkpoints, f"from_{name}")(**LAYERS[name](rng)[0]).zeros.dtype == np.int8


def test_a_layer_with_act_order_multiplies(rng):
    tensors, weight = gptq_layer(rng, act_order=True)
    x = rng.standard_normal((3, weight.shape[1]), np.float32)
    np.testing.assert_allclose(anygemm.linear(x, formats.from_gptq(**tensors)), x @ weight.T, atol=1e-5)


def test_awq_against_compressed_tensors(rng, torch):
    awq = pytest.importorskip("compressed_tensors.entrypoints.convert.converters.autoawq").AutoAWQConverter
    qweight, qzeros = (to_torch(torch, random_codes(rng, 8, (k, 12)).view(np.int32)) for k in (192, 2))
    scales = to_torch(torch, random_scales(rng, (2, 24)))
    codes, zeros = (x & 15 for x in awq.reverse_awq_order(*awq.unpack_awq(qweight, qzeros, 4), 4))
    weight = scales.float().repeat_interleave(96, 0) * (codes - zeros.repeat_interleave(96, 0))
    assert_holds(formats.from_awq(qweight, qzeros, scales), weight.numpy().T)


@pytest.mark.parametrize("zeros_are", ["absent", "packed", "unpacked"])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_compressed_tensors_against_its_package(rng, torch, bits, zeros_are):
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    quantization = pytest.importorskip("compressed_tensors.quantization")
    scheme = quantization.QuantizationArgs(num_bits=bits, group_size=20, symmetric=zeros_are == "absent")
    half = 1 << bits - 1
    codes, zeros = (to_torch(torch, rng.integers(-half, half, (13, k), np.int8)) for k in (60, 3))
    scale = to_torch(torch, random_scales(rng, (13, 3), ml_dtypes.bfloat16))
    stored = {"absent": None, "packed": helpers.pack_to_int32(zeros, bits, 0), "unpacked": zeros}[zeros_are]
    weight = quantization.dequantize(codes, scale.float(), None if stored is None else zeros, scheme)
    words, shape = helpers.pack_to_int32(codes, bits), torch.tensor(codes.shape)
    assert_holds(formats.from_compressed_tensors(words, scale, shape, stored, bits=bits), weight.numpy())


@pytest.mark.parametrize("shape", [(13, 75), (2, 13, 75), [[13, 75], [13, 75]]])
def test_compressed_tensors_with_act_order_and_experts(rng, shape):
    tensors, weight = compressed_layer(rng, (2,), k=75, bits=3, act_order=True)
    assert_holds(formats.from_compressed_tensors(**dict(tensors, shape=shape), bits=3), weight)


def test_compressed_tensors_ignores_a_g_idx_that_was_never_filled_in(rng):
    tensors, weight = compressed_layer(rng)
    assert_holds(formats.from_compressed_tensors(**dict(tensors, g_idx=np.full(96, -1))), weight)


def test_four_bit_floats_against_compressed_tensors(rng, torch):
    helpers = pytest.importorskip("compressed_tensors.compressors.nvfp4.helpers")
    data = to_torch(torch, random_codes(rng, 8, (7, 32)))
    levels = helpers.unpack_fp4_from_uint8(data, 7, 64, torch.float32)
    scales = to_torch(torch, rng.uniform(0, 448, (7, 4)).astype(E4M3))
    weight = levels * scales.float().repeat_interleave(16, 1) * 0.003
    assert_holds(formats.from_nvfp4(data, scales, 0.003), weight.numpy())
    assert_holds(formats.from_nvfp4(data, scales.view(torch.uint8), torch.tensor(0.003)), weight.numpy())
    assert_holds(formats.from_nvfp4(data.view(torch.float4_e2m1fn_x2), scales, [0.003]), weight.numpy())
    powers = to_torch(torch, rng.integers(100, 150, (7, 2), np.uint8)).view(torch.float8_e8m0fnu)
    assert_holds(formats.from_mxfp4(data, powers), (levels * powers.float().repeat_interleave(32, 1)).numpy())


def test_every_e8m0_byte():
    scales = np.arange(256, dtype=np.uint8)[:, None]
    powers = scales.view(ml_dtypes.float8_e8m0fnu)
    weight = powers.astype(np.float32).repeat(32, 1)
    assert np.isnan(weight[255]).all()
    assert_holds(formats.from_mxfp4(np.full((256, 1, 16), 0x22, np.uint8), scales), weight)
    assert_holds(formats.from_codes(np.ones((256, 32), E4M3), powers, bits=8, block_size=32), weight)


@pytest.mark.parametrize(("n", "k", "side"), [(576, 128, 128), (1, 1, 128), (100, 200, 64)])
def test_fp8_blocks(rng, n, k, side):
    tensors, weight = fp8_layer(rng, (), n, k, side)
    assert_holds(formats.from_fp8_blocks(**tensors), weight)


@pytest.mark.parametrize("side", [128, 32])
def test_fp8_blocks_against_compressed_tensors(rng, torch, side):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    scheme = quantization.QuantizationArgs(
        num_bits=8, type="float", strategy="block", block_structure=[side, side]
    )
    codes, scales = (to_torch(torch, x) for x in fp8_layer(rng, (), 200, 300, side)[0].values())
    assert_holds(
        formats.from_fp8_blocks(codes, scales), quantization.dequantize(codes, scales, None, scheme).numpy()
    )


@with_experts
@pytest.mark.parametrize("is_e8m0", [False, True])
def test_fp8_blocks_against_transformers(rng, torch, experts, is_e8m0):
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    codes, scales = (to_torch(torch, x) for x in fp8_layer(rng, experts, 256, 384)[0].values())
    if is_e8m0:
        scales = to_torch(torch, rng.integers(100, 150, scales.shape, np.uint8)).view(torch.float8_e8m0fnu)
    # Its public way in needs a whole model, and gives bfloat16 without one.
    weight = fp8.Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    assert_holds(formats.from_fp8_blocks(codes, scales), weight.numpy())


def test_fp8_blocks_with_e8m0_scales(rng):
    codes = rng.normal(0, 50, (3, 130)).astype(E4M3)
    weight = codes.astype(np.float32) * np.float32([0.25, 8]).repeat(128)[:130]
    assert_holds(formats.from_fp8_blocks(codes, np.uint8([[125, 130]])), weight)


@pytest.mark.parametrize("block_size", [1, 7, 50, 1000])
@pytest.mark.parametrize("bits", [2, 5, 8])
def test_codes_of_any_width_and_block_size(rng, bits, block_size):
    arguments, weight = codes_layer(rng, bits=bits, block_size=block_size)
    assert_holds(formats.from_codes(**arguments), weight)


@pytest.mark.parametrize("zeros", [None, 3, -1.5, [[300], [-7]], [[0.1], [2.0]]])
@pytest.mark.parametrize("bits", [3, 8])
def test_signed_codes(bits, zeros):
    codes = np.tile(np.arange(-(1 << bits - 1), 1 << bits - 1).astype(np.int8), (2, 1))
    packed = formats.from_codes(codes, [[0.5], [-2.0]], bits=bits, block_size=256, zeros=zeros)
    weight = np.float32([[0.5], [-2.0]]) * (codes - np.float32(zeros or 0))
    np.testing.assert_allclose(packed.unpack(), weight.T, rtol=0, atol=1e-5 if zeros == [[0.1], [2.0]] else 0)


@pytest.mark.parametrize("bits", [2, 4])
def test_codes_with_a_table(rng, bits):
    codes, table = random_codes(rng, bits, (5, 40)), rng.standard_normal(1 << bits, np.float32)
    scales = random_scales(rng, (5, 2))
    packed = formats.from_codes(codes, scales, bits=bits, block_size=20, table=table)
    assert_holds(packed, table[codes] * scales.repeat(20, 1))


TENSORS = {
    "gguf": ["data"],
    "gptq": ["qweight", "qzeros", "scales", "g_idx"],
    "awq": ["qweight", "qzeros", "scales"],
    "compressed_tensors": ["packed", "scale", "shape", "zero_point", "g_idx"],
    "mxfp4": ["blocks", "scales"],
    "nvfp4": ["codes", "scales", "global_scale"],
    "fp8_blocks": ["weight", "scale_inv"],
    "codes": ["codes", "scales", "zeros", "minimums"],
}
DAMAGE = {
    "truncated": lambda x: x[..., : x.shape[-1] // 2 - 1 if x.shape[-1] > 3 else -1],
    "extra_axes": lambda x: np.stack([np.stack([x, x])] * 2),
    "wrong_type": lambda x: np.zeros(x.shape, np.complex64),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("name", "tensor"), [(name, each) for name in TENSORS for each in TENSORS[name]])
def test_a_damaged_tensor_is_named(rng, name, tensor, damage):
    arguments, _ = LAYERS[name](rng)
    arguments[tensor] = DAMAGE[damage](arguments[tensor])
    with pytest.raises(ValueError, match=rf"\b{tensor}\b"):
        importer(name)(**arguments)


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        *(("gguf", "type", value) for value in ("Q4_K_M", "IQ2_XXS", 0, 16, 2.0, None)),
        *(("gptq", "bits", value) for value in (0, 9, 4.0, "4")),
        *(("gptq", "version", value) for value in (0, 3, True)),
        ("gptq", "g_idx", np.repeat([0, 1, 2], [32, 31, 33])),
        ("gptq", "g_idx", np.repeat([0, 1, 3], 32)),
        ("gptq", "g_idx", np.repeat([-1, 0, 1], 32)),
        ("gptq", "g_idx", np.zeros(96, int)),
        ("compressed_tensors", "shape", [96, 13]),
        ("compressed_tensors", "shape", [13, 200]),
        ("compressed_tensors", "bits", 16),
        ("nvfp4", "global_scale", [1.0, 2.0]),
        ("fp8_blocks", "weight", np.zeros((130, 300), ml_dtypes.float8_e5m2)),
        ("codes", "codes", np.full((5, 50), 16, np.uint8)),
        ("codes", "codes", np.full((5, 50), -9, np.int8)),
        ("codes", "block_size", 0),
        ("codes", "table", np.zeros(15)),
    ],
)
def test_a_bad_value_is_named(rng, name, argument, value):
    arguments, _ = LAYERS[name](rng)
    with pytest.raises(ValueError, match=rf"^{argument}\b"):
        importer(name)(**{**arguments, argument: value})


def test_blocks_that_fit_no_size_are_refused():
    with pytest.raises(ValueError, match=r"^scales has 3 blocks"):
        formats.from_awq(
            np.zeros((256, 1), np.int32), np.zeros((3, 1), np.int32), np.ones((3, 8), np.float16)
        )


def test_only_the_global_scale_may_be_on_another_device(rng, monkeypatch):
    tensors, weight = nvfp4_layer(rng)
    on_gpu = {"global_scale"}

    def read(array, name):
        return array, Place(Device("cuda", 0)) if name in on_gpu else Place()

    monkeypatch.setattr(formats, "on_host", read)
    monkeypatch.setattr(formats, "in_place", read)
    assert_holds(formats.from_nvfp4(**tensors), weight)
    on_gpu.add("scales")
    with pytest.raises(ValueError, match="scales is on cuda:0, but codes is on cpu"):
        formats.from_nvfp4(**tensors)
