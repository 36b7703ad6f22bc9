"""Turns a trace into the graph that engines run, and says which columns each of its leaves covers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from . import limits
from .algebra import Algebra, Complex, Real, Scalar, as_complex, literal
from .columns import BROADCAST, Columns, Place, Span
from .dtypes import BOOL, INT64, UINT64, DType, Typing
from .graph import FLOAT_ONLY, Graph, Node
from .reducers import KEEP_K, LOGSUMEXP, REDUCTIONS, SUM, Reducer, reduction_of
from .trace import Trace, constant_value, replay, trace

_T = TypeVar("_T")


class Input(NamedTuple):
    """An input of the epilogue other than the product."""

    name: str
    dtype: DType
    width: int = 1
    number: int | None = None  # for a number, its position among a launch's numbers


class ColumnWindow(NamedTuple):
    """Some columns of one component of an input or a result."""

    owner: int  # or -2 and -1 for the indices of rows and of columns
    span: Span
    component: int
    reducer: Reducer | None = None


class ResultForm(NamedTuple):
    dtype: DType
    width: int
    reducer: Reducer | None
    axes: frozenset[int]  # the reduced ones
    op: str = ""

    @property
    def added_axes(self) -> tuple[int, ...]:
        """The size of the axis that a topk puts last."""
        return (self.reducer.k,) if self.reducer and self.op in KEEP_K else ()


class Lowered(NamedTuple):
    graph: Graph
    width: int  # of every span
    parts: tuple[Span, ...]  # of the product
    operands: tuple[ColumnWindow, ...]
    outputs: tuple[ColumnWindow, ...]
    results: tuple[ResultForm, ...]


@functools.lru_cache(maxsize=1024)
def with_affine(epilogue: Trace, terms: tuple[str, ...], arguments: int) -> Trace:
    """Put `alpha * product + beta * c + bias` in front. The inputs are `terms`, then the arguments."""

    def whole(z, *inputs):  # type: ignore[no-untyped-def]
        given = dict(zip(terms, inputs, strict=False))
        if "a" in given:  # the input of a map
            z = z + given["a"]
        if "alpha" in given:
            z = given["alpha"] * z
        if "c" in given:
            z = z + (given["beta"] * given["c"] if "beta" in given else given["c"])
        if "bias" in given:
            z = z + given["bias"]
        if "float" in given:  # stands for a term that is skipped, but whose type counts
            z = z * 1.0
        if "int" in given:
            z = z * 1
        return replay(epilogue, [z, *inputs[len(terms) :]])

    return trace(whole, len(terms) + arguments)


@functools.lru_cache(maxsize=1024)
def lower(
    recorded: Trace,
    typing: Typing,
    rank: int,
    width: int,
    inputs: tuple[Input, ...],
    requested: tuple[DType | None, ...],
) -> Lowered:
    """`rank` and `width` describe the product; `requested` has the type asked for each result, if any."""
    names = ["the product", *(entry.name for entry in inputs)]
    columns = Columns(recorded, names, [width, *(entry.width for entry in inputs)])
    common_width, result_spans = columns.result_spans()
    places = [
        [columns.place(index, span) for span in spans]
        for index, spans in zip(recorded.results, result_spans, strict=True)
    ]
    evaluator = _Evaluator(columns, typing, inputs)
    evaluator.joins = _Evaluator(columns, typing, inputs).sample_joins()
    for place in columns.needed([place for group in places for place in group]):
        evaluator.evaluate(place)

    algebra, results, outputs, stored = evaluator.algebra, [], [], []
    for position, index in enumerate(recorded.results):
        op, _, attribute = recorded.instructions[index]
        reducer, written_axes = reduction_of(op, attribute) if op in REDUCTIONS else (None, ())
        axes = _reduced_axes(op.removesuffix("_indices"), written_axes, rank)
        values, spans = [evaluator.values[place] for place in places[position]], result_spans[position]
        if reducer and rank == 0 and columns.result_widths[position] > 1:
            raise ValueError(f"ops.{op} cannot reduce a join of scalars: give a or b a second axis")
        if reducer:
            values = [_reducible(algebra, op, value) for value in values]
        if reducer and rank - 1 in axes and not reducer.k:
            combine = functools.partial(_combined, algebra, reducer)
            values, spans = [functools.reduce(combine, values)], [Span(0, 0)]
        dtype = _result_type(algebra, values, requested[position], reducer)
        results.append(ResultForm(dtype, columns.result_widths[position], reducer, axes, op))
        for value, span in zip(values, spans, strict=True):
            components = as_complex(value) if dtype.kind == "complex" else as_complex(value)[:1]
            for component, part in enumerate(components):
                # A real maximum's imaginary part is zero even over nothing, as a sum of zeros is.
                own = SUM if reducer and component and not reducer.k else reducer
                columns_of_result = span
                if own and own.result and rank - 1 in axes:
                    own = own._replace(result=own.result._replace(start=span.start, step=span.step))
                    columns_of_result = BROADCAST
                outputs.append(ColumnWindow(position, columns_of_result, component, own))
                stored.append(algebra.node(part))

    graph = algebra.builder.finish(stored).rewritten(lambda leaf: leaf)
    parts, operands = tuple(evaluator.parts), tuple(evaluator.operands)
    accumulators = len(parts) * (2 if typing.accumulator.kind == "complex" else 1)
    _check_size(graph, accumulators + len(operands) + len(outputs))
    return Lowered(graph, common_width, parts, operands, tuple(outputs), tuple(results))


def _check_size(graph: Graph, windows: int) -> None:
    functions = sum(node.op in FLOAT_ONLY for node in graph.nodes)
    limits.check(len(graph.nodes), limits.MAX_OPERATIONS, "operations, with conversions and complex parts")
    limits.check(functions, limits.MAX_FUNCTIONS, "divisions and functions such as sqrt and exp")
    limits.check(windows, limits.MAX_WINDOWS, "spans of the product, arrays and results in all")


class _Evaluator:
    """Computes the scalar at each place, numbering the product's parts and the operands as it meets them."""

    def __init__(self, columns: Columns, typing: Typing, inputs: Sequence[Input]) -> None:
        self.columns, self.accumulator, self.inputs = columns, typing.accumulator, inputs
        self.algebra = Algebra(typing)
        self.values: dict[Place, Scalar] = {}
        self.parts: list[Span] = []
        self.operands: list[ColumnWindow] = []
        self.joins: dict[int, Scalar] = {}  # for each join, a value of the kind that its two sides share

    def evaluate(self, place: Place) -> None:
        sources = [self.values[source] for source in self.columns.sources(*place)]
        self.values[place] = self._value(place, sources)

    def sample_joins(self) -> dict[int, Scalar]:
        """A span sees one side of a join, but its type depends on both. This uses up the evaluator."""
        instructions = self.columns.trace.instructions
        needed = set[int]()
        for index, (op, inputs, _) in reversed(list(enumerate(instructions))):
            if op == "join" or index in needed:
                needed.update((index, *inputs))
        samples: dict[int, Scalar] = {}
        for index in sorted(needed):
            op, inputs, _ = instructions[index]
            sources = [samples[source] for source in inputs]
            if op == "join":
                samples[index] = self.joins[index] = self.algebra.apply("where", literal(True), *sources)
            else:
                samples[index] = self._value((index, BROADCAST), sources)
        return self.joins

    def _value(self, place: Place, sources: Sequence[Scalar]) -> Scalar:
        op, _, attribute = self.columns.trace.instructions[place[0]]
        if op == "input":
            return self._input(attribute - 1, place[1]) if attribute else self._product(place[1])
        if op == "const":
            value = literal(constant_value(attribute))
            self._check_complex(isinstance(value, Complex), "a constant of the epilogue")
            return value
        if op == "index":
            window = ColumnWindow(attribute, place[1] if attribute == -1 else BROADCAST, 0)
            return _scalar([Node("operand", INT64, value=_position(self.operands, window))])
        if op == "join":
            return self.algebra.promoted(sources[0], self.joins[place[0]])
        return sources[0] if op in ("split", *REDUCTIONS) else self.algebra.apply(op, *sources)

    def _product(self, span: Span) -> Scalar:
        part = _position(self.parts, span)
        limits.check(part + 1, limits.MAX_SPANS, "spans of the product")
        indices = (2 * part, 2 * part + 1) if self.accumulator.kind == "complex" else (part,)
        return _scalar([Node("acc", self.accumulator.real, value=index) for index in indices])

    def _input(self, owner: int, span: Span) -> Scalar:
        entry = self.inputs[owner]
        self._check_complex(entry.dtype.kind == "complex", entry.name)
        components = range(2 if entry.dtype.kind == "complex" else 1)
        if entry.number is not None and entry.dtype is BOOL:
            return Real("bool", leaf=Node("number", INT64, value=entry.number))
        if entry.number is not None and entry.dtype is UINT64:  # a launch carries it as a signed word
            return Real("int", self.algebra.node(Real("int", leaf=Node("number", INT64, value=entry.number))))
        if entry.number is not None:
            return _scalar([Node("number", entry.dtype.real, value=entry.number + i) for i in components])
        indices = [_position(self.operands, ColumnWindow(owner, span, i)) for i in components]
        return _scalar([Node("operand", entry.dtype.real, value=index) for index in indices])

    def _check_complex(self, is_complex: bool, name: str) -> None:
        if is_complex and self.accumulator.kind != "complex":
            raise TypeError(f"{name} is complex, but the product is real; make a or b complex")


