"""Writes the product kernel: a loop over tiles, a loop over K inside it, and the epilogue."""

from __future__ import annotations

import contextlib
from math import prod

from ..._core.graph import Node
from ..._core.problem import Problem, Product, product_of
from ..._core.sizes import ceil_div, round_up
from ..._core.view import View
from ..._runtime.kernel_names import name_for
from .arithmetic import Arithmetic
from .render import converted, evaluate, loaded, stored, type_name
from .step import MAX_PROGRAMS, TritonStep
from .targets import Target
from .tiles import ProgramTile, stores_with_tma, tile_count, tiles_down, vector_axis
from .window import TileWindow
from .writer import NARROW_LIMIT, Writer, lanes, vector_divisor


def step(problem: Problem, arithmetic: Arithmetic, tile: ProgramTile, target: Target) -> TritonStep:
    """The product's launch. If K is split, the problem's first batch axis counts the stretches."""
    tiles = tile_count(problem, tile)
    largest = max(tiles, problem.m, problem.n, product_of(problem).terms)
    writer = Writer(is_wide=largest >= NARROW_LIMIT, is_dependent=target.has_tma)
    _ProductKernel(writer, problem, arithmetic, tile, target).write()
    name = name_for(problem, "triton", "product", tile.m, tile.n, tile.k)
    source = writer.source(name, tile.warps, tile.stages, fuses=not problem.invariant)
    programs = min(tiles, target.multiprocessors if tile.uses_tma else MAX_PROGRAMS)
    description = f"Triton product in {tile.m}x{tile.n}x{tile.k} tiles, multiplying {arithmetic.factor}"
    return TritonStep(description, problem.device, target, source, tuple(writer.fields), programs)


def _matrix(view: View) -> View:
    return view.with_axes(view.axes[-2:])


