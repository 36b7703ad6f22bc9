"""From the arguments of a call to a Problem. All validation happens here, before anything is written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from .._arrays import Layout
from .._core import dtypes
from .._core.blocks import Blocks
from .._core.columns import BROADCAST, Span
from .._core.dtypes import DType, Typing
from .._core.limits import MAX_ELEMENTS, MAX_SPANS
from .._core.lower import ColumnWindow, Input, Lowered, ResultForm, lower, with_affine
from .._core.problem import ROUNDING_PRECISIONS, Encoding, Factor, Output, Precision, Problem, Product
from .._core.reducers import LOGSUMEXP, SUM, Reducer
from .._core.trace import IDENTITY, Trace
from .._core.view import COUNTING, View, dense_strides
from .geometry import CallGeometry, grouped_geometry
from .options import plain_options
from .overlap import overlaps_itself

TERMS = ("c", "alpha", "beta", "bias")
A, B, C, ALPHA, BETA, BIAS, ARGS = range(7)  # positions among the operands
Operand = Layout | type  # a number is known by its type: bool, int, float or complex
_NUMBER_DTYPES = {bool: dtypes.BOOL, float: dtypes.FLOAT64, complex: dtypes.COMPLEX128}


class Options(NamedTuple):
    """A call's keywords other than arrays and numbers. Caches key on it: see `plain_options`."""

    epilogue: Trace
    out_dtype: Any
    sum_batch: tuple[int, ...]
    precision: Precision
    invariant: bool
    is_grouped: bool = False  # if so, the last operand is the offsets
    # A map has no b and no terms, and its sums are `a` itself. It computes as a product would whose
    # factors have these two types, or the type of `a` if there are none.
    map_types: tuple[str, ...] | None = None

    @property
    def is_map(self) -> bool:
        return self.map_types is not None

    @property
    def unrounded(self) -> Options:
        """Without the permission to round `a`, for gradients and for calls that only find shapes."""
        return self._replace(precision="ieee") if self.precision in ROUNDING_PRECISIONS else self

    def factor_types(self, a: Any, b: Any) -> tuple[DType, DType]:
        """The types that decide the arithmetic, given those of the operands."""
        if self.map_types:
            a, b = (dtypes.BY_NAME[name] for name in self.map_types)
        return a, b or a


USUAL = Options(IDENTITY, None, (), "ieee", False)
MAP = USUAL._replace(map_types=())


def operands_of(
    a: Any, b: Any = None, alpha: Any = None, args: Sequence[Any] = (), offsets: Any = None
) -> list[Any]:
    return [a, b, None, alpha, None, None, *args, *([] if offsets is None else [offsets])]


class Request(NamedTuple):
    """A call with layouts in place of its arrays."""

    operands: dict[str, Operand]  # a, b, the terms that were given, then args[0] and so on
    outs: tuple[Layout | None, ...]  # empty if there is no `out`
    options: Options
    beta_is_zero: bool
    result_alignment: int
    encoding: Encoding | None = None  # of b
    has_one_address: bool = False  # whether `a` and b start at the same place


class Translation(NamedTuple):
    """A Problem and how a call maps to it. Slots number the input arrays, and then the results."""

    problem: Problem
    number_types: tuple[DType, ...]  # what each number is passed as: float64, (u)int64 or complex128
    inputs: dict[str, View]  # the arrays that are read
    results: tuple[View, ...]
    is_elementwise: bool  # no column moves, so an `out` can be an operand without a copy
    takes_b_whole: bool  # each column once and in order, as packed panels must be read


