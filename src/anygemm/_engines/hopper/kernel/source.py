"""The generated headers that gemm.cuh includes: its constants, wgmma wrapper, epilogue and main loop."""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path

from ...._core.graph import Node
from ...._core.reducers import MAX
from ...._runtime.cuda import render
from ...._runtime.cuda.nvrtc import CudaSource
from ...._runtime.cuda.render import C_TYPES
from .. import wgmma
from .variants import MAX_STAGES, Family, KernelVariant

SPLITTING = CudaSource('#include "split.cuh"\n', Path(__file__).parent)
_FACTOR_MEMORIES = 2


@lru_cache(maxsize=256)
def source(kernel: KernelVariant) -> CudaSource:
    family, file = kernel.family, Path(__file__).with_name("gemm.cuh")
    return render.source(
        file,
        _constants(kernel),
        wgmma=_wgmma(family, kernel.tile.n),
        epilogue=_epilogue(kernel),
        loop=f'#include "loop_{family.loop}.cuh"\n',
    )


def _constants(kernel: KernelVariant) -> render.Constants:
    family, staging, ports = kernel.family, kernel.staging, kernel.family.ports
    return {
        "A": family.a,
        "B": family.b,
        "Sum": family.sum,
        "A_K_MAJOR": family.a_k_major,
        "B_K_MAJOR": family.b_k_major,
        "B_LINE_BYTES": kernel.b_line_bytes,
        "SPLIT_PRECISION": family.is_split,
        "PARTS": family.parts,
        "BATCH_AXES": family.batch_axes,
        "HAS_SUMMED_AXIS": family.has_summed_axis,
        "GROUPING": family.grouping,
        "FOLDS": family.folds,
        "FIRST_MIRRORED": _FACTOR_MEMORIES + (family.operands + len(ports)) // 2 if family.folds else 0,
        "TILE_M": kernel.tile.m,
        "TILE_N": kernel.tile.n,
        "TILE_K": kernel.tile_k,
        "PING_PONG": kernel.tile.ping_pong,
        "PRODUCERS": kernel.tile.producers,
        "MAX_STAGES": MAX_STAGES,
        "MAPS": 1 + family.parts + sum(port.has_map for port in ports),
        "MEMORIES": _FACTOR_MEMORIES + len(ports),
        "NUMBERS": max(family.numbers, 1),
        "PATCH_N": staging.patch_n,
        "LOAD_BYTES": staging.load_bytes,
        "LOADED_BYTES": staging.loaded_bytes,
        "STORE_BYTES": staging.store_bytes,
        "STORE_BUFFERS": kernel.store_buffers,
        "WARP_MEMORY": kernel.warp_memory,
        "WARP_BYTES": kernel.warp_bytes,
        "GROUP_BYTES": staging.group_bytes,
        "ROLLS_STRIPS": kernel.rolls_strips,
        "STORES_BY_TMA": any(port.kind == "TmaStore" for port in ports),
        "REDUCES_ROWS": family.reduces_rows,
        "REDUCES_COLUMNS": any(port.reduces_columns for port in ports),
    }


def _wgmma(family: Family, n: int) -> str:
    from_registers = family.loop == "converted"
    k_major = family.a_k_major, family.b_k_major
    return wgmma.wrapper(family.b if from_registers else family.a, family.b, n, from_registers, k_major)


def _epilogue(kernel: KernelVariant) -> str:
    family = kernel.family
    members, reducers, next_map = [], list[str](), 1 + family.parts
    for index, (port, offset) in enumerate(zip(family.ports, kernel.staging.offsets, strict=True)):
        first = f"Reducer{index}" if port.reducer else C_TYPES[port.stored]
        if port.reducer:
            reducers.append(
                render.reducer_struct(first, MAX if port.kind == "LogSumExp" else port.reducer, port.value)
            )
        parameters = f"{first}, {C_TYPES[port.value]}, {_FACTOR_MEMORIES + index}, {next_map}, {offset}"
        members.append(f"{port.kind}<{parameters}> port{index};")
        next_map += port.has_map

    def leaf(node: Node) -> str:
        if node.op == "acc":
            return f"convert<{C_TYPES[node.dtype]}>(parts[{node.value}])"
        if node.op == "operand":
            return f"convert<{C_TYPES[node.dtype]}>(port{node.value}.get(c, patch, i))"
        bits = f"c.p.numbers[{node.value}]"
        return f"__longlong_as_double({bits})" if node.dtype.kind == "float" else bits

    statements, results = render.render(family.graph, leaf, family.node_eps)
    statements += [
        f"port{index}.put(c, patch, i, {result});" for index, result in enumerate(results, family.operands)
    ]
    visits = " ".join(f"visit(port{index});" for index in range(len(members)))
    return "\n".join(
        [
            '#include "ports.cuh"\n#include "rankings.cuh"\n#include "reductions.cuh"',
            *reducers,
            "struct Epilogue {",
            *members,
            f"template <class Visit> DEVICE void each(Visit visit) {{ {visits} }}",
            "DEVICE void compute(const Context& c, Patch patch, int i, const Sum (&parts)[PARTS]) {",
            *statements,
            "}\n};",
        ]
    )
