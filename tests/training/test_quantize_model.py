"""`anygemm.torch.quantize`, against float models that have the same values."""

import copy
import io
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import anygemm
from anygemm.torch import accelerate, quantize, report, restore

from .language_models import formats_in, logits, tiny, tokens, transformers, twin
from .support import assert_close, randn, with_gradients

SAMPLES = Path(__file__).parents[1] / "samples"


def block():
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64, bias=False))


def size(model):
    return sum(x.nbytes for x in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize("format", ["int8", "int4", "nf4", "mxfp4", "nvfp4", "fp8"])
def test_a_model_shrinks_and_computes_with_its_rounded_weights(format):
    plain, x = block(), randn(2, 5, 64, dtype=torch.float32)
    model = copy.deepcopy(plain)
    floats = weakref.ref(model[0].weight)
    assert quantize(model, format, block_size=32, precision="ieee") is model
    assert floats() is None and size(plain) / 9 < size(model) < size(plain) / 3
    rounded = anygemm.quantize(plain[0].weight.T, format, block_size=32)
    assert (model[0].weight.packed.unpack() == rounded.unpack()).all()
    known = twin(plain, model).double()
    assert_close(
        with_gradients(model(x), [x, model[0].bias]), with_gradients(known(x.double()), [x, known[0].bias])
    )


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_language_model_generates_as_its_twin(kind):
    plain = tiny(kind, tie_word_embeddings=True)
    model = quantize(copy.deepcopy(plain), "int4", precision="ieee")
    model.tie_weights()
    assert (model.lm_head.weight.packed.format, model.lm_head.weight.precision) == ("int8", "ieee")
    assert torch.equal(model.get_input_embeddings().weight, plain.get_input_embeddings().weight)
    known = twin(plain, model)
    assert_close(logits(model), logits(known))
    expected = known.generate(tokens(), max_new_tokens=4)
    for cache in ("dynamic", "static"):
        assert torch.equal(model.generate(tokens(), max_new_tokens=4, cache_implementation=cache), expected)


@pytest.mark.parametrize("kind", ["jamba", "falcon_mamba"])
def test_a_model_that_multiplies_by_float_weights_itself(kind):
    plain = tiny(kind, num_experts=1, use_cache=False)
    model = quantize(copy.deepcopy(plain), "int8", precision="ieee")
    assert_close(logits(model), logits(twin(plain, model)))


def test_a_cpu_rounds_activations_unless_told_not_to():
    plain, x = block(), torch.randn(5, 64)
    exact = quantize(copy.deepcopy(plain), "int4", precision="ieee")(x)
    model = quantize(plain, "int4")
    assert model[0].weight.precision == "int8"
    assert_close(model(x), exact, 0.03)


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_a_layer_arranged_for_its_precision_matches_the_plain_matrix(format):
    layer, x = nn.Linear(200, 48), randn(3, 200, dtype=torch.float32)
    plain = anygemm.quantize(layer.weight.detach().T, format)
    expected = with_gradients(anygemm.linear(x, plain, layer.bias, precision="int8"), [x])
    quantize(layer, format)
    for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        assert all(map(torch.equal, with_gradients(run(x), [x]), expected))


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=isinstance(value, dict))


@pytest.mark.parametrize("format", ["int4", "nf4"])
@pytest.mark.parametrize("precision", ["ieee", None])
def test_a_state_dict_loads_into_a_model_of_any_format(format, precision):
    model, other, x = (
        quantize(block(), "int4", precision="ieee"),
        quantize(block(), format, precision=precision),
        torch.randn(5, 64),
    )
    address = other[0].weight.memory.data_ptr()
    assert model.state_dict().keys() == block().state_dict().keys()
    other(x)
    other.load_state_dict(saved_and_loaded(model.state_dict()))
    assert torch.equal(other(x), model(x))
    if precision == "ieee":
        assert (other[0].weight.memory.data_ptr() == address) == (format == "int4")


