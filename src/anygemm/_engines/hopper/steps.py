"""Turns a chosen configuration into steps: copies, the kernel's launch, and the second pass of reductions."""

from __future__ import annotations

from math import prod

from ..._core.dtypes import BFLOAT16, FLOAT32, INT32, UINT8
from ..._core.problem import Device, Output
from ..._core.protocols import Copy, Schedule
from ..._core.sizes import ceil_div
from ..._core.view import View
from ..._runtime.cuda import groups
from ..._runtime.cuda.fields import Constant, Field, Number, Pointer, RowsField, TensorMap
from ..._runtime.cuda.launch import CudaStep
from ..._runtime.cuda.sizes import integers
from ..._runtime.kernel_names import kernel_name
from . import tma
from .forms import FactorAccess, Form
from .heuristics.grid import Config, TileGrid, launches_of, read_once, stream_k_bytes
from .heuristics.runs import runs_of
from .heuristics.workload import Workload, workload_of
from .kernel.ports import PATCH_ROWS, Port
from .kernel.source import SPLITTING, source
from .kernel.variants import CONSUMER_WARPS, LINE_BYTES, KernelVariant

_THREADS = 384
_STREAMING_INTENSITY = 150  # operations a byte
_PREFETCH_BYTES = 40 << 10  # for each block: about what memory delivers between two kernels
_SPLIT_THREADS = 256


def emit(form: Form, config: Config, schedule: Schedule) -> None:
    problem, kernel = form.problem, config.kernel
    work = workload_of(form)
    grid, run_tiles, slots = runs_of(work, config)
    a = _readable(form, form.a, form.product.a, schedule)
    b = [_readable(form, form.b, part.transposed(), schedule) for part in form.product.b]
    ports = kernel.family.ports
    outputs = zip(problem.outputs, ports[len(problem.operands) :], strict=True)
    targets = [
        _partial_results(output, port, kernel, slots, schedule) if output.reducer else output.view
        for output, port in outputs
    ]
    views = [*problem.operands, *targets]

    blocks = config.blocks
    stream_bytes = stream_k_bytes(grid.clusters * blocks, kernel.tile.m * kernel.tile.n, CONSUMER_WARPS)
    fields: list[Field] = [*_maps(form, config, grid, a, b, views)]
    for view in (a, b[0], *views):
        fields += [Pointer(view), Constant("q", (*view.strides[-2:], *_three(view.strides[:-2], 0)))]
    fields += [Number(*entry) for entry in enumerate(problem.numbers)] or [integers(0)]
    fields.append(Pointer(schedule.scratch(UINT8, (stream_bytes,))) if grid.streamed_tiles else integers(0))
    fields += groups.fields(problem.groups)

    description = (
        f"wgmma, {kernel.tile.m}x{kernel.tile.n}x{kernel.tile_k} tiles in {grid.stages} stages, "
        f"on {grid.clusters * blocks} blocks"
    )
    for launch in [grid] if problem.groups else launches_of(grid):
        schedule.emit(
            CudaStep(
                description,
                problem.device,
                source(kernel),
                _name(kernel),
                (blocks, grid.clusters),
                _THREADS,
                kernel.shared_limit,
                [*fields, _sizes(form, work, config, launch), Constant("i", (run_tiles, slots))],
                blocks,
                _rows_at(form, kernel, len(fields)),
            )
        )
    for output, partial in zip(problem.outputs, targets, strict=True):
        if output.reducer and output.reducer.k:
            count = slots * output.reducer.k
            values, columns = (partial.sliced(-1, start, count) for start in (0, count))
            halves = (
                x.with_axes([*x.axes[:-1], (1, 0), x.axes[-1]])
                for x in (values, columns._replace(dtype=INT32))
            )
            schedule.merge_candidates(problem, output, *halves)
        elif output.reducer:
            schedule.solve(schedule.second_pass(problem, [partial], [output]))


def _rows_at(form: Form, kernel: KernelVariant, sizes_field: int) -> list[RowsField]:
    """The fields to change for a smaller M, or none if the launch cannot be resized.

    The grid stays as it is, and TMA and the ports skip the rows past the end.
    """
    port_maps = range(sum(port.has_map for port in kernel.family.ports))
    if form.is_transposed:  # the caller's rows are the kernel's columns
        return [RowsField(sizes_field, 1), RowsField(1, 1)] if form.b.k_major and not port_maps else []
    of_ports = (RowsField(len(form.product.factors) + index, 1) for index in port_maps)
    return [RowsField(sizes_field, 0), RowsField(0, 1), *of_ports] if form.a.k_major else []


def _name(kernel: KernelVariant) -> str:
    family, tile = kernel.family, kernel.tile
    kind = "pingpong" if tile.ping_pong else "cooperative"
    outputs = [port.stored for port in family.ports[family.operands :]]
    return kernel_name("hopper", kind, (tile.m, tile.n, kernel.tile_k), (family.a, family.b), outputs)


