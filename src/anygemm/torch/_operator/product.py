"""The product as one opaque PyTorch operator, for tensors with no memory to read. Others bypass it."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..._api.matmul import default_dispatcher
from ..._api.pack import Packed
from ..._api.request import Options
from ..._arrays import torch as adapter
from ..._core import dtypes
from ..._core.trace import Trace
from . import packed
from .shapes import empty_results

OPERAND_TYPES = (torch.Tensor, int, float, complex, torch.SymInt, torch.SymFloat, Packed)


def compute(operands: Sequence[Any], out: Any, options: Options, wants_shortcut: bool = False) -> Any:
    """Run a call that needs no gradient. Autocast must be off."""
    abstract = next((x for x in operands if isinstance(x, torch.Tensor) and adapter.is_abstract(x)), None)
    if abstract is None and not adapter.dispatch_modes():
        return default_dispatcher.run(operands, out, options, wants_shortcut)
    is_meta = abstract is not None and abstract.is_meta  # a packed matrix is never on that device
    if not fits_the_operator(operands) or (is_meta and any(isinstance(x, Packed) for x in operands)):
        if abstract is not None:
            kind = "meta tensor" if is_meta else type(abstract).__name__
            raise TypeError(f"beside a {kind}, which has no memory, operands must be tensors or numbers")
        with _disable_current_modes():
            return default_dispatcher.run(operands, out, options)
    if out is not None and options.out_dtype is None:
        options = options._replace(out_dtype=types_of(out))
    tensors, numbers, roles = separated(operands)
    # One meta tensor would send the call to the rule for shapes, and a real result would come back unwritten.
    if len(devices := {str(x.device) for x in (*tensors, *as_list(out)) if isinstance(x, torch.Tensor)}) > 1:
        raise ValueError(
            f"the operands are on {' and '.join(sorted(devices))}; nothing moves between devices"
        )
    results = torch.ops.anygemm.product(tensors, numbers, described(roles, *options))
    return with_out(results, out, options.epilogue.several)


def fits_the_operator(operands: Sequence[Any]) -> bool:
    return all(x is None or isinstance(x, OPERAND_TYPES) for x in operands)


def as_list(results: Any) -> list[torch.Tensor]:
    return list(results) if isinstance(results, tuple) else [results]


def types_of(out: Any) -> Any:
    if isinstance(out, (tuple, list)):
        return tuple([None if x is None else x.dtype for x in out])
    return out.dtype


def with_out(results: Sequence[torch.Tensor], out: Any, several: bool) -> Any:
    outs = [None] * len(results) if out is None else out if several else [out]
    stored = []
    for given, result in zip(outs, results, strict=True):
        if given is not None and given.shape != result.shape:
            raise ValueError(f"out has shape {tuple(given.shape)}, but the result has {tuple(result.shape)}")
        stored.append(result if given is None else given.copy_(result))
    return tuple(stored) if several else stored[0]


def separated(
    operands: Sequence[Any], flatten: Callable[[Packed], packed.Flattened] = packed.flattened
) -> tuple[list[torch.Tensor], list[Any], tuple[str, ...]]:
    """The tensors, the numbers, and each operand's role: a letter, or the text of a packed matrix."""
    tensors, numbers, roles = [], [], []
    for operand in operands:
        if isinstance(operand, Packed):
            memory, role = flatten(operand)
            tensors.append(memory)
        elif isinstance(operand, torch.Tensor):
            role = "t"
            tensors.append(operand)
        elif operand is None:
            role = "-"
        else:
            role = "n"
            numbers.append(operand)
        roles.append(role)
    return tensors, numbers, tuple(roles)


def described(roles: Sequence[str], recorded: tuple[Any, ...], out_dtype: Any, *rest: Any) -> str:
    """All of a call but its tensors and numbers, as text, which survives the export of a graph."""
    return repr((roles, *recorded, _names(out_dtype), *rest))


def unflattened(tensors: Sequence[torch.Tensor], numbers: Sequence[Any], text: str) -> tuple[Any, Options]:
    roles, options = _parse(text)
    sources = {"t": iter(tensors), "n": iter(numbers), "-": iter([None] * len(roles))}
    operands = [
        next(sources[role]) if role in sources else packed.unflattened(next(sources["t"]), role)
        for role in roles
    ]
    return operands, options


def _names(dtype: Any) -> Any:
    if isinstance(dtype, tuple):
        return tuple(map(_names, dtype))
    return None if dtype is None else dtypes.parse(dtype, "out_dtype").name


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> tuple[Sequence[str], Options]:
    roles, instructions, results, several, *rest = ast.literal_eval(text)
    return roles, Options(Trace(instructions, results, several), *rest)


def _product(tensors: list[torch.Tensor], numbers: list[Any], text: str) -> list[torch.Tensor]:
    operands, options = unflattened(tensors, numbers, text)
    with torch.no_grad(), torch._C._DisableAutocast():
        return as_list(default_dispatcher.run(operands, None, options))


SCHEMA = "(Tensor[] tensors, Scalar[] numbers, str call) -> Tensor[]"
library = torch.library.Library("anygemm", "DEF")
library.define("product" + SCHEMA, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
library.impl("product", _product, "CompositeExplicitAutograd")
torch.library.register_fake("anygemm::product", lambda *flat: empty_results(*unflattened(*flat)), lib=library)
