"""`accelerate(model, loss=True)`."""

import copy
import inspect
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from anygemm.torch import accelerate, report, restore
from anygemm.torch._fused_loss import head, method

from .causal_models import (
    SETTINGS,
    WORDS,
    CausalLMOutput,
    Toy,
    assert_same_step,
    batch,
    pair,
    tiny,
    transformers,
)

USUAL_LEAST_LOGITS = head.LEAST_LOGITS


@pytest.fixture(autouse=True)
def small_losses_are_fused(monkeypatch):
    monkeypatch.setattr(head, "LEAST_LOGITS", {"cpu": 0, "cuda": 0})


@pytest.mark.parametrize("kind", SETTINGS)
def test_the_loss_and_gradients_are_the_plain_models(kind):
    plain, ours = pair(tiny(kind))
    assert_same_step(plain, ours)
    assert "lm_head + cross-entropy" in report(ours)
    assert inspect.signature(ours.forward) == inspect.signature(plain.forward)


@pytest.mark.parametrize(
    "more",
    [
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": batch(seed=2)["labels"]},
        {"labels": batch()["input_ids"], "ignore_index": int(batch()["input_ids"][0, 4])},
        {"labels": batch()["labels"][:, -4:], "logits_to_keep": 4},
    ],
    ids=["count", "counting tensor", "shifted", "ignored", "last tokens"],
)
def test_the_options_of_transformers_loss(more):
    assert_same_step(*pair(tiny()), batch() | more)


def test_bad_labels_are_errors():
    _, ours = pair(tiny())
    with pytest.raises(ValueError, match="batch_size"):
        ours(**batch() | {"labels": batch(length=5)["labels"]})
    with pytest.raises(ValueError, match=f"holds {WORDS}"):
        ours(**batch() | {"labels": torch.full((2, 8), WORDS)})


def test_calls_that_may_want_logits_get_them(monkeypatch):
    plain, ours = pair(tiny())
    expected = plain(**batch()).logits
    found = [ours(batch()["input_ids"]).logits, ours(**batch(), return_dict=False)[1]]
    found.append(
        accelerate(copy.deepcopy(plain), loss=True).eval().requires_grad_(False)(batch()["input_ids"])[0]
    )
    with torch.no_grad():
        found.append(ours.eval()(**batch()).logits)
    monkeypatch.setattr(head, "LEAST_LOGITS", USUAL_LEAST_LOGITS)
    found.append(ours.train()(**batch()).logits)
    for logits in found:
        torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize(
    ("before", "after", "is_fused"),
    [
        (0.5, 3, True),
        (-0.5, 3, False),
        (0.5, 0.0, False),
        (torch.tensor(0.5), 3, False),
        (2, torch.ones(WORDS), False),
    ],
)
def test_only_positive_numbers_are_taken_as_scales(before, after, is_fused):
    plain, ours = pair(Toy(before, after))
    if is_fused:
        assert ours(**batch()).logits is None
    else:
        torch.testing.assert_close(ours(**batch()).logits, plain(**batch()).logits)
    torch.testing.assert_close(ours(**batch()).loss, plain(**batch()).loss)


class Penalised(Toy):
    def forward(self, input_ids, labels=None):
        logits = self.out(self.table(input_ids))
        loss = self.loss_function(logits, labels, WORDS) + logits.logsumexp(-1).mean()
        return CausalLMOutput(loss=loss, logits=logits)


class Masked(Toy):
    def forward(self, input_ids, labels=None):
        logits = self.out(self.table(input_ids))
        logits[..., 0] = -9.0
        return CausalLMOutput(loss=self.loss_function(logits, labels, WORDS), logits=logits)


class Overwriting(Toy):
    def forward(self, input_ids, labels=None):
        hidden = self.table(input_ids)
        logits = self.out(hidden)
        hidden.data.mul_(2)
        return CausalLMOutput(loss=self.loss_function(logits, labels, WORDS), logits=logits)


class Keeping(Toy):
    def forward(self, input_ids, labels=None):
        logits = self.out(self.table(input_ids))
        self.loss = self.loss_function(logits, labels, WORDS)
        return CausalLMOutput(loss=self.loss, logits=logits)


class Uncast(Toy):
    def forward(self, input_ids, labels=None):
        with torch.autocast("cpu", enabled=False):
            logits = self.out(self.table(input_ids))
        return CausalLMOutput(loss=self.loss_function(logits, labels, WORDS), logits=logits)


class Derived(Toy):
    def forward(self, input_ids, labels=None):
        return super().forward(input_ids, labels)


@pytest.mark.parametrize("kind", [Penalised, Masked, Overwriting, Keeping, Uncast, Derived])
def test_a_forward_that_is_not_understood_runs_as_written(kind):
    with pytest.warns(UserWarning, match="leaves this model's loss as it is, since it"):
        plain, ours = pair(kind())
    assert_same_step(plain, ours, is_fused=False)