class _ProductKernel:
    def __init__(
        self, writer: Writer, problem: Problem, arithmetic: Arithmetic, tile: ProgramTile, target: Target
    ) -> None:
        self.writer, self.problem, self.arithmetic = writer, problem, arithmetic
        self.tile, self.target = tile, target
        self.grouping = problem.grouped_axis
        self.stores_with_tma = stores_with_tma(problem, tile)
        self.batch: list[str] = []

    def write(self) -> None:
        writer, problem, tile = self.writer, self.problem, self.tile
        writer.size("tiles", tile_count(problem, tile))
        writer.size("tiles_m", tiles_down(problem, tile))
        writer.size("tiles_n", ceil_div(problem.n, tile.n))
        writer.size("m", problem.m)
        n_divisor = vector_divisor(problem.n, problem.elementwise_views, -1)
        writer.size("n", problem.n, n_divisor)
        # Flattening lets the loads of the next tile start during the epilogue.
        flatten = ", flatten=True" if self.stores_with_tma else ""
        with writer.block(f"for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0){flatten})"):
            self._locate()
            self._multiply(product_of(problem))
            if self.stores_with_tma:
                self._locate()  # afresh, so that nothing ties the epilogue to the next tile's loads
            self._finish([len(problem.shape) - 1] if n_divisor > 1 else [])

    def _locate(self) -> None:
        writer, problem, tile = self.writer, self.problem, self.tile
        writer.write("tile_m, tile_n = tile_position(tile % (tiles_m * tiles_n), tiles_m, tiles_n)")
        if self.grouping == "rows":
            writer.write(
                f"group, first_row, row_end = rows_of_tile({self._ends()}, "
                f"{writer.size('groups', problem.batch[0])}, tile_m, m, {tile.m})",
                "batch0 = tl.minimum(group, groups - 1)",
            )
            self.batch = ["batch0"]
        else:
            writer.write(f"first_row = tile_m * {tile.m}", "row_end = m")
            self.batch = writer.unravel("tile // (tiles_m * tiles_n)", "batch", problem.batch)
        writer.write(
            f"first_column = tile_n * {tile.n}",
            f"rows = first_row + tl.arange(0, {tile.m})[:, None]",
            f"columns = first_column + tl.arange(0, {tile.n})[None, :]",
            "in_rows = rows < row_end",
            "in_columns = columns < n",
        )

    def _ends(self) -> str:
        assert self.problem.groups is not None
        ends = self.problem.groups.ends
        stride = self.writer.stride("ends_stride", ends.strides[0] // ends.dtype.size)
        return f"{self.writer.pointer('ends', ends)}, {stride}"

    def _multiply(self, product: Product) -> None:
        writer, tile = self.writer, self.tile
        # On sm_90, ptxas 12.8 and 12.9 take sums that start as a constant 0 to have no bits set after a
        # `dot` outside a loop, as a ragged K's last step is. They cannot see into an argument.
        zero = writer.size("zero", 0) if self.target.architecture == 90 and not tile.uses_tma else "0"
        for index in range(product.accumulators):
            start = f"tl.full(({tile.m}, {tile.n}), {zero}, {type_name(self.arithmetic.total)})"
            writer.write(f"sum{index} = {start}")
        along_k = [(product.a, -1), *((part, -2) for part in product.b)]
        divisor = max((lanes(view.dtype) for view, axis in along_k if vector_axis(view) == axis), default=1)
        is_ragged = product.k % divisor != 0 and tile.k > 1 and not tile.uses_tma
        writer.size("k", product.k, 1 if product.k % divisor else divisor)
        self._bound_terms(product)
        with contextlib.ExitStack() as loops:
            outer = self.batch
            if product.summed:
                count = writer.size("matrices", prod(product.summed))
                loops.enter_context(writer.block(f"for matrix in range({count})"))
                outer = outer + writer.unravel("matrix", "summed", product.summed)
            if tile.uses_tma:
                steps = writer.size("steps", ceil_div(product.k, tile.k * tile.splits))
                with writer.block(f"for step in range({steps})"):
                    writer.write(f"first_term = k_begin + step * {tile.k}")
                    self._accumulate(product, self._load_with_tma(product))
                return
            # A mask that ends inside a vector would make every load scalar, so only a last step has one.
            rounding = "" if is_ragged else f" + {tile.k - 1}"
            writer.write(f"steps = (k_end - k_begin{rounding}) // {tile.k}")
            with writer.block("for step in range(steps)"):
                writer.write(f"first_term = k_begin + step * {tile.k}")
                self._accumulate(product, self._load(product, outer, is_masked=not is_ragged))
            if is_ragged:
                writer.write(f"first_term = k_begin + steps * {tile.k}")
                self._accumulate(product, self._load(product, outer, is_masked=True))

    def _bound_terms(self, product: Product) -> None:
        writer, tile = self.writer, self.tile
        if self.grouping == "k":
            writer.write(f"k_begin, k_end = terms_of_group({self._ends()}, batch0, k)")
        elif tile.splits > 1:
            share = writer.size("share", ceil_div(product.k, tile.k * tile.splits) * tile.k, tile.k)
            writer.write(f"k_begin = batch0 * {share}")
            writer.write(f"k_end = tl.maximum(tl.minimum(k_begin + {share}, k), k_begin)")
        elif self.grouping == "rows":
            writer.write("k_begin = 0", "k_end = k * (group < groups).to(k.dtype)")
        else:
            writer.write("k_begin = 0", "k_end = k")

    def _load(self, product: Product, outer: list[str], is_masked: bool) -> list[list[str]]:
        """The names of the components of `a` and of each part of `b`."""
        writer, names = self.writer, []
        writer.write(f"terms = first_term + tl.arange(0, {self.tile.k})")
        for position, factor in enumerate((product.a, *product.b)):
            is_a = position == 0
            terms = "terms[None, :]" if is_a else "terms[:, None]"
            indices = [*outer, *(("rows", terms) if is_a else (terms, "columns"))]
            names.append([f"x{position}_{index}" for index in range(len(factor.components))])
            for name, view in zip(names[-1], factor.components, strict=True):
                axis = vector_axis(view) if self.tile.k > 1 else None
                mask = "in_rows" if is_a else "in_columns"
                if axis == (-2 if is_a else -1) and not (is_a and self.grouping == "rows"):
                    # The rest of the last vector lies in the same page, and reaches no stored element.
                    width, size = lanes(view.dtype), view.shape[axis]
                    mask = f"({indices[axis]} < {writer.size(f'{name}_limit', round_up(size, width), width)})"
                mask += f" & ({terms} < k_end)" if is_masked else ""
                pointers = writer.addresses(f"{name}_start", view, indices, axis, axis is not None)
                value = f"tl.load({pointers}, mask={mask}, other=0)"
                writer.write(f"{name} = {loaded(value, view.dtype, self.arithmetic.factor)}")
        return names

    def _load_with_tma(self, product: Product) -> list[list[str]]:
        tile, names = self.tile, []
        for position, view in enumerate(map(_matrix, (product.a, *product.b))):
            block = (tile.k, tile.n) if position else (tile.m, tile.k)
            corner = ["first_term", "first_column"] if position else ["first_row", "first_term"]
            is_transposed = vector_axis(view) == -2
            if is_transposed:
                view, block, corner = view.transposed(), (block[1], block[0]), corner[::-1]
            descriptor = self.writer.descriptor(f"x{position}_map", view, block)
            self.writer.write(f"x{position} = {descriptor}.load([{', '.join(corner)}]){'.T' * is_transposed}")
            names.append([f"x{position}"])
        return names

    def _accumulate(self, product: Product, names: list[list[str]]) -> None:
        method, _, total, _, precision, _ = self.arithmetic
        each = product.accumulators // len(product.b)
        for part, components in enumerate(names[1:]):
            for i, x in enumerate(names[0]):
                for j, y in enumerate(components):
                    into = f"sum{part * each + (i + j) % 2}"
                    signed = f"(-{x})" if i == j == 1 else x
                    if method == "dot":
                        options = f'input_precision="{precision}", out_dtype={type_name(total)}'
                        self.writer.write(f"{into} = tl.dot({signed}, {y}, {into}, {options})")
                    elif method == "exact":
                        self.writer.write(f"{into} += tl.dot({x}, {y}).to(tl.int32)")
                    else:
                        self.writer.write(f"{into} += {signed} * {y}")

    def _finish(self, vector_axes: list[int]) -> None:
        writer, problem, tile = self.writer, self.problem, self.tile
        window = TileWindow(writer, self.batch, ["rows"], ["columns"], vector_axes)

        def leaf(node: Node) -> str:
            if node.op == "operand":
                return window.operand(problem, node)
            accumulator = product_of(problem).accumulator.real
            wrapped = converted(f"sum{node.value}", self.arithmetic.total, accumulator)
            return converted(wrapped, accumulator, node.dtype)

        results = evaluate(writer, problem, leaf)
        for position, ((value, dtype), (view, _)) in enumerate(zip(results, problem.outputs, strict=True)):
            result = f"result{position}"
            writer.write(f"{result} = {stored(writer, value, dtype, view.dtype)}")
            if self.grouping == "rows":
                writer.write(f"{result} = tl.where(group < groups, {result}, tl.zeros_like({result}))")
            if self.stores_with_tma:
                descriptor = writer.descriptor(f"output{position}", _matrix(view), (tile.m, tile.n))
                whole = f"tl.broadcast_to({result}, ({tile.m}, {tile.n}))"
                writer.write(f"{descriptor}.store([first_row, first_column], {whole})")
            else:
                window.store(position, view, result)
