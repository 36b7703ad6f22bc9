"""What `torch.compile` sees of `einsum`: one operator, which expands into views and products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._core import dtypes
from ..._einsum import functions
from .._operator import product
from . import handoff


def _expanded(subscripts: str, operands: list[torch.Tensor], out_dtype: str | None, precision: Any) -> Any:
    return functions.run(subscripts, operands, None, out_dtype, precision)


product.library.define(
    "einsum(str subscripts, Tensor[] operands, str? out_dtype, str precision) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
product.library.impl("einsum", _expanded, "CompositeImplicitAutograd")
_run_outside_the_graph = torch.compiler.disable(functions.run)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _type_name(dtype: Any) -> str | None:
    return None if dtype is None else dtypes.parse(dtype, "out_dtype").name


def run(subscripts: Any, operands: Sequence[Any], out: Any, out_dtype: Any, precision: Any) -> Any:
    are_tensors = all(isinstance(x, torch.Tensor) for x in (*operands, *([] if out is None else [out])))
    fits = are_tensors and len(operands) > 0 and isinstance(subscripts, str) and isinstance(precision, str)
    if not fits or torch._C._are_functorch_transforms_active():
        return _run_outside_the_graph(subscripts, operands, out, out_dtype, precision)
    name = _type_name(out.dtype if out is not None and out_dtype is None else out_dtype)
    result = torch.ops.anygemm.einsum(subscripts, list(operands), name, precision)
    if out is not None and result.requires_grad:
        raise TypeError(handoff.NO_OUT)
    return product.with_out([result], out, False)
