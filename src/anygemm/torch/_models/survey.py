"""Finds the products in a model that are not ours, and says why each is not."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .._calls.handoff import PLAIN_TYPES
from .._layers.intercepts import interception
from .._layers.routes import FLOAT_TYPES
from .._linear import is_parametrised, settings_of
from .._quantised.weight import quantised_weights
from .._recording import bytecode
from .._recording.recognition import is_transposed
from .._recording.recorder import HOOKS
from .._recording.replacement import is_patched

_PRODUCTS = re.compile(
    r"@=?|(bi)?linear|matmul|(add|b|badd|_?grouped_|_scaled_)?mm|einsum|tensordot"
    r"|scaled_dot_product_attention|\w*attention_forward|ALL_ATTENTION_FUNCTIONS"
)
_HOLD_NO_FACTORS = (
    nn.Embedding,
    nn.EmbeddingBag,
    nn.LayerNorm,
    nn.RMSNorm,
    nn.utils.parametrize.ParametrizationList,
)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Untouched(NamedTuple):
    module: nn.Module
    reason: str
    misses_options: bool = True  # whether a user would expect `weights` and `invariant` to reach it


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def names_in(model: nn.Module) -> dict[nn.Module, str]:
    return {module: name or "the model" for name, module in model.named_modules()}


def called_modules(model: nn.Module) -> list[nn.Module]:
    """All but the layers that only hold weights for their parent, and those that TorchScript runs."""
    holders = {x.out_proj for x in model.modules() if type(x) is nn.MultiheadAttention}
    return [x for x in model.modules() if x not in holders and not isinstance(x, torch.jit.ScriptModule)]


def output_layers(model: nn.Module) -> set[nn.Module]:
    """The layers that turn a language model's hidden states into logits. Rounding those ruins some models."""
    tables = [x.weight for x in model.modules() if isinstance(x, nn.Embedding)]
    layers = [x for x in model.modules() if "weight" in x._parameters and is_transposed(x) is not None]
    found = {layer for layer in layers if any(layer.weight is table for table in tables)}
    for last in layers[-1:]:
        width = (last.out_features,) if nn.parameter.is_lazy(last.weight) else last.weight.shape[:1]
        found.update(last for table in tables if table.shape[:1] == width)
    return found.union(filter(layers.__contains__, map(_named_output_layer, model.modules())))


def _named_output_layer(module: nn.Module) -> Any:
    """The output layer that a Hugging Face model names, or None."""
    with contextlib.suppress(AttributeError, NotImplementedError):
        return module.get_output_embeddings()


def untouched(model: nn.Module) -> list[Untouched]:
    """Each module with a product that PyTorch computes, as the model is now."""
    by_parents = {layer: why for module in model.modules() for layer, why in _layers_not_called(module)}
    called, found = set(called_modules(model)), []
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            has_matrix = any(x.ndim > 1 for x in module.parameters(recurse=False))
            found += [Untouched(module, "TorchScript runs it; accelerate the model unscripted")] * has_matrix
        elif module not in called or quantised_weights(module):
            continue
        elif is_transposed(module) is None:
            found += filter(None, [_other_product(module)])
        elif reason := _why_not_ours(module) or by_parents.get(module):
            found.append(Untouched(module, reason))
    return found


def beyond_options(model: nn.Module) -> list[str]:
    names = names_in(model)
    missed = merged([f"{names[x.module]}: {x.reason}" for x in untouched(model) if x.misses_options])
    return missed if missed or any(map(settings_of, names)) else ["  it has no linear layers"]


def merged(entries: list[str]) -> list[str]:
    """Entries that differ only in the indices of their first name, as one."""
    groups: dict[str, list[str]] = {}
    for entry in entries:
        name, _, text = entry.partition(": ")
        pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
        groups.setdefault(f"{pattern}: {text}", []).append(entry)
    return [f"  {same[0]}" if len(same) == 1 else f"  {key} (x{len(same)})" for key, same in groups.items()]


def _why_not_ours(layer: nn.Module) -> str | None:
    if is_patched(layer, "forward"):
        return "its forward has been replaced, as a device_map does; load the model on one device"
    if is_parametrised(layer):
        return "its weight is computed by a parametrisation; remove that, and call accelerate again"
    if not settings_of(layer):
        return _why_not_taken(layer.weight) or "accelerate has not been called on it"
    return _why_not_taken(layer.weight, _has_hooks(layer)) or interception()