def test_graphs_see_loaded_weights():
    model, x = quantize(block(), "int4"), torch.randn(5, 64)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    exported = torch.export.export(model, (x,)).module()
    for precision in (None, "int8", "ieee"):
        other = quantize(block(), "int4", precision=precision)
        model.load_state_dict(other.state_dict())
        assert torch.equal(compiled(x), other(x))
        assert precision == "ieee" or torch.equal(exported(x), other(x))


def test_a_state_dict_that_does_not_fit_is_refused():
    model, x = quantize(block(), "int4"), torch.randn(5, 64)
    state, before = model.state_dict(), model(x)
    stored = state.pop("0.weight")
    newer = torch.frombuffer(bytearray(bytes(stored).replace(b'n": 1', b'n": 9', 1)), dtype=torch.uint8)
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.weight"):
        model.load_state_dict(state)
    for wrong, message in [
        (torch.ones(128, 64), "vector of bytes"),
        (stored[:-1], "header counts"),
        (stored[1:], "not a weight"),
        (newer, "newer anygemm"),
        (state["2.weight"], "the model's has"),
    ]:
        with pytest.raises(RuntimeError, match=rf"0\.weight: .*{message}"):
            model.load_state_dict(state | {"0.weight": wrong})
    assert torch.equal(model(x), before)


def test_copies_are_equal_and_apart():
    model, x = quantize(block(), "int4"), torch.randn(5, 64)
    before = model(x)
    for other in (copy.deepcopy(model), saved_and_loaded(model)):
        assert torch.equal(other(x), before)
        other.load_state_dict(quantize(block(), "int4").state_dict())
        assert not torch.equal(other(x), before) and torch.equal(model(x), before)


def test_the_stored_samples_are_read():
    """Both hold a layer whose weight is 15 times the identity, and whose bias is 1."""
    layer = quantize(nn.Linear(32, 32), "nf4")
    with np.load(SAMPLES / "quantised-state-1.npz") as state:
        layer.load_state_dict({name: torch.from_numpy(x) for name, x in state.items()})
    pickled, config = pickle.loads((SAMPLES / "quantised-model-1.pickle").read_bytes())
    x = torch.randn(5, 32)
    assert_close((layer(x), pickled(x)), (15 * x + 1,) * 2)
    assert (config._experts_implementation, config.hidden_size) == ("anygemm", 32)


def test_casts_and_autocast_leave_the_codes_alone():
    model, x = quantize(block(), "int4", precision="ieee"), torch.randn(5, 64)
    before = model(x)
    with torch.autocast("cpu"):
        results = [model(x)]
    results.append(model.bfloat16().share_memory()(x.bfloat16()))
    assert {model[0].weight.dtype, *(y.dtype for y in results)} == {torch.bfloat16}
    assert_close(results, [before] * 2)
    with pytest.raises(ValueError, match="not on meta"):
        model.to("meta")


@pytest.mark.parametrize(
    ("skip", "kept"),
    [("0", {"0"}), (["1"], {"1.0", "1.2"}), (["1.*"], {"1.0", "1.2"}), (["2", "0"], {"0", "1.2"})],
)
def test_skip_takes_names_their_ends_and_patterns(skip, kept):
    model = quantize(nn.Sequential(nn.Linear(64, 64), block()), "int4", skip=skip)
    assert {name for name, x in model.named_modules() if type(x) is nn.Linear} == kept


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int3"}, "format must be"),
        ({"block_size": 0}, "block_size"),
        ({"precision": "tf32"}, "precision"),
        ({"skip": ["head"]}, "'head'"),
        ({}, r"2\.weight holds NaN"),
    ],
)
def test_an_error_leaves_the_model_whole(options, message):
    model = block()
    model[2].weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match=message):
        quantize(model, **{"format": "int4"} | options)
    assert not formats_in(model)


