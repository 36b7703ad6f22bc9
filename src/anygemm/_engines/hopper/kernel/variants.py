"""The compiled variants: a tile and a schedule, with all that follows from them. None depends on a size."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from ...._core.dtypes import BFLOAT16, BOOL, INT32, DType
from ...._core.graph import Graph
from ...._runtime.cuda import groups
from ...._runtime.cuda.render import node_eps
from ..forms import Form, MainLoop
from .ports import Port, Staging, choose_ports, lay_out

MAX_STAGES = 16
LINE_BYTES = 128
CONSUMER_WARPS = 8
_MAX_LOOP_BODY = 1500  # instructions; with the main loop, about what the instruction cache holds
# For a bfloat16 result, and for a finer one. Other operations take one.
_INSTRUCTIONS = {
    "gelu": (7, 10),
    "sigmoid": (5, 5),
    "tanh": (2, 12),
    "erf": (8, 16),
    "exp": (3, 8),
    "log": (4, 20),
    "sin": (100, 100),
    "cos": (100, 100),
    "div": (6, 12),
    "sqrt": (4, 10),
}


class BlockTile(NamedTuple):
    m: int
    n: int
    lines: int  # its depth in K, in 128-byte lines of the narrower factor
    ping_pong: bool

    def __str__(self) -> str:
        return f"{'pingpong' if self.ping_pong else 'cooperative'},tile={self.m}x{self.n}"

    @property
    def group_rows(self) -> int:
        return self.m if self.ping_pong else self.m // 2

    @property
    def producers(self) -> int:
        """How many threads issue loads. One cannot keep up with a small tile, and two slow a large one."""
        return 2 if self.m * self.n <= 64 * 128 else 1

    @property
    def sums(self) -> int:
        """How many sums each consumer thread holds in registers."""
        return self.group_rows * self.n // 128


# Narrow tiles are deep, or the barriers of a step would cost more than its arithmetic.
TILES: dict[MainLoop, tuple[BlockTile, ...]] = {
    "direct": (
        BlockTile(128, 256, 1, False),
        BlockTile(128, 192, 1, False),
        BlockTile(128, 128, 1, False),
        BlockTile(128, 192, 1, True),
        BlockTile(192, 128, 1, True),
        BlockTile(128, 160, 1, True),
        BlockTile(128, 128, 1, True),
        BlockTile(64, 128, 1, True),
        BlockTile(64, 64, 1, True),
        BlockTile(64, 32, 2, True),
        BlockTile(64, 96, 2, True),
        BlockTile(64, 112, 2, True),
    ),
    "promoted": (
        BlockTile(256, 128, 1, False),
        BlockTile(128, 192, 1, False),
        BlockTile(128, 128, 1, False),
        BlockTile(128, 64, 1, False),
        BlockTile(64, 64, 1, True),
        BlockTile(64, 32, 1, True),
    ),
    "converted": (BlockTile(128, 16, 1, False), BlockTile(128, 64, 1, False), BlockTile(128, 128, 1, False)),
}


class Family(NamedTuple):
    """All that a kernel's source depends on, but for the tile."""

    a: DType
    b: DType
    a_k_major: bool
    b_k_major: bool
    loop: MainLoop
    is_split: bool
    sum: DType
    parts: int
    batch_axes: int
    has_summed_axis: bool
    grouping: int
    folds: bool
    graph: Graph
    ports: tuple[Port, ...]
    operands: int  # the first so many ports are operands, and the rest outputs
    numbers: int
    node_eps: tuple[float, ...]
    instructions: float  # roughly, for one element of the result

    @property
    def reduces_rows(self) -> bool:
        return any(port.reduces_rows for port in self.ports)


def family_of(form: Form) -> Family:
    problem, product = form.problem, form.product
    ports, eps = choose_ports(problem), node_eps(problem)
    return Family(
        a=form.a.dtype,
        b=form.b.dtype,
        a_k_major=form.a.k_major,
        b_k_major=form.b.k_major,
        loop=form.loop,
        is_split=form.is_split,
        sum=INT32 if product.accumulator is BOOL else product.accumulator,
        parts=len(product.b),
        batch_axes=len(problem.batch),
        has_summed_axis=bool(product.summed) or form.is_split,
        grouping=groups.grouping(problem.groups),
        folds=form.folds,
        graph=problem.graph,
        ports=ports,
        operands=len(problem.operands),
        numbers=len(problem.numbers),
        node_eps=eps,
        instructions=_instructions(problem.graph, eps) + sum(port.instructions for port in ports),
    )


