"""The operands and options of a loss, and their checks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from .._api.pack import Packed
from .._arrays import to_array
from .._core import dtypes
from .._core.dtypes import DType
from .._core.problem import CPU

NAMES = ("x", "weight", "target", "bias", "class_weight")
_FLOATS = ("float16", "bfloat16", "float32", "float64")


class Settings(NamedTuple):
    reduction: str
    ignore_index: int
    label_smoothing: float
    temperature: float
    softcap: float | None
    z_loss: float


class Shard(NamedTuple):
    """The part of the vocabulary that one rank holds."""

    first: int
    classes: int  # of all the ranks
    widest: int  # of the ranks' parts. It sets the size of a band, on which they must agree.
    summed: Callable[[Any], Any]  # across the ranks
    logsumexp: Callable[[Any], Any]


class Call(NamedTuple):
    x: Any
    weight: Any
    target: Any
    bias: Any
    class_weight: Any
    settings: Settings
    shard: Shard | None = None

    @property
    def width(self) -> int:
        """The number of classes in `weight`: all of them, or this rank's share."""
        return weight_shape(self.weight)[0]

    @property
    def classes(self) -> int:
        return self.shard.classes if self.shard else self.width

    @property
    def logit_type(self) -> DType:
        of_x = type_of(self.x)
        if isinstance(self.weight, Packed) and self.weight.format:
            return of_x
        return dtypes.product_typing(of_x, type_of(self.weight)).result or of_x

    @property
    def sum_type(self) -> DType:
        return dtypes.FLOAT64 if self.logit_type is dtypes.FLOAT64 else dtypes.FLOAT32


def type_of(array: Any) -> DType:
    if not hasattr(array, "dtype"):  # an opened DLPack array
        found: DType = array.layout.dtype
        return found
    return dtypes.parse(array.dtype, "an operand")


def weight_shape(weight: Any) -> tuple[int, ...]:
    return tuple(weight.shape)[::-1] if isinstance(weight, Packed) else tuple(weight.shape)


def converted_operands(operands: Sequence[Any], convert: Callable[[Any, str], Any]) -> list[Any]:
    """Applies `convert(operand, name)` to each operand, except those that are None and a packed weight."""
    return [
        x if x is None or (name == "weight" and isinstance(x, Packed)) else convert(x, name)
        for x, name in zip(operands, NAMES, strict=True)
    ]


def checked_settings(given: Settings) -> Settings:
    reduction, ignore_index, smoothing, temperature, softcap, z_loss = given
    if not isinstance(reduction, str) or reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if not isinstance(ignore_index, (int, Integral)):
        raise TypeError(f"ignore_index must be an integer, not a {type(ignore_index).__name__}")
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index must fit int64, but is {ignore_index}")
    smoothing, z_loss = _number(smoothing, "label_smoothing"), _number(z_loss, "z_loss")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {smoothing}")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, not {z_loss}")
    softcap = None if softcap is None else _positive(softcap, "softcap")
    return Settings(
        reduction, int(ignore_index), smoothing, _positive(temperature, "temperature"), softcap, z_loss
    )


def _number(value: Any, name: str) -> float:
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, not a {type(value).__name__}")
    return float(value)


def _positive(value: Any, name: str) -> float:
    number = _number(value, name)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {number}")
    return number


def check_shapes(operands: Sequence[Any]) -> None:
    x, weight, target, bias, class_weight = operands
    of_x, of_weight, of_target = tuple(x.shape), weight_shape(weight), tuple(target.shape)
    if not of_x or len(of_weight) != 2 or of_weight[1] != of_x[-1] or of_target != of_x[:-1]:
        raise ValueError(
            "x, weight and target must have the shapes (..., K), (N, K) or that of pack(weight.T), and "
            f"(...), but have {of_x}, {tuple(weight.shape)} and {of_target}"
        )
    if of_weight[0] == 0:
        raise ValueError("weight must have at least one class")
    for name, vector in (("bias", bias), ("class_weight", class_weight)):
        if vector is not None and tuple(vector.shape) != of_weight[:1]:
            raise ValueError(
                f"{name} must have shape {of_weight[:1]}, one for each class, not {tuple(vector.shape)}"
            )


def check_types(call: Call) -> None:
    for name, array in zip(NAMES, call, strict=False):
        if array is None or (name == "weight" and isinstance(array, Packed) and array.format):
            continue
        dtype = type_of(array)
        if name == "target" and "int" not in dtype.name:
            raise TypeError(f"target must hold the indices of classes, as integers, but is {dtype}")
        if name != "target" and dtype.name not in _FLOATS:
            raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, but is {dtype}")


def check_targets(call: Call) -> None:
    """Raises ValueError for a target that is not a class.

    Only on the CPU, since reading from a GPU would wait for it. There such a token's loss is NaN.
    """
    array, adapter = to_array(call.target, "target")
    layout = adapter.layout(array, "target")
    if layout.device != CPU:
        return
    target, ignored = np.frombuffer(adapter.to_bytes(array), layout.dtype.numpy), call.settings.ignore_index
    stray = target[((target < 0) | (target >= call.classes)) & (target != ignored)]
    if stray.size:
        raise ValueError(
            f"target holds {stray[0]}, which is neither a class from 0 to {call.classes - 1} "
            f"nor ignore_index, {ignored}"
        )
