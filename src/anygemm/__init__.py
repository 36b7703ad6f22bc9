"""One fused, fast matrix product for any array: `epilogue(alpha * (a @ b) + beta * c + bias)`."""

import typing as _typing

from . import formats, ops
from ._api.epilogue import epilogue
from ._api.grouped import grouped_matmul
from ._api.matmul import linear, matmul
from ._api.pack import Packed, pack
from ._api.plan import Plan, plan
from ._api.quantize import quantize
from ._core.errors import UnsupportedError
from ._core.version import VERSION as __version__
from ._gradients.linear import linear_backward
from ._runtime.threads import get_num_threads, set_num_threads

__all__ = [
    "Packed",
    "Plan",
    "UnsupportedError",
    "__version__",
    "einsum",
    "epilogue",
    "formats",
    "get_num_threads",
    "grouped_matmul",
    "linear",
    "linear_backward",
    "linear_cross_entropy",
    "matmul",
    "ops",
    "pack",
    "plan",
    "quantize",
    "set_num_threads",
    "tensordot",
]

if _typing.TYPE_CHECKING:
    from ._einsum.functions import einsum, tensordot
    from ._loss.function import linear_cross_entropy
else:

    def __getattr__(name: str) -> object:
        """These are imported on first use, so that other programs do not wait for them."""
        if name == "linear_cross_entropy":
            from ._loss.function import linear_cross_entropy as found
        elif name == "einsum":
            from ._einsum.functions import einsum as found
        elif name == "tensordot":
            from ._einsum.functions import tensordot as found
        elif name == "transpose":  # for opt_einsum alone, whose own stand-in fails on tensors
            from ._einsum.views import permuted

            return permuted
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = found
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
