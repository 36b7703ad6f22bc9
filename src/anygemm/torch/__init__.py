"""PyTorch modules that run on anygemm, and one line to put them into a model."""

from .._arrays import torch as _adapter  # noqa: F401  (it refuses a PyTorch that is too old)
from ._accelerate import accelerate, restore
from ._linear import Linear
from ._models.report import report
from ._quantised.quantize import quantize

__all__ = ["Linear", "accelerate", "quantize", "report", "restore"]
