"""Turns a chosen configuration into steps: the rounding of `a`, if any, and the kernel's launch."""

from __future__ import annotations

from math import prod
from pathlib import Path

from ...._core.dtypes import FLOAT32, UINT8
from ...._core.problem import Problem, product_of
from ...._core.protocols import Schedule
from ...._core.sizes import ceil_div, round_up
from ...._core.view import VECTOR_BYTES, View
from ...._runtime.cuda import codes, elementwise, groups, render
from ...._runtime.cuda.fields import Constant, Field, Pointer, RowsField, TensorMap
from ...._runtime.cuda.launch import CudaStep
from ...._runtime.cuda.sizes import WARP, integers
from ...._runtime.kernel_names import kernel_name
from .. import tma
from ..heuristics.grid import stream_k_bytes
from ..kernel.variants import LINE_BYTES
from .forms import ROUNDED_BLOCK, Form
from .grid import Config, grid_of
from .variants import STEPS_OF_TOTALS, Variant

_RUN_TERMS, _MOST_THREADS = 16, 512  # of the kernel that rounds


def emit(problem: Problem, config: Config, schedule: Schedule) -> None:
    """`problem` is the one that `config` was chosen for, but `a` may have been copied since."""
    form = config.variant.form._replace(problem=problem)
    variant, product = config.variant._replace(form=form), product_of(problem)
    tile, grid, (cluster_m, cluster_n) = variant.tile, grid_of(config), config.cluster
    a, *numbers_of_a = _rounded(form, schedule) if form.rounds else [_with_a_batch_axis(product.a)]
    a_rows = tile.rows if cluster_n > 1 else min(tile.rows, problem.m)
    fields: list[Field] = [tma.tensor_map(a, LINE_BYTES // form.term.size, a_rows // cluster_n)]
    rows_at = [RowsField(0, 1)]
    if numbers_of_a:
        ratios, totals = numbers_of_a
        fields.append(tma.tensor_map(ratios, variant.row_numbers, 1)._replace(swizzle=0))
        fields.append(tma.tensor_map(totals, STEPS_OF_TOTALS, tile.rows))
        rows_at.append(RowsField(1, 0))
    fields += _maps_of_b(variant, cluster_m)

    blocks = config.blocks
    stream_bytes = stream_k_bytes(grid.clusters * blocks, tile.rows * tile.columns, 4 * tile.warpgroups)
    partials = Pointer(schedule.scratch(UINT8, (stream_bytes,))) if grid.streamed_tiles else integers(0)
    fields += [
        *elementwise.fields(problem),
        codes.levels(form.encoding),
        partials,
        *groups.fields(problem.groups),
    ]
    is_batched = [any(view.strides[:-2]) for view in (a, product.b[0])]
    sizes = (
        *(problem.m, problem.n, product.k, grid.steps, prod(problem.batch), *config.cluster),
        *(grid.tiles_m, grid.tiles_n, grid.tiles, grid.band, grid.streamed_tiles, grid.stream_share),
        *(a_rows, *is_batched, grid.b_is_read_once, grid.prefetch_steps, *form.parts.segments),
    )
    outputs = [output.view.dtype for output in problem.outputs]
    shape = (tile.rows, tile.columns, tile.depth)
    schedule.emit(
        CudaStep(
            f"wgmma by {'bare codes' if form.rounds else 'weights that are decoded in registers'}, "
            f"{tile.rows}x{tile.columns}x{tile.depth} tiles in {variant.stages} stages, "
            f"on {grid.clusters * blocks} blocks",
            problem.device,
            variant.source(),
            kernel_name("hopper", "quantised", shape, (form.term, form.encoding.code_type), outputs),
            (blocks, grid.clusters),
            tile.threads,
            variant.shared_bytes,
            [*fields, Constant("i", sizes)],
            blocks,
            [*rows_at, RowsField(len(fields), 0)],
        )
    )


def _with_a_batch_axis(view: View) -> View:
    return view.broadcast((1, *view.shape)[-3:])


def _maps_of_b(variant: Variant, cluster_m: int) -> list[TensorMap]:
    """The tensor maps of the codes and of each plane. Each spans the columns of all the parts of b."""
    problem, encoding, parts, _ = variant.form
    k, columns = product_of(problem).k, max(parts.starts) + (problem.n - 1) * parts.spacing + 1
    box_columns = variant.tile.columns // len(parts.segments)
    first_codes, *planes = map(_with_a_batch_axis, problem.factors[1 + parts.starts.index(0)].views)

    def matrices(view: View, lines: int, pitch: int, length: int) -> View:
        return view.with_axes([view.axes[0], (lines, pitch * view.dtype.size), (length, view.dtype.size)])

    line = encoding.padded_k(k) // encoding.codes_in_a_byte
    maps = [
        tma.tensor_map(
            matrices(first_codes, columns, line, line), variant.code_line, box_columns // cluster_m
        )
    ]
    for view, (name, _) in zip(planes, encoding.planes, strict=True):
        plane = matrices(view, encoding.numbers_in_a_row(name, k), encoding.plane_width, columns)
        maps.append(tma.tensor_map(plane, box_columns, variant.numbers_in_a_step(name))._replace(swizzle=0))
    return maps


def _rounded(form: Form, schedule: Schedule) -> list[View]:
    """Emits the rounding of `a` to 8 bits. Returns its codes, ratios and totals: see rounded.cuh."""
    a, has_offsets = _with_a_batch_axis(product_of(form.problem).a), codes.has_offsets(form.encoding)
    matrices, (m, k) = a.stored_shape[0], a.shape[1:]
    blocks = ceil_div(k, ROUNDED_BLOCK)
    rounded = schedule.scratch(form.term, (matrices, m, round_up(k, ROUNDED_BLOCK)))
    ratios = schedule.scratch(FLOAT32, (matrices, blocks + 1, m), VECTOR_BYTES)
    totals = schedule.scratch(FLOAT32, (matrices, m, blocks), VECTOR_BYTES)
    fields: list[Field] = []
    for view in (a, rounded):
        fields += [Pointer(view), integers(*view.strides[:2], ROUNDED_BLOCK * view.dtype.size)]
    for view in (ratios.transposed(), totals):
        fields += [Pointer(view), integers(*view.strides)]
    fields.append(integers(m, k, blocks))
    held_runs = 2 if k <= 8192 else 4  # in each thread's registers; more let more rows load at once
    constants: render.Constants = {
        "A": a.dtype,
        "Term": form.term,
        "HAS_OFFSETS": has_offsets,
        "HELD": held_runs,
        "IS_RAGGED": k % _RUN_TERMS > 0,
    }
    schedule.emit(
        CudaStep(
            f"rounding of a to {form.term}",
            form.problem.device,
            render.source(Path(__file__).with_name("rounding.cuh"), constants),
            kernel_name("hopper", "rounding", (ROUNDED_BLOCK,), [a.dtype], [form.term]),
            (m, matrices),
            min(round_up(ceil_div(k, held_runs * _RUN_TERMS), WARP), _MOST_THREADS),
            0,
            fields,
            rows_at=[RowsField(len(fields) - 1, 0)],
        )
    )
    return [rounded, ratios, totals]
