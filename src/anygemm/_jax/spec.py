"""The static description of a call that XLA compiles, and its translation into a problem."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax

from .._api.dispatch import operand_names
from .._api.request import TERMS, Options, Request, Translation, translate
from .._arrays import Layout
from .._arrays.jax import Transposed, dense_layout
from .._core import dtypes
from .._core.blocks import Blocks
from .._core.problem import Device, Encoding
from .._core.reducers import GIVE_INDICES
from .._core.view import COUNTING, View
from .._planner.select import Choice


class Mapped(NamedTuple):
    """One `vmap`. The arrays that it maps have its axis in front."""

    size: int
    operands: tuple[bool, ...]


class CallSpec(NamedTuple):
    names: tuple[str, ...]  # of the arrays, as in a Request. Numbers are 0-d arrays, so they retrace nothing.
    options: Options
    choice: Choice
    beta_is_zero: bool = False
    transposed: frozenset[str] = frozenset()
    packed: tuple[Layout, Encoding | None] | None = None  # if set, b is the memory of a packed matrix
    mapped: tuple[Mapped, ...] = ()  # outermost first
    broadcast_a: tuple[int, ...] | None = None  # if set, `a` is one element that stands for this shape

    def __repr__(self) -> str:
        return f"<{', '.join(self.names)}>"


def by_name(operands: Sequence[Any], options: Options) -> tuple[dict[str, Any], frozenset[str]]:
    """The operands that are given, as they are stored, and the names of those that are transposed."""
    named = zip(operand_names(len(operands), options.is_grouped), operands, strict=True)
    optional = (*TERMS, "b") if options.is_map else TERMS
    given = {name: x for name, x in named if x is not None or name not in optional}
    transposed = frozenset(name for name, x in given.items() if type(x) is Transposed)
    return given | {name: given[name].array for name in transposed}, transposed


def request_of(spec: CallSpec, arrays: Sequence[Any], device: Device) -> Request:
    """The call as it is inside every `vmap`. The arrays need only a shape and a type."""
    operands: dict[str, Any] = {}
    for slot, (name, array) in enumerate(zip(spec.names, arrays, strict=True)):
        shape = array.shape[sum(level.operands[slot] for level in spec.mapped) :]
        layout = dense_layout(shape, dtypes.parse(array.dtype, name), device)
        if name == "b" and spec.packed:
            layout = layout._replace(shape=spec.packed[0].shape, strides=spec.packed[0].strides)
        if name == "a" and spec.broadcast_a is not None:
            layout = layout._replace(shape=spec.broadcast_a, strides=(0,) * len(spec.broadcast_a))
        operands[name] = layout.transposed() if name in spec.transposed else layout
    alignment = operands["a"].alignment if "a" in operands else 1
    encoding = spec.packed and spec.packed[1]
    if isinstance(encoding, Blocks) and "b" in spec.transposed:
        encoding = encoding.transposed()
    return Request(operands, (), _with_index_types(spec.options), spec.beta_is_zero, alignment, encoding)


def _with_index_types(options: Options) -> Options:
    """Makes indices int32 by default when JAX's 64-bit types are off."""
    recorded, given = options.epilogue, options.out_dtype
    are_indices = [recorded.instructions[index][0] in GIVE_INDICES for index in recorded.results]
    if jax.dtypes.canonicalize_dtype("int64").itemsize == 8 or not any(are_indices):
        return options
    if not recorded.several:
        return options._replace(out_dtype=given or "int32")
    given = (None,) * len(are_indices) if given is None else given
    if not isinstance(given, tuple) or len(given) != len(are_indices):
        return options  # which translating refuses
    pairs = zip(given, are_indices, strict=True)
    return options._replace(out_dtype=tuple(x or ("int32" if is_index else None) for x, is_index in pairs))


def translation_of(spec: CallSpec, arrays: Sequence[Any], device: Device) -> Translation:
    """Translates the call, with a batch axis for each `vmap`, so that it is still one launch."""
    translation = translate(request_of(spec, arrays, device))
    problem, results = translation.problem, translation.results
    shapes = [array.shape for array in arrays]
    for depth in reversed(range(len(spec.mapped))):
        level = spec.mapped[depth]
        strides = [
            prod(shape[sum(outer.operands[slot] for outer in spec.mapped[: depth + 1]) :])
            * array.dtype.itemsize
            * level.operands[slot]
            for slot, (shape, array) in enumerate(zip(shapes, arrays, strict=True))
        ]
        # A stride of 0 would mark the axis as reduced, even in an empty result.
        strides += [max(prod(view.shape), 1) * view.dtype.size for view in results]
        extended = partial(_extended, level.size, strides)
        problem, results = problem.map_views(extended), tuple(map(extended, results))
    return translation._replace(problem=problem, results=results)


def _extended(size: int, strides: Sequence[int], view: View, _: object = None) -> View:
    return view.with_axes([(size, 0 if view.slot == COUNTING else strides[view.slot]), *view.axes])
