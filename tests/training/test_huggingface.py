"""`anygemm.huggingface.load`, on checkpoints that the tests write."""

import copy
import json
import re
from functools import partial

import pytest
import torch
from torch import nn

from anygemm.torch import quantize
from anygemm.torch._quantised.slots import Slot

from .language_models import formats_in, logits, tiny, transformers, twin
from .support import assert_close

load = pytest.importorskip("anygemm.huggingface").load
safetensors = pytest.importorskip("safetensors.torch")

BLOCK = 32
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def rewrite(folder, change=None, settings=None):
    if change:
        tensors = {k: x.clone() for k, x in safetensors.load_file(folder / "model.safetensors").items()}
        change(tensors)
        tensors = {key: x.contiguous() for key, x in tensors.items()}
        safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if settings:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def words(codes):
    """Eight 4-bit codes of the last axis in each, lowest first."""
    return (codes.unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def integers(n, k, blocks, zero_points=(6, 10)):
    codes, zeros = torch.randint(16, (n, k)), torch.randint(*zero_points, (n, k // BLOCK))
    scales = (torch.rand(n, k // BLOCK) / 40).half()
    return codes, zeros, scales, (codes - zeros[:, blocks]) * scales.float()[:, blocks]


def gptq(n, k, subtracted=0x11111111, zero_points=(6, 10)):
    blocks = torch.randperm(k, generator=torch.Generator().manual_seed(0)) // BLOCK
    codes, zeros, scales, values = integers(n, k, blocks, zero_points)
    tensors = {"qweight": words(codes).T, "qzeros": words(zeros.T) - subtracted, "scales": scales.T}
    return tensors | {"g_idx": blocks.int(), "bias": torch.zeros(n)}, values


def awq(n, k):
    codes, zeros, scales, values = integers(n, k, torch.arange(k) // BLOCK)
    order = (torch.arange(0, n, 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
    return {"qweight": words(codes[order].T), "qzeros": words(zeros[order].T), "scales": scales.T}, values


def fp8(n, k):
    codes, scales = torch.randn(n, k).to(torch.float8_e4m3fn), torch.rand(-(-n // 48), k // BLOCK) / 5
    values = codes.float() * scales.repeat_interleave(48, 0)[:n].repeat_interleave(BLOCK, 1)
    return {"weight": codes, "weight_scale_inv": scales}, values


WRITERS = {
    "gptq": (gptq, {"quant_method": "gptq", "bits": 4, "desc_act": True}),
    "gptq_v2": (partial(gptq, subtracted=0), {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}),
    "gptq_with_borrows": (
        partial(gptq, zero_points=(0, 16)),
        {"quant_method": "gptq", "sym": False, "meta": {"quantizer": ["gptqmodel:4.0.0"]}},
    ),
    "gptq_symmetric": (partial(gptq, zero_points=(8, 9)), {"quant_method": "gptq", "sym": True}),
    "gptq_v2_mislabelled": (
        partial(gptq, subtracted=0, zero_points=(8, 9)),
        {"quant_method": "gptq", "sym": True},
    ),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "version": "GEMM"}),
    "fp8": (fp8, {"quant_method": "fp8", "weight_block_size": [48, BLOCK]}),
}


def written(folder, kind, scheme):
    """Leaves a quantised checkpoint, and returns what transformers loads from the same values in floats."""
    writer, settings = WRITERS[scheme]
    tiny(kind).save_pretrained(folder / "floats")
    quantised = {}

    def replace(tensors):
        for key in list(tensors):
            if match := re.fullmatch(r"(.*(_proj|\.w\d))\.weight", key):
                stored, tensors[key] = writer(*tensors[key].shape)
                quantised.update({f"{match[1]}.{name}": x.contiguous() for name, x in stored.items()})
            else:
                quantised[key] = tensors[key]

    rewrite(folder / "floats", replace)
    safetensors.save_file(quantised, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text((folder / "floats/config.json").read_text())
    rewrite(folder, settings=settings)
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "floats")


def check(model, known, folder, tolerance=1e-6):
    """It has the known model's weights, and so has what it saves."""
    assert formats_in(model) and not any(x.is_meta for x in model.parameters())
    decoded = twin(known, model).state_dict()
    assert_close(list(decoded.values()), list(known.state_dict().values()), tolerance)
    model.save_pretrained(folder / "again", max_shard_size="20KB")
    assert torch.equal(logits(load(folder / "again")), logits(model))
    for weight in model.modules():
        if hasattr(weight, "packed"):
            weight.precision = "ieee"
    assert_close(logits(model), logits(known), 100 * tolerance)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mixtral", "qwen3_moe", "gpt_oss"])
def test_floats_are_quantised_as_they_load(kind, tmp_path, monkeypatch, capsys):
    plain, rounded, round_weight = tiny(kind), [], Slot.rounded
    plain.save_pretrained(tmp_path, max_shard_size="50KB")
    expected = quantize(copy.deepcopy(plain), "int4")

    def watched(slot, *args):
        rounded.append((slot.key, slot.weight.is_meta))
        return round_weight(slot, *args)

    monkeypatch.setattr(Slot, "rounded", watched)
    model = load(tmp_path, "int4", experts_implementation="eager")
    assert [key for key, was_never_loaded in rounded if not was_never_loaded] == ["lm_head.weight"]
    assert "Loading quantised weights" in capsys.readouterr().err
    assert torch.equal(logits(model), logits(expected))
    for each in (model, expected):
        each.save_pretrained(tmp_path / "again")
        assert torch.equal(logits(load(tmp_path / "again")), logits(expected))


def test_keywords_reach_from_pretrained(tmp_path):
    plain = tiny("llama")
    plain.save_pretrained(tmp_path / "inner")
    assert torch.equal(logits(load(tmp_path, subfolder="inner")), logits(plain))
    model = load(
        tmp_path / "inner", "int8", dtype=torch.bfloat16, attn_implementation="eager", use_cache=False
    )
    assert logits(model).dtype is torch.bfloat16
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)


def test_what_we_save_is_not_taken_for_floats_or_quantised_again(tmp_path):
    quantize(tiny("llama"), "nf4", skip=["lm_head"]).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="quantised already"):
        assert formats_in(load(tmp_path, "int4")) == {"nf4"}


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [*(("llama", x) for x in WRITERS), ("mixtral", "gptq"), ("olmoe", "awq"), ("qwen3_moe", "fp8")],
)
def test_a_quantised_checkpoint_stays_quantised(kind, scheme, tmp_path):
    known = written(tmp_path, kind, scheme)
    check(load(tmp_path), known, tmp_path)


def test_gpt_oss_in_mxfp4(tmp_path):
    known = tiny("gpt_oss")
    known.save_pretrained(tmp_path)

    def replace(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            count, k, n = tensors.pop(key).shape
            codes, scales = (
                torch.randint(16, (count, n, k // 32, 32)),
                torch.randint(120, 123, (count, n, k // 32)),
            )
            tensors[f"{key}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
            tensors[f"{key}_scales"] = scales.byte()
            known.get_parameter(key).data = (E2M1[codes] * 2.0 ** (scales[..., None] - 127)).flatten(2).mT

    rewrite(tmp_path, replace, {"quant_method": "mxfp4"})
    check(load(tmp_path), known, tmp_path)


@pytest.mark.parametrize(
    "preset", ["W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"]
)
def test_what_compressed_tensors_writes(preset, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = tiny("llama", hidden_size=128, intermediate_size=256, head_dim=64)
    known = copy.deepcopy(model)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and name != "lm_head":
            kind, weight = layer.quantization_scheme.weights, layer.weight.data
            rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
            blocks, whole = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1)), None
            if hasattr(layer, "weight_global_scale"):
                whole = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
            scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), kind, whole)
            layer.weight_scale.data = scale.view(layer.weight_scale.shape)
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.data = zero.view(layer.weight_scale.shape)
            values = quantization.fake_quantize(weight, layer.weight_scale, zero, kind, global_scale=whole)
            known.get_submodule(name).weight.data = values.detach()
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    check(load(tmp_path), known, tmp_path)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "marlin-24"),
    ],
)
def test_an_unknown_format_is_named(settings, name, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    rewrite(tmp_path, settings=settings)
    with pytest.raises(ValueError, match=f"format is .*{name}"):
        load(tmp_path)


ATTENTION, EXPERTS = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts"


@pytest.mark.parametrize(
    ("scheme", "key"),
    [
        *((scheme, "model.norm.weight") for scheme in (None, "gptq")),
        *((None, f"{path}.weight") for path in (ATTENTION, f"{EXPERTS}.3.up_proj")),
        *(("gptq", f"{ATTENTION}.{name}") for name in ("qweight", "g_idx")),
        *(("fp8", f"{path}.weight_scale_inv") for path in (ATTENTION, f"{EXPERTS}.0.down_proj")),
    ],
)
def test_a_missing_tensor_is_named(scheme, key, tmp_path):
    written(tmp_path, "olmoe", scheme) if scheme else tiny("olmoe").save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: tensors.pop(key))
    with pytest.raises(ValueError, match=f"lacks {key}"):
        load(tmp_path, None if scheme else "int4")


@pytest.mark.parametrize("scheme", [None, "awq"])
@pytest.mark.parametrize(
    "key",
    ["model.extra.weight", f"{ATTENTION}.bias", f"{ATTENTION}.lora.weight", f"{EXPERTS}.4.up_proj.weight"],
)
def test_a_surplus_tensor_is_named(scheme, key, tmp_path):
    written(tmp_path, "olmoe", scheme) if scheme else tiny("olmoe").save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: tensors.update({key: torch.ones(64)}))
    with pytest.raises(ValueError, match=f"has {key}"):
        load(tmp_path, None if scheme else "int4")


def test_a_tensor_of_the_wrong_shape_or_type_is_named(tmp_path):
    for key, wrong in [
        (f"{ATTENTION}.weight", torch.ones(32, 64)),
        (f"{ATTENTION}.weight", torch.ones(64, 64).to(torch.float8_e4m3fn)),
        ("model.embed_tokens.weight", torch.ones(96, 64, dtype=torch.int8)),
    ]:
        tiny("llama").save_pretrained(tmp_path)
        rewrite(tmp_path, lambda tensors: tensors.update({key: wrong}))  # noqa: B023
        with pytest.raises(ValueError, match=key):
            load(tmp_path, "int4")
