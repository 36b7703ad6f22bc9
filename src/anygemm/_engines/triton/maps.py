"""Problems with no product: a pass for each set of reduced axes, and then one for the other outputs."""

from __future__ import annotations

from math import prod

from ..._core.axes import axes_of, in_memory_order, merged, unit_axis, with_axes
from ..._core.dtypes import BOOL, INT32, DType
from ..._core.problem import Output, Problem
from ..._core.protocols import Schedule
from ..._core.sizes import ceil_div
from ..._core.view import View
from ..._runtime.kernel_names import name_for
from . import targets
from .render import OPERATIONS, converted, evaluate, literal, stored, type_name
from .step import MAX_PROGRAMS, TritonStep
from .window import TileWindow
from .writer import NARROW_LIMIT, Writer, vector_divisor

_WARPS = 4
_ALONG_A_ROW = {
    "add": "tl.sum({}, 1, keep_dims=True)",
    "maximum": "row_maximum({})",
    "minimum": "row_minimum({})",
}
_LONG_SHARE, _SHORT_SHARE = 16384, 512  # how much of a reduction one program takes


def seconds(problem: Problem) -> float:
    return 2 * targets.LAUNCH_SECONDS + problem.traffic / (0.7 * targets.target_of(problem.device).bandwidth)


def build(problem: Problem, schedule: Schedule) -> None:
    passes: dict[tuple[int, ...], list[int]] = {}
    for position, output in enumerate(problem.outputs):
        passes.setdefault(output.reduced_axes, []).append(position)
    # Plain outputs may overwrite operands, so they come last.
    for axes, positions in sorted(passes.items(), reverse=True):
        part = problem.with_outputs(positions)
        if axes:
            _reduce(part, schedule)
        else:
            _pointwise(part, schedule)


def _read(problem: Problem) -> list[View]:
    return [problem.operands[node.value] for node in problem.graph.nodes if node.op == "operand"]


def _pointwise(problem: Problem, schedule: Schedule) -> None:
    problem = with_axes(problem, merged(in_memory_order(axes_of(problem), port=len(problem.operands))))
    is_turned = any(0 < abs(view.strides[-2]) < abs(view.strides[-1]) for view in _read(problem))
    rows = prod(problem.shape[:-1])
    tile = (32, 32) if is_turned or problem.n <= 64 else (1, 1024) if rows < 8 else (8, 128)
    kernel = _MapKernel(problem, len(problem.shape) - 1, tile, tile[1])
    schedule.emit(kernel.pointwise())


def _reduce(problem: Problem, schedule: Schedule) -> None:
    """Every output reduces the same axes."""
    axes = axes_of(problem)
    kept = merged(axis for axis in axes if axis.strides[-1]) or [unit_axis(problem)]
    problem = with_axes(problem, kept + merged(axis for axis in axes if not axis.strides[-1]))
    count = len(kept)
    largest = max(_read(problem), key=lambda view: view.stored_bytes, default=problem.outputs[0].view)
    is_across = 0 < abs(largest.strides[count - 1]) < abs(largest.strides[-1]) and not problem.invariant
    tile, share = ((64, 16), _SHORT_SHARE) if is_across else ((4, 256), _LONG_SHARE)
    shares = ceil_div(prod(problem.shape[count:]), share)
    if shares == 1:
        schedule.emit(_MapKernel(problem, count, tile, share).reduce([view for view, _ in problem.outputs]))
        return
    partials = [schedule.scratch(dtype, (*problem.shape[:count], shares)) for dtype in problem.result_types]
    schedule.emit(_MapKernel(problem, count, tile, share).reduce(partials))
    outputs = [Output(view.with_axes(view.axes[: count + 1]), reducer) for view, reducer in problem.outputs]
    _reduce(schedule.second_pass(problem, partials, outputs), schedule)


