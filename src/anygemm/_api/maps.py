"""A call with no product."""

import sys
from collections.abc import Sequence
from typing import Any

from .epilogue import trace_of
from .matmul import default_dispatcher
from .options import plain_options
from .request import MAP, operands_of
from .upper_layers import while_compiling


def run_map(
    x: Any, epilogue: Any = None, args: Sequence[Any] = (), *, out: Any = None, out_dtype: Any = None
) -> Any:
    """Compute `epilogue(x, *args)` in one pass, in the types of a product of two arrays like `x`."""
    if (compiler := sys.modules.get("torch.compiler")) and getattr(compiler, "is_dynamo_compiling", bool)():
        return while_compiling(operands_of(x), args, None, out, epilogue, MAP._replace(out_dtype=out_dtype))
    options = plain_options(trace_of(epilogue, len(args)), out_dtype, (), "ieee", False, False, MAP.map_types)
    return default_dispatcher.run_by_shortcut(operands_of(x, args=args), out, options)