def _why_not_taken(weight: Any, has_hooks: bool = False) -> str | None:
    if weight.dtype not in FLOAT_TYPES:
        return f"its weight is {weight.dtype}, and only real floats of 16 bits or more are taken"
    if weight.layout is not torch.strided or not (weight.ndim == 2 or nn.parameter.is_lazy(weight)):
        return "its weight is not a dense matrix"
    if weight.device.type not in ("cpu", "cuda", "meta"):
        return f"it is on {weight.device}, and anygemm drives CPUs, and NVIDIA and AMD GPUs"
    # FSDP gathers a weight for each call, and a lazy layer makes it in the first.
    kind = type(weight)
    is_plain_when_called = kind.__name__ in ("DTensor", "UninitializedParameter") and has_hooks
    if kind not in PLAIN_TYPES and not is_plain_when_called:
        return f"its weight is a {kind.__name__}, for as long as it is not gathered into a plain tensor"
    return None


def _has_hooks(module: nn.Module) -> bool:
    return any(vars(x)[hooks] for x in module.modules() for hooks in HOOKS)


def _layers_not_called(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    if isinstance(module, nn.TransformerEncoderLayer) and _has_a_fast_path(module):
        why = (
            "in evaluation without gradients, the encoder's own fast path multiplies by its weight; "
            "torch.backends.mha.set_fastpath_enabled(False) turns that off"
        )
        yield from ((layer, why) for layer in (module.linear1, module.linear2))
    for child in _children_read_directly(module):
        yield child, f"{type(module).__name__} multiplies by its weight without calling it"


def layers_read_by_parents(model: nn.Module) -> set[nn.Module]:
    return {child for module in model.modules() for child in _children_read_directly(module)}


def _children_read_directly(module: nn.Module) -> Iterator[nn.Module]:
    code = _code_of(type(module))  # type: ignore[arg-type]
    for name, child in module.named_children():
        if name in code.only_weights_read and any(map(_PRODUCTS.fullmatch, code.names)):
            yield child


def _has_a_fast_path(layer: nn.Module) -> bool:
    attention = layer.self_attn
    is_allowed = torch.backends.mha.get_fastpath_enabled() and not (layer.training or _has_hooks(layer))
    fits = attention.batch_first and attention.in_proj_bias is not None and attention.num_heads % 2 == 0
    return bool(is_allowed and fits and layer.activation_relu_or_gelu)


def _other_product(module: nn.Module) -> Untouched | None:
    if isinstance(module, nn.MultiheadAttention):
        return Untouched(module, "it multiplies by its weights itself, those of out_proj included")
    if isinstance(module, nn.Linear):
        return Untouched(module, "its forward is not that of a plain linear layer")
    if isinstance(module, (*_CONVOLUTIONS, nn.RNNBase, nn.RNNCellBase)):
        return Untouched(module, f"a {type(module).__name__} is not a linear layer", False)
    if isinstance(module, _HOLD_NO_FACTORS):
        return None
    own = [(name, x) for name, x in module.named_parameters(recurse=False) if not nn.parameter.is_lazy(x)]
    matrices = " and ".join(name for name, x in own if sum(size > 1 for size in x.shape) > 1)
    code = _code_of(type(module))  # type: ignore[arg-type]
    multiplies = any(map(_PRODUCTS.fullmatch, code.names - module._modules.keys()))
    if matrices and "expert" in type(module).__name__.lower():
        return Untouched(module, f"its experts are stacked in {matrices}; anygemm.grouped_matmul takes those")
    if matrices and multiplies:
        return Untouched(module, f"it multiplies by {matrices} itself; use a linear layer, or anygemm.linear")
    if matrices:
        return Untouched(module, f"any product with {matrices}, which no linear layer holds", False)
    if multiplies:
        return Untouched(module, "the products that it makes itself, as attention does", False)
    return None


class _Code(NamedTuple):
    names: frozenset[str]  # of the attributes, globals and operators that forward and its methods use
    only_weights_read: frozenset[str]  # attributes that they use for nothing but `.weight` and `.bias`


@functools.lru_cache(maxsize=1024)
def _code_of(kind: Any) -> _Code:
    names, with_weight, otherwise, pending = {"forward"}, set[str](), set[str](), ["forward"]
    while pending:
        name = pending.pop()
        methods = [vars(base)[name] for base in kind.__mro__ if inspect.isfunction(vars(base).get(name))]
        for code in (getattr(inspect.unwrap(method), "__code__", method.__code__) for method in methods):
            pending += set(code.co_names) - names
            names.update(code.co_names)
            for instruction, following in itertools.pairwise(bytecode.instructions(code)):
                if instruction.opname == "BINARY_OP":
                    names.add(instruction.argrepr)
                elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    reads_weight = following.opname == "LOAD_ATTR" and following.argval in ("weight", "bias")
                    (with_weight if reads_weight else otherwise).add(instruction.argval)
    return _Code(frozenset(names), frozenset(with_weight - otherwise))
