"""A call with no product."""

from collections.abc import Sequence
from typing import Any

from .._core.imported import is_compiling
from .epilogue import trace_of
from .matmul import default_dispatcher
from .options import plain_options
from .request import MAP, operands_of
from .upper_layers import while_compiling


def run_map(
    x: Any, epilogue: Any = None, args: Sequence[Any] = (), *, out: Any = None, out_dtype: Any = None
) -> Any:
    """Compute `epilogue(x, *args)` in one pass, in the types of a product of two arrays like `x`."""
    if is_compiling():
        return while_compiling(operands_of(x), args, None, out, epilogue, MAP._replace(out_dtype=out_dtype))
    options = plain_options(trace_of(epilogue, len(args)), out_dtype, (), "ieee", False, False, MAP.map_types)
    return default_dispatcher.run_by_shortcut(operands_of(x, args=args), out, options)
