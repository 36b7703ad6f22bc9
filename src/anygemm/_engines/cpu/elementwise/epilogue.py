"""The code that applies an epilogue to a block of sums and stores the outputs.

It is a binary of its own, which product kernels call on each strip of sums while that is still in the L1
cache. So a new epilogue compiles no product kernel, and a new product kernel no epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...._core.dtypes import DType
from ...._core.graph import Graph
from ...._core.problem import Problem
from ...._core.view import View
from ...._runtime.ir import I64, POINTER, VOID, Function, Module, Value
from .. import kernel
from ..codegen.convert import decode, encode, storage
from ..codegen.runs import Access
from ..codegen.shuffles import deal, interleave
from ..grid import Block
from ..isa import Isa
from ..kernel import Frame, Parameters, unravel
from .render import TRANSCENDENTAL, render


class EpilogueSpec(NamedTuple):
    isa: Isa
    rank: int
    graph: Graph
    operands: tuple[Access, ...]
    outputs: tuple[Access, ...]
    pairs: tuple[int, ...]  # the outputs that alternate in memory with the next one, as complex parts do
    numbers: tuple[DType, ...]
    sums: tuple[DType, ...]  # the accumulator of each part of the product

    @staticmethod
    def of(isa: Isa, problem: Problem) -> EpilogueSpec:
        outputs = [output.view for output in problem.outputs]
        pairs = tuple(
            index for index in range(0, len(outputs) - 1, 2) if alternate(*outputs[index : index + 2])
        )
        sums = (problem.product.accumulator,) * len(problem.product.b) if problem.product else ()
        accesses = tuple(map(Access.of, problem.operands)), tuple(map(Access.of, outputs))
        return EpilogueSpec(isa, len(problem.shape), problem.graph, *accesses, pairs, problem.numbers, sums)

    @property
    def lanes(self) -> int:
        """How many elements go at once. A long chain of operations takes two vectors, to hide latency."""
        sizes = [node.dtype.size for node in self.graph.nodes if node.inputs or node.op != "number"]
        widest = max(2, *sizes, *(access.dtype.size for access in self.outputs))
        reduces = len(self.graph.results) > len(self.outputs)
        chained = reduces or any(node.op in TRANSCENDENTAL for node in self.graph.nodes)
        return self.isa.vector_bytes // widest * (2 if chained else 1)

    @property
    def cycles(self) -> float:
        """The cycles that one element takes."""
        operations = sum(25 if node.op in TRANSCENDENTAL else 1 for node in self.graph.nodes)
        scalar = sum(access.spacing == "strided" for access in (*self.operands, *self.outputs))
        return (2 + operations) * 2 / self.isa.vector_bytes + 3.0 * (scalar - 2 * len(self.pairs))

    def write(self) -> Module:
        module = Module()
        f, parameters, block, load_sums = begin(module, self)
        EpilogueWriter(f, self, parameters).apply(block, load_sums)
        return module


SumsLoader = Callable[[Value, Value], Sequence[Value]]  # from a row and a column of a block
SUMS_PADDING = 256  # the epilogue reads up to this many bytes past the end of a row of sums


def begin(module: Module, spec: EpilogueSpec) -> tuple[Function, Parameters, Block, SumsLoader]:
    """Start an epilogue as `call` calls it."""
    f = module.function(kernel.ENTRY, POINTER, POINTER, POINTER, *[I64] * 7, exported=True)
    position, frame, sums, row_stride, part_stride, *block = f.arguments

    def load_sums(row: Value, column: Value) -> list[Value]:
        first = sums + row * row_stride + column * spec.sums[0].size
        return [
            (first + part_stride * part).load(storage(dtype, spec.lanes))  # the rows are padded
            for part, dtype in enumerate(spec.sums)
        ]

    return f, Parameters(position, frame), Block(*block), load_sums


def alternate(first: View, second: View) -> bool:
    size = first.dtype.size
    return second == first._replace(offset=first.offset + size) and first.strides[-1] == 2 * size


def words(problem: Problem, frame: Frame) -> list[int]:
    """The parameters that `EpilogueWriter` reads."""
    return [frame.numbers_offset, *problem.batch, *frame.words(problem.elementwise_views)]


def call_words(isa: Isa, problem: Problem, frame: Frame) -> list[int]:
    """The parameters that `call` reads, which end a product kernel's. This compiles the epilogue."""
    return [kernel.address(EpilogueSpec.of(isa, problem)), *words(problem, frame)]


