"""What choosing a configuration depends on. It holds no views, so that many problems share one."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from ...._core.problem import Device
from ...._core.sizes import round_up
from ...._core.view import View
from ..forms import SPLIT_PRODUCTS, FactorAccess, Form
from ..kernel.variants import Family, family_of


class Workload(NamedTuple):
    family: Family
    device: Device
    m: int
    n: int
    k: int
    matrices: int  # of the batch, or groups
    passes: int  # over K, for a summed axis or split precision
    grouped_axis: str | None
    invariant: bool
    reduces: bool
    has_copies: bool
    straddling: tuple[float, float]  # how badly the lines of a and of b fit cache lines, from 0 to 1
    b_bytes: int
    # For each of the M rows
    a_bytes: int
    operand_bytes: int
    output_bytes: int

    @property
    def input_bytes(self) -> int:
        return self.m * (self.a_bytes + self.operand_bytes) + self.b_bytes

    @property
    def traffic(self) -> int:
        return self.input_bytes + self.m * self.output_bytes

    def with_round_m(self) -> Workload:
        """With M rounded up to the top of its range, so that neighbouring values share one ranking."""
        return self._replace(m=round_up(self.m, 8 if self.m <= 128 else 64))


def workload_of(form: Form) -> Workload:
    problem, product = form.problem, form.product

    def row_bytes(views: Iterable[View]) -> int:
        return sum(view.stored_bytes for view in views if view.stored_shape[-2] == problem.m) // problem.m

    return Workload(
        family=family_of(form),
        device=problem.device,
        m=problem.m,
        n=problem.n,
        k=product.k,
        matrices=prod(problem.batch),
        passes=SPLIT_PRODUCTS if form.is_split else prod(product.summed),
        grouped_axis=problem.grouped_axis,
        invariant=problem.invariant,
        reduces=problem.reduces,
        has_copies=bool(form.a.copy_reason or form.b.copy_reason),
        straddling=(_straddling(form.a, product.a), _straddling(form.b, product.b[0])),
        b_bytes=sum(part.stored_bytes for part in product.b),
        a_bytes=row_bytes([product.a]),
        operand_bytes=row_bytes(problem.operands) // (1 + form.folds),
        output_bytes=row_bytes(output.view for output in problem.outputs) // (1 + form.folds),
    )


def _straddling(factor: FactorAccess, view: View) -> float:
    pitch = 0 if factor.copy_reason else max(view.strides[-2:])
    return 0.0 if pitch % 128 == 0 else 0.5 if pitch % 32 == 0 else 1.0
