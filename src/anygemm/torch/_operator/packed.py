"""A packed matrix as an operator takes it: a tensor of its bytes, and a text that says how to read them."""

from __future__ import annotations

import ast
from functools import lru_cache
from math import isfinite, prod
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch

from ..._api.pack import Packed, geometry_of, packed_over
from ..._arrays import Layout
from ..._arrays import torch as adapter
from ..._core import dtypes
from ..._core.blocks import Blocks
from ..._core.panels import Panels
from ..._core.problem import CPU, Encoding

Flattened = tuple[torch.Tensor, str]
_ENCODINGS: dict[str, Any] = {kind.__name__: kind for kind in (Blocks, Panels)}

# By address and text. A call goes to the matrix itself, which may keep a plain copy for it.
_owners: WeakValueDictionary[tuple[int, str], Packed] = WeakValueDictionary()


class _Description(NamedTuple):
    layout: Layout  # on the CPU, since the tensor knows the device
    encoding: Encoding | None
    format: tuple[str, int] | None


def flattened(packed: Packed) -> Flattened:
    layout = packed._layout._replace(device=CPU)
    text = _written(_Description(layout, packed._encoding, packed._format))
    if packed._address:
        _owners.setdefault((packed._address, text), packed)
    return _memory_of(packed), text


def unflattened(memory: torch.Tensor, text: str) -> Packed:
    layout, encoding, format = _read(text)
    if adapter.is_abstract(memory):
        return packed_over(memory, 0, layout, encoding, format)
    # A tracer must meet this very tensor again.
    if not adapter.dispatch_modes() and (owner := _owners.get((memory.data_ptr(), text))):
        return owner
    if memory.data_ptr() % layout.alignment:  # it is a copy, as in an exported graph
        spare = memory.new_empty(len(memory) + layout.alignment)
        memory = spare[-spare.data_ptr() % layout.alignment :][: len(memory)].copy_(memory)
    layout = layout._replace(device=adapter.our_device(memory.device, "b"))
    return packed_over(memory, memory.data_ptr(), layout, encoding, format)


def values_of(packed: Packed) -> torch.Tensor:
    """As `unpack`, but on the device, and by steps that a graph can hold. It may be a view."""
    if packed.format:
        return torch.ops.anygemm.dequantised(*flattened(packed))
    dtype, memory = getattr(torch, packed.dtype), _memory_of(packed)
    if 0 in packed.shape:
        return memory.new_empty(packed.shape, dtype=dtype)
    return geometry_of(packed._encoding, packed._layout.dtype).matrix(memory.view(dtype), packed.shape)


def _dequantised(memory: torch.Tensor, text: str) -> torch.Tensor:
    """Decodes the matrix on the host, and copies it to the memory's device."""
    return torch.from_numpy(np.array(unflattened(memory, text).unpack(), order="C")).to(memory.device)


def _empty_values(memory: torch.Tensor, text: str) -> torch.Tensor:
    return memory.new_empty(_read(text).layout.shape, dtype=torch.float32)


_library = torch.library.Library("anygemm", "FRAGMENT")
_library.define(
    "dequantised(Tensor memory, str text) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)
_library.impl("dequantised", _dequantised, "CompositeExplicitAutograd")
torch.library.register_fake("anygemm::dequantised", _empty_values, lib=_library)


class _DeviceBytes:
    """GPU memory of the driver or of another framework, in the form that PyTorch can borrow."""

    def __init__(self, keeper: Any, address: int) -> None:
        self.keeper = keeper
        self.__cuda_array_interface__ = {
            "shape": (prod(keeper.shape),),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def _memory_of(packed: Packed) -> torch.Tensor:
    """The matrix's bytes as a tensor, with no copy. It keeps the memory alive, but not the matrix."""
    memory = packed._memory
    if isinstance(memory, np.ndarray):
        return torch.from_numpy(memory)
    if not isinstance(memory, torch.Tensor):
        device = torch.device("cuda", packed._layout.device.ordinal)
        return torch.as_tensor(_DeviceBytes(memory, packed._address), device=device)
    if not adapter.is_abstract(memory) and memory.is_inference():  # which autograd would refuse to save
        return memory.new_empty(0).set_(memory)
    return memory


@lru_cache(maxsize=1024)
def _written(description: _Description) -> str:
    """The description as text. It must be complete, since the compiler's cache outlives the process."""
    layout, encoding, format = description
    named = encoding and (type(encoding).__name__, *encoding)
    return repr(_as_literal((layout.dtype, layout.shape, layout.strides, layout.alignment, named, format)))


@lru_cache(maxsize=1024)
def _read(text: str) -> _Description:
    dtype, shape, strides, alignment, named, format = _from_literal(ast.literal_eval(text))
    encoding = named and _ENCODINGS[named[0]](*named[1:])
    return _Description(Layout(dtype, shape, strides, alignment, CPU), encoding, format)


def _as_literal(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_as_literal, value))
    if isinstance(value, float) and not isfinite(value):
        return {"float": str(value)}
    return {"dtype": value.name} if isinstance(value, dtypes.DType) else value


def _from_literal(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_from_literal, value))
    if isinstance(value, dict):
        return dtypes.BY_NAME[value["dtype"]] if "dtype" in value else float(value["float"])
    return value
