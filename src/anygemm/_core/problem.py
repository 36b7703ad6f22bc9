"""What an engine is asked to compute."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Literal, NamedTuple

from .blocks import Blocks
from .dtypes import DType
from .graph import Graph, passthrough
from .panels import Panels
from .reducers import Reducer
from .sizes import ceil_div
from .view import View

Precision = Literal["ieee", "split", "tf32", "int8", "fp8"]
ROUNDING_PRECISIONS = ("int8", "fp8")  # which permit rounding `a`, beside a quantised b
Encoding = Panels | Blocks  # the ways to store a factor other than as a strided matrix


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


class Axes(NamedTuple):
    """Where a view has the product's three axes, from its end. The batch axes come first in every view."""

    m: int | None
    n: int | None
    k: int | None

    def of(self, axis: int, rank: int) -> int | None:
        """Where the view has an axis of a problem of this rank. That axis counts from the end."""
        return {-2: self.m, -1: self.n}.get(axis, axis + rank)


OF_A, OF_B, ELEMENTWISE = Axes(-2, None, -1), Axes(None, -1, -2), Axes(-2, -1, None)


class Factor(NamedTuple):
    """`a`, or one part of `b`.

    In panels it is one matrix, and its view's strides mean nothing. In blocks, its views are their sections,
    and it is decoded to `rounded_to`. With a graph, the prologue, its values are that graph's one result as
    stored to `rounded_to`. The graph's operands are the view and then the side views, which have its shape.
    """

    view: View
    encoding: Encoding | None = None
    side_views: tuple[View, ...] = ()
    graph: Graph | None = None
    rounded_to: DType | None = None  # None for the view's own type

    @property
    def dtype(self) -> DType:
        return self.rounded_to or self.view.dtype

    @property
    def views(self) -> tuple[View, ...]:
        return self.view, *self.side_views


