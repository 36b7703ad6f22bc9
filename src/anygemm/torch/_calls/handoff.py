"""Handles calls whose tensors involve autograd, autocast or a subclass such as DTensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..._api.dispatch import operand_names
from ..._api.matmul import default_dispatcher
from ..._api.request import Options
from ..._api.upper_layers import registered
from ..._arrays import to_array
from ..._arrays import torch as adapter
from ..._core import dtypes
from .._autograd import function, plain
from .._autograd.function import differentiable, needs_gradient
from .._operator.product import OPERAND_TYPES, as_list, compute, library, unflattened

NO_OUT = "out cannot be given where gradients are needed; use the result, or no_grad()"
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
AUTOCAST_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_ONE_BYTE_TYPES = [name for name, dtype in dtypes.BY_NAME.items() if dtype.size == 1]


def run(dispatcher: Any, operands: Sequence[Any], out: Any, raw_options: tuple[Any, ...]) -> Any:
    options = Options(*raw_options)
    outs = out if isinstance(out, tuple | list) else (out,)
    tensors = [x for x in (*operands, *outs) if isinstance(x, torch.Tensor)]
    refuse_what_cannot_follow(tensors)
    is_differentiated = needs_gradient(tensors)
    if dispatcher is not default_dispatcher:  # a plan, whose types are fixed
        if is_differentiated or any(map(adapter.is_abstract, tensors)):
            raise TypeError("a plan takes only plain tensors that need no gradients; use matmul")
        with torch._C._DisableAutocast(), _disable_current_modes():
            return dispatcher.run(operands, out, options)
    is_repeatable = is_differentiated and _can_take_a_shortcut(operands)
    if not options.is_map:
        operands = [*autocast(operands[:2], tensors[0].device.type), *operands[2:]]
    with torch._C._DisableAutocast():
        if any(map(is_distributed, tensors)):
            from .sharding import run_sharded

            return run_sharded(operands, out, options)
        if not is_differentiated:
            return compute(operands, out, options)
        if out is not None:
            is_transformed = any(map(adapter.is_transformed, tensors))
            raise TypeError("out cannot be given under torch.func" if is_transformed else NO_OUT)
        operands = [
            as_tensor(x, name) for x, name in zip(operands, operand_names(len(operands)), strict=True)
        ]
        results = differentiable(operands, options)
        if is_repeatable and not options.is_grouped:
            _add_shortcut(operands, options, results[0])
        return results if options.epilogue.several else results[0]


def _can_take_a_shortcut(operands: Sequence[Any]) -> bool:
    """Whether these operands need nothing but autograd: no autocast, transform, mode or subclass."""
    if torch._C._is_any_autocast_enabled() or torch._C._are_functorch_transforms_active():
        return False
    return not adapter.dispatch_modes() and all(x is None or is_ordinary(x) for x in operands)


def _add_shortcut(operands: Sequence[Any], options: Options, result: torch.Tensor) -> None:
    if plain.is_plain(operands, options):
        repeat = plain.for_these_layouts(operands, options, result)
    else:
        repeat = function.for_these_layouts(operands, options)
    tag, given = default_dispatcher.shortcuts.form(operands, None, options)
    default_dispatcher.shortcuts.add(tag, given, adapter.guarded(given, repeat, only_with_gradients=True))


def is_ordinary(x: Any) -> bool:
    """Whether it is a dense tensor of PyTorch's own classes, and belongs to no transform."""
    if type(x) not in PLAIN_TYPES or x.layout is not torch.strided:
        return False
    return not (x.is_nested or x.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(x))


def run_flattened(*flat: Any) -> list[torch.Tensor]:
    """`run`, for the arguments of an operator."""
    operands, options = unflattened(*flat)
    return as_list(run(default_dispatcher, operands, None, options))


def _product_with_autograd(tensors: list[torch.Tensor], *rest: Any) -> list[torch.Tensor]:
    """The operator's autograd kernel, so that an exported graph can be trained."""
    with torch._C._DisableAutocast():
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return run_flattened(tensors, *rest)
        operands, options = unflattened(tensors, *rest)
        with torch._C._AutoDispatchBelowAutograd():
            return as_list(compute(operands, None, options))


library.impl("product", _product_with_autograd, "Autograd")
registered["torch"] = run


def refuse_what_cannot_follow(tensors: Sequence[torch.Tensor]) -> None:
    if any(map(adapter.has_tangent, tensors)):
        raise TypeError("anygemm differentiates in reverse mode only, and a tensor has a forward tangent")
    if torch._C._is_tracing():
        raise TypeError(
            "torch.jit.trace cannot record anygemm's products; torch.export and torch.compile can"
        )
    if any(x.is_nested for x in tensors):
        raise TypeError("nested tensors are not supported: pass their values(), to matmul or grouped_matmul")


def autocast(factors: Sequence[Any], device_type: str) -> list[Any]:
    """The factors in autocast's type, if it is on. The other operands never need casting.

    Nothing is cast if one factor must stay in another type wider than a byte, as a packed matrix may.
    `torch.compile` traces this function for the loss.
    """
    if device_type not in ("cpu", "cuda") or not torch.is_autocast_enabled(device_type):
        return list(factors)
    dtype = torch.get_autocast_dtype(device_type)
    for x in factors:
        if not _follows_autocast(x):
            name = str(getattr(x, "dtype", "float64")).split(".")[-1]
            if name not in _ONE_BYTE_TYPES and f"torch.{name}" != str(dtype):
                return list(factors)
    return [_cast(x, dtype) if _follows_autocast(x) else x for x in factors]


def _follows_autocast(factor: Any) -> bool:
    return isinstance(factor, torch.Tensor) and factor.dtype in AUTOCAST_TYPES


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if torch.compiler.is_dynamo_compiling():  # which cannot trace the checks of its storage
        return tensor.to(dtype)
    return adapter.converted(tensor, lambda stored: stored.to(dtype))


def is_distributed(operand: Any) -> bool:
    return isinstance(operand, getattr(getattr(torch.distributed, "tensor", None), "DTensor", ()))


def as_tensor(operand: Any, name: str) -> Any:
    """Converts another framework's array to a tensor, since autograd saves only tensors."""
    if operand is None or isinstance(operand, OPERAND_TYPES):
        return operand
    array = operand.item() if isinstance(operand, np.generic) else operand
    if isinstance(array, np.ndarray | list | tuple):
        array = np.array(to_array(array, name)[0], order="C")
        dtype = getattr(torch, dtypes.parse(array.dtype, name).name)
        return torch.from_numpy(array.view(f"i{array.itemsize}") if array.itemsize < 4 else array).view(dtype)
    return torch.from_dlpack(array) if hasattr(array, "__dlpack__") else array
