"""What `torch.compile` sees of a call: one operator, which expands into opaque products and gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..._api.matmul import checked_args, default_dispatcher
from ..._api.options import plain_options, summed_axes
from ..._api.request import Options
from ..._api.upper_layers import registered
from ..._core.problem import Precision
from ..._core.trace import IDENTITY, trace
from .. import _flags
from .._operator import product
from . import handoff
from .packed_inputs import graph_input

product.library.define("matmul" + product.SCHEMA, tags=(torch.Tag.pt2_compliant_tag,))
product.library.impl("matmul", handoff.run_flattened, "CompositeImplicitAutograd")
_described = torch.compiler.assume_constant_result(product.described)
may_round_float32 = torch.compiler.assume_constant_result(_flags.may_round_float32)


def _run_eagerly(operands: Sequence[Any], out: Any, options: Any) -> Any:
    return default_dispatcher.run(operands, out, plain_options(*options))


_run_outside_the_graph = torch.compiler.disable(_run_eagerly)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def layer_precision(device: torch.device, dtype: torch.dtype, invariant: bool) -> Precision | None:
    """None where a layer is better left to PyTorch. The compiler guards the TF32 flag by itself."""
    is_cuda, is_float32 = device.type == "cuda", dtype is torch.float32
    may_lose = is_float32 and not is_cuda and _flags.cpu_may_round_float32()
    if not invariant and (may_lose or not _flags.was_timed(device)):
        return None
    return _flags.float32_precision(is_cuda) if is_float32 else "ieee"


def _settled(number: Any) -> Any:
    """The value of a number that the compiler has made symbolic, since an epilogue needs a constant."""
    return number if isinstance(number, complex) else guard_scalar(number)


def run(operands: Sequence[Any], args: Any, offsets: Any, out: Any, function: Any, given: Options) -> Any:
    """Adds a call to the graph. The compiler traces the epilogue too, and guards the numbers it captures."""
    args = checked_args(args)
    if function is None and args:
        raise ValueError("args are passed to the epilogue, but there is no epilogue")
    recorded = IDENTITY if function is None else trace(function, len(args), settle=_settled)
    operands = [*operands, *args] if offsets is None else [*operands, *args, offsets]
    out_dtype = tuple(given.out_dtype) if isinstance(given.out_dtype, list) else given.out_dtype
    rest = (summed_axes(given.sum_batch), given.precision, given.invariant, given.is_grouped, given.map_types)
    fits = isinstance(operands[0], torch.Tensor) and product.fits_the_operator(operands)
    if not fits or torch._C._are_functorch_transforms_active():
        return _run_outside_the_graph(operands, out, (recorded, out_dtype, *rest))
    if out is not None and out_dtype is None:
        out_dtype = product.types_of(out)
    tensors, numbers, roles = product.separated(operands, graph_input)
    text = _described(roles, (recorded.instructions, recorded.results, recorded.several), out_dtype, *rest)
    results = torch.ops.anygemm.matmul(tensors, numbers, text)
    if out is not None and any(x.requires_grad for x in results):
        raise TypeError(handoff.NO_OUT)
    return product.with_out(results, out, recorded.several)


registered["torch.compile"] = run
