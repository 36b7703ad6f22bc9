"""PyTorch modules that run on anygemm, and one line to put them into a model."""

from ._accelerate import accelerate, restore
from ._linear import Linear
from ._report import report

__all__ = ["Linear", "accelerate", "report", "restore"]