def test_tied_layers_stay_tied_and_hooks_stay():
    model, seen = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), []
    model[1].weight = model[0].weight
    model[1].register_forward_hook(lambda layer, inputs, y: seen.append(y))
    y = quantize(model, "int4")(torch.randn(5, 64))
    assert model[0].weight is model[1].weight and seen[0] is y


def test_layers_that_stay_in_floats_are_named():
    plain = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).eval()
    with pytest.warns(UserWarning, match="self_attn: it multiplies by its weights itself"):
        model = quantize(copy.deepcopy(plain), "int4", precision="ieee")
    known = copy.deepcopy(plain)
    for name in ("linear1", "linear2"):
        setattr(known, name, twin(getattr(plain, name), getattr(model, name)))
    with torch.no_grad():  # where PyTorch's fast path would read the weights
        assert_close(model(x := torch.randn(2, 5, 64)), known(x))
    with pytest.raises(TypeError, match="skip"):
        nn.functional.linear(x, model.linear1.weight)


def test_a_pruned_layer_stays_in_floats():
    model, x = prune.l1_unstructured(nn.Linear(64, 8), "weight", 0.5), torch.randn(5, 64)
    expected = model(x)
    with pytest.warns(UserWarning, match="computed from other parameters"):
        assert torch.equal(quantize(model, "int4")(x), expected)


def test_accelerate_may_come_before_or_after():
    plain, x = nn.Sequential(*block(), nn.ReLU(), nn.Linear(64, 8)), torch.randn(5, 64)
    options = {"format": "int4", "precision": "ieee", "skip": ["4"]}
    before = accelerate(copy.deepcopy(plain))
    before(x)
    for model in (quantize(before, **options), accelerate(quantize(copy.deepcopy(plain), **options))):
        expected = twin(plain, model)(x)
        assert_close(model(x), expected)
        assert "weight in int4" in report(model)
        assert_close(restore(model)(x), expected)


def test_it_compiles_whole_with_its_gradients():
    model, x = quantize(block(), "int4", precision="ieee"), randn(5, 64, dtype=torch.float32)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert_close(with_gradients(compiled(x), [x]), with_gradients(model(x), [x]))
        model.load_state_dict(quantize(block(), "nf4", precision="ieee").state_dict())


def test_peft_trains_adapters_over_it():
    peft = pytest.importorskip("peft")
    plain = tiny("llama")
    model, gradients = quantize(copy.deepcopy(plain), "int4", precision="ieee"), []
    for base in (twin(plain, model), model):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(
            base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        )
        adapted(tokens(), labels=tokens()).loss.backward()
        gradients.append([x.grad for x in adapted.parameters() if x.requires_grad])
    assert len(gradients[1]) == 14
    assert_close(gradients[1], gradients[0], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generate_compiles_its_decoding_step(device):
    """On a GPU, transformers runs it in CUDA graphs."""
    model = quantize(tiny("llama").to(device), "int4", precision="ieee")
    config = transformers.CompileConfig(fullgraph=True)
    if device == "cpu":
        config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
        config._compile_all_devices = True
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    compiled = model.generate(tokens(device), cache_implementation="static", compile_config=config, **options)
    assert hasattr(model, "_compiled_call")
    assert_close(compiled.logits, model.generate(tokens(device), **options).logits, 1e-4)


@pytest.mark.gpu
def test_a_model_moves_between_devices_and_a_graph_sees_new_weights():
    model, other = (quantize(block().bfloat16(), "int4", precision="ieee") for _ in range(2))
    x = torch.randn(5, 64).bfloat16()
    expected, of_other, on_gpu = model(x), other(x), x.cuda()
    model.cuda()
    assert all(buffer.is_cuda for buffer in model.buffers())
    with torch.no_grad():
        assert_close(model(on_gpu), expected)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = model(on_gpu)
    model.load_state_dict(other.state_dict())
    graph.replay()
    assert_close(y, of_other)
    assert torch.equal(model.cpu()(x), of_other)
