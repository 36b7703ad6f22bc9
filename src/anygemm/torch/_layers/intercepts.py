"""Notices when someone has put their own code in the way of PyTorch's. That code must then run."""

from __future__ import annotations

import os
import types
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils._device import DeviceContext

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_LINEAR_FILE = nn.modules.linear.__file__
_LINEAR, _ADDMM = torch._C._nn.linear, torch._C._VariableFunctions.addmm


def is_pytorchs(function: Any) -> bool:
    """Whether the function is PyTorch's own. It checks the file, since a patch copies the original's name."""
    if type(function) is types.FunctionType:
        return function.__code__.co_filename.startswith(_TORCH_FOLDER) and not hasattr(
            function, "__wrapped__"
        )
    return type(function) is types.BuiltinFunctionType


def interception() -> str | None:
    """What stands between every linear layer and its product just now, if anything does."""
    if functional.linear is not _LINEAR or torch.addmm is not _ADDMM:
        return "torch.nn.functional.linear or torch.addmm is patched"
    if not hasattr(nn.Linear.forward, "__code__") or nn.Linear.forward.__code__.co_filename != _LINEAR_FILE:
        return "torch.nn.Linear.forward is patched"
    for depth in range(torch._C._len_torch_function_stack()):
        if not isinstance(torch._C._get_function_stack_at(depth), DeviceContext):  # it sets a default only
            return "a TorchFunctionMode is active"
    return None
