"""The JAX primitive: its shapes, its lowering to a call of our handler, and its rule for `vmap`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .._arrays.jax import described
from .._core.problem import CPU
from .._core.view import View
from . import handler, meshes
from .spec import CallSpec, Mapped, translation_of

_product = Primitive("anygemm_product")
_product.multiple_results = True


def _bind(*arrays: Any, spec: CallSpec) -> list[Any]:
    return list(_product.bind(*meshes.alike(arrays), spec=spec))


product = jax.jit(_bind, static_argnames="spec", inline=True)


def results_of(spec: CallSpec, arrays: Sequence[Any]) -> tuple[View, ...]:
    results = translation_of(spec, arrays, CPU).results
    for view in results:
        if jax.dtypes.canonicalize_dtype(view.dtype.numpy) != view.dtype.numpy:
            raise TypeError(
                f"the result would be {view.dtype}: set jax_enable_x64, or pass another out_dtype"
            )
    return results


def _shapes(*arrays: Any, spec: CallSpec) -> list[Any]:
    return [meshes.result_type(arrays[0], view.shape, view.dtype.numpy) for view in results_of(spec, arrays)]


def _call_handler(platform: str, *arrays: Any, spec: CallSpec) -> list[Any]:
    device = CPU if platform == "cpu" else described(jax.local_devices(backend=platform)[0], "a")
    translation = translation_of(spec, arrays, device)
    program = handler.ForeignCall(translation.problem, spec.choice)
    results = [jax.ShapeDtypeStruct(view.shape, view.dtype.numpy) for view in translation.results]
    workspace = [jax.ShapeDtypeStruct((program.workspace_bytes,), np.uint8)] * bool(program.workspace_bytes)
    call = jax.ffi.ffi_call(handler.TARGET, results + workspace)
    return list(call(*arrays, key=np.int64(program.key)))[: len(results)]


def _map(arrays: Sequence[Any], axes: Sequence[int | None], *, spec: CallSpec) -> tuple[list[Any], list[int]]:
    flags = tuple(axis is not None for axis in axes)
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
    if spec.options.is_grouped:  # the groups are the problem's only batch axis, so this is a loop

        def one(slices: list[Any]) -> list[Any]:
            return _bind(
                *(x if own is None else own for x, own in zip(moved, slices, strict=True)), spec=spec
            )

        results = jax.lax.map(one, [x if flag else None for x, flag in zip(moved, flags, strict=True)])
    else:
        level = Mapped(moved[flags.index(True)].shape[0], flags)
        results = _bind(*moved, spec=spec._replace(mapped=(level, *spec.mapped)))
    return results, [0] * len(results)


def _run_now(*arrays: Any, spec: CallSpec) -> Any:
    with jax.disable_jit(False):
        return product(*arrays, spec=spec)


_product.def_impl(_run_now)
_product.def_abstract_eval(_shapes)
batching.primitive_batchers[_product] = _map
for _platform in ("cpu", "cuda", "rocm"):
    _lowering = mlir.lower_fun(partial(_call_handler, _platform), multiple_results=True)
    mlir.register_lowering(_product, _lowering, platform=_platform)