def _scalar(leaves: Sequence[Node]) -> Scalar:
    reals = [Real(leaf.dtype.kind, leaf=leaf) for leaf in leaves]
    return Complex(*reals) if len(reals) == 2 else reals[0]


def _position(known: list[_T], item: _T) -> int:
    if item not in known:
        known.append(item)
    return known.index(item)


def _reduced_axes(op: str, axes: tuple[int, ...] | None, rank: int) -> frozenset[int]:
    if axes is None:
        return frozenset(range(rank))
    if not all(-rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) < len(axes):
        raise ValueError(f"ops.{op} has axis={axes}, which are not distinct axes of a result of rank {rank}")
    return frozenset(axis % rank for axis in axes)


def _combined(algebra: Algebra, reducer: Reducer, x: Scalar, y: Scalar) -> Scalar:
    if reducer is LOGSUMEXP and isinstance(x, Real) and isinstance(y, Real):
        return Real("float", reducer.joined(algebra.builder, algebra.node(x), algebra.node(y)))
    return algebra.apply(reducer.operation, x, y)


def _reducible(algebra: Algebra, op: str, value: Scalar) -> Scalar:
    if isinstance(value, Complex):
        if op != "sum":
            name = op.removesuffix("_indices")
            raise TypeError(f"ops.{name} is not defined for complex values; take ops.abs first")
        return value
    if op == "logsumexp":
        return Real("float", algebra.node(value, "float"))
    if value.kind != "bool":
        return value
    kind = "float" if algebra.sums_floats else "int"
    return Real(kind, algebra.node(value, kind))  # type: ignore[arg-type]


def _result_type(
    algebra: Algebra, values: Sequence[Scalar], requested: DType | None, reducer: Reducer | None
) -> DType:
    kinds = {"complex" if isinstance(value, Complex) else value.kind for value in values}
    if reducer and reducer.result and reducer.result.gives_indices:
        if requested is not None and requested.kind == "complex":
            raise TypeError(f"an index cannot be stored as {requested}")
        return requested or INT64
    if requested is not None:
        if "complex" in kinds and requested.kind != "complex":
            raise TypeError(f"the result is complex, so out and out_dtype cannot be {requested}")
        return requested
    if kinds == {"bool"}:
        return BOOL
    if not algebra.sums_floats:
        return algebra.types["float" if "float" in kinds else "int"]
    dtype = algebra.typing.accumulator if reducer else algebra.typing.result
    if dtype is None:
        raise TypeError('float8 inputs have no default result type: pass out_dtype, such as "bfloat16"')
    return dtype if "complex" in kinds else dtype.real
