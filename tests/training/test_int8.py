"""`weights="int8"` keeps a copy of each weight, which must never be stale, freed early, or in the way."""

import copy
import functools
import gc
import mmap
import weakref

import pytest
import torch
from load.support import linux_only, run
from torch import multiprocessing, nn

from anygemm.torch import accelerate, report, restore
from anygemm.torch._layers import int8

from .support import DEVICES, assert_close
from .test_accelerate import WIDTH, Gated


def int8_and_float(model):
    return accelerate(copy.deepcopy(model), weights="int8"), model


def assert_near(ours, model, x):
    with torch.no_grad():
        assert_close(ours(x), model(x), 2e-2)
        assert not torch.equal(ours(x), model(x))


@pytest.fixture
def copies(monkeypatch):
    """Weak references to the copies that are made."""

    def noting(rows, to_keep=int8._to_keep):
        made.append(weakref.ref(getattr(result := to_keep(rows), "sums", result)))
        return result

    made = []
    monkeypatch.setattr(int8, "_to_keep", noting)
    return made


def free_and_refill(weight):
    values, storage = -weight.clone(), weight.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    storage.resize_(size)
    weight.data.copy_(values)


@pytest.mark.parametrize(
    ("device", "memory"),
    [*(("cpu", x) for x in ("own", "numpy", "shared")), pytest.param("cuda", "own", marks=pytest.mark.gpu)],
)
def test_it_is_close_and_never_stale(device, memory):
    ours, model = int8_and_float(Gated().to(device))
    x = torch.randn(3, 8, WIDTH, device=device)
    x[0, 0] = 0
    ours(x)
    alias = ours.down.weight.detach().numpy() if memory == "numpy" else None
    if memory == "shared":
        ours.share_memory()
    changes = [
        lambda m: None,
        lambda m: m.down.weight.mul_(-2),
        lambda m: m.down.weight.data.neg_() if alias is None or m is model else alias.__imul__(-1),
        lambda m: m.state_dict()["down.weight"][3].data.fill_(2),
        lambda m: setattr(m.down.weight, "data", m.down.weight.flip(0)),
        lambda m: free_and_refill(m.down.weight),
        lambda m: free_and_refill(m.down.weight),
        lambda m: m.load_state_dict({name: -value for name, value in m.state_dict().items()}),
    ]
    for change in changes:
        with torch.no_grad():
            change(ours), change(model)
            assert_close(ours(x), model(x), 1e-2)
            assert not torch.equal(ours(x), model(x))
    with pytest.raises(RuntimeError, match="inference"):
        ours(x).sum().backward()


def test_layers_whose_weights_share_a_storage():
    model, flat = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), torch.randn(2, 8, 8)
    for layer, part in zip(model, (*flat, flat[0]), strict=True):
        layer.weight = nn.Parameter(part)
    accelerate(model, weights="int8")
    for _ in range(2):
        assert_near(model, restore(copy.deepcopy(model)), torch.randn(4, 8))
        flat.data.copy_(torch.randn(2, 8, 8))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("end", [restore, accelerate, nn.Module.double, lambda m: delattr(m, "0")])
def test_a_copy_is_made_once_and_ends_with_its_use(copies, end, device):
    model = accelerate(nn.Sequential(nn.Linear(8, 8)).to(device), weights="int8")
    kept = model[0].weight if end is not nn.Module.double else None
    for _ in range(3):
        model(torch.ones(2, 8, device=device))
        model.state_dict()
    assert len(copies) == 1 and copies[0]() is not None
    end(model)
    gc.collect()
    assert copies[0]() is None and (kept is None or kept.shape == (8, 8))


def test_a_mapped_weight_stays_trainable_after_int8_in_inference_mode(copies):
    layer = nn.Linear(8, 8)
    layer.weight = nn.Parameter(torch.frombuffer(mmap.mmap(-1, 256), dtype=torch.float32).view(8, 8))
    with torch.inference_mode():
        accelerate(layer, weights="int8")
        layer(torch.ones(2, 8)), layer(torch.ones(2, 8))
    assert len(copies) == 1
    accelerate(layer)(torch.ones(2, 8, requires_grad=True)).sum().backward()
    assert layer.weight.grad.tolist() == [[2.0] * 8] * 8


def test_a_layer_that_cannot_be_quantised_is_named_in_a_warning():
    model = Gated()
    model.up.forward = functools.partial(nn.Linear.forward, model.up)  # as offloading does
    with pytest.warns(UserWarning, match="up: its forward has been replaced"):
        accelerate(model, weights="int8")
    assert "2 in int8" in report(model)
    with pytest.warns(UserWarning, match="no linear layers"):
        accelerate(nn.ReLU(), invariant=True)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_language_models_output_layer_stays_in_floats(is_tied):
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8), nn.Linear(8, 50))
    if is_tied:
        model[2].weight = model[0].weight
    ours, x = accelerate(copy.deepcopy(model), weights="int8"), torch.randn(4, 8)
    assert_close(ours[2](x), model[2].double()(x.double()))
    assert "1 in int8" in report(ours) and "Kept in floats:\n  2: " in report(ours)


