"""Writes quantised weights out in `a`'s type, for the problems that no engine multiplies as they are."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from ... import _engines
from ..._core.blocks import ORDERS, SUPER_BLOCK, Blocks
from ..._core.dtypes import FLOAT32, UINT16
from ..._core.graph import GraphBuilder, Node, constant
from ..._core.problem import Device, Factor, Problem, product_of
from ..._core.protocols import Schedule
from ..._core.view import VECTOR_BYTES, View
from . import bands, maps


def cut(problem: Problem) -> bands.Cut | None:
    """The bands in which the decoded weights fit the workspace."""
    (_, *parts), encoding = problem.factors, _encoding_of(problem)
    matrices = prod(parts[0].view.stored_shape[:-2]) * len(parts) * (1 + encoding.is_permuted)
    needed_bytes = matrices * prod(parts[0].view.shape[-2:]) * parts[0].dtype.size
    return bands.cut(problem, needed_bytes, along="columns")


def with_a_permuted(schedule: Schedule, problem: Problem) -> Problem:
    """Puts the columns of `a` in the order of the codes, if all of b's matrices share one."""
    if not isinstance(encoding := problem.encoding, Blocks) or not encoding.is_permuted:
        return problem
    if encoding.is_transposed or problem.grouped_axis == "k" or _is_empty(problem):
        return problem
    a, *parts = problem.factors
    indices = parts[0].views[encoding.names.index("indices")]
    if any(indices.strides):
        return problem
    in_order = encoding._replace(is_permuted=False)
    parts = [x._replace(encoding=in_order, side_views=x.side_views[: -len(ORDERS)]) for x in parts]
    return problem.with_factors([Factor(_gathered(schedule, problem.device, a.view, indices)), *parts])


def with_b_decoded(schedule: Schedule, problem: Problem) -> Problem:
    (a, *parts), encoding = problem.factors, _encoding_of(problem)
    return problem.with_factors(
        [a, *(Factor(_decoded(schedule, problem.device, x, encoding)) for x in parts)]
    )


def _encoding_of(problem: Problem) -> Blocks:
    assert isinstance(problem.encoding, Blocks)
    return problem.encoding


def _is_empty(problem: Problem) -> bool:
    return 0 in problem.shape or product_of(problem).terms == 0


def _decoded(schedule: Schedule, device: Device, factor: Factor, encoding: Blocks) -> View:
    def turned(view: View) -> View:
        return view if encoding.is_transposed else view.transposed()

    sections = dict(zip(encoding.names, map(turned, factor.views), strict=True))
    *batch, n, k = sections["codes"].shape
    rows = (*sections["codes"].stored_shape[:-2], n)
    room = schedule.scratch(factor.dtype, (*rows, encoding.padded_k(k)), VECTOR_BYTES)
    if not encoding.is_for_tensor_cores:
        schedule.solve(_decoding(device, encoding, sections, room))
    elif 0 not in room.shape:
        schedule.emit(_engines.load("cuda").decoding_step(device, encoding, sections, room))  # type: ignore[attr-defined]
    weights = room.sliced(-1, 0, k)
    if encoding.is_permuted and 0 not in weights.shape:
        weights = _gathered(schedule, device, weights, sections["places"])
    return turned(weights.broadcast((*batch, n, k)))


def _decoding(device: Device, encoding: Blocks, sections: dict[str, View], room: View) -> Problem:
    """A map whose last axis is a block. With codes of 4 bits it has two outputs, for a pair of blocks."""
    halves, size, period = encoding.codes_in_a_byte, encoding.size, encoding.period
    within_a_row = room.shape[-1] // period, period // (size * halves), size

    def walked(view: View, start: int, steps: Sequence[int]) -> View:
        """`steps` count its elements, along each axis within a row."""
        inner = [(count, step * view.dtype.size) for count, step in zip(within_a_row, steps, strict=True)]
        moved = view._replace(offset=view.offset + start * view.dtype.size)
        return moved.with_axes([*zip(room.shape[:-1], view.strides, strict=False), *inner])

    builder, operands = GraphBuilder(), [walked(sections["codes"], 0, (period // halves, size, 1))]

    def plane(name: str, half: int) -> int | None:
        if name not in sections:
            return None
        if name == "row_scales" or "super" in name:
            view = walked(sections[name], 0, (period // SUPER_BLOCK * ("super" in name), 0, 0))
        else:
            view = walked(sections[name], half, (period // size, halves, 0))
        if view not in operands:
            operands.append(view)
        return builder.add(Node("operand", FLOAT32, value=operands.index(view)))

    def times(first: int | None, second: int | None) -> int | None:
        return second if first is None or second is None else builder.apply("mul", first, second)

    results = []
    for half, value in enumerate(_levels(builder, encoding)):
        zero = plane("zeros", half)
        zero = builder.add(constant(encoding.zero, FLOAT32)) if zero is None else zero
        weight = times(
            times(plane("super_scales", half), plane("scales", half)), builder.apply("sub", value, zero)
        )
        assert weight is not None
        if (minimum := times(plane("super_minimums", half), plane("minimums", half))) is not None:
            weight = builder.apply("add", weight, minimum)
        results.append(times(plane("row_scales", half), weight))
    targets = [walked(room, half * size, (period, size * halves, 1)) for half in range(halves)]
    return maps.map_of(device, builder.finish(results), operands, targets)  # type: ignore[arg-type]


def _levels(builder: GraphBuilder, encoding: Blocks) -> list[int]:
    """The number that each code of operand 0's bytes stands for."""

    def number(value: float) -> int:
        return builder.add(constant(value, FLOAT32))

    def looked_up(code: int, table: Sequence[float], first: int = 0) -> int:
        if not (half := len(table) // 2):
            return number(table[0])
        low, high = looked_up(code, table[:half], first), looked_up(code, table[half:], first + half)
        return builder.apply("where", builder.apply("lt", code, number(first + half)), low, high)

    byte = builder.add(Node("operand", FLOAT32))
    if encoding.bits == 8:
        return [byte]
    # Graphs have no bitwise operations, but a product that wraps drops the high half.
    wrapped = builder.apply(
        "mul", builder.add(Node("operand", UINT16)), builder.add(constant(1 << 12, UINT16))
    )
    low = builder.apply("mul", builder.add(Node("cast", FLOAT32, (wrapped,))), number(2**-12))
    codes = [low, builder.apply("mul", builder.apply("sub", byte, low), number(2**-4))]
    return codes if encoding.table is None else [looked_up(code, encoding.table) for code in codes]


def _gathered(schedule: Schedule, device: Device, source: View, order: View) -> View:
    """`source[..., order]`, where `order` points at one row of indices for each matrix."""
    shape = (*source.stored_shape[:-2], *source.shape[-2:])
    room = schedule.scratch(source.dtype, shape, VECTOR_BYTES)
    indices = order.with_axes(list(zip(shape, (*order.strides[:-2], 0, order.dtype.size), strict=True)))
    views = source._replace(shape=shape), indices, room
    schedule.emit(_engines.for_single_steps(device.kind).gather_step(device, *views))
    return room.broadcast(source.shape)