class InTuples(Toy):
    def forward(self, input_ids, labels=None, return_dict=False):
        logits = self.out(self.table(input_ids))
        loss = self.loss_function(logits, labels, WORDS)
        if not return_dict:
            return loss, logits
        return CausalLMOutput(loss=loss, logits=logits)


def test_a_tuple_always_has_logits():
    plain, ours = pair(InTuples())
    torch.testing.assert_close(ours(**batch()), plain(**batch()))


def test_later_changes_are_seen(monkeypatch):
    plain, ours = pair(Toy())
    hooks = [x.out.register_forward_hook(lambda module, args, y: y.flip(-1)) for x in (plain, ours)]
    assert_same_step(plain, ours, is_fused=False)
    assert "hooks must see its logits" in report(ours)
    for hook in hooks:
        hook.remove()
    assert_same_step(plain, ours)
    for owner, name, patch in [
        (Toy, "loss_function", staticmethod(lambda logits, *_: logits.square().mean())),
        (Toy, "forward", Penalised.forward),
        (nn.functional, "cross_entropy", lambda logits, *_, **__: logits.square().mean()),
        (transformers.loss.loss_utils, "fixed_cross_entropy", lambda logits, *_: logits.square().mean()),
    ]:
        with monkeypatch.context() as patches:
            patches.setattr(owner, name, patch)
            assert_same_step(plain, ours, is_fused=False)
        assert_same_step(plain, ours)


def test_the_option_is_checked_and_can_be_undone():
    with pytest.raises(TypeError, match="loss must be True or False"):
        accelerate(Toy(), loss="yes")
    with pytest.warns(UserWarning, match="has no loss_function"):
        accelerate(nn.Linear(2, 2), loss=True)
    plain, ours = pair(tiny())
    assert_same_step(plain, copy.deepcopy(ours))
    assert_same_step(plain, accelerate(ours), is_fused=False)
    assert_same_step(plain, accelerate(ours, loss=True))
    assert b"anygemm" not in pickle.dumps(restore(ours))


def test_a_stored_model(monkeypatch):
    stored = (Path(__file__).parents[1] / "samples" / "fused-loss-1.pickle").read_bytes()
    ours = pickle.loads(stored)
    assert_same_step(restore(copy.deepcopy(ours)), ours)
    monkeypatch.setattr(method, "FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match="needs a newer anygemm"):
        pickle.loads(stored)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing(is_reentrant):
    plain, ours = pair(tiny("phi3"))
    ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert_same_step(plain, ours)


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_step(*pair(tiny("phi")), tolerance=0.03)


@pytest.mark.parametrize(("layer", "is_fused"), [("down_proj", True), ("lm_head", False)])
@pytest.mark.filterwarnings("ignore:loss=True leaves")
def test_lora(layer, is_fused):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=[layer], init_lora_weights=False)
    assert_same_step(*pair(peft.get_peft_model(tiny(), config)), is_fused=is_fused)


@pytest.mark.slow
def test_the_trainer_with_accumulated_gradients_and_metrics(tmp_path):
    pytest.importorskip("accelerate")
    rows = [{name: x[row] for name, x in batch(seed=seed).items()} for seed in range(4) for row in range(2)]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2}
    options |= {"optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "report_to": [], "use_cpu": True}
    results, has_logits = [], []
    for model in pair(tiny()):
        model.register_forward_hook(lambda module, args, output: has_logits.append("logits" in output))
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path, **options),
            train_dataset=rows,
            compute_metrics=lambda found: {"peak": float(found.predictions.max())},
        )
        results.append([trainer.train().training_loss, trainer.evaluate(rows)["eval_peak"]])
    assert results[1] == pytest.approx(results[0], rel=1e-4)
    assert has_logits[5:] == [False] * 4 + [True]


@pytest.mark.slow
def test_a_compiled_model_is_one_graph():
    plain, ours = pair(tiny("gemma2"))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same_step(plain, compiled)
    assert_same_step(plain, compiled, batch(length=6) | {"num_items_in_batch": torch.tensor(40)})


@pytest.mark.gpu
def test_on_a_gpu_with_ligers_norms():
    liger = pytest.importorskip("liger_kernel.transformers")
    plain = tiny().to("cuda", torch.bfloat16)
    ours = copy.deepcopy(plain)
    ours.model.norm = liger.LigerRMSNorm(32, plain.config.rms_norm_eps).to("cuda", torch.bfloat16)
    assert_same_step(plain, accelerate(ours, loss=True), batch("cuda"), tolerance=0.05)


@pytest.mark.gpu
def test_on_a_gpu_when_compiled():
    plain, ours = pair(Toy().cuda())
    with torch.autocast("cuda", torch.bfloat16):
        compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
        assert_same_step(plain, compiled, batch("cuda"), tolerance=0.05)
