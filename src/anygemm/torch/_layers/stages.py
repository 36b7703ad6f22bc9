"""The epilogues of one layer of a chain: for inference, for training, and for the way back."""

from __future__ import annotations

import functools
import math
from typing import Any

from ... import ops
from ..._api.epilogue import trace_of
from ..._core.trace import IDENTITY, Epilogue, Trace, replay, trace
from ..._gradients import derivative

_SATURATED = 1e4  # every gate is exactly 0 or 1 from here on
_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715

RESIDUAL = trace(lambda z, other: z + other, 1)
_GELU, _GELU_TANH = trace_of(ops.gelu, 0), trace_of(ops.gelu_tanh, 0)


def _gelu(z: Any) -> tuple[Any, Any]:
    x = ops.maximum(z, -_SATURATED)
    near = ops.minimum(x, _SATURATED)
    gate = derivative.normal_cdf(near)
    return x * gate, near * ops.exp(near * near * -0.5 - 0.5 * math.log(2 * math.pi)) + gate


def _gelu_tanh(z: Any) -> tuple[Any, Any]:
    x = ops.maximum(z, -_SATURATED)
    near = ops.minimum(x, _SATURATED)
    linear, cubic = 2 * _TANH_SCALE, 2 * _TANH_SCALE * _TANH_CUBIC
    gate = ops.sigmoid(near * (near * near * cubic + linear))
    return x * gate, near * (near * near * (3 * cubic) + linear) * (gate - gate * gate) + gate


# Values and slopes that share their work, in half the instructions of the derived ones.
_WITH_SLOPE = {_GELU: _gelu, _GELU_TANH: _gelu_tanh}
_SPELLED_OUT = {
    trace(lambda x: 0.5 * x * (1.0 + ops.tanh(_TANH_SCALE * (x + _TANH_CUBIC * x**3.0))), 0): _GELU_TANH,
    trace(lambda x: x * 0.5 * (1.0 + ops.tanh(_TANH_SCALE * (x + _TANH_CUBIC * x**3.0))), 0): _GELU_TANH,
    trace(lambda x: x * 0.5 * (1.0 + ops.erf(x / math.sqrt(2.0))), 0): _GELU,
    trace(lambda z, other: other + z, 1): RESIDUAL,
}
# Their slopes fit float16 wherever their values do. That of `z / 1e-5` or `1 / z` does not.
_TAME = {
    IDENTITY,
    RESIDUAL,
    *(trace_of(function, 0) for function in (ops.relu, ops.gelu, ops.gelu_tanh, ops.silu)),
    trace(lambda z, other: ops.silu(z) * other, 1),
}


class Stage:
    """What follows a linear layer: an elementwise function of its result and perhaps one other tensor.

    Training stores the function's slopes beside its value, so the way back only multiplies.
    """

    def __init__(self, recorded: Trace) -> None:
        self.recorded = recorded
        self.is_linear = recorded in (IDENTITY, RESIDUAL)
        self.has_other = sum(op == "input" for op, _, _ in recorded.instructions) > 1
        # It joins the halves of a merged layer. Slopes have the result's shape, so only inference can.
        self.splits = any(op == "split" for op, _, _ in recorded.instructions)
        self.has_tame_slopes = recorded in _TAME
        self.has_relu = any(op == "maximum" for op, _, _ in recorded.instructions)
        self.inference = None if recorded == IDENTITY else Epilogue(lambda *inputs: replay(recorded, inputs))
        self.training = self.inference if self.is_linear else Epilogue(self._value_and_slopes)

    def _value_and_slopes(self, *inputs: Any) -> tuple[Any, ...]:
        if special := _WITH_SLOPE.get(self.recorded):
            return special(*inputs)
        return replay(self.recorded, inputs), *derivative.pullback(self.recorded, inputs, 1.0)


@functools.lru_cache(maxsize=256)
def stage(recorded: Trace) -> Stage:
    return Stage(_SPELLED_OUT.get(recorded, recorded))


@functools.cache
def times_slopes(has_relu: bool, with_column_sums: bool) -> Epilogue:
    """The backward epilogue of a stage. Where a ReLU is off, even an infinite gradient becomes zero."""

    def gradients(dh: Any, *slopes: Any) -> tuple[Any, ...]:
        terms = [ops.where(slope == 0, 0.0, dh * slope) if has_relu else dh * slope for slope in slopes]
        return (*terms, ops.sum(terms[0], axis=0)) if with_column_sums else tuple(terms)

    return Epilogue(gradients)
