"""What an engine is asked to compute."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Literal, NamedTuple

from .dtypes import DType
from .graph import Graph, passthrough
from .panels import Panels
from .view import View

Precision = Literal["ieee", "split", "tf32"]
Reduction = Literal["sum", "max"]


class Device(NamedTuple):
    """All that planning may know about the hardware, so that it can be tested without it."""

    kind: str  # "cpu", "cuda" or "hip"
    ordinal: int = 0
    name: str = ""
    capability: tuple[int, int] = (0, 0)
    multiprocessors: int = 0
    shared_bytes: int = 0  # the most that one block can opt in to
    bandwidth: float = 0.0  # bytes a second
    architecture: str = ""  # an AMD GPU's, such as "gfx942"

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.ordinal}"


CPU = Device("cpu")


class Product(NamedTuple):
    """`a @ part`, summed over the `summed` axes too, for each part of `b`.

    There are several parts where the epilogue splits the product; engines get them with equal strides.
    Part i is accumulator i of the graph, or for a complex product accumulators 2i (real) and 2i + 1.
    """

    a: View  # (*batch, *summed, m, k)
    b: tuple[View, ...]  # each (*batch, *summed, k, n)
    accumulator: DType
    summed: tuple[int, ...] = ()
    panels: Panels | None = None  # if set, b is one matrix in this layout, and its strides mean nothing

    @property
    def k(self) -> int:
        return self.a.shape[-1]

    @property
    def terms(self) -> int:
        """How many products each element sums."""
        return self.k * prod(self.summed)

    @property
    def accumulators(self) -> int:
        return len(self.b) * (2 if self.accumulator.kind == "complex" else 1)


class Groups(NamedTuple):
    """Makes the problem's one batch axis count groups, whose cumulative ends are read at run time.

    Each end is clamped between the one before and the axis length. Over "rows", index (g, row, column) is
    computed only where the row lies in group g; `a` and the outputs have stride 0 along g, and rows past
    the last end are stored as zero. Over "k", matrix g sums only the terms of group g; `a` and `b` have
    stride 0 along g. Engines see no reductions, summed axes or panels with groups, and may not unfuse.
    """

    ends: View  # (groups,), int32 or int64
    axis: Literal["rows", "k"]
    reduced_over_rows: tuple[bool, ...] = ()  # for each output, as strides cannot say where M is 1


class Output(NamedTuple):
    """Where a result goes. It is converted to the view's type as it is stored, and rounded once.

    Stores to an integer round half to even and saturate, with NaN as 0; stores to float8 saturate, and
    keep NaN; stores to bool mean "not zero". With `reduce`, the values that share an address (along the
    axes of stride 0) are combined in the node's type, in a fixed order, and then stored.
    """

    view: View
    reduce: Reduction | None = None


class Problem(NamedTuple):
    """`outputs = graph(product, operands, numbers)` at each index of `shape`.

    With no product it is a map: a copy, a cast, an unfused epilogue or a reduction. Outputs overlap
    no input, with one exception: an output that is no reduction may be the very same memory as an operand.
    So read an element's operands before writing any of its outputs, and keep no partial sums in an
    output unless the problem has no operands.
    """

    device: Device
    shape: tuple[int, ...]  # (*batch, m, n), which every operand and output has too
    product: Product | None
    graph: Graph
    operands: tuple[View, ...]
    outputs: tuple[Output, ...]
    numbers: tuple[DType, ...] = ()  # float64 or int64, for each number that a launch is given
    precision: Precision = "ieee"
    invariant: bool = False
    groups: Groups | None = None  # only engines whose module sets TAKES_GROUPS are asked

    @property
    def batch(self) -> tuple[int, ...]:
        return self.shape[:-2]

    @property
    def m(self) -> int:
        return self.shape[-2]

    @property
    def n(self) -> int:
        return self.shape[-1]

    @property
    def elementwise_views(self) -> tuple[View, ...]:
        return (*self.operands, *(output.view for output in self.outputs))

    @property
    def reduces(self) -> bool:
        return any(output.reduce for output in self.outputs)

    @property
    def flops(self) -> int:
        if self.product is None:
            return 0
        real_products = 4 if self.product.accumulator.kind == "complex" else 1
        return 2 * prod(self.shape) * self.product.terms * len(self.product.b) * real_products

    @property
    def traffic(self) -> int:
        """The fewest bytes that must be read and written."""
        factors = (self.product.a, *self.product.b) if self.product else ()
        return sum(view.stored_bytes for view in (*factors, *self.elementwise_views))

    def with_views(self, change: Callable[[View], View]) -> Problem:
        """Pass each operand and output through `change`; the shape follows. The product is left alone."""
        outputs = tuple(Output(change(output.view), output.reduce) for output in self.outputs)
        operands = tuple(map(change, self.operands))
        return self._replace(shape=outputs[0].view.shape, operands=operands, outputs=outputs)

    def part_by_part(self) -> list[Problem]:
        """Of a problem that only stores its sums: one product for each part of b."""
        product = self.product
        assert product is not None
        each = product.accumulators // len(product.b)
        graph = passthrough("acc", [product.accumulator.real] * each)
        return [
            self._replace(
                product=product._replace(b=(part,)), graph=graph, outputs=self.outputs[i * each :][:each]
            )
            for i, part in enumerate(product.b)
        ]

    def transposed(self) -> Problem:
        """The same work as `b.T @ a.T`. The product, if any, must have one part and no panels."""
        product = self.product
        if product is not None:
            (b,) = product.b
            product = product._replace(a=b.transposed(), b=(product.a.transposed(),))
        return self.with_views(View.transposed)._replace(product=product)
