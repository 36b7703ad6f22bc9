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
]

if _typing.TYPE_CHECKING:
    from ._loss.function import linear_cross_entropy
else:

    def __getattr__(name: str) -> object:
        """The loss is imported on first use, so that other programs do not wait for it."""
        if name != "linear_cross_entropy":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._loss.function import linear_cross_entropy

        globals()[name] = linear_cross_entropy
        return linear_cross_entropy

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
