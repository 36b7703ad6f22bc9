"""Finds the prepared calls of one Plan, and refuses those that are another problem."""

from __future__ import annotations

from typing import Any

from .._arrays import Layout, adapter_for
from .._core.dtypes import DType, product_typing
from .._core.panels import Panels
from .._planner.select import NOTHING, Choice
from .call import Call
from .dispatch import Dispatcher, Operands, describe
from .pack import Packed
from .request import TERMS, Options, Request, integer_type
from .shortcuts import Shortcuts

_KINDS = ("bool", "int", "float", "complex")


class PlanDispatcher(Dispatcher):
    """Keeps calls to the planned types, N and K. The planned layouts are not planned a second time."""

    def __init__(self, operands: Operands, out: Any, options: Options, choice: Choice) -> None:
        engine, algorithm = (None if name == NOTHING else name for name in (choice.engine, choice.algorithm))
        super().__init__(choice._replace(engine=engine, algorithm=algorithm, is_strict=False), self._check)
        self.planned_call, used = Dispatcher(choice).prepare(operands, out, options)
        translation, self._needs_plain_b = self.planned_call.translation, used is not operands
        self._result_types = tuple(view.dtype for view in translation.results)
        names = tuple(dtype.name for dtype in self._result_types)
        self.options = options._replace(out_dtype=names if options.epilogue.several else names[0])
        self.shortcuts = Shortcuts(self.options)
        request = describe(used, out, self.options)
        self._planned = request, _origins(used, out)
        self._signature = _signature(request)
        a, b = (translation.inputs[name].dtype for name in "ab")
        sums = product_typing(a, b).accumulator
        self._kind_of_sums, self._number_kinds = sums.kind, _kinds_as_read(request, sums)

    def prepare(
        self, operands: Operands, out: Any, options: Options, uses_ranges: bool = True
    ) -> tuple[Call, Operands]:
        if self._needs_plain_b and isinstance(b := operands[1], Packed) and isinstance(b._encoding, Panels):
            operands = [operands[0], b._plain, *operands[2:]]
        if (describe(operands, out, options), _origins(operands, out)) == self._planned:
            return self.planned_call, operands
        return super().prepare(operands, out, options, uses_ranges)

    def _check(self, request: Request) -> None:
        signature = _signature(request)
        for name in [*self._signature, *signature]:
            planned, given = self._signature.get(name, "no array"), signature.get(name, "no array")
            if planned != given:
                raise ValueError(f"{name} is {given} in this call, but was {planned} in the plan")
        for name, kind in _number_kinds(request).items():
            planned = self._number_kinds.get(name, self._kind_of_sums)
            if planned in ("bool", "int") and _KINDS.index(kind) > _KINDS.index(planned):
                raise ValueError(
                    f"{name} has the type {kind} in this call, which would change the type of the plan's "
                    f"{planned} values; make the plan with such a number"
                )
        for out, dtype in zip(request.outs, self._result_types, strict=False):
            if out and out.dtype is not dtype:
                raise ValueError(f"out is {out.dtype} in this call, but was {dtype} in the plan")


def _origins(operands: Operands, out: Any) -> list[Any]:
    """Where each array comes from, which decides who allocates the results and orders the streams."""
    arrays = (*operands, *(out if isinstance(out, tuple | list) else [out]))
    return [getattr(adapter_for(x), "origin", type)(x) for x in arrays]


def _number_kinds(request: Request) -> dict[str, str]:
    return {name: operand.__name__ for name, operand in request.operands.items() if isinstance(operand, type)}


def _kinds_as_read(request: Request, sums: DType) -> dict[str, str]:
    """The kind that each number is read as. Terms widen to the sums' kind, but the `args` need not."""
    arrays = {name: x.dtype for name, x in request.operands.items() if isinstance(x, Layout)}
    kinds = _number_kinds(request)
    for name, kind in kinds.items():
        if name in TERMS:
            kinds[name] = max(sums.kind, kind, key=_KINDS.index)
        elif kind == "int":
            kinds[name] = integer_type(name, sums, arrays, request.options.epilogue.reads_indices).kind
    return kinds


def _signature(request: Request) -> dict[str, str]:
    """All that a plan fixes, in words."""
    arrays = {name: operand for name, operand in request.operands.items() if isinstance(operand, Layout)}
    signature = {name: f"{layout.dtype} on {layout.device}" for name, layout in arrays.items()}
    if "b" in arrays and (shape := arrays["b"].shape):
        k, n = (shape[0], 1) if len(shape) == 1 else shape[-2:]
        signature |= {"K": str(k), "N": str(n)}
    return signature