def _maps(
    form: Form, config: Config, grid: TileGrid, a: View, b: list[View], views: list[View]
) -> list[TensorMap]:
    kernel, (cluster_m, cluster_n), _ = config
    grouped_axis = form.problem.groups.axis if form.problem.groups else None
    a_lines = grid.a_rows if form.a.k_major else kernel.tile_k
    b_lines = grid.b_columns if form.b.k_major else kernel.tile_k
    maps = []
    b_boxes = [(part, kernel.b_line_bytes, b_lines // cluster_m) for part in b]
    for view, line_bytes, lines in [(a, LINE_BYTES, a_lines // cluster_n), *b_boxes]:
        whole = tma.tensor_map(
            view, line_bytes // view.dtype.size, lines, rounds_to_tf32=view.dtype is FLOAT32
        )
        maps.append(tma.clipped(whole) if grouped_axis == "k" else whole)
    for view, port in zip(views, kernel.family.ports, strict=True):
        if port.has_map:
            whole = tma.tensor_map(view, kernel.staging.patch_n, PATCH_ROWS)
            maps.append(tma.clipped(whole) if grouped_axis == "rows" and port.is_staged else whole)
    return maps


def _sizes(form: Form, work: Workload, config: Config, grid: TileGrid) -> Constant:
    """The integers at the end of the kernel's `Arguments`."""
    problem, product, kernel = form.problem, form.product, config.kernel
    # Only a kernel that streams from memory gains by starting early; for others L2 is busy enough.
    is_memory_bound = problem.flops < _STREAMING_INTENSITY * problem.traffic and not problem.groups
    prefetch_steps = ceil_div(_PREFETCH_BYTES, kernel.a_bytes(grid.a_rows) + kernel.b_bytes) * is_memory_bound
    sizes = (
        *(problem.m, problem.n, product.k, grid.steps, grid.steps_per_term, *_three(problem.batch, 1)),
        *(*config.cluster, grid.tiles_m, grid.tiles_n, grid.tiles, grid.band),
        *(grid.streamed_tiles, grid.stream_share, grid.stages, grid.a_rows, grid.b_columns),
        *(prefetch_steps, *read_once(work, kernel)),
    )
    return Constant("i", sizes)


def _three(values: tuple[int, ...], filler: int) -> tuple[int, ...]:
    return (*values, filler, filler, filler)[:3]


def _readable(form: Form, factor: FactorAccess, view: View, schedule: Schedule) -> View:
    """The view that TMA loads for a factor, with its contiguous axis last. `view` has K last."""
    if not factor.k_major:
        view = view.transposed()
    if factor.copy_reason:
        view = schedule.copy(view, Copy(factor.copy_reason, FLOAT32 if form.is_split else factor.dtype))
    return _in_pieces(form.problem.device, view, schedule) if form.is_split else view


def _in_pieces(device: Device, view: View, schedule: Schedule) -> View:
    """Splits float32 into three bfloat16 pieces, which lie along a new axis before the rows."""
    *batch, rows, columns = view.stored_shape
    pieces = schedule.scratch(BFLOAT16, (*batch, 3, rows, columns), LINE_BYTES)
    quads_in_row = ceil_div(columns, 4)
    quads = prod(batch) * rows * quads_in_row
    fields: list[Field] = [
        Pointer(view),
        Pointer(pieces),
        Constant("q", (0, 0, *view.strides[:-1])[-3:] + (0, 0, *pieces.strides[:-1])[-4:]),
        Constant("q", (prod(batch[-1:]), rows, quads_in_row, quads)),
    ]
    blocks = ceil_div(quads, _SPLIT_THREADS)
    name = kernel_name("hopper", "split", (_SPLIT_THREADS, 4), [FLOAT32], [BFLOAT16])
    description = "float32 to three bfloat16 pieces"
    schedule.emit(CudaStep(description, device, SPLITTING, name, blocks, _SPLIT_THREADS, 0, fields))
    return pieces


def partial_bytes(form: Form, config: Config) -> int:
    """The workspace for the partial results of fused reductions."""
    problem, kernel = form.problem, config.kernel
    if not problem.reduces:
        return 0
    slots, ports = runs_of(workload_of(form), config).slots, kernel.family.ports[len(problem.operands) :]
    pairs = [(output, port) for output, port in zip(problem.outputs, ports, strict=True) if output.reducer]
    return sum(prod(_partial_shape(output, port, kernel, slots)) * port.value.size for output, port in pairs)


def _partial_shape(output: Output, port: Port, kernel: KernelVariant, slots: int) -> tuple[int, ...]:
    *batch, m, n = output.view.shape
    if port.reduces_rows:
        return *batch, m, slots * max(2 * port.candidates, 1)
    return *batch, ceil_div(m, kernel.tile.group_rows) if port.reduces_columns else m, n


def _partial_results(
    output: Output, port: Port, kernel: KernelVariant, slots: int, schedule: Schedule
) -> View:
    *batch, rows, columns = shape = _partial_shape(output, port, kernel, slots)
    if port.reduces_rows and not port.candidates:  # neighbouring rows are then stored, and added, together
        return schedule.scratch(port.value, (*batch, columns, rows)).transposed()
    return schedule.scratch(port.value, shape, 1 if port.candidates else 16)
