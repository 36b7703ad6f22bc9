"""Keeps what a layer derives from its weight, for as long as nobody can have written to the weight.

Version counters miss writes through `.data`. So the weight's storage is marked copy-on-write, a mark that any
access for writing removes. Only memory that PyTorch owns alone can be watched in this way.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, UntypedStorage, nn

from ..._arrays import torch as adapter

Derived = TypeVar("Derived")

_MADV_PAGEOUT = 21


class _Kept(NamedTuple):
    layout: Hashable  # of the weight within its storage
    value: Any


# A value goes when its layer does, or its weight's storage.
_kept: weakref.WeakKeyDictionary[UntypedStorage, weakref.WeakKeyDictionary[nn.Module, _Kept]]
_kept = weakref.WeakKeyDictionary()


def make_watchable(weight: Tensor) -> None:
    """Moves a weight that is mapped from a file, as a loaded model's are, into PyTorch's own memory."""
    if type(weight) is nn.Parameter and weight.is_cpu and weight.layout is torch.strided:
        storage = weight.untyped_storage()
        if not (storage.resizable() or storage.is_shared()):
            with torch.inference_mode(weight.is_inference()):  # so that it stays the kind of tensor it is
                weight.data = weight.data.clone()
            _page_out(storage)


def _page_out(storage: UntypedStorage) -> None:
    """Releases the pages of a mapped weight, since the model's other tensors keep the file mapped."""
    if sys.platform == "linux":
        start = storage.data_ptr() - storage.data_ptr() % mmap.PAGESIZE
        size = storage.data_ptr() + storage.nbytes() - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_PAGEOUT)


def derived(layer: nn.Module, weight: Tensor, derive: Callable[[Tensor], Derived]) -> Derived | None:
    """`derive(weight)`, kept between calls; or None if the weight cannot be watched."""
    storage = weight.untyped_storage()
    layout = weight.storage_offset(), weight.shape, weight.stride(), weight.dtype
    by_layer = _kept.get(storage)
    if by_layer is None or not torch._C._is_cow_tensor(weight):
        adapter.layout(weight, "a layer's weight")  # refuses a freed one, on which PyTorch would crash
        if not _mark(weight, storage):
            _kept.pop(storage, None)
            return None
        by_layer = _kept[storage] = weakref.WeakKeyDictionary()
    kept = by_layer.get(layer)
    if kept is None or kept.layout != layout:
        kept = by_layer[layer] = _Kept(layout, derive(weight))
        _mark(weight, storage)  # again, since our own kernels take the address as a writer does
    value: Derived = kept.value
    return value


def forget(layer: nn.Module) -> None:
    for storage, by_layer in list(_kept.items()):
        if by_layer.pop(layer, None) and not by_layer:
            _unmark(storage)


def _mark(weight: Tensor, storage: UntypedStorage) -> bool:
    if not storage.resizable() or (weight.is_cpu and (storage.is_shared() or weight.is_pinned())):
        return False
    try:
        torch._lazy_clone(weight)  # dropped at once, so the next write takes the memory back uncopied
    except RuntimeError:  # as for GPU memory that another process has opened
        return False
    storage.resize_ = functools.partial(_resize_unmarked, weakref.ref(storage))
    return True


def _unmark(storage: UntypedStorage) -> None:
    _kept.pop(storage, None)
    vars(storage).pop("resize_", None)
    storage.data_ptr()  # an access for writing


def _resize_unmarked(reference: weakref.ref[UntypedStorage], size: int) -> UntypedStorage:
    """FSDP frees weights by resizing them, and PyTorch corrupts a storage that is resized while marked."""
    storage = reference()
    assert storage is not None
    _unmark(storage)
    return storage.resize_(size)