@pytest.mark.filterwarnings("error")
def test_lazy_layers_are_taken_and_a_lazy_output_layer_stays_in_floats():
    model = accelerate(
        nn.Sequential(nn.Embedding(50, 8), nn.LazyLinear(8), nn.LazyLinear(50)), weights="int8"
    )
    with torch.no_grad():
        x = model[0](torch.arange(4))
        hidden = model[1](x)
        logits = model[2](hidden)
        restore(model)
        assert_close(hidden, model[1](x), 2e-2)
        assert not torch.allclose(hidden, model[1](x), atol=1e-5)
        assert_close(logits, model[2].double()(hidden.double()))


def test_a_model_that_cannot_name_its_output_layer():
    class Headless(nn.Sequential):
        def get_output_embeddings(self):
            raise NotImplementedError

    assert_near(*int8_and_float(Headless(nn.Linear(64, 64))), torch.randn(4, 64))


@pytest.mark.parametrize("has_run", [False, True])
def test_a_weight_whose_storage_was_freed_is_refused(has_run):
    layer, flat, x = accelerate(nn.Linear(64, 64), weights="int8"), torch.ones(8192), torch.ones(2, 64)
    layer.weight.data = flat[4096:].view(64, 64)
    if has_run:
        layer(x)
    flat.untyped_storage().resize_(0)
    with pytest.raises((TypeError, RuntimeError), match="storage"):
        layer(x)


@pytest.mark.slow
def test_gpt2_keeps_its_perplexity():
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
        tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    except OSError:
        pytest.skip("GPT-2 cannot be downloaded")
    text = (
        "The river rises in the hills to the north of the town, and flows south through farmland for about "
        "forty miles before it reaches the sea. In the nineteenth century it carried coal and timber to the "
        "coast, but the railway took most of that trade, and today it is used mainly for fishing and sailing."
    )
    tokens = tokenizer(text, return_tensors="pt").input_ids
    with torch.no_grad():
        before = model(tokens, labels=tokens).loss.exp()
        assert accelerate(model, weights="int8")(tokens, labels=tokens).loss.exp() < 1.05 * before
    assert "48 in int8" in report(model)


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("is_mapped", [False, True])
def test_it_adds_about_a_byte_for_each_weight(is_mapped, tmp_path):
    with open("/proc/self/mounts") as mounts:
        in_memory = [line.split()[1] for line in mounts if line.split()[2] == "tmpfs"]
    if is_mapped and any(map(tmp_path.is_relative_to, in_memory)):
        pytest.skip("the file would itself be in memory")
    script = """
        import torch
        from torch import nn
        from anygemm.torch import accelerate

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        def blocks(count):
            return nn.Sequential(*(nn.Linear(*x) for _ in range(count) for x in ((576, 1536), (1536, 576))))

        model, x = blocks(60), torch.ones(4, 576)
        if path := os.environ["MAPPED"]:
            torch.save(model.state_dict(), path)
            os.fsync(os.open(path, os.O_RDONLY))
            model.load_state_dict(torch.load(path, mmap=True), assign=True)
        with torch.no_grad():
            model(x)
            accelerate(blocks(1), weights="int8")(x)  # compiles
            before = resident()
            accelerate(model, weights="int8")(x)
        print((resident() - before) / sum(x.numel() for x in model.parameters()))
    """
    assert 0.8 < float(run(script, MAPPED=tmp_path / "weights" if is_mapped else "")) < 1.3


@pytest.mark.gpu
def test_a_graph_outlives_the_copy_and_sees_writes():
    ours, model = int8_and_float(nn.Linear(512, 512).cuda())
    x, graph = torch.randn(16, 512, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = ours(x)
        with torch.cuda.graph(graph):
            y = ours(x)
        ours.state_dict()["weight"].data_ptr()
        assert torch.equal(ours(x), expected)
        litter = [torch.full((size,), torch.nan, device="cuda") for size in (512, 65536) * 20]
        graph.replay()
        assert torch.equal(y, expected) and litter
        ours.weight.data.neg_(), model.weight.neg_()
        graph.replay()
        assert_close(y, model(x), 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("first_call", ["behind a long kernel", "in a capture"])
def test_a_second_stream_never_reads_an_unmade_copy(first_call):
    model, x = nn.Linear(512, 512).cuda(), torch.randn(16, 512, device="cuda")
    with torch.no_grad():
        expected = int8_and_float(model)[0](x)  # which also compiles
        ours, first, second = int8_and_float(model)[0], torch.cuda.Stream(), torch.cuda.Stream()
        for stream in (first, second):
            with torch.cuda.stream(stream):  # so that the calls below do not wait to allocate
                torch.full((200_000,), torch.nan, device="cuda")
        torch.cuda.synchronize()
        if first_call == "in a capture":
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                ours(x)
        else:
            with torch.cuda.stream(first):
                torch.cuda._sleep(10**9)
                ours(x)
        with torch.cuda.stream(second):
            y = ours(x)
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


def call_twice(model, x, results):
    with torch.no_grad():
        results.put([model(x).tolist() for _ in range(2)])


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_model_that_has_run_goes_to_a_spawned_process(device):
    model, x = accelerate(Gated().to(device), weights="int8"), torch.randn(2, WIDTH, device=device)
    expected, context = model(x).tolist(), multiprocessing.get_context("spawn")
    results = context.SimpleQueue()
    child = context.Process(target=call_twice, args=(model, x, results))
    child.start()
    child.join(200)
    assert child.exitcode == 0 and results.get() == [expected] * 2
    assert model(x).tolist() == expected
