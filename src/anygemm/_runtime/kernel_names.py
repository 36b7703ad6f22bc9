"""What a GPU kernel is called in a profile."""

from __future__ import annotations

from collections.abc import Sequence

from .._core.dtypes import DType
from .._core.problem import Problem


def kernel_name(
    engine: str, kind: str, tile: Sequence[int], inputs: Sequence[DType], outputs: Sequence[DType]
) -> str:
    """Such as anygemm_cuda_tiled_64x64_float16_int8_to_float16.

    The name is compiled in, so it must hold nothing that the rest of the source does not depend on.
    """
    reads, writes = ([dtype.name for dtype in dict.fromkeys(types)] for types in (inputs, outputs))
    return "_".join(["anygemm", engine, kind, "x".join(map(str, tile)), *reads, "to", *writes])


def name_for(problem: Problem, engine: str, kind: str, *tile: int) -> str:
    """The name of a kernel that reads the problem's factors, or a map's operands, as they are."""
    inputs = (problem.product.a, *problem.product.b) if problem.product else problem.operands
    outputs = [output.view.dtype for output in problem.outputs]
    return kernel_name(engine, kind, tile, [view.dtype for view in inputs], outputs)
