"""The rule that leaves layers to PyTorch where we cannot win. It reads the cost model, and times nothing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._api.request import Operand, Options, Request, translate
from ..._arrays import Layout
from ..._arrays import torch as adapter
from ..._core import dtypes
from ..._core.problem import Device, Precision
from ..._core.trace import IDENTITY
from ..._core.view import VECTOR_ALIGNMENT
from ..._planner.rewrites.simplify import simplified
from ..._planner.select import Choice, engine_of, select
from .. import _flags
from .chain import Link

# The least that products must take, going forward, to hide the Python that PyTorch's layers do not run.
LEAST_SECONDS = 100e-6
# Up to here a GPU is decoding, so each M comes again. A prompt's is new, and takes a model milliseconds.
MOST_REPEATED_ROWS = 64


class Estimate(NamedTuple):
    seconds: float
    is_pytorchs_kernel: bool  # cuBLASLt runs it, and on the same memory


def can_win(x: Tensor, links: Sequence[Link], weights: Sequence[Tensor], is_fused: bool) -> bool:
    """Whether float layers with no options are large enough. See `declined` for what this may read."""
    if not all(weight.numel() for weight in weights):
        return False
    # Autocast or TF32 may be on, so a GPU's layers are sized as if they ran at the highest rate.
    dtype = torch.bfloat16 if x.is_cuda else x.dtype
    seconds = sum(each.seconds for each in _estimates(x, dtype, "ieee", links, weights))
    threads = torch.get_num_threads() if x.is_cpu else None
    return repays(seconds, _rows(x), is_fused, _flags.is_training(), threads)


def repays(seconds: float, rows: int, is_fused: bool, is_training: bool, threads: int | None) -> bool:
    """Whether products this long are worth our overhead. `threads` is None on a GPU."""
    if seconds / (threads or 1) >= LEAST_SECONDS:
        return True
    if threads is None:
        return rows <= MOST_REPEATED_ROWS and not is_training
    return is_fused or not is_training


def gains_nothing(x: Tensor, dtype: torch.dtype, links: Sequence[Link], weights: Sequence[Tensor]) -> bool:
    """Whether layers that fuse nothing, and compute in `dtype`, would only start PyTorch's own kernel."""
    if _rows(x) <= MOST_REPEATED_ROWS:  # the host sets the pace there, and starts ours no later
        return False
    precision = _flags.float32_precision(x.is_cuda) if dtype is torch.float32 else "ieee"
    return any(each.is_pytorchs_kernel for each in _estimates(x, dtype, precision, links, weights))


def _rows(x: Tensor) -> int:
    """The number of rows, rounded up to a power of two so that few sizes need an estimate."""
    return 1 << (int(x.numel() // x.shape[-1]) - 1).bit_length()


def _estimates(
    x: Tensor, dtype: torch.dtype, precision: Precision, links: Sequence[Link], weights: Sequence[Tensor]
) -> list[Estimate]:
    common = adapter.our_device(x.device, "a layer"), dtypes.parse(dtype, "a layer"), precision, _rows(x)
    return [estimate(*common, link, *weight.shape) for link, weight in zip(links, weights, strict=True)]


@functools.lru_cache(maxsize=1024)
def estimate(
    device: Device, dtype: dtypes.DType, precision: Precision, rows: int, link: Link, *of_weight: int
) -> Estimate:
    """The cost of a layer on dense tensors. It ignores tuning, so that a checkpoint repeats its route."""

    def matrix(height: int, width: int, by_columns: bool = False) -> Layout:
        strides = (dtype.size, height * dtype.size) if by_columns else (width * dtype.size, dtype.size)
        return Layout(dtype, (height, width), strides, adapter.RESULT_ALIGNMENT, device)

    k, n = of_weight[::-1] if link.is_transposed else of_weight
    operands: dict[str, Operand] = {"a": matrix(rows, k), "b": matrix(k, n, link.is_transposed)}
    if link.stage.has_other:
        operands["args[0]"] = matrix(rows, n)
    recorded = IDENTITY if link.stage.splits and n % 2 else link.stage.recorded
    options = Options(recorded, None, (), precision, False)
    problem = translate(Request(operands, (), options, False, adapter.RESULT_ALIGNMENT)).problem
    algorithm = select(simplified(problem)[0], Choice(is_tuned=False)).algorithm
    is_aligned = not (k * dtype.size % VECTOR_ALIGNMENT or n * dtype.size % VECTOR_ALIGNMENT)  # or we pad
    return Estimate(algorithm.seconds, is_aligned and engine_of(algorithm.name) == "cublaslt")