def translate(request: Request) -> Translation:
    operands, options = request.operands, request.options
    _check_options(request)
    arrays = {name: operand for name, operand in operands.items() if isinstance(operand, Layout)}
    views = {name: _view(slot, layout) for slot, (name, layout) in enumerate(arrays.items())}
    device = arrays["a"].device
    outs = [("out", out.device) for out in request.outs if out]
    check_devices([(name, layout.device) for name, layout in arrays.items()] + outs)
    if isinstance(request.encoding, Blocks):
        _check_beside_quantised(views["a"].dtype)
    groups = None
    if options.is_grouped:
        operands = {name: operand for name, operand in operands.items() if name != "offsets"}
        geometry, groups = grouped_geometry(views["a"], views.get("b"), views["offsets"])
    else:
        geometry = CallGeometry(views["a"], views.get("b"), options.sum_batch)
    geometry.check_size()
    factor_types = (views[name].dtype if name in views else None for name in "ab")
    typing = dtypes.product_typing(*options.factor_types(*factor_types))

    inputs, number_types = _inputs(operands, geometry, typing, options.epilogue.reads_indices)
    terms = [name for name in inputs if not name.startswith("args")]
    args = [name for name in inputs if name not in terms]
    if request.beta_is_zero:
        terms = _without_c(terms, inputs, typing)
    ordered = tuple(inputs[name] for name in (*terms, *args))
    whole = with_affine(options.epilogue, tuple(terms), len(args))
    lowered = lower(whole, typing, len(geometry.shape), geometry.width, ordered, _requested_types(request))
    if options.is_map:  # a zero of the sums' type stays in the product's place, and gives the input that type
        lowered = lowered._replace(graph=lowered.graph.with_zero_sums(), parts=())

    results = tuple(
        _result_view(len(views) + position, result, out, geometry, request.result_alignment)
        for position, (result, out) in enumerate(zip_longest(lowered.results, request.outs))
    )
    operand_views = tuple(
        _in_window(
            geometry.operand(ordered[window.owner].name, views[ordered[window.owner].name]), window, lowered
        )
        if window.owner >= 0
        else _indices(window, geometry, lowered, typing)
        for window in lowered.operands
    )
    targets = [_unreduced(*pair, geometry) for pair in zip(results, lowered.results, strict=True)]
    outputs = tuple(
        Output(
            _in_window(targets[window.owner], window, lowered), _placed(window.reducer, results[window.owner])
        )
        for window in lowered.outputs
    )
    if groups:
        over_rows = (0 in lowered.results[window.owner].axes for window in lowered.outputs)
        groups = groups._replace(reduced_over_rows=tuple(over_rows) if groups.axis == "rows" else ())
    parts = [_part_of_b(request.encoding, views, geometry, span, lowered) for span in lowered.parts]
    product = Product((Factor(geometry.a), *parts), typing.accumulator, geometry.summed) if parts else None
    every_column = BROADCAST if geometry.width == 1 else Span(0, 1)
    takes_b_whole = lowered.parts == (every_column,) and lowered.width == geometry.width
    numbers = tuple(
        dtypes.INT64 if dtype.kind == "int" else dtypes.FLOAT64
        for dtype in number_types
        for _ in range(dtype.size // 8)
    )
    problem = Problem(
        device, outputs[0].view.shape, product, lowered.graph, operand_views, outputs, numbers,
        options.precision, bool(options.invariant), groups,
    )  # fmt: skip
    if geometry.swapped and len(parts) == 1:
        problem = problem.transposed()
    if request.has_one_address:
        problem = _with_symmetry_marked(problem)
    if request.beta_is_zero:
        views.pop("c", None)
    is_elementwise = not whole.moves_columns
    if problem.grouped_axis == "rows" and "bias" in views and len(views["bias"].shape) == 2:
        is_elementwise = False  # its rows are groups, even if it has the result's shape
    return Translation(problem, number_types, views, results, is_elementwise, takes_b_whole)


def _with_symmetry_marked(problem: Problem) -> Problem:
    """Marks a symmetric product, whose factors start at one address, by reading b through the slot of `a`.

    Invariant products are left alone, as a triangle would change the order of a row's sums. So are
    reductions, which gain nothing by one.
    """
    if problem.product is None or problem.invariant or problem.reduces:
        return problem
    a, *parts = problem.factors
    shared = problem.with_factors([a, *(x._replace(view=x.view._replace(slot=a.view.slot)) for x in parts)])
    if problem.is_contraction:
        return shared if _has_mirrored_axes(a.view, parts[0].view) else problem
    return shared if problem.n > 1 and shared.is_symmetric else problem


def _has_mirrored_axes(a: View, b: View) -> bool:
    """Whether a contraction's factors differ only in which axes are their own, as in "ik,jk->ji"."""
    axes = zip(a.shape, a.strides, b.strides, strict=True)
    differing = [(size, of_a, of_b) for size, of_a, of_b in axes if of_a != of_b]
    rows = sorted((size, of_a) for size, of_a, of_b in differing if not of_b)
    columns = sorted((size, of_b) for size, of_a, of_b in differing if not of_a)
    return rows == columns and 0 < len(differing) == len(rows) + len(columns)


def _indices(window: ColumnWindow, geometry: CallGeometry, lowered: Lowered, typing: Typing) -> View:
    """The row or the column of each element, as an operand. A result of one axis is one row."""
    rows, (start, step) = geometry.shape[-2:-1], window.span
    last = start + (lowered.width - 1) * step if window.owner == -1 else max(rows, default=1) - 1
    if last > (integer := dtypes.working_integer(typing.accumulator)).limits[1]:
        raise ValueError(f"ops.indices reaches {last}, but the integers of this epilogue are {integer}")
    dtype = dtypes.INT32 if max((*geometry.shape[-2:], 0)) * MAX_SPANS < 2**31 else dtypes.INT64
    axes = [(MAX_ELEMENTS, dtype.size)] if window.owner == -1 else [*((m, dtype.size) for m in rows), (1, 0)]
    return _in_window(geometry.as_matrices(View(COUNTING, dtype, (), ()).with_axes(axes)), window, lowered)


def _placed(reducer: Reducer | None, result: View) -> Reducer | None:
    """Give a topk the stride of its result's last axis, which the problem itself does not have."""
    if reducer and reducer.result and reducer.k > 1:
        return reducer._replace(result=reducer.result._replace(stride=result.strides[-1]))
    return reducer


def _part_of_b(
    encoding: Encoding | None, views: dict[str, View], geometry: CallGeometry, span: Span, lowered: Lowered
) -> Factor:
    if not isinstance(encoding, Blocks):
        return Factor(_columns(geometry.b, span, lowered), encoding)
    codes, *rest = (_columns(geometry.as_factor(x), span, lowered) for x in encoding.views(views["b"]))
    return Factor(codes, encoding, tuple(rest), rounded_to=views["a"].dtype)


def _check_beside_quantised(a: DType) -> None:
    if a.kind != "float" or a.size < 2:
        raise TypeError(f"beside a quantised b, a must be a real float of 16 bits or more, not {a}")


def check_devices(devices: Sequence[tuple[str, object]]) -> None:
    """Check that arrays, given as pairs of a name and a device, are all on the device of the first."""
    first, own = devices[0]
    for name, device in devices:
        if device != own:
            raise ValueError(f"{name} is on {device}, but {first} is on {own}; nothing moves between devices")


def _check_options(request: Request) -> None:
    options = request.options
    plain_options(*options)  # torch.compile's operator has not been through it
    for name in "a" if options.is_map else "ab":
        if not isinstance(request.operands.get(name), Layout):
            raise ValueError(f"{name} must be an array with at least one axis, not a number or None")
    if options.precision in ROUNDING_PRECISIONS and not isinstance(request.encoding, Blocks):
        raise ValueError(
            f'precision="{options.precision}" needs a quantised b, as quantize or anygemm.formats makes'
        )
    if options.is_grouped and options.sum_batch:
        raise ValueError("a grouped product has no batch axes for sum_batch to name")
    if "beta" in request.operands and "c" not in request.operands:
        raise ValueError("beta scales c, but there is no c")


def _view(slot: int, layout: Layout) -> View:
    # An empty array may report any strides, and a stride of 0 would mark its axis as reduced.
    strides = dense_strides(layout.shape, layout.dtype.size) if 0 in layout.shape else layout.strides
    view = View(slot, layout.dtype, layout.shape, strides, 0, layout.alignment)
    return view.with_axes(view.axes)


def integer_type(name: str, sums: DType, arrays: Mapping[str, DType], reads_indices: bool) -> DType:
    """The type in which a Python integer is read, as the operand of that name."""
    if name in TERMS:
        # Beside float sums 2 and 2.0 are one number, and so share a kernel.
        return dtypes.INT64 if sums.kind in ("bool", "int") else dtypes.FLOAT64
    if sums is dtypes.UINT64:
        return sums
    # It may meet an array of indices, which a float could not tell apart.
    has_indices = any(other.startswith("args") and dtype.kind == "int" for other, dtype in arrays.items())
    return dtypes.INT64 if has_indices or reads_indices or sums.kind in ("bool", "int") else dtypes.FLOAT64


def _inputs(
    operands: dict[str, Operand], geometry: CallGeometry, typing: Typing, reads_indices: bool
) -> tuple[dict[str, Input], tuple[DType, ...]]:
    inputs, number_types = {}, list[DType]()
    arrays = {name: operand.dtype for name, operand in operands.items() if isinstance(operand, Layout)}
    for name, operand in list(operands.items())[2 if "b" in operands else 0 :]:
        if isinstance(operand, Layout):
            if name in ("alpha", "beta") and operand.shape:
                raise ValueError(f"{name} must be a number or a 0-d array, but has shape {operand.shape}")
            geometry.check_broadcasts(name, operand.shape, whole=name in TERMS)
            inputs[name] = Input(name, operand.dtype, operand.shape[-1] if operand.shape else 1)
        else:
            dtype = (
                integer_type(name, typing.accumulator, arrays, reads_indices)
                if operand is int
                else _NUMBER_DTYPES[operand]
            )
            inputs[name] = Input(name, dtype, number=sum(earlier.size // 8 for earlier in number_types))
            number_types.append(dtypes.INT64 if dtype is dtypes.BOOL else dtype)
    return inputs, tuple(number_types)


def _without_c(terms: list[str], inputs: dict[str, Input], typing: Typing) -> list[str]:
    """With a beta of 0, c is not read, but its kind and beta's still widen a bool or integer result."""
    kept = [name for name in terms if name not in ("beta", "c")]
    kinds = {typing.accumulator.kind, inputs["beta"].dtype.kind, inputs["c"].dtype.kind}
    kind = "float" if "float" in kinds else "int" if "int" in kinds else "bool"
    if typing.accumulator.kind in ("bool", "int") and typing.accumulator.kind != kind:
        inputs[kind] = inputs["beta"]
        kept.append(kind)
    return kept


def _requested_types(request: Request) -> tuple[DType | None, ...]:
    epilogue, out_dtype = request.options.epilogue, request.options.out_dtype
    count = len(epilogue.results)
    if out_dtype is not None and isinstance(out_dtype, tuple) != epilogue.several:
        form = f"a tuple of {count}, with None for a default" if epilogue.several else "one type"
        raise TypeError(f"out_dtype must be {form}, like what the epilogue returns, not {out_dtype!r}")
    named: Sequence[Any] = out_dtype if isinstance(out_dtype, tuple) else [out_dtype] * count
    for argument, given in (("out_dtype", named), ("out", request.outs or named)):
        if len(given) != count:
            raise ValueError(f"{argument} has {len(given)} entries, but the epilogue returns {count}")
    requested = []
    for name, out in zip_longest(named, request.outs):
        dtype = None if name is None else dtypes.parse(name, "out_dtype")
        if out and dtype and out.dtype is not dtype:
            raise TypeError(f"out has the type {out.dtype}, but out_dtype is {dtype}")
        requested.append(out.dtype if out else dtype)
    return tuple(requested)


def _result_view(
    slot: int, result: ResultForm, out: Layout | None, geometry: CallGeometry, alignment: int
) -> View:
    full = geometry.shape_at(result.width)
    shape = tuple(size for axis, size in enumerate(full) if axis not in result.axes) + result.added_axes
    _check_choice(result, full)
    if out is None:
        return View(slot, result.dtype, shape, dense_strides(shape, result.dtype.size), 0, alignment)
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    view = _view(slot, out)
    if overlaps_itself(view):
        raise ValueError(
            f"out overlaps itself: its shape is {out.shape} and its strides in bytes {out.strides}"
        )
    return view


def _check_choice(result: ResultForm, full: tuple[int, ...]) -> None:
    reducer, count = result.reducer, min((full[axis] for axis in result.axes), default=1)
    if reducer in (None, SUM, LOGSUMEXP):
        return
    if result.added_axes > (count,):
        raise ValueError(f"ops.topk has k={result.added_axes[0]}, but the last axis of {full} is shorter")
    if count == 0:
        raise ValueError(
            f"ops.{result.op} has nothing to choose from: it reduces an empty axis of the shape {full}"
        )
    if reducer and reducer.result and reducer.result.gives_indices and not _holds(result.dtype, count - 1):
        raise TypeError(f"an index may be as large as {count - 1}, so it cannot be stored as {result.dtype}")


def _holds(dtype: DType, index: int) -> bool:
    """Whether the type has every whole number up to this one."""
    return index <= (
        2 / dtype.eps if dtype.kind == "float" else dtype.limits[1] if dtype.kind == "int" else 1
    )


def _unreduced(view: View, result: ResultForm, geometry: CallGeometry) -> View:
    """The result with its reduced axes put back, at stride 0."""
    kept = iter(view.axes)
    full = geometry.shape_at(result.width)
    axes = [(size, 0) if axis in result.axes else next(kept) for axis, size in enumerate(full)]
    return geometry.as_matrices(view.with_axes(axes))


def _columns(view: View, span: Span, lowered: Lowered) -> View:
    return view.sliced(-1, span.start, lowered.width, span.step)


def _in_window(view: View, window: ColumnWindow, lowered: Lowered) -> View:
    return _columns(view, window.span, lowered).components[window.component]
