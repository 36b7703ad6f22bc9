"""Removes `split` and `join` from a trace, by following columns from each result back to the inputs.

Each result is cut into spans of one common width. A span is then elementwise in evenly spaced columns
of the inputs, which strided views can express.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from . import limits
from .limits import MAX_SPANS
from .trace import Trace


class Span(NamedTuple):
    """Columns start, start + step, and so on."""

    start: int
    step: int


BROADCAST = Span(0, 0)
Place = tuple[int, Span]  # an instruction, and some columns of its value
_TOO_TANGLED = (
    f"the epilogue's splits and joins cut a result into more than {MAX_SPANS} spans; this happens when "
    "they nest deeply, or mix halves with interleaving at an odd width"
)


class Columns:
    def __init__(self, trace: Trace, names: Sequence[str], input_widths: Sequence[int]) -> None:
        self.trace = trace
        self.widths, self.result_widths = _widths(trace, names, input_widths)

    def sources(self, index: int, span: Span) -> list[Place]:
        """What these columns of an instruction read. For a split or a join, that is their one origin."""
        op, inputs, attribute = self.trace.instructions[index]
        start, step = span
        if op == "index":  # it takes only a width from its operand
            return []
        if op == "split":
            half, interleaved = attribute
            in_a_half = Span(start + half * self.widths[index], step)
            span = Span(2 * start + half, 2 * step) if interleaved else in_a_half
        elif op == "join" and attribute:
            inputs, span = (inputs[start % 2],), Span(start // 2, step // 2)
        elif op == "join":
            half, start = divmod(start, max(self.widths[index] // 2, 1))
            inputs, span = (inputs[half],), Span(start, step)
        return [self.place(source, span) for source in inputs]

    def place(self, index: int, span: Span) -> Place:
        return index, BROADCAST if self.widths[index] == 1 else span

    def needed(self, places: Sequence[Place]) -> list[Place]:
        """The places that these depend on, themselves included, in evaluation order."""
        found, pending = set(places), list(places)
        while pending:
            for source in self.sources(*pending.pop()):
                if source not in found:
                    found.add(source)
                    pending.append(source)
            limits.check(len(found), limits.MAX_OPERATIONS, "operations, counting those of each span")
        return sorted(found)

    def result_spans(self) -> tuple[int, list[list[Span]]]:
        """The common width, and the spans of that width that make up each result."""
        results = zip(self.trace.results, self.result_widths, strict=True)
        uneven = [self._cut(index, width) for index, width in results]
        common = gcd(*(count for spans in uneven for _, count in spans))
        if common == 0:
            return 0, [[Span(0, 1)] for _ in uneven]
        if any(width > MAX_SPANS * common for width in self.result_widths):
            raise ValueError(_TOO_TANGLED)
        # Cutting as the epilogue does lets the spans of different results share their accumulators.
        interleaved = any(
            (op == "split" and attribute[1]) or (op == "join" and attribute)
            for op, _, attribute in self.trace.instructions
        )
        return common, [
            [
                Span(start + i * step, step * (count // common))
                if interleaved
                else Span(start + i * common * step, step)
                for (start, step), count in spans
                for i in range(count // common)
            ]
            for spans in uneven
        ]

    def _cut(self, index: int, width: int) -> list[tuple[Span, int]]:
        """Spans that cover a value, each of which takes a single side of every join."""
        if all(op != "join" for op, _, _ in self.trace.instructions):
            return [(Span(0, 1), width)]
        done, pending = [], [(Span(0, 1), width)]
        while pending:
            span, count = pending.pop()
            halves = self._first_cut(index, span, count) if count > 1 else None
            if halves:
                pending += reversed(halves)
            else:
                done.append((span, count))
            if len(done) > MAX_SPANS:
                raise ValueError(_TOO_TANGLED)
        return done

    def _first_cut(self, index: int, span: Span, count: int) -> list[tuple[Span, int]] | None:
        start, step = span
        for at, inner in reversed(self.needed([self.place(index, span)])):
            op, _, interleaved = self.trace.instructions[at]
            if op != "join" or inner.step == 0:
                continue
            if interleaved and inner.step % 2:
                return [(Span(start, 2 * step), (count + 1) // 2), (Span(start + step, 2 * step), count // 2)]
            in_first_half = -((inner.start - self.widths[at] // 2) // inner.step)
            if not interleaved and 0 < in_first_half < count:
                rest = Span(start + in_first_half * step, step)
                return [(span, in_first_half), (rest, count - in_first_half)]
        return None


def _widths(trace: Trace, names: Sequence[str], input_widths: Sequence[int]) -> tuple[list[int], list[int]]:
    """The length of the last axis of each value and each result, checked by NumPy's rules."""
    widths: list[int] = []
    origins: list[str] = []  # for messages; a value that depends on the product is named after it
    for op, inputs, attribute in trace.instructions:
        if not inputs:
            widths.append(input_widths[attribute] if op == "input" else 1)
            origins.append(names[attribute] if op == "input" else "a constant")
            continue
        from_product = [source for source in inputs if origins[source] == names[0]]
        leader = max(from_product or inputs, key=lambda source: widths[source] != 1)
        width = widths[leader]
        for source in inputs:
            if widths[source] not in (1, width):
                raise ValueError(
                    f"{origins[source]} has a last axis of {widths[source]}, "
                    f"but meets a value whose last axis is {width}"
                )
        if op == "split" and width % 2:
            raise ValueError(f"ops.split needs an even number of columns, and {origins[leader]} has {width}")
        widths.append(width // 2 if op == "split" else width * 2 if op == "join" else width)
        origins.append(origins[leader])
    product_widths = {width for width, origin in zip(widths, origins, strict=True) if origin == names[0]}
    result_widths = []
    for result in trace.results:
        stretched = origins[result] != names[0] and widths[result] == 1
        result_widths.append(input_widths[0] if stretched else widths[result])
        if result_widths[-1] not in product_widths:
            raise ValueError(
                f"epilogue returns {origins[result]}, whose last axis of {widths[result]} fits no result"
            )
    return widths, result_widths
