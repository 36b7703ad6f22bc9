"""The forward of a language model whose loss is fused. Pickled models name this file."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from .._recording.replacement import Replacement, installed, is_patched
from . import head, reading
from .causal import KnownLoss, causal_loss
from .logits import DeferredLogits, computed

FORMAT_VERSION = 1


class LossMethod(Replacement):
    """Runs the class's own forward, on a view of the model whose output layer puts its product off."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, "forward")
        self._read(type(module).forward)

    def __reduce__(self) -> tuple[Any, ...]:
        return load_method, (FORMAT_VERSION, self.module)

    def _read(self, forward: Any) -> None:
        self.forward, self.known_loss = forward, KnownLoss()
        self.head_name, self.refusal = reading.read(forward)

    def obstacle(self, module: nn.Module) -> str | None:
        """Why the loss cannot be fused, as the model is now."""
        if type(module).forward is not self.forward:
            if is_dynamo_compiling():
                return "its forward has been replaced"
            self._read(type(module).forward)
        if self.refusal:
            return self.refusal
        if not self.known_loss.matches(module.loss_function):
            return "its loss is not transformers' own for causal language models"
        return head.obstacle(getattr(module, self.head_name, None))

    def run(self, module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not _wants_only_a_loss(module, args, keywords) or self.obstacle(module):
            return type(module).forward(module, *args, **keywords)
        view = _ModelView(module, self.head_name, self.known_loss.outer)
        output = type(module).forward(view, *args, **keywords)
        if type(output) is tuple:  # by a default of its own
            return tuple(computed(x) for x in output)
        if not isinstance(getattr(output, "logits", None), DeferredLogits):
            return output
        logits = None if "loss" in output else output.logits.computed()
        return type(output)(**{name: x for name, x in output.items() if name != "logits"}, logits=logits)


def _wants_only_a_loss(module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether the logits may be dropped. Evaluation needs them for metrics, and a tuple must hold them."""
    if keywords.get("labels") is None or len(args) > 1 or not (module.training or torch.is_grad_enabled()):
        return False
    by_default = getattr(getattr(module, "config", None), "return_dict", True)
    return bool(by_default) and keywords.get("return_dict") in (None, True)


class _ModelView:
    """The model, with its output layer and loss replaced. It is not modified, so threads can share it."""

    def __init__(self, module: nn.Module, head_name: str, plain_loss: Any) -> None:
        self._viewed, self._head_name, self._plain_loss = module, head_name, plain_loss

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._viewed, name)
        return head.DeferringHead(value) if name == self._head_name else value

    def loss_function(self, *args: Any, **keywords: Any) -> Any:
        return causal_loss(self._plain_loss, *args, **keywords)


def load_method(version: int, module: nn.Module) -> LossMethod:
    """Pickled models name this function. The module has none of its attributes yet."""
    if version != FORMAT_VERSION:
        raise ValueError(f"this model's fused loss has format {version!r}, which needs a newer anygemm")
    method = LossMethod(module)
    method.install()
    return method


def take(model: nn.Module) -> str | None:
    """Fuses the loss of each language model in this one. If that is none, it says why."""
    reasons = []
    for module in filter(reading.has_a_loss_function, model.modules()):
        method = LossMethod(module)
        if is_patched(module, "forward") and not isinstance(installed(module, "forward"), LossMethod):
            reasons.append("its forward has been replaced, as a device_map does")
            continue
        if not (method.refusal or is_patched(module, "forward")):  # else a Trainer has wrapped our method
            method.install()
        reasons.append(method.obstacle(module) or "")
    if not reasons:
        return "it has no loss_function, as transformers' models have"
    return reasons[0] if all(reasons) else None


def give_back(module: nn.Module) -> None:
    if isinstance(method := installed(module, "forward"), LossMethod):
        method.remove()


def described(module: nn.Module) -> str | None:
    """For `report`, if the module's loss was taken."""
    method = installed(module, "forward")
    if not isinstance(method, LossMethod):
        return None
    if reason := method.obstacle(module):
        return f"not fused, since {reason}"
    return f"{method.head_name} + cross-entropy, in large training calls that are given labels"
