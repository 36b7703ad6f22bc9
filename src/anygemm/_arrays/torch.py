"""PyTorch tensors, on the CPU and on NVIDIA and AMD GPUs."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any

import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad

from .._core import dtypes
from .._core.errors import UnsupportedError
from .._core.problem import CPU, Device
from .._core.view import VECTOR_ALIGNMENT
from .._runtime import gpus, native, shortcuts
from .._runtime.shortcuts import Check, Checks, Kind, TensorAccess
from .layout import Layout
from .versions import require_supported

require_supported(torch)  # before any of its private names is read

FRAMEWORK = "torch"
RESULT_ALIGNMENT = VECTOR_ALIGNMENT

_UNREADABLE = object()  # a key under which no call is kept. None would be that of an absent operand.

_functorch = torch._C._functorch
address = torch.Tensor.data_ptr
_grad_is_enabled = torch.is_grad_enabled
_autocast_is_on = torch._C._is_any_autocast_enabled
dispatch_modes = torch._C._len_torch_dispatch_stack  # a tracer among them would not see a bare launch


def is_abstract(tensor: torch.Tensor) -> bool:
    """Whether only PyTorch's dispatcher can compute with it: a fake, meta or distributed tensor, say."""
    return bool(tensor.is_meta or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it is the stand-in of a `torch.func` transform that is running."""
    return bool(
        torch._C._are_functorch_transforms_active() and _functorch.is_functorch_wrapped_tensor(tensor)
    )


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def claims(tensor: torch.Tensor, is_first: bool) -> bool:
    needs_gradient = tensor.requires_grad and _grad_is_enabled()
    is_watched = _autocast_is_on() or dispatch_modes() or is_transformed(tensor) or torch._C._is_tracing()
    return bool(needs_gradient or is_watched or is_abstract(tensor) or has_tangent(tensor))


def inspect(tensor: torch.Tensor) -> tuple[Hashable, int]:
    try:
        pointer, strides, shape, dtype = tensor.data_ptr(), tensor.stride(), tensor.shape, tensor.dtype
        if pointer and (span := _span(shape, strides)):
            end = (tensor.storage_offset() + span) * dtype.itemsize
            if end > tensor.untyped_storage().nbytes():
                return _UNREADABLE, 0
    except (RuntimeError, TypeError):  # it has no storage, no strides or symbolic sizes: `layout` reports it
        return _UNREADABLE, 0
    key = (
        shape,
        strides,
        dtype,
        tensor.device,
        pointer % RESULT_ALIGNMENT if pointer else None,
        tensor.is_neg() or tensor.is_conj(),
        # No call is kept under a key in which this is true, so `claims` sees every such call.
        (tensor.requires_grad and _grad_is_enabled())
        or _autocast_is_on()
        or dispatch_modes()
        or (forward_ad._current_level >= 0 and has_tangent(tensor)),
    )
    return key, pointer


@lru_cache(maxsize=256)
def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements of storage a view reaches over, from its first."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def _check_storage(tensor: torch.Tensor, name: str) -> None:
    """Refuse a tensor whose storage has shrunk under it, as when FSDP frees a parameter."""
    try:
        held, span = tensor.untyped_storage().nbytes(), _span(tensor.shape, tensor.stride())
    except RuntimeError:  # it has no storage or no strides
        return
    if span and (needed := (tensor.storage_offset() + span) * tensor.itemsize) > held:
        raise TypeError(
            f"{name} is not a dense tensor with memory of its own: its storage is "
            f"{f'resized to {held} bytes' if held else 'empty'}, and it needs {needed} bytes"
        )


def is_plain(tensor: torch.Tensor) -> bool:
    return not (tensor.is_neg() or tensor.is_conj())


def plain(tensor: torch.Tensor) -> torch.Tensor:
    return converted(tensor, lambda stored: stored.resolve_conj().resolve_neg())


def converted(tensor: torch.Tensor, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Apply a conversion without expanding broadcast axes, unless each element needs its own gradient."""
    is_ordinary = tensor.layout is torch.strided and not (is_abstract(tensor) or is_transformed(tensor))
    if is_ordinary:
        _check_storage(tensor, "an operand")  # PyTorch's conversion would crash
    if not is_ordinary or 0 not in tensor.stride() or (tensor.requires_grad and _grad_is_enabled()):
        return convert(tensor)
    stored = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    return convert(stored).expand(tensor.shape)


def dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach()


def layout(tensor: torch.Tensor, name: str) -> Layout:
    device = our_device(tensor.device, name)
    if is_abstract(tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, with no memory to read; pass a plain tensor")
    _check_storage(tensor, name)
    key, pointer = inspect(tensor)
    if key is _UNREADABLE or tensor.is_nested or (pointer == 0 and tensor.numel()):
        raise TypeError(f"{name} is not a dense tensor with memory of its own: {_why_unreadable(tensor)}")
    if tensor.requires_grad and _grad_is_enabled():
        raise TypeError(
            f"{name} requires gradients, which a plan, `out` and a call on JAX arrays cannot give: "
            "use the result of matmul on tensors, or torch.no_grad(), or a detached tensor"
        )
    dtype = dtypes.parse(tensor.dtype, name)
    strides = tuple(stride * dtype.size for stride in tensor.stride())
    alignment = pointer | RESULT_ALIGNMENT
    return Layout(dtype, tuple(tensor.shape), strides, alignment & -alignment, device)


def _why_unreadable(tensor: torch.Tensor) -> str:
    if _functorch.is_legacy_batchedtensor(tensor):
        return "vectorize=True and is_grads_batched=True are not supported, but torch.func.jacrev is"
    if _functorch.is_functorch_wrapped_tensor(tensor):
        return "it belongs to a torch.func transform"
    if tensor.is_nested:
        return "it is nested"
    return "its storage is empty" if tensor.layout is torch.strided else f"its layout is {tensor.layout}"


def our_device(device: torch.device, name: str) -> Device:
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        raise UnsupportedError(
            f"{name} is on the device {device}; anygemm drives CPUs, and NVIDIA and AMD GPUs"
        )
    return gpus.runtime("hip" if torch.version.hip else "cuda").device(device.index)


def _torch_device(device: Device) -> torch.device:
    return torch.device("cpu") if device == CPU else torch.device("cuda", device.ordinal)  # on ROCm too


def allocator(shape: tuple[int, ...], dtype: dtypes.DType, device: Device) -> Callable[[], torch.Tensor]:
    if direct := _quick_allocator(device):
        strides = tuple(max(prod(shape[axis + 1 :]), 1) for axis in range(len(shape)))
        return partial(direct, shape, strides, getattr(torch, dtype.name))
    return partial(torch.empty, shape, dtype=getattr(torch, dtype.name), device=_torch_device(device))


@lru_cache
def _quick_allocator(device: Device) -> Any:
    """The allocator of PyTorch's compiled code, or None with several GPUs: it uses the current one."""
    kind = _torch_device(device).type
    is_the_only_one = kind == "cpu" or torch.cuda.device_count() == 1
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{kind}", None) if is_the_only_one else None


def stream_getter(device: Device) -> Callable[[], int]:
    if device.kind == "cpu":
        team_size: Callable[[], int] = torch.get_num_threads
        return team_size
    return partial(torch._C._cuda_getCurrentRawStream, device.ordinal)


def check(x: Any) -> Check | None:
    """What a shortcut asks of a tensor whose memory it reads, if it can read this one."""
    if type(x) not in _READABLE or not address(x) or address(x) % RESULT_ALIGNMENT:
        return None
    return Check(Kind.TENSOR, type(x), _span(x.shape, x.stride()), x.itemsize)


def checks(operands: Sequence[Check], tensors: Sequence[torch.Tensor], is_guarded: bool) -> Checks:
    """Adds what a shortcut asks of PyTorch, so that the call is none that it must see."""
    states = [(_grad_is_enabled, False)] * any(x.requires_grad for x in tensors)
    return Checks(operands, states + _UNWATCHED, _guards(tensors)) if is_guarded else Checks(operands, states)


def guarded(
    given: Sequence[Any], function: Callable[..., Any], only_with_gradients: bool = False
) -> Callable[..., Any]:
    """The function for dense tensors like these, of which any may be None. For others it gives None."""
    operands = [Check(Kind.ABSENT if x is None else Kind.TENSOR, type(x)) for x in given]
    states = [(_grad_is_enabled, True)] * only_with_gradients + _UNWATCHED
    return shortcuts.call_if(Checks(operands, states, _guards([x for x in given if x is not None])), function)


def _guards(tensors: Sequence[torch.Tensor]) -> list[Callable[..., bool]]:
    """PyTorch's compiler guards for these tensors, which take a sixth of the time of `inspect`.

    A guard compares type, device, shape, strides, `requires_grad` and whether autocast is on. It sees no
    address, storage, tangent or dispatch mode. A guard for several tensors refuses one that is passed twice.
    """
    guard = partial(torch._C._dynamo.guards.TensorGuards, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    are_distinct = len(set(map(id, tensors))) == len(tensors)
    return [guard(*tensors).check] if are_distinct else [guard(x).check for x in tensors]


def _let_shortcuts_read_tensors() -> tuple[type, ...]:
    """Let native code read tensors through PyTorch's stable C interface. Gives the classes it can read."""
    sample, names = torch.empty(0, device="meta"), ("numel", "data_ptr", "storage_size", "storage_offset")
    functions = native.addresses(ctypes.CDLL(torch._C.__file__), *(f"aoti_torch_get_{x}" for x in names))
    for offset in (object.__basicsize__, object.__basicsize__ + 8):  # older releases put a flag first
        if ctypes.c_size_t.from_address(id(sample) + offset).value == sample._cdata:
            types = torch.Tensor, torch.nn.Parameter
            # A guard ends the process if it meets a nested tensor.
            shortcuts.read_tensors_by(TensorAccess(types, offset, "is_nested", *functions.values()))
            return types
    return ()


_READABLE = _let_shortcuts_read_tensors()
_UNWATCHED: list[Any] = [(partial(getattr, forward_ad, "_current_level"), -1), (dispatch_modes, 0)]

# Autograd notices an overwritten input only by its version counter.
prepare_to_write = torch.autograd.graph.increment_version
note_writing = torch._C._increment_version  # the same for a tuple, with no Python


def to_bytes(tensor: torch.Tensor) -> bytes:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def from_host(array: NDArray[Any], device: Device) -> torch.Tensor:
    writable = array if array.flags.writeable else array.copy()  # PyTorch warns of any other
    return torch.from_numpy(writable).to(_torch_device(device))
