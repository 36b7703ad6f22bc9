"""Every kernel family compiles, keeps its arrays in registers, and takes the fields that Python packs."""

import re

import pytest

from anygemm._core import dtypes
from anygemm._core.graph import FLOAT_ONLY, GraphBuilder, Node, passthrough
from anygemm._core.problem import Output, Problem
from anygemm._core.reducers import SUM
from anygemm._planner.rewrites.maps import copy as copy_problem
from anygemm._runtime.cuda import fields, nvrtc

from . import toolchains
from .support import A100, B200, H100, L4, T4, dense, kernel, product


def padding_copy(device):
    return copy_problem(
        device, dense(0, "float16", 99, 1025), dense(1, "float16", 99, 1025, row_alignment=128)
    )


def transpose(device):
    return copy_problem(device, dense(0, "int8", 512, 256).transposed(), dense(1, "int8", 256, 512))


def permutation(device, dtype="float16"):
    source = dense(0, dtype, 24, 5, 700, 40).permuted((3, 1, 2, 0))
    return copy_problem(device, source, dense(1, dtype, *source.shape))


def column_sum(device):
    total = Output(dense(1, "float32", 4096).broadcast((512, 4096)), SUM)
    graph = passthrough("operand", [dtypes.FLOAT32])
    return Problem(device, (512, 4096), None, graph, (dense(0, "float32", 512, 4096),), (total,))


def every_function_and_store(device):
    builder = GraphBuilder()
    x = builder.add(Node("operand", dtypes.FLOAT32))
    y = x
    for op in (op for op in FLOAT_ONLY if op not in ("sin", "cos")):  # these take a stack for huge arguments
        y = builder.apply(op, *([x, y] if op == "div" else [y]))
    names = [name for name, dtype in dtypes.BY_NAME.items() if dtype.kind != "complex"]
    outputs = tuple(Output(dense(1, name, 64)) for name in names)
    return Problem(
        device, (64,), None, builder.finish([y] * len(names)), (dense(0, "float8_e4m3fn", 64),), outputs
    )


CASES = {
    "padding copy": (padding_copy, None),
    "transpose": (transpose, None),
    "permutation": (permutation, None),
    "column sum": (column_sum, None),
    "every function and store": (every_function_and_store, None),
    "decode": (lambda device: product(1, 4096, 4096, "bfloat16", device=device), "cuda:skinny"),
    "int8 weights": (lambda device: product(4, 4096, 4096, "float16", "int8", device=device), "cuda:skinny"),
    "decode nn": (
        lambda device: product(2, 4096, 4096, "float32", layout="nn", device=device),
        "cuda:skinny",
    ),
    "tiny": (
        lambda device: product(16, 16, 16, "float32", batch=(99,), layout="nn", device=device),
        "cuda:tiny",
    ),
    "tiled": (lambda device: product(999, 999, 999, "float32", device=device), "cuda:tiled-128"),
    "complex": (lambda device: product(99, 99, 99, "complex128", device=device), "cuda:tiled-64"),
}
TOOLCHAINS = [
    ("13", H100),
    ("13", A100),
    ("13", T4),
    ("13", B200),
    ("12.8", H100),
    ("12.8", T4),
    ("12.8", L4),
]


@pytest.mark.parametrize(("version", "device"), TOOLCHAINS, ids=lambda each: getattr(each, "name", each))
@pytest.mark.parametrize("case", CASES)
def test_compiles_without_spills(case, version, device, monkeypatch):
    toolchains.use(version, monkeypatch)
    make, algorithm = CASES[case]
    (step,) = kernel(make(device), algorithm=algorithm).steps
    _, size = fields.layout(step.fields)
    source = step.named_source
    source = source._replace(text=source.text + f"static_assert(sizeof(Parameters) == {size});")
    _, log = nvrtc.compile_with_log(source, device.capability)
    assert "warning" not in log
    assert re.findall(r"(\d+) bytes stack frame", log) == ["0"], log
