"""Epilogues, each written once for both `anygemm.ops` and the oracle's formulas."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple


class Epilogue(NamedTuple):
    function: Callable  # (ops, z, *args)
    # For each argument a number, or "axes:dtype". The axes are "m", "n", "1", "h" (N / 2), "q" (N / 4),
    # "w" (2N) and "*" (the batch). The type is that of `c` and `bias` unless it is named.
    args: tuple = ()
    splits: int = 0  # N must be a multiple of 2**splits
    outputs: int = 1
    rank: int = 2  # the least that the result may have
    has_maximum: bool = False  # or another choice, which needs an element
    columns: int = 0  # the least N
    indices: tuple = ()  # the outputs that are indices


def sum_of_parts(ops, z, splits):
    parts = [z]
    for _ in range(splits):
        parts = [half for part in parts for half in ops.split(part)]
    return sum(parts[1:], parts[0])


def _arithmetic(ops, z, rows, columns):
    return (
        (1 - z * rows) / (2 + columns**2)
        - ops.abs(-z) ** 3
        + ops.maximum(z, rows)
        - ops.minimum(columns, 0.5)
    )


def _transcendental(ops, z):
    positive = ops.abs(z) + 1
    return (
        ops.log(positive) + ops.sqrt(positive) * ops.rsqrt(positive + 1) + ops.exp(-positive) + positive**-1.5
    )


def _conditions(ops, z, full, mask):
    chosen = ((full > 0) & ~(full >= 1)) | (mask & (full != 0.5)) | (full == -1) | (z < -2)
    return ops.where(chosen, z, ops.where(full <= -0.25, -1.0, full))


def _relu_backward(ops, z, before):
    gradient = ops.where(before > 0, z, 0)
    return gradient, ops.sum(gradient, axis=-2)


def _gelu_backward(ops, z, before):
    density = ops.exp(-0.5 * before * before) / math.sqrt(2 * math.pi)
    gradient = z * (0.5 + 0.5 * ops.erf(before / math.sqrt(2)) + before * density)
    return gradient, ops.sum(gradient, axis=-2)


def _swiglu(interleaved):
    def swiglu(ops, z, scale):
        gate, up = ops.split(z, interleaved=interleaved)
        return ops.silu(gate) * up * scale

    return Epilogue(swiglu, ("h",), splits=1)


def _swiglu_keeping_input(ops, z):
    gate, up = ops.split(z)
    return ops.silu(gate) * up, z


def _glu_backward(interleaved):
    def glu_backward(ops, z, before):
        gate, up = ops.split(before, interleaved=interleaved)
        return ops.join(ops.where(gate > 0, z * up, 0), z * ops.relu(gate), interleaved=interleaved)

    return Epilogue(glu_backward, ("*mw",))


def _rotation(split_interleaved, join_interleaved):
    def rotate(ops, z, cosine, sine):
        x, y = ops.split(z, interleaved=split_interleaved)
        return ops.join(x * cosine - y * sine, x * sine + y * cosine, interleaved=join_interleaved)

    return Epilogue(rotate, ("mh", "mh"), splits=1)


def _split_reduced(ops, z):
    x, y = ops.split(z, interleaved=True)
    return ops.sum(x * y, axis=-2), ops.max(x - y, axis=-1)


def _sum_of_all_but_columns(ops, z):
    return ops.sum(z, axis=(-3, -2))


def _masked_loss(ops, z):
    row, column = ops.indices(z)
    return ops.logsumexp(ops.where(column <= row, z, -math.inf), -1), ops.sum(
        ops.where(column == 2, z, 0), -1
    )


ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "erf", "elu", "leaky_relu")

EPILOGUES = {
    **{
        name: Epilogue(lambda ops, z, name=name: getattr(ops, name)(z), rank=0)
        for name in (*ACTIVATIONS, "exp", "log")
    },
    "activations": Epilogue(
        lambda ops, z: tuple(getattr(ops, name)(z) for name in ACTIVATIONS), outputs=len(ACTIVATIONS)
    ),
    "parameters": Epilogue(lambda ops, z: ops.clip(ops.leaky_relu(z, 0.25) + ops.elu(z, 0.5), -0.5, 1.5)),
    "arithmetic": Epilogue(_arithmetic, ("m1", "n")),
    "transcendental": Epilogue(_transcendental),
    "conditions": Epilogue(_conditions, ("*mn", "mn:bool")),
    "broadcasts": Epilogue(
        lambda ops, z, scalar, rows, columns, each, full, x, i: (
            (z * scalar + rows) * columns + each * full * x + i
        ),
        (":float32", "*m1", "1n:float32", "*11", "mn", 0.75, 3),
    ),
    "scaled": Epilogue(lambda ops, z, rows, columns: z * rows * columns, ("m1:float32", "n:float32")),
    "column scales": Epilogue(lambda ops, z, columns: z * columns, ("n:float32",)),
    "requantise": Epilogue(lambda ops, z, scale, zero: ops.relu(z * scale) + zero, (0.002, -100)),
    "integer": Epilogue(lambda ops, z, rows: ops.maximum(z * 3 - rows, -ops.abs(z)), ("m1",)),
    "keep input": Epilogue(lambda ops, z: (ops.gelu(z), z), outputs=2),
    "keep mask": Epilogue(lambda ops, z: (ops.relu(z), z > 0), outputs=2),
    "relu backward": Epilogue(_relu_backward, ("*mn",), outputs=2),
    "gelu backward": Epilogue(_gelu_backward, ("*mn",), outputs=2),
    # Each is wrong if a tile's padded lanes count: those hold the bias, or zero.
    "row statistics": Epilogue(
        lambda ops, z: (z, ops.sum(z * z + 1, axis=-1), ops.max(-1 - ops.abs(z), axis=-1)),
        outputs=3,
        has_maximum=True,
    ),
    "column statistics": Epilogue(
        lambda ops, z: (ops.sum(z + 1, axis=-2), ops.max(-1 - ops.abs(z), axis=-2)),
        outputs=2,
        has_maximum=True,
    ),
    "totals": Epilogue(
        lambda ops, z: (z, ops.sum(z + 1), ops.max(-1 - ops.abs(z))), outputs=3, has_maximum=True
    ),
    "nearest": Epilogue(
        lambda ops, z: (ops.min(z + 9, -1), ops.argmin(z + 9, -1), ops.argmax(z - 9, -2)),
        outputs=3,
        has_maximum=True,
        indices=(1, 2),
    ),
    "best five": Epilogue(
        lambda ops, z: ops.topk(z - 9, 5), outputs=2, has_maximum=True, columns=5, indices=(1,)
    ),
    "masked loss": Epilogue(_masked_loss, outputs=2),
    "waves": Epilogue(lambda ops, z: ops.sin(z) * ops.cos(3 * z), rank=0),
    "sum of all but columns": Epilogue(_sum_of_all_but_columns, rank=3),
    "swiglu": _swiglu(False),
    "swiglu interleaved": _swiglu(True),
    "swiglu keeping input": Epilogue(_swiglu_keeping_input, splits=1, outputs=2),
    "glu backward": _glu_backward(False),
    "glu backward interleaved": _glu_backward(True),
    "rotate halves": _rotation(False, False),
    "rotate pairs": _rotation(True, True),
    "rotate halves to pairs": _rotation(False, True),
    "split reduced": Epilogue(_split_reduced, splits=1, outputs=2, has_maximum=True),
}


@functools.lru_cache(maxsize=64)
def epilogue_of(text):
    """A key of EPILOGUES, or source that defines `epilogue`, as the stress run writes it."""
    if text in EPILOGUES:
        return EPILOGUES[text]
    names = {"Epilogue": Epilogue}
    exec(text, names)
    return names["epilogue"]
