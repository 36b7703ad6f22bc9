"""The permuting copy, on a GPU and on a NumPy model of its kernel that needs none."""

import math
import re

import numpy as np
import pytest
from conformance.backends import CUDA

from anygemm._core import dtypes
from anygemm._core.graph import passthrough
from anygemm._core.view import View
from anygemm._planner.rewrites.maps import copy

from .support import H100, dense, kernel, run_map

# Each is a type, and the source's shape and strides in elements. Two of its axes step through the same run.
WINDOWS = [
    ("uint16", (64, 9, 8, 24), (1, 1, 72, 1152)),
    ("uint8", (16, 2, 16, 40), (1, 64, 1, 128)),
    ("uint32", (12, 5, 4, 20), (1, 32, 1, 160)),
    ("uint16", (5, 8, 3, 16), (32, 2, 160, 1)),
]


def digits(flat, counts):
    """Takes one digit for each of the kernel's `Count`s, as it does."""
    for size, multiplier, shift in counts:
        rest = ((flat * multiplier >> 32) + flat) >> shift
        yield flat - rest * size
        flat = rest


def modelled(step, memory, target_bytes):
    """What permute.cuh stores, given the bytes of its source. A misaligned access fails an assertion."""
    header = dict(step.source.generated)["generated_constants.cuh"]
    constants = {name: int(value) for name, value in re.findall(r"(\w+) = u?(\d+);", header)}
    side, word, inner = constants["SIDE"], constants["Word"] // 8 * constants["WORDS"], constants["INNER"]
    *tables, source_row, target_row, units, boxes = step.fields[-1].value
    reading, writing = np.reshape(tables[: 10 * inner], (2, inner, 5))
    outer = np.reshape(tables[10 * inner :], (-1, 7))
    assert units <= step.block * constants["DEPTH"] and step.block <= constants["THREADS"]

    read, written = (np.stack([*digits(np.arange(units), x[:, :3])], 1) for x in (reading, writing))
    starts = np.minimum(np.stack([*digits(np.arange(boxes), outer[:, :3])], 1) * outer[:, 3], outer[:, 4])
    rows = np.arange(side)
    loads = (starts @ outer[:, 5])[:, None, None] + (read @ reading[:, 3])[:, None] + rows * source_row
    stores = (starts @ outer[:, 6])[:, None, None] + (written @ writing[:, 3])[:, None] + rows * target_row
    assert not (loads % (side * word)).any() and not (stores % (side * word)).any()

    row_bytes = np.arange(side * word).reshape(side, word)
    squares = memory[loads[..., None, None] + row_bytes]
    target = np.zeros(target_bytes, np.uint8)
    target[stores[..., None, None] + row_bytes] = squares.swapaxes(2, 3)[:, written @ writing[:, 4]]
    return target


def source_of(name, shape, strides):
    """Random memory that just holds the source, and the source's values."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = np.random.default_rng(0).integers(1, 256, span * np.dtype(name).itemsize, np.uint8).view(name)
    return memory, np.ndarray(shape, name, memory, 0, [stride * memory.itemsize for stride in strides])


def is_copied_by_the_model(name, shape, strides):
    """False if another kernel takes the copy."""
    memory, values = source_of(name, shape, strides)
    source = View(0, dtypes.BY_NAME[name], shape, values.strides, 0, 16)
    (step,) = kernel(copy(H100, source, dense(1, name, *shape))).steps
    if "permute" not in step.entry:
        return False
    assert modelled(step, memory.view(np.uint8), values.nbytes).tobytes() == values.tobytes()
    return True


def test_drawn_permutations():
    rng, copied = np.random.default_rng(0), 0
    for _ in range(200):
        sizes = [int(size) for size in rng.choice([2, 3, 4, 8, 13, 16, 24], rng.integers(3, 6))]
        if math.prod(sizes) <= 100_000:
            order, name = rng.permutation(len(sizes)), rng.choice(["uint8", "uint16", "uint32", "uint64"])
            strides = [math.prod(sizes[axis + 1 :]) for axis in order]
            copied += is_copied_by_the_model(name, tuple(sizes[axis] for axis in order), strides)
    assert copied > 60


@pytest.mark.parametrize(("name", "shape", "strides"), WINDOWS)
def test_sliding_windows(name, shape, strides):
    assert is_copied_by_the_model(name, shape, strides)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "shape", "strides"), WINDOWS)
def test_sliding_windows_on_a_gpu(name, shape, strides):
    name = "uint8" if name == "uint8" else name.removeprefix("u")  # PyTorch has few operations on the others
    memory, values = source_of(name, shape, strides)
    source = CUDA.torch.from_numpy(memory).cuda().as_strided(shape, strides)
    target = source.new_zeros(shape)
    run_map(passthrough("operand", [dtypes.BY_NAME[name]]), [source], [target])
    assert np.array_equal(target.cpu().numpy(), values)
