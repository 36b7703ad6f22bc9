"""Random operands for a case: NumPy arrays on the CPU, PyTorch tensors on a GPU."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import pack
from .._core import dtypes
from .._core.errors import UnsupportedError
from .._runtime.cuda import driver
from . import quantised
from .case import Case
from .fusions import FUSIONS

Operands = tuple[Any, ...]  # a, b, and the fusion's extras or the groups' offsets

_TENSOR_ALIGNMENT = 512


class _Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: dtypes.DType
    scale: float
    transposed: bool = False


def operand_sets(case: Case, device: str, count: int = 1) -> list[Operands]:
    """`count` sets with the same values, each in memory of its own."""
    copies = _host_copies if device == "cpu" else _tensor_copies
    columns: list[list[Any]] = []
    for seed, stored in enumerate(_storage(case)):
        if case.symmetric and seed == 1:
            columns.append([a.swapaxes(-1, -2) for a in columns[0]])
            continue
        if case.format and seed == 1:  # the check reads these values of b, and the contenders the codes
            arrays = _quantised_values(case, device, count)
        else:
            arrays = copies(stored, device, count, seed)
        columns.append([array.swapaxes(-1, -2) for array in arrays] if stored.transposed else arrays)
    if case.groups:
        ends = _group_ends(case)
        if device != "cpu":
            import torch

            ends = torch.from_numpy(ends).to(device)
        columns.append([ends] * count)
    return list(zip(*columns, strict=True))


def _quantised_values(case: Case, device: str, count: int) -> list[Any]:
    """Of b, as (..., N, K). On a GPU some peers multiply them as they are, so each set has its own."""
    values, columns = quantised.sample(case.format, case.k).values(), quantised.columns_of(case)
    if device == "cpu":
        return [values[columns]] * count
    import torch

    on_device = torch.from_numpy(values).to(device, getattr(torch, case.dtype))
    return [on_device[columns] for _ in range(count)]


def _group_ends(case: Case) -> Any:
    """Ragged groups are as a router's: some experts get several times their share, and some little."""
    weights = np.random.default_rng(0).exponential(size=case.groups) if case.ragged else np.ones(case.groups)
    return np.rint(np.cumsum(weights) / weights.sum() * case.m).astype(np.int32)


def empty_operands(case: Case, device: str) -> Operands:
    """Uninitialised operands, for planning. `b` is packed if the case says so."""
    arrays = []
    for shape, dtype, _, transposed in _storage(case):
        if device == "cpu":
            array = np.empty(shape, dtype.numpy)
        else:
            torch = gpu_torch()
            try:
                array = torch.empty(shape, dtype=getattr(torch, dtype.name), device=device)
            except torch.OutOfMemoryError:
                raise MemoryError(f"the GPU has no room for {dtype} of shape {shape}") from None
        arrays.append(array.swapaxes(-1, -2) if transposed else array)
    a, b, *extras = arrays
    return a, quantised.packed_like(case, a) if case.format else pack(b) if case.packed else b, *extras


def usable_device(asked: str | None) -> str:
    """The GPU by default, where there is one and PyTorch to hold its arrays."""
    has_gpu = driver.device_count() and importlib.util.find_spec("torch")
    device = asked or ("cuda" if has_gpu else "cpu")
    if device != "cpu":
        gpu_torch()
    return device


def call_keywords(case: Case, extras: Sequence[Any]) -> dict[str, Any]:
    """The keywords of `matmul` that the case needs, and no others."""
    keywords = FUSIONS[case.fusion].keywords(*extras)
    if case.dtype.startswith("float8"):
        keywords.setdefault("out_dtype", case.result_dtype)
    if case.precision != "ieee":
        keywords["precision"] = case.precision
    if case.invariant:
        keywords["invariant"] = True
    return keywords


def gpu_torch() -> Any:
    """PyTorch, which holds the command line's GPU arrays."""
    try:
        import torch
    except ImportError:
        raise UnsupportedError(
            "the command line makes its GPU arrays with PyTorch: pip install torch"
        ) from None
    if not torch.cuda.is_available():
        raise UnsupportedError(f"PyTorch {torch.__version__} finds no CUDA device")
    return torch


def _storage(case: Case) -> list[_Stored]:
    dtype = dtypes.BY_NAME[case.dtype]
    batch = (case.batch,) if case.batch > 1 else ()

    def factor(rows: int, columns: int, letter: str, scale: float) -> _Stored:
        shape = (columns, rows) if letter == "t" else (rows, columns)
        return _Stored((*batch, *shape), dtype, scale, letter == "t")

    # Products near 1 keep activations in their curved range; float8 has too few exponents to scale down.
    weight_scale = 1.0 if dtype.size == 1 else case.k**-0.5
    factors = (
        factor(case.m, case.k, case.layout[0], 1.0),
        factor(case.k, case.n, case.layout[1], weight_scale),
    )
    if case.groups:
        factors = factors[0], factors[1]._replace(shape=(case.groups, *factors[1].shape))
    sizes = {"m": case.m, "n": case.n, "1": 1}
    extras = (
        _Stored(tuple(sizes[axis] for axis in axes), dtypes.BY_NAME[name or case.dtype], scale)
        for axes, name, scale in FUSIONS[case.fusion].extras
    )
    return [*factors, *extras]


def _integer_range(dtype: dtypes.DType) -> tuple[int, int]:
    if dtype is dtypes.BOOL:
        return 0, 2
    return (-128, 128) if dtype.signed else (0, 256)


def _host_copies(stored: _Stored, device: str, count: int, seed: int) -> list[Any]:
    generator = np.random.default_rng(seed)
    values: Any
    if stored.dtype.kind in ("int", "bool"):
        values = generator.integers(*_integer_range(stored.dtype), stored.shape, dtype=np.int16)
    else:
        wide = stored.dtype.real.size == 8
        values = generator.standard_normal(stored.shape, np.float64 if wide else np.float32) * stored.scale
        if stored.dtype.kind == "complex":
            values = values * np.exp(2j * np.pi * generator.random(stored.shape))
    # Each copy starts on a cache line, as PyTorch's own tensors do.
    size = math.prod(stored.shape) * stored.dtype.size
    pitch = -(-size // 64) * 64
    memory = np.empty(count * pitch + 64, np.uint8)
    start = -memory.ctypes.data % 64
    rows = memory[start : start + count * pitch].reshape(count, pitch)[:, :size]
    rows[:] = values.astype(stored.dtype.numpy).reshape(-1).view(np.uint8)
    return [row.view(stored.dtype.numpy).reshape(stored.shape) for row in rows]


def _tensor_copies(stored: _Stored, device: str, count: int, seed: int) -> list[Any]:
    import torch

    torch.manual_seed(seed)
    if stored.dtype.kind in ("int", "bool"):
        values = torch.randint(*_integer_range(stored.dtype), stored.shape, dtype=torch.int16, device=device)
    else:
        drawn = torch.float64 if stored.dtype.real.size == 8 else torch.float32
        drawn = drawn.to_complex() if stored.dtype.kind == "complex" else drawn
        values = torch.randn(stored.shape, dtype=drawn, device=device).mul_(stored.scale)
    # One block for all, in which each copy is aligned as a tensor of its own would be.
    size = values.numel()
    pitch = -(-size // _TENSOR_ALIGNMENT) * _TENSOR_ALIGNMENT
    rows = torch.empty((count, pitch), dtype=getattr(torch, stored.dtype.name), device=device)[:, :size]
    rows.copy_(values.view(-1))
    return list(rows.unflatten(1, stored.shape).unbind())