class Product(NamedTuple):
    """`a @ part`, summed over the `summed` axes too, for each part of `b`.

    There are several parts where the epilogue splits the product; engines get them with equal strides.
    Part i is accumulator i of the graph, or for a complex product accumulators 2i (real) and 2i + 1.
    """

    # a, which is (*batch, *summed, m, k), then each part, (*batch, *summed, k, n)
    factors: tuple[Factor, ...]
    accumulator: DType
    summed: tuple[int, ...] = ()

    @property
    def a(self) -> View:
        return self.factors[0].view

    @property
    def b(self) -> tuple[View, ...]:
        return tuple([factor.view for factor in self.factors[1:]])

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
    keep NaN; stores to bool mean "not zero". With a reducer, the values that share an address (along the
    axes of stride 0) are combined in the node's type, in a fixed order, and then stored. A ranking
    is different: see `protocols.Schedule.merge_candidates`.
    """

    view: View
    reducer: Reducer | None = None

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        repeated = (axis for axis, (size, stride) in enumerate(self.view.axes) if size > 1 and not stride)
        return tuple(repeated) if self.reducer else ()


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
    groups: Groups | None = None
    upper_is_unread: bool = False  # of a symmetric product: outputs may hold anything above their diagonal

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
    def is_contraction(self) -> bool:
        """Whether it is a batch of 1 by 1 matrices, whose true rows and columns are among the batch axes."""
        a = self.product.a.shape if self.product else ()
        return a[-2:] == (1, 1) and self.n == 1 and 0 not in a

    @property
    def typical_rows(self) -> int:
        """M, or a group's even share of it, as the true sizes of groups are not known to a plan."""
        return ceil_div(self.m, self.shape[0]) if self.groups else self.m

    @property
    def factors(self) -> tuple[Factor, ...]:
        return self.product.factors if self.product else ()

    @property
    def encoding(self) -> Encoding | None:
        """The encoding of b. `a` never has one."""
        return self.product.factors[1].encoding if self.product else None

    @property
    def panels(self) -> Panels | None:
        return encoding if isinstance(encoding := self.encoding, Panels) else None

    @property
    def grouped_axis(self) -> Literal["rows", "k"] | None:
        return self.groups.axis if self.groups else None

    @property
    def result_types(self) -> list[DType]:
        """The type of the value that each output receives, before it is stored."""
        return [self.graph.nodes[result].dtype for result in self.graph.results]

    @property
    def elementwise_views(self) -> tuple[View, ...]:
        return (*self.operands, *(output.view for output in self.outputs))

    @property
    def reduces(self) -> bool:
        return any(output.reducer for output in self.outputs)

    @property
    def is_symmetric(self) -> bool:
        """Whether b is the transpose of `a`, in the very same memory."""
        if len(self.factors) != 2 or self.groups:
            return False
        a, b = self.factors
        return b == Factor(a.view.transposed()) and a == Factor(a.view)

    @property
    def may_skip_upper(self) -> bool:
        """Whether a kernel may leave out the upper triangle. A band or a copy is no longer symmetric."""
        return self.upper_is_unread and self.is_symmetric

    @property
    def flops(self) -> int:
        if self.product is None:
            return 0
        real_products = 4 if self.product.accumulator.kind == "complex" else 1
        return 2 * prod(self.shape) * self.product.terms * len(self.product.b) * real_products

    @property
    def traffic(self) -> int:
        """The fewest bytes that must be read and written."""
        factors = (view for factor in self.factors for view in factor.views)
        return sum(view.stored_bytes for view in (*factors, *self.elementwise_views))

    def map_views(self, change: Callable[[View, Axes], View]) -> Problem:
        """Pass every view of the factors, operands and outputs through `change`. The shape follows."""
        factors = []
        for position, (view, encoding, sides, graph, rounded_to) in enumerate(self.factors):
            axes = OF_B if position else OF_A
            view, sides = change(view, axes), tuple([change(side, axes) for side in sides])
            factors.append(Factor(view, encoding, sides, graph, rounded_to))
        operands = tuple([change(view, ELEMENTWISE) for view in self.operands])
        outputs = tuple([Output(change(view, ELEMENTWISE), reducer) for view, reducer in self.outputs])
        shape, product = outputs[0].view.shape, self.product
        if product:
            product = Product(tuple(factors), product.accumulator, factors[0].view.shape[len(shape) - 2 : -2])
        return self._replace(shape=shape, product=product, operands=operands, outputs=outputs)

    def band(self, axis: int, start: int, count: int) -> Problem:
        """Some indices of one axis, which counts from the end."""

        def sliced(view: View, axes: Axes) -> View:
            own = axes.of(axis, len(self.shape))
            return view if own is None else view.sliced(own, start, count)

        return self.map_views(sliced)

    def at(self, axis: int, index: int) -> Problem:
        """One index of a batch axis, which is dropped."""
        return self.map_views(lambda view, _: view.at(axis, index))

    def with_leading_axis(self, size: int) -> Problem:
        """The same work, `size` times over."""
        return self.map_views(lambda view, _: view.broadcast((size, *view.shape)))

    def transposed(self) -> Problem:
        """The same work as `b.T @ a.T`. The product, if any, must have one part and no encoding."""
        turned = self.map_views(lambda view, _: view.transposed())
        return turned.with_factors(turned.factors[::-1])._replace(upper_is_unread=False)

    def with_factors(self, factors: Sequence[Factor]) -> Problem:
        return self._replace(product=self.product and self.product._replace(factors=tuple(factors)))

    def with_outputs(self, positions: Sequence[int]) -> Problem:
        """Without the other outputs, or the nodes that only they need."""
        graph = self.graph.rewritten(lambda leaf: leaf, [self.graph.results[at] for at in positions])
        return self._replace(graph=graph, outputs=tuple(self.outputs[at] for at in positions))

    def storing_sums(self, views: Sequence[View]) -> Problem:
        """The product alone, with accumulator i stored in view i."""
        graph = passthrough("acc", [view.dtype for view in views])
        return self._replace(graph=graph, operands=(), outputs=tuple(map(Output, views)))


def product_of(problem: Problem) -> Product:
    """The problem's product, for code that is never given a map."""
    assert problem.product is not None
    return problem.product
