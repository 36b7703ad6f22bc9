"""The matrix products that make up one block of sums: one for each part of b and each summed index."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from ...._core.panels import Panels
from ...._core.problem import Problem, Product, product_of
from ...._core.view import View
from ...._runtime.ir import Value
from ..grid import Block
from ..kernel import Frame, Parameters, unravel


class TermsSpec(NamedTuple):
    batch_rank: int
    summed_rank: int
    parts: int

    @staticmethod
    def of(problem: Problem) -> TermsSpec:
        product = product_of(problem)
        return TermsSpec(len(problem.batch), len(product.summed), len(product.b))


class Term(NamedTuple):
    a: Value  # at the block's first row
    b: Value  # at the block's first column
    part: Value
    is_first: Value  # of its part
    is_last: Value


def words(problem: Problem, frame: Frame) -> list[int]:
    """The parameters that `Terms` reads."""
    product = product_of(problem)
    return [prod(product.summed), *problem.batch, *product.summed, *frame.words([product.a, *parts(product)])]


def parts(product: Product) -> tuple[View, ...]:
    """For panels, with strides that hold at the first column of a panel and the first element of a word."""
    b, panels = product.b[0], product.factors[1].encoding
    if not isinstance(panels, Panels):
        return product.b
    k = panels.padded_k(product.k)
    strides = (0,) * (len(b.shape) - 2) + (panels.width * b.dtype.size, k * b.dtype.size)
    return (b._replace(strides=strides),)


class Terms:
    """Writes the loop over a block's products. The parts of b must have the same strides."""

    def __init__(self, parameters: Parameters, spec: TermsSpec) -> None:
        self.f, self.spec = parameters.frame.function, spec
        (self.count,) = parameters.words(1)
        self.batch, self.summed = parameters.words(spec.batch_rank), parameters.words(spec.summed_rank)
        self.a, *self.parts = (
            parameters.view(spec.batch_rank + spec.summed_rank + 2) for _ in range(1 + spec.parts)
        )
        self.a_row_stride, self.a_k_stride = self.a.strides[-2:]
        self.b_k_stride, self.b_column_stride = self.parts[0].strides[-2:]

    def loop(self, block: Block) -> Iterator[Term]:
        f, item = self.f, unravel(block.item, self.batch)
        for part in f.range(self.spec.parts) if self.spec.parts > 1 else [f.index(0)]:
            b = self.parts[0]
            for number, other in enumerate(self.parts[1:], 1):
                b = b._replace(first=part.equals(number).where(other.first, b.first))
            count = self.count if self.summed else f.index(1)
            for position in f.range(count) if self.summed else [f.index(0)]:
                index = [*item, *unravel(position, self.summed)]
                corners = self.a.at(*index, block.row), b.at(*index) + block.column * self.b_column_stride
                yield Term(*corners, part, position.equals(0), position.equals(count - 1))