def _instructions(graph: Graph, node_eps: tuple[float, ...]) -> float:
    nodes = zip(graph.nodes, node_eps, strict=True)
    return sum(_INSTRUCTIONS.get(node.op, (1, 1))[eps < BFLOAT16.eps] for node, eps in nodes if node.inputs)


class KernelVariant(NamedTuple):
    family: Family
    tile: BlockTile
    tile_k: int
    width: int  # result columns of a tile
    staging: Staging
    store_buffers: int
    shared_limit: int

    @property
    def rolls_strips(self) -> bool:
        return self.family.instructions * self.tile.sums > _MAX_LOOP_BODY * self.family.parts

    @property
    def is_short_of_registers(self) -> bool:
        """Whether the sums leave too few of a consumer thread's 232 registers for the epilogue."""
        is_light = self.family.instructions <= 10 * self.family.parts and not self.staging.load_bytes
        return self.tile.sums >= 192 and not is_light

    @property
    def warp_bytes(self) -> int:
        return 2 * self.staging.load_bytes + self.store_buffers * self.staging.store_bytes

    @property
    def warp_memory(self) -> int:
        """Where the epilogue's shared memory starts. It ends at the limit."""
        barriers = 16 * (MAX_STAGES + CONSUMER_WARPS)
        used = CONSUMER_WARPS * self.warp_bytes + 2 * self.staging.group_bytes + barriers
        return (self.shared_limit - used) // 1024 * 1024

    def a_bytes(self, rows: int) -> int:
        return rows * self.tile_k * self.family.a.size

    @property
    def b_line_bytes(self) -> int:
        return 64 if not self.family.b_k_major and self.width % 64 else LINE_BYTES

    @property
    def b_bytes(self) -> int:
        return self.tile.n * self.tile_k * self.family.b.size

    @property
    def boxes(self) -> int:
        """How many TMA loads fill one stage."""
        family = self.family
        along_a = self.tile_k if family.a_k_major else self.tile.m
        along_b = self.tile_k * family.parts if family.b_k_major else self.tile.n
        return along_a * family.a.size // LINE_BYTES + along_b * family.b.size // self.b_line_bytes

    def stages(self, rows: int) -> int:
        """How many stages fit in shared memory, if `rows` of a's tile are loaded."""
        # wgmma may read this far past the last stage: see ring.cuh.
        overhang = max(self.width * LINE_BYTES, (2 * self.tile.m - rows) * LINE_BYTES - self.b_bytes)
        room = min(self.warp_memory, self.shared_limit - overhang)
        return min(MAX_STAGES, room // (self.a_bytes(rows) + self.b_bytes))


@lru_cache(maxsize=512)
def kernels_of(family: Family, shared_limit: int) -> tuple[KernelVariant, ...]:
    found = (_kernel(family, tile, shared_limit) for tile in TILES[family.loop])
    return tuple(kernel for kernel in found if kernel is not None)


def _kernel(family: Family, tile: BlockTile, shared_limit: int) -> KernelVariant | None:
    width, remainder = divmod(tile.n, family.parts)
    if remainder or width % (16 if family.b_k_major else 32):
        return None
    tile_k = tile.lines * LINE_BYTES // family.a.size
    per_column = family.instructions * tile.sums / tile.n
    patch_n = next((columns for columns in (64, 32) if columns * per_column <= _MAX_LOOP_BODY), 16)
    staging = lay_out(family.ports, tile.group_rows, width, patch_n)
    kernel = KernelVariant(family, tile, tile_k, width, staging, 2, shared_limit)
    # A second store buffer is worth less than a stage, until there are plenty of those.
    single = kernel._replace(store_buffers=1)
    if kernel.stages(tile.m) < min(single.stages(tile.m), 5):
        kernel = single
    return kernel if kernel.stages(tile.m) >= 2 else None
