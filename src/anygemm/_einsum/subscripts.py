"""Reads NumPy's subscripts, and checks them against the operands' shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]

_FIRST_UNNAMED = 0xE000  # the axes of an ellipsis get characters that are no letters


class Subscripts(NamedTuple):
    """Parsed subscripts, with one character for each axis, those of an ellipsis too."""

    operands: tuple[str, ...]
    result: str
    sizes: dict[str, int]


def parse(text: str, shapes: Sequence[Shape]) -> Subscripts:
    inputs, arrow, output = text.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(shapes):
        raise ValueError(
            f"the subscripts {text!r} are for {len(terms)} operands, but {len(shapes)} were given"
        )
    for term in (*terms, output):
        if stray := [character for character in term.replace("...", "", 1) if not character.isalpha()]:
            raise ValueError(
                f"the subscripts {text!r} have a stray {stray[0]!r}: a term has only letters and one '...'"
            )
    counts = [
        _unnamed_axes(term, shape, at) for at, (term, shape) in enumerate(zip(terms, shapes, strict=True))
    ]
    unnamed = "".join(chr(_FIRST_UNNAMED + axis) for axis in reversed(range(max(counts))))
    operands = tuple(
        term.replace("...", unnamed[len(unnamed) - count :])
        for term, count in zip(terms, counts, strict=True)
    )
    sizes = _sizes(operands, shapes)
    if not arrow:
        output = "..." + "".join(sorted(x for x in sizes if x.isalpha() and inputs.count(x) == 1))
    if unnamed and "..." not in output:
        shape = tuple(sizes[index] for index in unnamed)
        raise ValueError(f"the output of {text!r} has no '...' for the axes of shape {shape}")
    result = output.replace("...", unnamed)
    for index in result:
        if index not in sizes:
            raise ValueError(f"the output of {text!r} has the index {index!r}, which no operand has")
        if result.count(index) > 1:
            raise ValueError(f"the output of {text!r} repeats the index {index!r}, of size {sizes[index]}")
    return Subscripts(operands, result, sizes)


def _unnamed_axes(term: str, shape: Shape, position: int) -> int:
    count = len(shape) - len(term.replace("...", ""))
    if count < 0 or (count and "..." not in term):
        raise ValueError(
            f"{term!r} names {len(shape) - count} axes, but operand {position} has shape {tuple(shape)}"
        )
    return count


def _sizes(operands: Sequence[str], shapes: Sequence[Shape]) -> dict[str, int]:
    """The size of each index. A size of 1 broadcasts against another operand, but not within its own."""
    sizes: dict[str, int] = {}
    owners: dict[str, int] = {}
    for position, (indices, shape) in enumerate(zip(operands, shapes, strict=True)):
        for index, size in zip(indices, shape, strict=True):
            if size != (first := shape[indices.index(index)]):
                raise ValueError(f"{_name(index)} has the sizes {first} and {size} in operand {position}")
            if sizes.get(index, 1) == 1:
                sizes[index], owners[index] = size, position
            elif size not in (1, sizes[index]):
                raise ValueError(
                    f"{_name(index)} has size {sizes[index]} in operand {owners[index]}, "
                    f"but size {size} in operand {position}"
                )
    return sizes


def _name(index: str) -> str:
    return f"the index {index!r}" if index.isalpha() else f"axis {_FIRST_UNNAMED - ord(index) - 1} of '...'"
