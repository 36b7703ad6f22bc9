"""The gradients of a linear layer, for any kind of array."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from .. import ops
from .._api.maps import run_map
from .._api.matmul import matmul
from .._api.overlap import overlaps_itself, shares_memory
from .._api.request import A, B, check_devices
from .._arrays import adapter_for, to_array
from .._core import dtypes
from .._core.problem import Precision
from .._core.trace import Epilogue
from .._core.view import View
from .factors import factors_of_gradient

_NAMES = ("dx", "dweight", "dbias")
_plus = Epilogue(lambda z, earlier: z + earlier)


def linear_backward(
    dy: Any,
    x: Any,
    weight: Any,
    *,
    needs: Sequence[bool] = (True, True, True),
    out: Sequence[Any] | None = None,
    accumulate: bool = False,
    precision: Precision = "ieee",
) -> tuple[Any, Any, Any]:
    """The gradients `(dx, dweight, dbias)` of `y = linear(x, weight, bias)`, given that of `y`.

    Leading axes of `dy` and `x` are batch axes, which `dweight` and `dbias` sum over. Complex operands
    are not conjugated.

    Args:
        needs: which gradients to compute. The others are returned as None.
        out: three arrays, with None for one to allocate. They may overlap the inputs.
        accumulate: add into the given `dweight` and `dbias`, which may be float32 beside narrower inputs.
    """
    dy, x, weight = _viewable(dy, "dy"), _viewable(x, "x"), _viewable(weight, "weight")
    outs = _checked_outs(_gradient_shapes(dy, x, weight), needs, out, accumulate)
    dx_out, dweight_out, dbias_out = outs
    for name, other, need, array in zip(_NAMES, (weight, x), needs, outs, strict=False):
        if need and array is None and dtypes.product_typing(_dtype(dy), _dtype(other)).result is None:
            raise TypeError(f"float8 inputs have no default result type: pass an array for {name} in out")
    inputs = {"dy": dy, "x": x, "weight": weight}
    dx_is_late = any(array is not None for array in outs) and _dx_overwrites_an_input(inputs, outs)
    dx = dweight = dbias = None
    destination: dict[str, Any]
    # What could overwrite an input that is still needed goes to a temporary, and is stored last.
    if needs[2]:
        typing = dtypes.product_typing(_dtype(dy), _dtype(dy))
        if dbias_out is None:
            destination = {"out_dtype": (typing.result or typing.accumulator).name}
        else:
            destination = _temporary(dy, dy.shape[-1:], typing.accumulator)
        dbias = run_map(dy, _column_sums(len(dy.shape)), **destination)
    if needs[0]:
        destination = _temporary(dy, x.shape, _dtype(dx_out)) if dx_is_late else {"out": dx_out}
        factors = factors_of_gradient(A, weight, dy, _swapped, other_is_turned=True)
        dx = matmul(*factors, precision=precision, **destination)
    if needs[1]:
        earlier, batch = dweight_out if accumulate else None, tuple(range(len(dy.shape) - 2))
        factors = factors_of_gradient(B, _with_rows(x), _with_rows(dy), _swapped, is_turned=True)
        dweight = matmul(*factors, c=earlier, out=dweight_out, sum_batch=batch, precision=precision)
    if dx_is_late:
        dx = run_map(dx, out=dx_out)
    if dbias_out is not None:
        added = (_plus, [dbias_out]) if accumulate else ()
        dbias = run_map(dbias, *added, out=dbias_out)
    return dx, dweight, dbias


@functools.cache
def _column_sums(rank: int) -> Epilogue:
    return Epilogue(lambda z: ops.sum(z, axis=tuple(range(rank - 1))))


def _temporary(like: Any, shape: tuple[int, ...], dtype: dtypes.DType) -> dict[str, Any]:
    """The keywords for a result that the caller never sees, which a bare DLPack producer cannot make."""
    if hasattr(like, "swapaxes"):
        return {"out_dtype": dtype.name}
    return {"out": to_array(like, "dy")[1].allocator(shape, dtype, like.layout.device)()}


def _viewable(array: Any, name: str) -> Any:
    """The array if its framework can slice it, or else a handle on its memory."""
    return array if adapter_for(array) and hasattr(array, "swapaxes") else to_array(array, name)[0]


def _with_rows(array: Any) -> Any:
    if len(array.shape) > 1 or hasattr(array, "swapaxes"):
        return array if len(array.shape) > 1 else array[None]
    return array.viewed(array.layout._replace(shape=(1, *array.shape), strides=(0, *array.layout.strides)))


def _swapped(array: Any) -> Any:
    if not hasattr(array, "swapaxes"):
        return array.transposed()
    without_a_copy = getattr(adapter_for(array), "transposed", None) if array.ndim == 2 else None
    return without_a_copy(array, "dy") if without_a_copy else array.swapaxes(-1, -2)


def _dtype(array: Any) -> dtypes.DType:
    if hasattr(array, "swapaxes"):
        return dtypes.parse(array.dtype, "an operand")
    opened, adapter = to_array(array, "an operand")
    return adapter.layout(opened, "an operand").dtype


def _gradient_shapes(dy: Any, x: Any, weight: Any) -> list[tuple[int, ...]]:
    of_dy, of_x, of_weight = (tuple(array.shape) for array in (dy, x, weight))
    if not (of_dy and of_x and of_dy[:-1] == of_x[:-1] and of_weight == (of_dy[-1], of_x[-1])):
        raise ValueError(
            "dy, x and weight must have the shapes (..., N), (..., K) and (N, K), "
            f"but have {of_dy}, {of_x} and {of_weight}"
        )
    return [of_x, of_weight, of_weight[:1]]


def _checked_outs(shapes: list[tuple[int, ...]], needs: Any, out: Any, accumulate: bool) -> list[Any]:
    """The arrays to store into, without those of gradients that are turned off."""
    for name, given in (("needs", needs), ("out", (None,) * 3 if out is None else out)):
        if not isinstance(given, tuple | list):
            raise TypeError(f"{name} must be a tuple of three, not a {type(given).__name__}")
        if len(given) != 3:
            raise ValueError(f"{name} must have an entry for each of dx, dweight and dbias, not {len(given)}")
    if accumulate not in (True, False):
        raise TypeError(f"accumulate must be True or False, not {accumulate!r}")
    outs = [array if need else None for array, need in zip(out or (None,) * 3, needs, strict=True)]
    if accumulate and any(needs[1:]) and outs[1] is outs[2] is None:
        raise ValueError("accumulate=True adds into the dweight and dbias of out, but neither is given")
    for name, array, shape in zip(_NAMES, outs, shapes, strict=True):
        if array is not None and (found := _memory(array, f"out's {name}")[0].shape) != shape:
            raise ValueError(f"out's {name} has shape {found}, but the gradient has shape {shape}")
    return outs


def _memory(array: Any, name: str) -> tuple[View, int, Any]:
    adapter = adapter_for(array)
    if adapter is None:
        raise TypeError(f"{name} must be an array, not a {type(array).__name__}")
    layout = adapter.layout(array, name)
    return View(0, layout.dtype, layout.shape, layout.strides, 0, 1), adapter.address(array), layout.device


def _dx_overwrites_an_input(inputs: dict[str, Any], outs: list[Any]) -> bool:
    """Whether dx overlaps dy or x. It also checks `outs`, so that no error comes after a result is stored."""
    read = {name: _memory(to_array(array, name)[0], name) for name, array in inputs.items()}
    written = {
        name: _memory(array, name) for name, array in zip(_NAMES, outs, strict=True) if array is not None
    }
    check_devices([(name, device) for name, (_, _, device) in (read | written).items()])
    is_complex = any(view.dtype.kind == "complex" for view, _, _ in read.values())
    for name, (view, _, _) in written.items():
        if overlaps_itself(view):
            raise ValueError(f"out's {name} overlaps itself: its strides in bytes are {view.strides}")
        if is_complex and view.dtype.kind != "complex":
            raise TypeError(f"the gradients are complex, so out's {name} cannot be {view.dtype}")
    if any(shares_memory(*one[:2], *other[:2]) for one, other in itertools.combinations(written.values(), 2)):
        raise ValueError("two arrays of out overlap each other")
    for array in outs:
        if adapter := adapter_for(array):
            adapter.prepare_to_write(array)
    return "dx" in written and any(shares_memory(*written["dx"][:2], *read[name][:2]) for name in ("dy", "x"))
