"""Finds the prepared calls of one Plan, and refuses those that are another problem."""

from __future__ import annotations

from typing import Any

from .._arrays import Layout
from .._core.dtypes import FLOAT64
from .._planner.select import Choice
from .call import Call
from .dispatch import Dispatcher, Operands, describe
from .pack import Packed
from .request import Options, Request
from .shortcuts import Shortcuts


class PlanDispatcher(Dispatcher):
    """Keeps calls to the planned types, N and K. The planned layouts are not planned a second time."""

    def __init__(self, operands: Operands, out: Any, options: Options, choice: Choice) -> None:
        super().__init__(choice._replace(is_strict=False), self._check)
        self.planned_call, used = Dispatcher(choice).prepare(operands, out, options)
        translation, self._needs_plain_b = self.planned_call.translation, used is not operands
        self._result_types = tuple(view.dtype for view in translation.results)
        names = tuple(dtype.name for dtype in self._result_types)
        self.options = options._replace(out_dtype=names if options.epilogue.several else names[0])
        self.shortcuts = Shortcuts(self.options)
        request = describe(used, out, self.options)
        self._planned = request, _classes(used, out)
        self._signature = _signature(request)
        numbers = [name for name, operand in request.operands.items() if not isinstance(operand, Layout)]
        self._integers = [
            name
            for name, dtype in zip(numbers, translation.number_types, strict=True)
            if dtype.real is not FLOAT64
        ]

    def prepare(self, operands: Operands, out: Any, options: Options) -> tuple[Call, Operands]:
        if self._needs_plain_b and isinstance(b := operands[1], Packed) and b._panels:
            operands = [operands[0], b._plain, *operands[2:]]
        if (describe(operands, out, options), _classes(operands, out)) == self._planned:
            return self.planned_call, operands
        return super().prepare(operands, out, options)

    def _check(self, request: Request) -> None:
        signature = _signature(request)
        for name in [*self._signature, *signature]:
            planned, given = self._signature.get(name, "no array"), signature.get(name, "no array")
            if planned != given:
                raise ValueError(f"{name} is {given} in this call, but was {planned} in the plan")
        for name, operand in request.operands.items():
            if name in self._integers and operand not in (int, bool):
                raise ValueError(f"{name} is a float in this call, but was an integer in the plan")
        for out, dtype in zip(request.outs, self._result_types, strict=False):
            if out and out.dtype is not dtype:
                raise ValueError(f"out is {out.dtype} in this call, but was {dtype} in the plan")


def _classes(operands: Operands, out: Any) -> list[type]:
    """These decide which frameworks allocate the results and order the streams."""
    return [type(x) for x in (*operands, *(out if isinstance(out, tuple | list) else [out]))]


def _signature(request: Request) -> dict[str, str]:
    """All that a plan fixes, in words."""
    arrays = {name: operand for name, operand in request.operands.items() if isinstance(operand, Layout)}
    signature = {name: f"{layout.dtype} on {layout.device}" for name, layout in arrays.items()}
    if "b" in arrays and (shape := arrays["b"].shape):
        k, n = (shape[0], 1) if len(shape) == 1 else shape[-2:]
        signature |= {"K": str(k), "N": str(n)}
    return signature
