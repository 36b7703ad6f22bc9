"""One fused, fast matrix product for any array: `epilogue(alpha * (a @ b) + beta * c + bias)`."""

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
    "matmul",
    "ops",
    "pack",
    "plan",
    "quantize",
    "set_num_threads",
]