def call(
    parameters: Parameters, block: Block, sums: Value, row_stride: Value | int, part_stride: Value
) -> None:
    """Finish `block`, whose first sum is at `sums`."""
    entry, rest = parameters.position.load(POINTER), parameters.position + 8
    sums.function.call(entry, VOID, rest, parameters.frame, sums, row_stride, part_stride, *block)


class EpilogueWriter:
    """An epilogue inside a function. Addresses come as one list: each operand's, then each output's."""

    def __init__(self, f: Function, spec: EpilogueSpec, parameters: Parameters) -> None:
        self.f, self.spec, self.accesses = f, spec, (*spec.operands, *spec.outputs)
        numbers_offset, *self.batch = parameters.words(spec.rank - 1)
        self.views = [parameters.view(spec.rank) for _ in self.accesses]
        self.steps = [
            access.step(view.strides[-1]) for access, view in zip(self.accesses, self.views, strict=True)
        ]
        numbers = parameters.frame + numbers_offset
        self.numbers = [
            (numbers + 8 * index).load(storage(dtype)) for index, dtype in enumerate(spec.numbers)
        ]

    def apply(self, block: Block, load_sums: SumsLoader) -> None:
        """Writes the loops that finish a block. `load_sums(row, column)` counts from its corner."""
        f, lanes = self.f, self.spec.lanes
        corners = [view.at(*unravel(block.item, self.batch), block.row, block.column) for view in self.views]
        for row in f.range(block.rows):
            starts = self.moved_down(corners, row)
            for column, count in self.runs(block.columns):
                addresses = self.moved_across(starts, column)
                self.store(addresses, self.evaluate(addresses, load_sums(row, column), lanes, count), count)

    def runs(self, columns: Value) -> Iterator[tuple[Value, Value | None]]:
        """A loop over the whole vectors of a row, and then its last elements, with their count."""
        whole = columns - columns % self.spec.lanes
        for column in self.f.range(0, whole, self.spec.lanes):
            yield column, None
        with self.f.when(whole < columns):
            yield whole, columns - whole

    def moved_down(self, addresses: Sequence[Value], rows: Value) -> list[Value]:
        return [
            address + rows * view.strides[-2] for address, view in zip(addresses, self.views, strict=True)
        ]

    def moved_across(self, addresses: Sequence[Value], columns: Value) -> list[Value]:
        return [address + columns * step for address, step in zip(addresses, self.steps, strict=True)]

    def evaluate(
        self, addresses: Sequence[Value], sums: Sequence[Value], lanes: int, count: Value | None = None
    ) -> list[Value]:
        spec, isa = self.spec, self.spec.isa
        operands = []
        for access, address, step in zip(spec.operands, addresses, self.steps, strict=False):
            stored = access.load(isa, address, step, lanes, None if access.spacing == "broadcast" else count)
            operands.append(decode(stored, access.dtype, isa))
        accumulators = []
        for stored, dtype in zip(sums, spec.sums, strict=True):
            accumulators += deal(stored, 2) if dtype.kind == "complex" else [decode(stored, dtype, isa)]
        numbers = [number.spread(lanes) for number in self.numbers]
        return render(
            self.f, spec.graph, lanes, {"acc": accumulators, "operand": operands, "number": numbers}
        )

    def store(self, addresses: Sequence[Value], results: Sequence[Value], count: Value | None = None) -> None:
        spec, isa = self.spec, self.spec.isa
        stored = [
            encode(result, access.dtype, isa) for result, access in zip(results, spec.outputs, strict=True)
        ]
        for index, access in enumerate(spec.outputs):
            address, step = addresses[len(spec.operands) + index], self.steps[len(spec.operands) + index]
            if index in spec.pairs:
                both, doubled = interleave(stored[index : index + 2]), None if count is None else count * 2
                Access(access.dtype, "contiguous").store(isa, address, access.dtype.size, both, doubled)
            elif index - 1 not in spec.pairs:
                access.store(isa, address, step, stored[index], count)
