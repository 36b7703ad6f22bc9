"""Takes over a call on JAX arrays, and turns its operands into those of the primitive."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from .._api.dispatch import Dispatcher, Operands, standard
from .._api.pack import Packed
from .._api.request import TERMS, Options, check_devices, integer_type
from .._api.upper_layers import registered
from .._arrays import to_array
from .._arrays.jax import device_of
from .._core import dtypes
from .._core.problem import CPU, Device
from . import packed
from .gradients import differentiable
from .primitive import product
from .spec import CallSpec, by_name, request_of


def run(dispatcher: Dispatcher, operands: Operands, out: Any, fields: tuple[Any, ...]) -> Any:
    if out is not None:
        raise TypeError("out cannot be used with JAX arrays, which are immutable")
    options = Options(*fields)
    given, transposed = by_name(operands, options)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in given.values())
    given |= {name: standard_operand(x, name) for name, x in given.items() if not isinstance(x, jax.Array)}
    numbers = {name: x for name, x in given.items() if isinstance(x, int | float | complex)}
    if misplaced := {"a", "b"} & numbers.keys():
        raise ValueError(f"{min(misplaced)} must be an array with at least one axis, not a number or None")
    operands_by_name = {name: x for name, x in given.items() if name not in numbers}
    if not is_traced:
        _check_devices(operands_by_name)

    b = given.get("b")
    packing = (b._layout, b._encoding) if isinstance(b, Packed) else None
    spec = CallSpec(tuple(given), options, dispatcher.choice, numbers.get("beta") == 0, transposed, packing)
    held = {name: as_array(x, name) for name, x in operands_by_name.items()}
    held_types = {name: dtypes.parse(x.dtype, name) for name, x in held.items()}
    arrays = [
        held[name] if name in held else _number(x, name, held_types, options) for name, x in given.items()
    ]
    if dispatcher.check:
        request = request_of(spec, arrays, _device(given["a"], "a"))
        types = {name: type(x) for name, x in numbers.items()}
        dispatcher.check(request._replace(operands=request.operands | types))
    if spec.packed and not packed.is_readable(spec, arrays):
        arrays[1], spec = packed.unpacked(spec, arrays[1]), spec._replace(packed=None)
    results = differentiable(spec, *arrays) if is_traced else product(*arrays, spec=spec)
    return tuple(results) if options.epilogue.several else results[0]


registered["jax"] = run


def standard_operand(operand: Any, name: str) -> Any:
    """Gives lists, offsets and a loss's targets JAX's default types, since 64-bit ones may be off."""
    if isinstance(operand, list | tuple):
        try:
            return jax.numpy.asarray(operand)
        except OverflowError:
            raise ValueError(f"{name} holds an integer too large for JAX's default type") from None
    if name in ("offsets", "target") and isinstance(operand, np.ndarray) and operand.dtype == np.int64:
        return np.asarray(operand.clip(-(2**31), 2**31 - 1), np.int32)  # what is out of range stays so
    return standard(operand, name)


def _device(operand: Any, name: str) -> Device:
    if isinstance(operand, jax.Array):
        return device_of(operand, name)
    if isinstance(operand, Packed):
        return operand._layout.device
    array, adapter = to_array(operand, name)
    return adapter.layout(array, name).device


def _check_devices(given: dict[str, Any]) -> None:
    """Refuses operands on different devices, where JAX would silently move an uncommitted array."""
    a = given["a"]
    if others := [
        name for name, x in given.items() if not isinstance(x, jax.Array) or x.sharding != a.sharding
    ]:
        check_devices([(name, _device(given[name], name)) for name in ("a", *others)])


def as_array(operand: Any, name: str) -> Any:
    """The operand as JAX takes it. Another framework's array is copied, since XLA may read it later."""
    if isinstance(operand, jax.Array):
        return operand
    if isinstance(operand, Packed):
        return packed.memory_of(operand)
    array, adapter = to_array(operand, name)
    dtype, shape, _, _, device = adapter.layout(array, name)
    if jax.dtypes.canonicalize_dtype(dtype.numpy) != dtype.numpy:
        raise TypeError(f"{name} is {dtype}, which JAX holds only with jax_enable_x64")
    if device == CPU:
        return np.frombuffer(adapter.to_bytes(array), dtype.numpy).reshape(shape)
    with jax.ensure_compile_time_eval():
        if hasattr(adapter, "dense_copy"):
            return jax.dlpack.from_dlpack(adapter.dense_copy(array))
        # On a GPU, XLA cannot copy as it imports.
        return jax.dlpack.from_dlpack(array.producer).copy().block_until_ready()


def _number(number: complex, name: str, arrays: dict[str, dtypes.DType], options: Options) -> Any:
    sums = dtypes.product_typing(*options.factor_types(arrays["a"], arrays.get("b"))).accumulator
    integer = integer_type(name, sums, arrays, options.epilogue.reads_indices)
    if isinstance(number, bool) and (integer.kind == "int" or name not in TERMS):
        return np.array(number)
    if isinstance(number, int) and integer.kind == "int":
        # It travels as an array, which would wrap where a comparison should go by its value.
        working = dtypes.working_integer(sums)
        if name not in TERMS and not working.limits[0] <= number <= working.limits[1]:
            raise ValueError(f"{name} is {number}, but with JAX arrays it must fit the sums' type, {working}")
        if integer is dtypes.UINT64:
            return np.array(number, np.uint64)
        dtype = jax.dtypes.canonicalize_dtype(np.int64)
        if dtype.itemsize == 4 and not -(2**31) <= number < 2**31:
            raise ValueError(f"{name} is {number}, which JAX holds only with jax_enable_x64")
        return np.array((number + 2**63) % 2**64 - 2**63, dtype)
    number = dtypes.as_float(number) if isinstance(number, int) else number
    with np.errstate(over="ignore"):
        return np.array(number, jax.dtypes.canonicalize_dtype(complex if type(number) is complex else float))