class _MapKernel:
    """The first `count` axes are its rows and the others its columns, of which a program takes a share."""

    def __init__(self, problem: Problem, count: int, tile: tuple[int, int], share: int) -> None:
        self.problem, self.count, self.tile, self.share = problem, count, tile, share
        self.target = targets.target_of(problem.device)
        height, width = prod(problem.shape[:count]), prod(problem.shape[count:])
        shares = ceil_div(width, share)
        self.tiles = ceil_div(height, tile[0]) * shares
        self.writer = writer = Writer(max(height, width, self.tiles) >= NARROW_LIMIT, self.target.has_tma)
        # The order of a reduction follows the layout that Triton gives the tile.
        self.is_general = problem.invariant and problem.reduces
        views = [] if self.is_general else [*_read(problem), *(view for view, _ in problem.outputs)]
        self.vector_axes = []
        for name, size, axis in (("height", height, count - 1), ("width", width, len(problem.shape) - 1)):
            divisor = vector_divisor(problem.shape[axis], views, axis)
            writer.size(name, size, divisor)
            self.vector_axes += [axis] * (divisor > 1)
        writer.size("tiles", self.tiles)
        writer.size("shares", shares)

    def pointwise(self) -> TritonStep:
        with self.writer.block("for tile in range(tl.program_id(0), tiles, tl.num_programs(0))"):
            window = self._window(self._rows(), f"tile % shares * {self.share}")
            for position, (value, dtype) in enumerate(self._evaluate(window)):
                view = self.problem.outputs[position].view
                window.store(position, view, stored(self.writer, value, dtype, view.dtype))
        return self._step("pointwise", "Triton pointwise pass")

    def reduce(self, destinations: list[View]) -> TritonStep:
        """Each destination has the rows' axes, and then one along which the shares are stored."""
        writer, types = self.writer, self.problem.result_types
        reducers = [reducer for _, reducer in self.problem.outputs if reducer]
        carriers = [INT32 if dtype is BOOL else dtype for dtype in types]
        with writer.block("for tile in range(tl.program_id(0), tiles, tl.num_programs(0))"):
            rows = self._rows()
            for index, carrier in enumerate(carriers):
                writer.write(f"total{index} = {literal(reducers[index].start(carrier), self.tile)}")
            writer.write(
                f"begin = tile % shares * {self.share}", f"left = tl.minimum(width - begin, {self.share})"
            )
            with writer.block(f"for step in range((left + {self.tile[1] - 1}) // {self.tile[1]})"):
                window = self._window(rows, f"begin + step * {self.tile[1]}")
                for index, (value, dtype) in enumerate(self._evaluate(window)):
                    term, total = converted(value, dtype, carriers[index]), f"total{index}"
                    combined = OPERATIONS[reducers[index].operation].format(total, term)
                    writer.write(f"{total} = tl.where(in_columns, {combined}, {total})")
            for index, (view, dtype) in enumerate(zip(destinations, types, strict=True)):
                across = _ALONG_A_ROW[reducers[index].operation]
                value = f"{across.format(f'total{index}')}.to({type_name(carriers[index])})"
                writer.write(f"reduced{index} = {converted(value, carriers[index], dtype)}")
                view = view.with_axes(view.axes[: self.count + 1])
                pointers = writer.addresses(f"output{index}", view, [*rows, "tile % shares"], None, False)
                result = stored(writer, f"reduced{index}", dtype, view.dtype)
                writer.write(f"tl.store({pointers}, {result}, mask=in_rows)")
        return self._step("reduce", "Triton reduction")

    def _rows(self) -> list[str]:
        height = self.tile[0]
        self.writer.write(
            f"rows = tile // shares * {height} + tl.arange(0, {height})[:, None]", "in_rows = rows < height"
        )
        return self.writer.unravel("rows", "row", self.problem.shape[: self.count])

    def _window(self, rows: list[str], first_column: str) -> TileWindow:
        self.writer.write(
            f"columns = {first_column} + tl.arange(0, {self.tile[1]})[None, :]",
            "in_columns = columns < width",
        )
        columns = self.writer.unravel("columns", "column", self.problem.shape[self.count :])
        return TileWindow(self.writer, (), rows, columns, self.vector_axes, self.is_general)

    def _evaluate(self, window: TileWindow) -> list[tuple[str, DType]]:
        return evaluate(self.writer, self.problem, lambda node: window.operand(self.problem, node))

    def _step(self, kind: str, description: str) -> TritonStep:
        name = name_for(self.problem, "triton", kind, *self.tile)
        source = self.writer.source(name, _WARPS, 1, fuses=not self.problem.invariant)
        programs = min(self.tiles, MAX_PROGRAMS)
        return TritonStep(
            description, self.problem.device, self.target, source, tuple(self.writer.fields), programs
        )
