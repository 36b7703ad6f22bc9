"""The generated part of a kernel: its constants, a description of each port, and the epilogue.

A port is an operand or an output. chunk.cuh fetches and stores them.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

from ..._core.graph import Node
from ..._core.problem import Problem
from ..._core.view import VECTOR_BYTES, View
from . import render
from .fields import Field, Number, Pointer
from .nvrtc import CudaSource
from .sizes import aligned_width, integers

Access = Literal["STRIDED", "BROADCAST", "ALIGNED", "SHIFTED"]

_INCLUDES = '#include "activations.cuh"\n#include "indexing.cuh"\n'
_MOST_WIDE_PORTS = 16  # wide accesses to more would take NVRTC minutes


def widest_vector(problem: Problem) -> int:
    """The most neighbours along the last axis that fit one access, in every port that varies along it."""
    if len(problem.elementwise_views) > _MOST_WIDE_PORTS:
        return 1
    sizes = [view.dtype.size for view in problem.elementwise_views if view.strides[-1]]
    return VECTOR_BYTES // max(sizes, default=VECTOR_BYTES)


def operand_access(view: View, vector: int, axis: int = -1, may_be_aligned: bool = True) -> Access:
    if vector == 1:
        return "STRIDED"
    if view.strides[axis] == 0:
        return "BROADCAST"
    if may_be_aligned and aligned_width(view, axis) >= vector:
        return "ALIGNED"
    fills_words = vector * view.dtype.size >= 4
    return "SHIFTED" if view.is_contiguous_along(axis) and fills_words else "STRIDED"


def accesses(problem: Problem, vector: int) -> list[Access]:
    operands = [operand_access(view, vector) for view in problem.operands]
    widths = [aligned_width(output.view, -1) for output in problem.outputs]
    return [*operands, *("ALIGNED" if 1 < vector <= width else "STRIDED" for width in widths)]


def source(
    problem: Problem,
    file: Path,
    constants: render.Constants,
    vector: int = 1,
    access: Sequence[Access] | None = None,
    staged: Collection[int] = (),
    **headers: str,
) -> CudaSource:
    """The source of the kernel in `file`, whose threads take `vector` neighbouring elements at a time.

    No size appears in it, so problems of many shapes share one binary.
    """
    counts = {
        "RANK": len(problem.shape),
        "VECTOR": vector,
        "OPERANDS": len(problem.operands),
        "OUTPUTS": len(problem.outputs),
        "NUMBERS": len(problem.numbers),
    }
    ports = _ports(problem, access or accesses(problem, vector), staged)
    epilogue = _INCLUDES + ports + _epilogue(problem)
    return render.source(file, {**counts, **constants}, epilogue=epilogue, **headers)


def fields(problem: Problem) -> list[Field]:
    """The members of the kernels' `Elementwise`."""
    members: list[Field] = []
    for view in problem.elementwise_views:
        members += [Pointer(view), integers(*view.strides, *(end - view.offset for end in view.extent))]
    numbers: list[Field] = [Number(position, dtype) for position, dtype in enumerate(problem.numbers)]
    return members + (numbers or [integers(0)])


def _ports(problem: Problem, access: Sequence[Access], staged: Collection[int]) -> str:
    values = [view.dtype for view in problem.operands] + problem.result_types
    reducers = [None] * len(problem.operands) + [output.reducer for output in problem.outputs]
    return "".join(
        f"template <> struct Port<{index}> {{\n"
        f"  using Stored = {render.C_TYPES[view.dtype]};\n"
        f"  using Value = {render.C_TYPES[values[index]]};\n"
        f"  static constexpr int INDEX = {index}, STAGED = {int(index in staged)};\n"
        f"  static constexpr Access ACCESS = {access[index]};\n"
        f"  static constexpr bool REDUCES = {int(bool(reducer))};\n"
        f"{render.reducer_struct('Reducer', reducer, values[index]) if reducer else ''}"
        "};\n"
        for index, (view, reducer) in enumerate(zip(problem.elementwise_views, reducers, strict=True))
    )


def _epilogue(problem: Problem) -> str:
    is_complex = problem.product is not None and problem.product.accumulator.kind == "complex"

    def leaf(node: Node) -> str:
        if node.op == "operand":
            value = f"operand(Port<{node.value}>{{}})"
        elif node.op == "number":
            is_real = problem.numbers[node.value].kind == "float"
            value = f"numbers[{node.value}].{'real' if is_real else 'integer'}"
        elif is_complex:
            value = f"sums[{node.value // 2}].{'imaginary' if node.value % 2 else 'real'}"
        else:
            value = f"sums[{node.value}]"
        return f"convert<{render.C_TYPES[node.dtype]}>({value})"

    statements, results = render.render(problem.graph, leaf, render.node_eps(problem))
    stores = [
        f"result(Port<{port}>{{}}, {name});" for port, name in enumerate(results, len(problem.operands))
    ]
    return (
        "template <class Sums, class Operand, class Result>\n"
        "DEVICE void epilogue(Sums sums, const Number* numbers, Operand operand, Result result) {\n"
        + "".join(f"  {line}\n" for line in statements + stores)
        + "}\n"
    )
